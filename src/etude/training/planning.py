"""A run's settings as a job for the memory plan, and the advice for one that does not fit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from etude.config import Config
from etude.engines.compiled import can_compile
from etude.errors import EtudeError
from etude.models import quantization
from etude.models.adapters import check_targets
from etude.models.fit import plainly_unsupported
from etude.models.footprint import count_weights, footprint
from etude.models.hardware import has_flash, host_memory
from etude.models.memory import GIB, Job, could_fit, plan
from etude.models.policy import Policy
from etude.models.source import ModelSource
from etude.types import Problem
from etude.utils.console import note

ADVISED_RANK = 16
NF4_BYTES = 0.52


def measure_prompts(source: ModelSource, problems: Sequence[Problem]) -> None:
    """Note the tokens of the prompt with the most characters. An environment's is not known until it runs."""
    if known := [problem for problem in problems if problem.has_prompt]:
        source.prompt_tokens = len(source.prompter.encode(max(known, key=lambda problem: len(problem.text))))


def job_of(config: Config, source: ModelSource, model: Any, lora_rank: int = 0, trains: bool = True) -> Job:
    """The memory plan's job for a loaded model or a skeleton. `lora_rank` is that of an adapter yet to be added."""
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
        turns,
        is_general=bool(plainly_unsupported(model)),
        is_compiled=not (config.engine.is_vllm or optim.shards or optim.quantize)
        and can_compile(model, source.device, source.dtype),
        reuses=optim.epochs * optim.minibatches == 1 and not config.engine.depth,
        has_flash=has_flash(source.device, source.dtype),
        quantized_bytes=quantization.stored_bytes(model.config) or (NF4_BYTES if optim.quantize else None),
        has_reference=bool(config.objective.kl),
        adam_bits=8 if "8bit" in optim.use else 32,
        pages_adam="paged" in optim.use,
        policies=source.policies,
        shards=size if optim.shards else 1,
        samples_here=not config.engine.is_vllm,
        server_share=config.engine.memory if config.engine.is_vllm and not config.engine.url else None,
        trains=trains,
        cache_tokens=rollout.batch_tokens,
        micro_batch_tokens=optim.micro_batch_tokens,
        recomputes=None if optim.gradient_checkpointing == "auto" else optim.gradient_checkpointing,
    )


def loaded_jobs(config: Config, loaded: Mapping[ModelSource, Policy]) -> dict[ModelSource, Job]:
    """Each source's job, given a policy that has been loaded from it."""
    return _sharing_a_device({source: _loaded_job(config, source, policy) for source, policy in loaded.items()})


def _loaded_job(config: Config, source: ModelSource, policy: Policy) -> Job:
    # A sharded model's own weights are no longer whole.
    counted = source.skeleton() if policy.is_sharded else None
    job = job_of(config, source, counted or policy.network, source.pending_rank if counted else 0, bool(policy.masters))
    return replace(job, is_general=bool(policy.why_unsupported))


def jobs_of(
    config: Config, sources: Sequence[ModelSource], card: float | None = None
) -> list[tuple[ModelSource, Any, Job]]:
    """Each source that has a skeleton, with that skeleton and its job."""
    models, jobs = {}, {}
    for source in sources:
        source.check_trainable()
        if (model := source.skeleton()) is not None:
            check_targets(model, config.optim.lora_targets if source.pending_rank else [])
            job = job_of(config, source, model, source.pending_rank)
            models[source], jobs[source] = model, _on_card(job, source, config, card) if card else job
    return [(source, models[source], job) for source, job in _sharing_a_device(jobs).items()]


def _sharing_a_device(jobs: dict[ModelSource, Job]) -> dict[ModelSource, Job]:
    """Take from each job the memory that the other models always hold. They take turns to use the rest."""
    if len(jobs) < 2:
        return jobs
    held = {source: sum(plan(job).always.values()) for source, job in jobs.items()}
    total = sum(held.values())
    return {source: replace(job, beside={"other roles' models": total - held[source]}) for source, job in jobs.items()}


def _on_card(job: Job, source: ModelSource, config: Config, gigabytes: float) -> Job:
    """The job on a GPU that is sold as having so many GB. Its driver takes about half a GiB."""
    dtype = torch.float16 if config.optim.dtype == "auto" else source.dtype
    capacity = int(min(gigabytes * 1e9 - GIB / 2, (config.optim.memory_gib or math.inf) * GIB))
    return replace(job, capacity=capacity, is_gpu=True, itemsize=dtype.itemsize, has_flash=False, is_compiled=False)


def advice(job: Job, source: ModelSource, model: Any) -> str:
    """A sentence that names the smallest change with which the job would fit."""
    for change, changed in _changes(job, source, model):
        if (planned := plan(changed)).fits:
            return f"It would fit, in {planned.peak / GIB:.1f} GiB, with {change}."
    return "No setting makes it fit. Take a smaller model, or shard it over several GPUs with optim.parallel=fsdp."


def _changes(job: Job, source: ModelSource, model: Any) -> Iterator[tuple[str, Job]]:
    """Changes of settings that save memory, each added to those before. Any that alter the training come last."""
    made = []
    if job.micro_batch_tokens or job.cache_tokens or job.recomputes is False:
        job = replace(job, micro_batch_tokens=None, cache_tokens=None, recomputes=None)
        made.append("optim.micro_batch_tokens, optim.gradient_checkpointing and rollout.batch_tokens left unset")
        yield made[0], job
    if job.server_share is not None and sum(plan(job).sampling.values()) > job.capacity / 2:
        made.append("engine=local")
        yield " and ".join(made), (job := replace(job, server_share=None, samples_here=True))
    if job.is_gpu and job.itemsize == 4:
        made.append("optim.dtype=auto")
        yield " and ".join(made), (job := replace(job, itemsize=2))
    if not source.will_have_adapter:
        made.append(f"optim.lora_rank={ADVISED_RANK}")
        yield " and ".join(made), (job := replace(job, weights=count_weights(model, ADVISED_RANK)))
    if not job.quantized_bytes and job.shards == 1:
        made.append("optim.quantize=nf4" + " on the checkpoint that it was made from" * bool(source.quantized_by))
        yield " and ".join(made), (job := replace(job, quantized_bytes=NF4_BYTES))
    while (tokens := job.reply_tokens // job.turns // 2) >= 64:
        job = replace(job, reply_tokens=tokens * job.turns)
        yield " and ".join([*made, f"rollout.max_tokens={tokens}"]), job


def check_memory(config: Config, jobs: Sequence[tuple[ModelSource, Any, Job]]) -> None:
    """Refuse a run that cannot fit, before any weights load. One that may, if its replies stay short, is warned."""
    for source, model, job in jobs:
        if (planned := plan(job)).fits:
            continue
        message = (
            f"Training {source.name} needs up to {planned.peak / GIB:.1f} GiB, and {job.capacity / GIB:.1f} GiB is "
            f"free on {source.device}. {advice(job, source, model)} `etude plan` shows the parts, and "
            "optim.memory_gib corrects what is free."
        )
        # A system can take back, or swap out, what other programs hold.
        may_grow = not (job.is_gpu or config.optim.memory_gib)
        if not could_fit(replace(job, capacity=host_memory()) if may_grow else job):
            raise EtudeError(message)
        note(f"{message} The run goes on, since it may need less, or find more.")
