"""Qwen3.5's gated delta layers on a flat row of tokens. A layout supplies what came before each token."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from etude.models.hardware import to_device

DELTA_LAYERS = {"Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"}
CHUNK = 64


class DeltaInputs(NamedTuple):
    """The inputs of the gated delta rule, as [tokens, heads, ...]. `strength` is usually called beta."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    strength: Tensor


def has_state(config: Any) -> bool:
    return "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())


def delta_layer(module: Any, hidden_states: Tensor, etude_layout: Any, **_: Any) -> Tensor:
    """A gated delta layer's forward pass, with its convolution and recurrence left to the layout."""
    inputs, heads = hidden_states[0], module.num_v_heads
    mixed = silu(etude_layout.convolve(module.layer_idx, module.in_proj_qkv(inputs), module.conv1d.weight[:, 0].T))
    *queries_and_keys, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
    query, key = (part.unflatten(1, (module.num_k_heads, -1)) for part in queries_and_keys)
    if heads > module.num_k_heads:
        query, key = (part.repeat_interleave(heads // module.num_k_heads, 1) for part in (query, key))
    log_decay = -module.A_log.float().exp() * softplus(module.in_proj_a(inputs).float() + module.dt_bias)
    delta = DeltaInputs(query, key, value.unflatten(1, (heads, -1)), log_decay, module.in_proj_b(inputs).sigmoid())
    # This is transformers' own rule, which uses flash-linear-attention where that is installed.
    rule = sys.modules[type(module).__module__].torch_chunk_gated_delta_rule
    read = etude_layout.recur(module.layer_idx, delta, rule).reshape(-1, module.head_v_dim)
    gated = module.norm(read, module.in_proj_z(inputs).view(-1, module.head_v_dim))
    output: Tensor = module.out_proj(gated.view(1, len(inputs), -1))
    return output


def step(delta: DeltaInputs, update: Callable[..., Tensor]) -> Tensor:
    """Decode one token in each row, and return what its query reads. `update` is `update_states` with states bound."""
    dim, query_key = delta.key.shape[-1], torch.stack([delta.query, delta.key], 2).float()
    query_key = rms_norm(query_key, [dim], eps=1e-6 / dim) * dim**-0.5  # Each has a length of one.
    decay, strength = delta.log_decay.exp()[..., None, None], delta.strength[..., None, None]
    by_query, change = update(decay, query_key, delta.value[:, :, None], strength).unbind(2)
    # The query read the state before the write, so its reading is corrected for that.
    read = torch.addcmul(by_query, torch.mul(*query_key.unbind(2)).sum(-1, keepdim=True), change) * dim**-0.5
    output: Tensor = read.to(delta.value.dtype)
    return output


def update_states(
    states_bhkv: Tensor, decay: Tensor, query_key_bh2k: Tensor, value: Tensor, strength: Tensor
) -> Tensor:
    """Apply the delta rule in place. Returns what each query read, and what was written under each key."""
    read_bh2v = query_key_bh2k @ states_bhkv.mul_(decay)  # Both in one pass over the state.
    change = read_bh2v[:, :, 1:].sub_(value).mul_(-strength)
    states_bhkv.addcmul_(query_key_bh2k[:, :, 1, :, None], change)
    return read_bh2v


@dataclass(frozen=True)
class _Round:
    """Unbranched runs of tokens, of like length, whose earlier tokens are done."""

    tokens_bt: Tensor
    """Each run's tokens, padded with the index after the last token."""
    parents: list[int]
    ends: list[int]
    keeps: bool
    """Whether any of the states at the ends is needed."""


class TreeScan:
    """Runs convolutions and recurrences over a tree of tokens, so that a shared prefix's state is computed once."""

    def __init__(self, parents: NDArray[np.int64], wanted: Sequence[int], device: torch.device) -> None:
        """A parent of -1 - k is the k-th initial state. The states after the `wanted` tokens are given out."""
        self._parents, self._device, count = parents, device, len(parents)
        self._earlier: dict[int, list[Tensor]] = {}
        children = np.bincount(parents[parents >= 0], minlength=count)
        is_end = (children != 1) | (np.append(parents[1:], -1) != np.arange(count))
        is_end[list(wanted)] = True
        ends = np.flatnonzero(is_end).tolist()
        depths, runs = defaultdict[int, int](int), defaultdict[tuple[int, int], list[range]](list)
        shortest = 0 if device.type == "cpu" else CHUNK - 1  # A GPU pads shorter runs to a whole chunk anyway.
        for start, end in zip([0, *(end + 1 for end in ends)], ends, strict=False):
            depths[end] = depths[parents[start]] + 1
            # Runs that nothing follows can all wait for the end, and go together.
            depth = depths[end] if children[end] else count + 1
            runs[depth, max(end - start, shortest).bit_length()].append(range(start, end + 1))
        self._rounds, places, done = [], np.empty(count, dtype=np.int64), 0
        for (depth, _), alike in sorted(runs.items()):
            tokens = np.full((len(alike), max(map(len, alike))), count)
            for row, run in zip(tokens, alike, strict=True):
                row[: len(run)], places[run] = run, done + np.arange(len(run))
                done += len(row)
            before, last = [int(parents[run[0]]) for run in alike], [run[-1] for run in alike]
            self._rounds.append(_Round(to_device(tokens, device), before, last, depth <= count or bool(wanted)))
        self._places = to_device(places, device)

    def _earlier_tokens(self, before_skc: Tensor) -> list[Tensor]:
        """For each token, the one 0, 1, 2… steps before it. The inputs before each initial state follow the tokens."""
        starts, reach = before_skc.shape[:2]
        if reach not in self._earlier:
            count, parents = len(self._parents), self._parents
            own = np.where(parents < 0, count - parents * reach - 1, parents)
            previous, walk = np.concatenate([own, np.arange(starts * reach) + count - 1]), [np.arange(count)]
            for _ in range(reach):
                walk.append(previous[walk[-1]])
            self._earlier[reach] = list(to_device(np.stack(walk), self._device))
        return self._earlier[reach]

    def convolve(self, inputs: Tensor, weights_kc: Tensor, before_skc: Tensor) -> Tensor:
        """A causal convolution. `before_skc` has the latest inputs before each initial state, the oldest first."""
        padded, output = torch.cat([inputs, before_skc.flatten(0, 1)]), inputs * weights_kc[-1]
        for steps, earlier in enumerate(self._earlier_tokens(before_skc)[1:], 1):
            # Weighted before it is gathered, so that the backward pass keeps one copy of the inputs.
            output = output + (padded * weights_kc[-1 - steps]).index_select(0, earlier)
        return output

    def latest(self, inputs: Tensor, before_skc: Tensor, tokens: Sequence[int]) -> Tensor:
        """What `before_skc` would be for sequences that go on from these tokens."""
        places = torch.stack(self._earlier_tokens(before_skc)[-2::-1], 1)[to_device(tokens, self._device)]
        return torch.cat([inputs, before_skc.flatten(0, 1)])[places]

    def recur(
        self, delta: DeltaInputs, rule: Callable[..., Any], initial: Mapping[int, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """What each token reads, and the states by token. `initial` has states by parent, and an absent one is zero."""
        # A padding of zeros neither decays the state nor writes to it.
        padded = [torch.cat([part, part.new_zeros(1, *part.shape[1:])]) for part in delta]
        empty = delta.key.new_zeros(*delta.key.shape[1:], delta.value.shape[-1], dtype=torch.float32)
        states, reads = dict(initial), []
        for runs in self._rounds:
            query, key, value, log_decay, strength = (
                part.index_select(0, runs.tokens_bt.flatten()).unflatten(0, runs.tokens_bt.shape) for part in padded
            )
            read, after = rule(
                query,
                key,
                value,
                g=log_decay,
                beta=strength,
                initial_state=torch.stack([states.get(parent, empty) for parent in runs.parents]),
                output_final_state=runs.keeps,
                use_qk_l2norm_in_kernel=True,
                **({"chunk_size": min(CHUNK, query.shape[1])} if query.is_cpu else {}),
            )
            reads.append(read.flatten(0, 1))
            if after is not None:
                states.update(zip(runs.ends, after.unbind(), strict=True))
        return torch.cat(reads).index_select(0, self._places), states
