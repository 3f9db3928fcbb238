"""A whole step on a GPU, Etude against TRL's GRPOTrainer, at users' sizes and with replies of uneven length.

The model is random, and is made to end a reply at each token with the same chance, so no side knows a length ahead.
Memory is what the whole card holds, as another process sees it.
"""

import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import shapes
import torch
from measuring.timing import unsaved
from scipy.optimize import brentq
from step_speed import peak_gib
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import GROUP, LEARNING_RATE, Workload, reward

import etude

GIB = 2**30
IS_GPU = shapes.DEVICE == "cuda"
# Uncut, replies would average this share of the limit. So a fifth reach it, and they average half of it.
MEAN_SHARE = 0.6
# Etude's steps. The first warms up. TRL does the same work whatever the rewards, so it takes only the first two.
KINDS = ("warm-up", "informative", "half_flat")
# By TRL's sampler: the speed to reach on each kind of step.
TARGETS = {"vllm": {"half_flat": 2.0, "informative": 1.4}, "generate": {"informative": 4.0}}
# Without vLLM, TRL warms up on short replies, since a whole step takes it minutes.
WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Race:
    shape: str = "Qwen2.5-1.5B"
    problems: int = 64
    limit: int = 1024
    prompt: int = 128
    lora_rank: int = 0
    card_gigabytes: float = math.inf
    vllm_share: float = 0.3
    """Of the card. vLLM sleeps during the update."""
    trl_choices: tuple[tuple[int, bool], ...] = ((8, False), (16, True), (2, True))
    """TRL's micro-batch, and whether it recomputes blocks. They are tried in order, until one fits."""


FULL = Race()
LONG = Race(
    problems=8, limit=4096, lora_rank=16, card_gigabytes=24, vllm_share=0.6, trl_choices=((1, False), (2, True))
)
HYBRID = Race("Qwen3.5-0.8B", problems=8, limit=256)


