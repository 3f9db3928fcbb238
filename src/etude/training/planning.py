"""A run's settings as a workload for the memory plan, and the advice for one that does not fit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from etude.config import Config
from etude.engines.compiled.stack import can_compile
from etude.errors import EtudeError
from etude.models import quantization
from etude.models.adapters import check_targets
from etude.models.compatibility import plainly_unsupported
from etude.models.footprint import ImageSizes, count_weights, feature_values, footprint, tower_values
from etude.models.hardware import has_flash, host_memory
from etude.models.memory import GIB, Workload, could_fit, plan
from etude.models.policy import Policy
from etude.models.source import ModelSource
from etude.types import Problem
from etude.utils.console import note

ADVISED_RANK = 16
NF4_BYTES = 0.52
CHARS_A_TOKEN = 4


def measure_prompts(source: ModelSource, problems: Sequence[Problem]) -> None:
    """Note the tokens of the longest prompt, and the images' sizes. An environment's are not known until it runs."""
    if not (known := [problem for problem in problems if problem.has_prompt]):
        return
    tokens = {}
    if (processor := source.processor) and (images := {image for problem in known for image in problem.images}):
        tokens = {image: processor.most_tokens(image) for image in images}
        largest = processor.inputs([max(images, key=lambda image: (tokens[image], image.digest))])
        source.image_sizes = ImageSizes(sum(tokens.values()), largest["pixel_values"].numel())

    def length(problem: Problem) -> int:
        return len(problem.text) + (CHARS_A_TOKEN * sum(tokens[image] for image in problem.images) if tokens else 0)

    source.prompt_tokens = len(source.prompter.encode(max(known, key=length)))


def workload_of(config: Config, source: ModelSource, model: Any, lora_rank: int = 0, trains: bool = True) -> Workload:
    """The workload of a loaded model or a skeleton. `lora_rank` is that of an adapter yet to be added."""
    rollout, optim, size = config.rollout, config.optim, source.processes.size
    turns = config.environment.turns if config.environment.use else 1
    room = (source.context or 1 << 30) - source.prompt_tokens
    images, itemsize = source.image_sizes, source.dtype.itemsize
    trains_tower = bool(source.processor) and not optim.freeze_vision
    return Workload(
        count_weights(model, lora_rank, optim.lora_targets, trains_tower),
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
        averages=config.may_average,
        adam_bits=8 if "8bit" in optim.use else 32,
        pages_adam="paged" in optim.use,
        policies=source.policies,
        shards=size if optim.shards else 1,
        samples_here=not config.engine.is_vllm,
        server_share=config.engine.memory if config.engine.is_vllm and not config.engine.url else None,
        image_cache=int(min(optim.image_cache_gib * GIB, itemsize * feature_values(model, images))),
        tower_sampling=itemsize * tower_values(model, images, False),
        tower_update=itemsize * tower_values(model, images, trains_tower),
        trains=trains,
        cache_tokens=rollout.batch_tokens,
        micro_batch_tokens=optim.micro_batch_tokens,
        recomputes=None if optim.gradient_checkpointing == "auto" else optim.gradient_checkpointing,
    )


def loaded_workloads(config: Config, loaded: Mapping[ModelSource, Policy]) -> dict[ModelSource, Workload]:
    """Each source's workload, given a policy that has been loaded from it."""
    return _sharing_a_device({source: _loaded_workload(config, source, policy) for source, policy in loaded.items()})


def _loaded_workload(config: Config, source: ModelSource, policy: Policy) -> Workload:
    # A sharded model's own weights are no longer whole.
    counted = source.skeleton() if policy.is_sharded else None
    workload = workload_of(
        config, source, counted or policy.network, source.pending_rank if counted else 0, bool(policy.masters)
    )
    return replace(workload, is_general=bool(policy.why_unsupported))


def workloads_of(
    config: Config, sources: Sequence[ModelSource], card: float | None = None
) -> list[tuple[ModelSource, Any, Workload]]:
    """Each source that has a skeleton, with that skeleton and its workload."""
    models, workloads = {}, {}
    for source in sources:
        source.check_trainable()
        if (model := source.skeleton()) is not None:
            check_targets(model, config.optim.lora_targets if source.pending_rank else [])
            workload = workload_of(config, source, model, source.pending_rank)
            models[source], workloads[source] = model, _on_card(workload, source, config, card) if card else workload
    return [(source, models[source], workload) for source, workload in _sharing_a_device(workloads).items()]


