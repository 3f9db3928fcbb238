"""What sampling and the update ask of a GPU and of its host, counted on the tests' stand-in device. It needs no GPU.

    python benchmarks/device_counts.py

The models have 28 layers and next to no width, since the counts do not depend on the width.
"""

import random
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from etude.algorithms.objectives import OBJECTIVES
from etude.engines import make_engine
from etude.engines.sampler import choose
from etude.learner.learner import Learner
from etude.learner.lm_head import token_logprobs
from etude.learner.optimizer import Optimizer
from etude.learner.schedule import Schedule
from etude.learner.scoring import Scorer
from etude.learner.steering import SteeredRate
from etude.models.adapters import add_lora
from etude.models.footprint import count_weights, footprint
from etude.models.memory import CHUNK_LOGITS, GIB, Workload, plan
from etude.models.policy import Policy
from etude.runs.tables import text_table
from etude.types import Rollout, Sample, Sampling

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from stand_in import H100, T4, pretending, tensors_in

NARROW = {"vocab_size": 512, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "pad_token_id": 0}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0}
HYBRID = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
MODELS = {"Qwen2": "qwen2", "Gemma 3": "gemma3_text", "Phi-3": "phi3", "Qwen3.5": "qwen3_5_text"}
QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128}
QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
ROWS, VOCABULARY = 512, 151_936


def engine_of(kind: str, layers: int = 28):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **NARROW, num_hidden_layers=layers, **HYBRID if "3_5" in kind else {})
    model = add_lora(AutoModelForCausalLM.from_config(config), 2, None, [], seed=0)
    policy = Policy(model.to("cuda"), torch.bfloat16, frozenset())
    policy.decode = lambda tokens: "".join(chr(32 + token) for token in tokens)
    return make_engine(policy, 100_000)


def rollouts(count: int, length: int = 4) -> list[Rollout]:
    rng = random.Random(count + length)
    return [Rollout(rng.choices(range(512), k=length), seed) for seed in range(count)]


def per_step(kind: str) -> tuple[float, float]:
    """Calls to torch, of which a graph's replay is one, and syncs, for each of a reply's tokens from 16 to 48."""
    with pretending(*H100) as device:
        engine, totals = engine_of(kind), []
        for tokens in (2, 16, 48):
            device.counts.clear(), device.syncs.clear()
            engine.generate(rollouts(1), Sampling(tokens))
            totals.append((device.counts["calls"], device.syncs.total()))
    return tuple((long - short) / 32 for short, long in zip(*totals[1:], strict=True))


def captured_again() -> int:
    """The graphs that are captured again in four steps of five turns, with the cache freed for each update."""
    with pretending(*H100) as device:
        engine = engine_of("qwen2", layers=1)
        for step in range(4):
            for turn in range(5):
                engine.generate(rollouts(4, 10 + 40 * turn), Sampling(2))
            engine.release()
            engine.sync(step)
    return sum(count for fault, count in device.faults.items() if "captured again" in fault)


def python_calls(stop: tuple[str, ...]) -> float:
    """The calls that Etude's own code makes for each token of each further row, in replies of 256 tokens."""
    calls = []

    def count(frame, event, _):
        calls[-1] += (
            event.endswith("call")
            and "/etude/" in frame.f_code.co_filename
            and "/tests/" not in frame.f_code.co_filename
        )

    with pretending(*T4):
        engine = engine_of("qwen2", layers=1)
        for rows in (33, 33, 64):
            calls.append(0)
            sys.setprofile(count)
            engine.generate(rollouts(rows), Sampling(256, stop=stop))
            sys.setprofile(None)
    return (calls[2] - calls[1]) / (31 * 256)


class Traffic(TorchDispatchMode):
    """The bytes that operations read and write, each once."""

    total, sorts = 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not func.is_view and name != "_unsafe_view":
            touched = tensors_in(result if name in ("gather", "searchsorted") else (args, result))
            touched = tensors_in(args[1:]) if name in ("scatter_", "index_add_") else touched
            self.total += sum(min(t.numel() * t.itemsize, t.untyped_storage().nbytes()) for t in touched)
            self.sorts |= name == "sort"
        return result


def sampler_bytes(sampling: Sampling) -> str:
    logits, draws = torch.empty(ROWS, VOCABULARY, dtype=torch.bfloat16, device="meta"), torch.empty(ROWS, device="meta")
    with Traffic() as traffic:
        choose(logits, draws, sampling)
    return f"{traffic.total / 1e9:.2f}" + ", and a sort" * traffic.sorts


def output_layer_bytes(trained: bool, entropies: bool) -> float:
    """The bytes moved for each logit, forward and backward, for 15,000 trained tokens at Qwen2.5-1.5B's width."""
    places, options = np.arange(15_000), {"device": "meta", "dtype": torch.bfloat16}
    layer = torch.nn.Linear(1536, VOCABULARY, bias=False, **options).requires_grad_(trained)
    hidden = torch.empty(len(places), 1536, **options, requires_grad=True)
    with patch.dict(CHUNK_LOGITS, {False: CHUNK_LOGITS[True]}), Traffic() as traffic:
        token_logprobs(hidden, layer, places, places, 1.0, entropies=entropies).sum().backward()
    return traffic.total / (len(places) * VOCABULARY)


def update_syncs() -> int:
    """The syncs with the host in an update of all weights at the steered rate."""
    samples = [Sample([1, token], [False, True], 1.0, [-1.0]) for token in (2, 3)]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **NARROW, num_hidden_layers=28))
    with pretending(*H100) as device:
        policy = Policy(model.to("cuda"), torch.bfloat16, frozenset())
        parts = OBJECTIVES["dapo"](), Scorer(policy, 1.0, 1000), Optimizer(policy), Schedule(1.0, 2), 1
        learner = Learner(policy, *parts, steering=SteeredRate())
        for _ in range(2):
            device.syncs.clear()
            learner.update(samples)
    return device.syncs.total()


def cache_tokens(gib: float, lora_rank: int) -> int:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **QWEN3_1_7B))
    workload = Workload(
        count_weights(model, lora_rank), footprint(model), int(gib * GIB), True, 2, 64, 8, 200, 4096, has_flash=True
    )
    return plan(workload).cache_tokens


def main() -> None:
    torch.set_num_threads(1)
    counts: dict[str, object] = {}
    for name, kind in MODELS.items():
        calls, syncs = per_step(kind)
        counts[f"Calls to torch, and syncs, a step: {name} with LoRA"] = f"{calls:,.0f}; {syncs:.2f}"
    counts["Graphs captured again"] = captured_again()
    counts["Python calls a row and token"] = f"{python_calls(()):.1f}"
    counts["The same, with a stop string"] = f"{python_calls(('</answer>',)):.1f}"
    counts["GB moved to choose 512 tokens"] = sampler_bytes(Sampling(1))
    counts["The same, with top_p"] = sampler_bytes(Sampling(1, top_p=0.95))
    counts["Tokens in the cache: Qwen3-1.7B, all weights, 80 GB"] = f"{cache_tokens(78.7, 0):,}"
    counts["The same, with LoRA, 24 GB"] = f"{cache_tokens(23.2, 16):,}"
    counts["Syncs in an update"] = update_syncs()
    for name, trained in (("trained", True), ("frozen", False)):
        moved = (f"{output_layer_bytes(trained, entropies):.0f}" for entropies in (False, True))
        counts[f"Bytes a logit in a {name} output layer; with the entropy"] = "; ".join(moved)
    print(text_table([{"Count": name, "Value": str(value)} for name, value in counts.items()]))


if __name__ == "__main__":
    main()
