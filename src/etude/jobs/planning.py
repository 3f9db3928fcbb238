"""`etude plan`: a run's memory by part, without loading weights."""

from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

from etude.config import Settings
from etude.errors import EtudeError
from etude.jobs.inputs import read_inputs
from etude.jobs.preflight import model_sources
from etude.runs.tables import text_table
from etude.types import Row

if TYPE_CHECKING:
    from etude.models.memory import Workload
    from etude.models.source import ModelSource

GIB = 1 << 30
PHASES = {"always": "Always", "sampling": "While sampling", "update": "In the update"}


def plan_job(settings: Settings, card: float | None = None) -> Row:
    """The memory plan of the model that needs the most. Sizes are in bytes."""
    inputs = read_inputs(settings | ({"device": "cpu"} if card else {}))
    config, problems = inputs.config, inputs.problems("data.train")

    from etude.models.memory import plan
    from etude.training.planning import advice, measure_prompts, workloads_of
    from etude.training.storage import host_copy, storage_of

    with closing(inputs.world) as world:
        sources, openings = list(dict.fromkeys(model_sources(inputs).values())), world.openings(problems or [])
    for source in sources:
        measure_prompts(source, openings)
        source.prompt_tokens = min(source.prompt_tokens, config.data.max_prompt_tokens or source.prompt_tokens)
    workloads = workloads_of(config, sources, card)
    if unbuilt := [source.name for source in sources if source not in (built for built, *_ in workloads)]:
        raise EtudeError(f"'{unbuilt[0]}' cannot be built without its weights, so its memory cannot be planned.")
    source, model, workload = max(workloads, key=lambda found: (not plan(found[2]).fits, found[2].weights.total))
    planned, storage = plan(workload), storage_of(config, workloads, config.data.eval is not None)
    return asdict(planned) | {
        "model": source.name,
        "device": f"a card of {card:g} GB" if card else str(source.device),
        "bits": 8 * workload.itemsize,
        "prompt_tokens": workload.prompt_tokens,
        "reply_tokens": workload.reply_tokens,
        "turns": workload.turns,
        "cache_tokens": planned.cache_tokens if workload.samples_here else None,
        "notes": _notes(source, workload),
        "peak": planned.peak,
        "heap_limit": planned.heap_limit if planned.keeps_freed and not workload.is_gpu else None,
        "fits": planned.fits,
        "disk": storage.peak,
        "host_copy": host_copy(storage, workloads),
        "advice": None if planned.fits else advice(workload, source, model),
    }


def _notes(source: "ModelSource", workload: "Workload") -> list[str]:
    """Why the weights may take more than their files do, or than is shown."""
    notes = {
        f"Its {source.quantized_by} weights are dequantised.": source.quantized_by and not workload.quantized_bytes,
        "Embeddings and fused experts stay whole.": workload.quantized_bytes
        and workload.weights.linear < workload.weights.total / 2,
        "On a card without bf16, such as a T4, it takes 32 bits: plan that with optim.dtype=float32.": (
            workload.is_gpu and workload.itemsize == 2 and not source.fp16_is_safe
        ),
    }
    return [text for text, holds in notes.items() if holds]


def plan_text(plan: Row) -> str:
    rows = [
        {"When": when, "Part": part, "GiB": f"{size / GIB:.2f}"}
        for phase, when in PHASES.items()
        for part, size in plan[phase].items()
        if size
    ]
    turns = f" in all, over {plan['turns']} turns" if plan["turns"] > 1 else ""
    cache = f", and the cache may hold {plan['cache_tokens']:,} tokens" if plan["cache_tokens"] else ""
    copy = f", and {plan['host_copy'] / GIB:.1f} of the host's memory while it saves" if plan["host_copy"] else ""
    spare = plan["heap_limit"] and (
        f" With so much room, it keeps freed memory for speed, up to {plan['heap_limit'] / GIB:.1f} GiB in all. "
        "A lower optim.memory_gib stops that."
    )
    return "\n".join(
        [
            f"{plan['model']} on {plan['device']}, in {plan['bits']} bits, with prompts of {plan['prompt_tokens']} "
            f"tokens and replies of {plan['reply_tokens']}{turns}.",
            text_table(rows),
            *plan["notes"],
            f"A micro-batch has {plan['micro_batch_tokens']:,} tokens, {'with' if plan['recomputes'] else 'without'} "
            f"gradient checkpointing{cache}.",
            f"The run takes up to {plan['disk'] / GIB:.1f} GiB of the disk{copy}.",
            f"The peak is {plan['peak'] / GIB:.1f} GiB of {plan['capacity'] / GIB:.1f}. "
            + (f"It fits.{spare or ''}" if plan["fits"] else f"It does not fit. {plan['advice']}"),
        ]
    )
