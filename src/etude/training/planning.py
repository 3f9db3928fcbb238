"""A run's settings as a job for the memory plan, and the advice for one that does not fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from etude.config import Config
from etude.console import note
from etude.errors import EtudeError
from etude.models import quantization
from etude.models.fit import plainly_unsupported
from etude.models.footprint import count_weights, footprint
from etude.models.hardware import has_flash
from etude.models.memory import GIB, Job, could_fit, plan
from etude.models.source import ModelSource
from etude.types import Problem

ADVISED_RANK = 16
NF4_BYTES = 0.52


def measure_prompts(source: ModelSource, problems: Sequence[Problem]) -> None:
    """Note the tokens of the prompt with the most characters. An environment's is not known until it runs."""
    if known := [problem for problem in problems if problem.has_prompt]:
        source.prompt_tokens = len(source.prompter.encode(max(known, key=lambda problem: len(problem.text))))


def job_of(config: Config, source: ModelSource, model: Any, lora_rank: int = 0, trains: bool = True) -> Job:
    """`model` is loaded, or is the source's skeleton. With `lora_rank`, it is yet to be given its adapter."""
    rollout, optim, size = config.rollout, config.optim, source.processes.size
    turns = config.environment.turns if config.environment.use else 1
    room = (source.context or 1 << 30) - source.prompt_tokens
    return Job(
        count_weights(model, lora_rank, optim.lora_targets),
        footprint(model),
        source.capacity,
        source.device.type != "cpu",
        source.dtype.itemsize,
        -(-rollout.problems // size),
        rollout.group,
        source.prompt_tokens,
        max(1, min(turns * rollout.max_tokens, room)),
        is_general=bool(plainly_unsupported(model)),
        has_flash=has_flash(source.device, source.dtype),
        quantized_bytes=quantization.stored_bytes(model.config) or (NF4_BYTES if optim.quantize else None),
        has_reference=bool(config.objective.kl),
        policies=source.policies,
        shards=size if optim.shards else 1,
        samples_here=not config.engine.is_vllm,
        trains=trains,
        cache_tokens=rollout.batch_tokens,
        micro_batch_tokens=optim.micro_batch_tokens,
        recomputes=None if optim.gradient_checkpointing == "auto" else optim.gradient_checkpointing,
    )


def on_card(job: Job, source: ModelSource, config: Config, gigabytes: float) -> Job:
    """The job on a GPU that is sold as having so many GB. Its driver takes about half a GiB."""
    dtype = torch.float16 if config.optim.dtype == "auto" else source.dtype
    return replace(job, capacity=int(gigabytes * 1e9 - GIB / 2), is_gpu=True, itemsize=dtype.itemsize, has_flash=False)


def advice(job: Job, source: ModelSource, model: Any) -> str:
    """The smallest change with which it would fit."""
    for change, changed in _changes(job, source, model):
        if (planned := plan(changed)).fits:
            return f"It would fit, in {planned.peak / GIB:.1f} GiB, with {change}."
    return "No setting makes it fit. Take a smaller model, or shard it over several GPUs with optim.parallel=fsdp."


def _changes(job: Job, source: ModelSource, model: Any) -> Iterator[tuple[str, Job]]:
    """Those that leave the training as it is come first, and each keeps those before it."""
    made = []
    if job.micro_batch_tokens or job.cache_tokens or job.recomputes is False:
        job = replace(job, micro_batch_tokens=None, cache_tokens=None, recomputes=None)
        made.append("optim.micro_batch_tokens, optim.gradient_checkpointing and rollout.batch_tokens left unset")
        yield made[0], job
    if job.is_gpu and job.itemsize == 4:
        made.append("optim.dtype=auto")
        yield " and ".join(made), (job := replace(job, itemsize=2))
    if not source.will_have_adapter:
        made.append(f"optim.lora_rank={ADVISED_RANK}")
        yield " and ".join(made), (job := replace(job, weights=count_weights(model, ADVISED_RANK)))
    if not (job.quantized_bytes or quantization.stored_method(model.config)) and job.shards == 1:
        made.append("optim.quantize=nf4")
        yield " and ".join(made), (job := replace(job, quantized_bytes=NF4_BYTES))
    while job.reply_tokens >= 128:
        job = replace(job, reply_tokens=job.reply_tokens // 2)
        yield " and ".join([*made, f"replies of at most {job.reply_tokens} tokens (rollout.max_tokens)"]), job


def check_memory(config: Config, source: ModelSource) -> None:
    """Before any weights load. A run that may fit, if its replies stay short, is only warned."""
    if (model := source.skeleton()) is None:
        return
    job = job_of(config, source, model, source.pending_rank)
    if (planned := plan(job)).fits:
        return
    message = (
        f"Training {source.name} needs up to {planned.peak / GIB:.1f} GiB, and {job.capacity / GIB:.1f} GiB is free on "
        f"{source.device}. {advice(job, source, model)} `etude plan` shows the parts, and optim.memory_gib corrects "
        "what is free."
    )
    if not could_fit(job):
        raise EtudeError(message)
    note(message)
