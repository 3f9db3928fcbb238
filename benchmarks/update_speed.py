"""Sampling and the update apart, against plain `transformers`, on a random model of Qwen2.5-1.5B's shape, on a GPU.

`make gpu ARGS=update_against_transformers` runs it. It needs only torch, transformers and peft, and no download.
"""

import os
import random
import statistics
import time
from importlib.util import find_spec
from unittest.mock import patch

import torch
from shapes import DEVICE, random_model

from etude.algorithms.credit import credit
from etude.algorithms.objectives import OBJECTIVES
from etude.engines import make_engine
from etude.learner.learner import Learner
from etude.learner.optimizer import Optimizer
from etude.learner.schedule import Schedule
from etude.learner.scoring import Scorer
from etude.models.footprint import count_weights, footprint
from etude.models.hardware import capacity, choose_dtype, has_flash
from etude.models.memory import Workload, plan
from etude.models.policy import Policy
from etude.types import Group, Rollout, Sampling, rollouts_of

GROUP, REPEATS, TARGET = 8, 3, 2.0
# Mean difference in a token's log-probability that bf16 rounding explains.
TOLERANCE = 0.05


def timed(work) -> float:
    """Median seconds after one call to warm up."""
    seconds = []
    for _ in range(REPEATS + 1):
        started = time.perf_counter()
        work()
        torch.get_device_module(DEVICE).synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def plain_logprobs(model, samples, new_tokens: int):
    tokens = torch.tensor([sample.tokens for sample in samples], device=DEVICE)
    logits = model(input_ids=tokens[:, :-1], logits_to_keep=new_tokens, use_cache=False).logits
    return logits.float().log_softmax(-1).gather(2, tokens[:, -new_tokens:, None])[..., 0]


def measure(shape: str = "Qwen2.5-1.5B", problems: int = 16, prompt: int = 128, new: int = 256) -> dict:
    model = random_model(shape)
    device, dtype = model.device, choose_dtype("auto", model.device, fp16_is_safe=True)
    sizes = capacity(device), DEVICE == "cuda", dtype.itemsize, problems, GROUP, prompt, new
    planned = plan(Workload(count_weights(model), footprint(model), *sizes, has_flash=has_flash(device, dtype)))
    policy = Policy(model, dtype, frozenset())
    engine, optimizer = make_engine(policy, planned.cache_tokens), Optimizer(policy)
    scorer = Scorer(policy, 1, planned.micro_batch_tokens, planned.recomputes)
    learner = Learner(policy, OBJECTIVES["dapo"](), scorer, optimizer, Schedule(1e-7, 1), new)
    rng = random.Random(0)
    prompts = [[rng.randrange(model.config.vocab_size) for _ in range(prompt)] for _ in range(problems)]

    def our_sampling():
        groups = [
            Group(None, [Rollout(tokens, rng.getrandbits(60), reward=i % 2) for i in range(GROUP)])
            for tokens in prompts
        ]
        engine.generate(rollouts_of(groups), Sampling(new))
        return credit(groups, OBJECTIVES["dr-grpo"]())

    def their_sampling():
        tokens = torch.tensor(prompts, device=DEVICE).repeat_interleave(GROUP, 0)
        lengths = {"min_new_tokens": new, "max_new_tokens": new}
        model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=True, top_k=0, **lengths)

    samples = our_sampling()
    first = samples[:GROUP]
    with torch.no_grad():
        plain = plain_logprobs(model, first, new)
    gaps = {
        "sampler": (torch.tensor([sample.logprobs for sample in first], device=DEVICE) - plain).abs().mean().item(),
        "learner": (torch.stack(scorer.each(first)) - plain).abs().mean().item(),
    }

    def their_update():
        # The same optimiser, and micro-batches as large as ours, as far as their logits fit in memory.
        rows = min(32, -(-planned.micro_batch_tokens // new))
        for start in range(0, len(samples), rows):
            batch = samples[start : start + rows]
            advantages = torch.tensor([sample.advantage for sample in batch], device=DEVICE)
            gain = (plain_logprobs(model, batch, new) * advantages[:, None]).sum()
            optimizer.backward(-gain / (len(samples) * new))
        optimizer.step(1e-7)

    parts = {"sampling": (their_sampling, our_sampling), "update": (their_update, lambda: learner.update(samples))}
    result = {"shape": shape, "gaps": gaps}
    for name, sides in parts.items():
        theirs, ours = map(timed, sides)
        engine.release()  # The cache takes the memory that the update needs.
        result[name] = {"transformers_seconds": theirs, "etude_seconds": ours, "speed": theirs / ours}
    if find_spec("liger_kernel"):
        with patch.dict(os.environ, ETUDE_NO_KERNEL="1"):
            result["update"]["etude_seconds_without_liger"] = timed(parts["update"][1])
    return result | {"passed": max(gaps.values()) < TOLERANCE and result["update"]["speed"] >= TARGET}
