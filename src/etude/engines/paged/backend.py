"""Runs the scheduler's nodes in torch, on CUDA, MPS or any CPU."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from etude.engines.backend import ForwardBatch, Passes
from etude.engines.fused import FusedStack
from etude.engines.kernels import linear_forwards, project
from etude.engines.paged.attention import PagedAttention, has_triton
from etude.engines.paged.cache import KVCache
from etude.engines.paged.graphs import DecodeGraphs, can_capture
from etude.engines.paged.hybrid import HybridPrompts, RecurrentStates
from etude.engines.paged.layouts import Chains, Decode, Paging, Prefill
from etude.engines.paged.pages import Copies, Pages
from etude.engines.prefix_tree import ROOT, PrefixTree
from etude.images.tokens import IMAGE_KEYS
from etude.models.attention import Layout, hidden_states
from etude.models.customisation import using_forwards
from etude.models.footprint import footprint
from etude.models.hardware import empty_cache, to_device, unused_memory
from etude.models.image_inputs import rotary_positions, without_images
from etude.models.memory import IDLE_CACHE_BYTES, MAX_ROWS, PAGE, PREFILL_TOKENS, share_cache
from etude.models.packing import SHARED_TOKEN_COST, Indices
from etude.models.policy import Policy

MAX_BURST = 64
# The cache leaves this share of what is free to the passes, and to a reward model's.
LEFT_FREE = 0.1
# A hybrid model's prompts for a full batch of rows take at least this many passes.
STATE_PASSES = 8


class PagedBackend:
    keeps_outputs = False

    def __init__(self, policy: Policy, fused: FusedStack | None, cache_tokens: int, length: int = 1) -> None:
        """The backend serves sequences in the rotary regime of this `length`."""
        self._policy, self._fused, self.device = policy, fused, policy.device
        use_triton, plain = has_triton(self.device), partial(hidden_states, policy.network, fuse_norms=True)
        self._model: Callable[[Layout], Tensor] = partial(fused, use_triton=use_triton) if fused else plain
        self._forwards = policy.rotary.fixed_forwards(length) | ({} if fused else linear_forwards(policy.network))
        self._head = policy.network.get_output_embeddings()
        is_gpu, shape = self.device.type != "cpu", footprint(policy.network)
        self.page = PAGE
        self._kernel = PagedAttention(shape.layers, PAGE, self.device) if use_triton else None
        self.max_burst, self._pass_tokens = MAX_BURST if is_gpu else 1, PREFILL_TOKENS[is_gpu]
        self._planned, self.max_rows, snapshots = share_cache(cache_tokens, shape, policy.dtype.itemsize, MAX_ROWS)
        # A pass makes a second copy of each of its chains' recurrent states, and a GPU has no memory to spare.
        self._pass_chains = max(1, self.max_rows // STATE_PASSES) if is_gpu and shape.state else math.inf
        self.capacity, self._token_bytes = self._planned, max(1, shape.cached * policy.dtype.itemsize)
        self._cache, self._pages = KVCache(), Pages(self.page)
        self._states = RecurrentStates(snapshots, self.device) if shape.state else None
        self._slots = np.array([ROOT])
        """Each node's slot in the cache. The last place is the root's."""
        self._shifts = np.array([0])
        """For each node likewise, how far the images up to it move the rotary positions that follow."""
        self._addresses = policy.addresses()
        self._graphs: DecodeGraphs | None = None
        self._captures = self.device.type == "cuda" and can_capture(policy.network)
        self._is_released = True

    @property
    def used(self) -> int:
        return self._pages.used * self.page

    @property
    def is_large(self) -> bool:
        return self.used * self._token_bytes > IDLE_CACHE_BYTES

    def clear(self) -> None:
        self._pages = Pages(self.page)
        if self._states:
            self._states.clear()
        if self._fused:
            self._fused.sync()
        if self._addresses != self._policy.addresses():
            self._addresses, self._graphs = self._policy.addresses(), None

    def release(self) -> bool:
        self._cache.release()
        if self._states:
            self._states.clear()
            self._states.working.clear()
        if not self._is_released:  # Adam's moments would be cut from the cache's blocks, and pin them for good.
            empty_cache(self.device)
        self._is_released = True
        return True

    def allow(self, length: int) -> None:
        if self._is_released:  # The plan does not know of a reward model or a teacher on the same GPU.
            free = (1 - LEFT_FREE) * unused_memory(self.device) / self._token_bytes
            self.capacity, self._is_released = int(min(self._planned, free)), False
        self.capacity = max(self.capacity, length + 3 * self.page) // self.page * self.page
        self._cache.slots = min(self._cache.slots, self.capacity)

    def cost(self, parents: list[int], steps: int) -> int:
        return self._pages.cost(self._slots[parents], steps) * self.page if parents else 0

    def size(self, lineage: Indices) -> int:
        return self._pages.count(self._slots[lineage]) * self.page

    def keep(self, lineage: Indices, numbers: Indices) -> None:
        self._slots[: len(lineage)], self._shifts[: len(lineage)] = self._slots[lineage], self._shifts[lineage]
        self._pages.keep(self._slots[: len(lineage)])
        if self._states:
            self._states.renumber(numbers)

    def hold(self, node: int) -> None:
        if self._states:
            self._states.hold(node)

    def resumable(self, tree: PrefixTree, node: int) -> int:
        while self._states and node != ROOT and node not in self._states.snapshots:
            node = tree.parent(node)
        return node

    def run(self, batch: ForwardBatch) -> Passes:
        tree, outputs_sb, decoding = batch.tree, batch.outputs_sb, batch.decoding
        if len(self._slots) <= len(tree):
            self._slots = np.concatenate([self._slots, np.full(2 * len(tree), ROOT)])
            self._shifts = np.concatenate([self._shifts, np.full(2 * len(tree), 0)])
        if self._states:
            self._states.reserve(outputs_sb.shape[1])
        rows, parts = np.arange(outputs_sb.shape[1]), []
        if decoding:
            if self._states:
                rows[:decoding] = self._states.arrange(tree.parents[outputs_sb[0, :decoding]].tolist())
            decode = self._decoder(tree, outputs_sb[:, :decoding], rows[:decoding])
            parts.append(decode(to_device(tree.keys(outputs_sb[0, :decoding]), self.device)))
        if decoding < len(rows):
            parts.append(self._prefill(batch))
        if self._states:
            self._states.rows = dict(zip(outputs_sb[-1].tolist(), rows.tolist(), strict=True))
        hidden = torch.cat(parts) if len(parts) > 1 else parts[0]
        while True:
            tokens = yield hidden, project(hidden, self._head.weight, self._head.bias)
            hidden = decode(tokens)

    def _forward(self, layout: Layout) -> Tensor:
        with using_forwards(self._forwards):
            return self._model(layout)

    def _paging(self, last_nodes: Indices, tree: PrefixTree, copies: Copies) -> Paging:
        if (needed := len(self._pages) * self.page) > self._cache.slots:
            self._cache.grow(max(needed, min(2 * needed, self.capacity)))
        lengths = tree.positions[last_nodes] + 1
        tables = self._pages.tables(self._slots[last_nodes], lengths)
        return Paging(self._cache, self.device, self.page, tables, lengths, copies)

    def _decoder(self, tree: PrefixTree, nodes_sb: Indices, rows: Indices) -> Callable[[Tensor], Tensor]:
        """A function that runs the next step's tokens. `rows` has the row of the pass that each is to take."""
        order = np.argsort(rows)
        nodes_sb = nodes_sb[:, order]
        slots_bs, copies = self._pages.extend(self._slots[tree.parents[nodes_sb[0]]], len(nodes_sb))
        self._slots[nodes_sb], self._shifts[nodes_sb] = slots_bs.T, self._shifts[tree.parents[nodes_sb[0]]]
        paging, states = self._paging(nodes_sb[-1], tree, copies), self._states.working if self._states else {}
        layout = Decode(paging, slots_bs.T, self._shifts[nodes_sb[0]], states, self._kernel)
        if self._captures and not self._graphs:
            self._graphs = DecodeGraphs(self._forward, self.device, self.max_rows, self._kernel)
        forward: Callable[[Decode], Tensor] = self._graphs or self._forward
        orders = to_device(np.stack([order, rows]), self.device) if self._states else None

        def decode(tokens: Tensor) -> Tensor:
            layout.advance(tokens if orders is None else tokens[orders[0]])
            return forward(layout) if orders is None else forward(layout)[orders[1]]

        return decode

    def _prefill(self, batch: ForwardBatch) -> Tensor:
        """Run the batch's prompts, and return their last hidden states."""
        tree, outputs = batch.tree, batch.outputs_sb[0]
        chains = list(self._chains(batch))
        hybrid = HybridPrompts(self._states, batch, chains, self._forward) if self._states else None
        hiddens, places = [], []
        for in_pass in self._passes(tree, chains):
            nodes, placed = range(in_pass[0].start, in_pass[-1].stop), self._place(batch, in_pass)
            places.append(rows := np.flatnonzero((nodes.start <= outputs) & (outputs < nodes.stop)))
            hidden = hybrid.run(placed, nodes, rows) if hybrid else self._forward(Prefill(placed))
            hiddens.append(hidden[to_device(outputs[rows] - nodes.start, self.device)])
        if hybrid:
            hybrid.save_forks()
        return torch.cat(hiddens)[to_device(np.argsort(np.concatenate(places)), self.device)]

    def _chains(self, batch: ForwardBatch) -> Iterator[range]:
        """The prompts' new nodes, in unbranched runs that fit a pass. No image is cut, since it may attend ahead."""
        tree, first = batch.tree, batch.first + batch.decoding
        nodes = np.arange(first + 1, len(tree))
        for start, stop in pairwise([first, *nodes[tree.parents[nodes] != nodes - 1].tolist(), len(tree)]):
            while start < stop:
                cut = min(start + self._pass_tokens, stop)
                while cut < stop and tree.keys(slice(cut - 1, cut + 1)).min() >= IMAGE_KEYS:
                    cut += 1
                yield range(start, cut)
                start = cut

    def _passes(self, tree: PrefixTree, chains: list[range]) -> Iterator[list[range]]:
        """Group the chains into prefill passes of bounded size."""
        in_pass, room = list[range](), float(self._pass_tokens)
        for chain in chains:
            cost = len(chain) + SHARED_TOKEN_COST * tree.positions[chain.start]  # Its earlier keys are gathered.
            if in_pass and (cost > room or len(in_pass) >= self._pass_chains):
                yield in_pass
                in_pass, room = [], self._pass_tokens
            in_pass.append(chain)
            room -= cost
        yield in_pass

    def _place(self, batch: ForwardBatch, chains: list[range]) -> Chains:
        """Give a pass's chains their slots."""
        tree, vision = batch.tree, self._policy.vision
        pending: dict[int, Indices] = {}
        """The slots to copy, by the page that they go to."""
        for chain in chains:
            slots, (sources, targets) = self._pages.extend(self._slots[[tree.parent(chain.start)]], len(chain))
            self._slots[chain.start : chain.stop] = slots[0]
            if len(sources):
                # All copies are made at once, so one that is taken from another reads where that reads.
                earlier = pending.get(sources[0] // self.page, sources[:0])[: len(sources)]
                pending[targets[0] // self.page] = np.concatenate([earlier, sources[len(earlier) :]])
        none = np.empty(0, dtype=np.int64)
        destinations = (page * self.page + np.arange(len(copied)) for page, copied in pending.items())
        copies = Copies(np.concatenate([none, *pending.values()]), np.concatenate([none, *destinations]))
        nodes, lasts = slice(chains[0].start, chains[-1].stop), np.array([chain[-1] for chain in chains])
        counts = np.array([len(chain) for chain in chains])
        paging = self._paging(lasts, tree, copies)
        keys, positions = tree.keys(nodes), tree.positions[nodes]
        images = vision.inputs(keys, batch.image_tokens) if vision else None
        rotary = rotary_positions(images, positions, tree.parents[nodes], self._shifts, nodes.start)
        return Chains(paging, without_images(keys), positions, self._slots[nodes], counts, rotary, images)