def _sharing_a_device(workloads: dict[ModelSource, Workload]) -> dict[ModelSource, Workload]:
    """Take from each workload the memory that the other models always hold. They take turns to use the rest."""
    if len(workloads) < 2:
        return workloads
    held = {source: sum(plan(workload).always.values()) for source, workload in workloads.items()}
    total = sum(held.values())
    return {
        source: replace(workload, beside={"other roles' models": total - held[source]})
        for source, workload in workloads.items()
    }


def _on_card(workload: Workload, source: ModelSource, config: Config, gigabytes: float) -> Workload:
    """The workload on a GPU that is sold as having so many GB. Its driver takes about half a GiB."""
    dtype = torch.float16 if config.optim.dtype == "auto" else source.dtype
    capacity = int(min(gigabytes * 1e9 - GIB / 2, (config.optim.memory_gib or math.inf) * GIB))
    return replace(
        workload, capacity=capacity, is_gpu=True, itemsize=dtype.itemsize, has_flash=False, is_compiled=False
    )


def advice(workload: Workload, source: ModelSource, model: Any) -> str:
    """A sentence that names the smallest change with which the workload would fit."""
    for change, changed in _changes(workload, source, model):
        if (planned := plan(changed)).fits:
            return f"It would fit, in {planned.peak / GIB:.1f} GiB, with {change}."
    return "No setting makes it fit. Take a smaller model, or shard it over several GPUs with optim.parallel=fsdp."


def _changes(workload: Workload, source: ModelSource, model: Any) -> Iterator[tuple[str, Workload]]:
    """Changes of settings that save memory, each added to those before. Any that alter the training come last."""
    made = []
    if workload.micro_batch_tokens or workload.cache_tokens or workload.recomputes is False:
        workload = replace(workload, micro_batch_tokens=None, cache_tokens=None, recomputes=None)
        made.append("optim.micro_batch_tokens, optim.gradient_checkpointing and rollout.batch_tokens left unset")
        yield made[0], workload
    if workload.server_share is not None and sum(plan(workload).sampling.values()) > workload.capacity / 2:
        made.append("engine=local")
        yield " and ".join(made), (workload := replace(workload, server_share=None, samples_here=True))
    if workload.is_gpu and workload.itemsize == 4:
        made.append("optim.dtype=auto")
        yield " and ".join(made), (workload := replace(workload, itemsize=2))
    if not source.will_have_adapter:
        made.append(f"optim.lora_rank={ADVISED_RANK}")
        yield " and ".join(made), (workload := replace(workload, weights=count_weights(model, ADVISED_RANK)))
    if not workload.quantized_bytes and workload.shards == 1:
        made.append("optim.quantize=nf4" + " on the checkpoint that it was made from" * bool(source.quantized_by))
        yield " and ".join(made), (workload := replace(workload, quantized_bytes=NF4_BYTES))
    while (tokens := workload.reply_tokens // workload.turns // 2) >= 64:
        workload = replace(workload, reply_tokens=tokens * workload.turns)
        yield " and ".join([*made, f"rollout.max_tokens={tokens}"]), workload


def check_memory(config: Config, workloads: Sequence[tuple[ModelSource, Any, Workload]]) -> None:
    """Refuse a run that cannot fit, before any weights load. One that may, if its replies stay short, is warned."""
    for source, model, workload in workloads:
        if (planned := plan(workload)).fits:
            continue
        message = (
            f"Training {source.name} needs up to {planned.peak / GIB:.1f} GiB, and {workload.capacity / GIB:.1f} GiB "
            f"is free on {source.device}. {advice(workload, source, model)} `etude plan` shows the parts, and "
            "optim.memory_gib corrects what is free."
        )
        # A system can take back, or swap out, what other programs hold.
        may_grow = not (workload.is_gpu or config.optim.memory_gib)
        if not could_fit(replace(workload, capacity=host_memory()) if may_grow else workload):
            raise EtudeError(message)
        note(f"{message} The run goes on, since it may need less, or find more.")