@torch.no_grad()
def save_model(race: Race, folder: str) -> None:
    """A checkpoint whose end token lies along the mean hidden state, as far out as gives it the wanted chance."""
    shapes.save_checkpoint(race.shape, folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(shapes.DEVICE)
    table, end = model.get_output_embeddings().weight, model.config.eos_token_id
    # The last block then adds much the same large vector to every hidden state, so that the chance hardly varies.
    mlp = model.model.layers[-1].mlp
    mlp.up_proj.weight.copy_(mlp.gate_proj.weight)
    mlp.down_proj.weight.copy_(5 * mlp.down_proj.weight[:, :1])
    tokens = torch.randint(2, len(table), (2, race.prompt + min(race.limit, 512)), device=shapes.DEVICE)
    hidden = model.model(input_ids=tokens, use_cache=False)[0][:, race.prompt :].flatten(0, 1)
    table[end] = 0
    others, mean = (hidden @ table.T).float().logsumexp(1), hidden.float().mean(0)
    along = hidden.float() @ (direction := mean / mean.square().sum())
    chance = 1 / (MEAN_SHARE * race.limit)
    table[end] = direction * brentq(lambda logit: (logit * along - others).sigmoid().mean().item() - chance, -20, 60)
    model.save_pretrained(folder)


def rows_of(race: Race, steps: int) -> list[dict]:
    rows = enumerate(shapes.random_rows(race.shape, steps * race.problems, race.prompt))
    return [row | {"flat": KINDS[index // race.problems] == "half_flat" and index % 2 == 1} for index, row in rows]


class InOrder(etude.Curriculum):
    def setup(self, run):
        self._problems = iter(run.problems)

    def draw(self, count):
        return [next(self._problems) for _ in range(count)]


def etude_steps(race: Race, folder: str, file: Path) -> None:
    """Adds a line to the file after each step, so that a run that is cut short still tells something."""
    marks = [(time.perf_counter(), 0)]

    def record(row: dict) -> None:
        torch.get_device_module(shapes.DEVICE).synchronize()
        marks.append((time.perf_counter(), row["tokens"]))
        seconds, tokens = (now - before for before, now in zip(*marks[-2:], strict=True))
        kept = {name: row.get(name) for name in ("sample_seconds", "update_seconds", "sampler_gap", "truncated")}
        kind = KINDS[row["step"] - 1]
        assert row["informative"] == (0.5 if kind == "half_flat" else 1)
        with file.open("a") as lines:
            print(json.dumps({"kind": kind, "seconds": seconds, "tokens": tokens} | kept), file=lines)

    # Neither side saves.
    with (
        unsaved(),
        patch("etude.training.storage.check_storage"),
        tempfile.TemporaryDirectory() as out,
    ):
        etude.train(
            model=folder,
            data=rows_of(race, len(KINDS)),
            reward=reward,
            curriculum=InOrder,
            objective="dapo",  # TRL's default.
            rollout={"problems": race.problems, "group": GROUP, "max_tokens": race.limit},
            optim={"lr": LEARNING_RATE, "lora_rank": race.lora_rank},
            safeguards={"recover": False},
            callbacks=[record],
            steps=len(KINDS),
            out=out,
        )


def trl_step(race: Race, folder: str, settings: dict) -> dict:
    import trl_side
    from trl import GRPOTrainer

    lengths, sampling, has_bf16 = [], [], IS_GPU and torch.cuda.is_bf16_supported(including_emulation=False)

    def counting(completion_ids, **columns):
        lengths.append(sum(map(len, completion_ids)))
        return reward(**columns)

    def timed(trainer, prompts, generate=GRPOTrainer._generate):
        if not trainer.use_vllm:
            trainer.generation_config.max_new_tokens = race.limit if sampling else min(race.limit, WARM_UP_TOKENS)
        started, replies = time.perf_counter(), generate(trainer, prompts)
        sampling.append(time.perf_counter() - started)
        return replies

    # TRL is at its fastest with weights in bf16 alone, and without cuDNN's attention, which prepares for each length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    dtype = "bfloat16" if has_bf16 else "float32"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    workload = Workload(race.shape, lora_rank=race.lora_rank, new_tokens=race.limit)
    given = model, AutoTokenizer.from_pretrained(folder), workload, rows_of(race, 2), race.problems, 2, dtype
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(trl_side, "reward", counting),
        patch.object(GRPOTrainer, "_generate", timed),
    ):
        seconds = trl_side.run(*given, out, settings | {"generation_kwargs": None})["seconds"]
    return {"seconds": seconds[-1], "sample_seconds": sampling[-1], "tokens": lengths[-1]}


def with_peak(function, *arguments) -> tuple:
    return function(*arguments), peak_gib()


def watched(gib: float, function, *arguments) -> tuple:
    """Its result and peak GiB, from a process of its own on a card that has only `gib` free."""
    if not IS_GPU:
        return shapes.apart(with_peak, function, *arguments)
    torch.cuda.empty_cache()
    # Unlike torch's own cap, ballast also binds vLLM's allocator.
    spare = int(max(0, torch.cuda.mem_get_info()[0] - gib * GIB))
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    before = least = torch.cuda.mem_get_info()[0]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(shapes.apart, function, *arguments)
        while wait([running], 0.05).not_done:
            least = min(least, torch.cuda.mem_get_info()[0])
    del ballast
    return running.result(), (before - least) / GIB


@contextmanager
def model_folder(race: Race) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        shapes.apart(save_model, race, folder)
        yield folder


def time_etude(race: Race, folder: str, file: Path, gib: float = math.inf) -> dict:
    """Its steps and its peak, within `gib` if that is less than the race's card."""
    skipped = len(file.read_text().splitlines()) if file.exists() else 0
    _, peak = watched(min(gib, race.card_gigabytes * 1e9 / GIB), etude_steps, race, folder, file)
    return {"steps": list(map(json.loads, file.read_text().splitlines()[skipped:])), "gib": peak}


def time_trl(race: Race, folder: str, sampler: str) -> dict:
    """Its step and its peak, with the first of its settings that fits."""
    common = {"use_liger_kernel": IS_GPU and bool(find_spec("liger_kernel"))}
    if sampler == "vllm":
        card = min(1.0, race.card_gigabytes * 1e9 / torch.cuda.mem_get_info()[1])
        common |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True}
        common |= {"vllm_gpu_memory_utilization": race.vllm_share * card}
        common |= {"vllm_max_model_length": race.prompt + race.limit + 1}
    for rows, recomputes in race.trl_choices:
        settings = common | {"per_device_train_batch_size": rows, "gradient_checkpointing": recomputes}
        try:
            step, peak = watched(race.card_gigabytes * 1e9 / GIB, trl_step, race, folder, settings)
        except RuntimeError as error:
            if "out of memory" not in str(error) or (rows, recomputes) == race.trl_choices[-1]:
                raise
        else:
            return step | {"gib": peak, "settings": settings}


def verdict(ours: dict, theirs: dict, sampler: str) -> dict:
    """Speeds are in generated tokens a second, since the sides draw their own replies."""
    speeds = {
        kind: statistics.fmean(step["tokens"] / step["seconds"] for step in ours["steps"] if step["kind"] == kind)
        / (theirs["tokens"] / theirs["seconds"])
        for kind in ("informative", "half_flat")
    }
    missed = [kind for kind, target in TARGETS[sampler].items() if speeds[kind] < target]
    missed += ["memory"] * (sampler == "vllm" and ours["gib"] > theirs["gib"])
    return {"speeds": speeds, "targets": TARGETS[sampler], "missed": missed, "passed": not missed}
