"""`etude plan`: a run's memory by part, without loading weights."""

from contextlib import closing
from dataclasses import asdict

from etude.config import Settings
from etude.errors import EtudeError
from etude.jobs.inputs import read_inputs
from etude.jobs.preflight import model_sources
from etude.runs.tables import text_table
from etude.types import Row

GIB = 1 << 30
PHASES = {"always": "Always", "sampling": "While sampling", "update": "In the update"}


def plan_job(settings: Settings, card: float | None = None) -> Row:
    """For the first policy's model. Sizes are in bytes."""
    inputs = read_inputs(settings)
    config, problems = inputs.config, inputs.problems("data.train", "train")

    from etude.models.memory import plan
    from etude.training.planning import advice, job_of, measure_prompts, on_card

    with closing(inputs.world) as world:
        source = next(iter(model_sources(inputs).values()))
        measure_prompts(source, world.openings(problems) if problems else [])
    source.check_trainable()
    source.prompt_tokens = min(source.prompt_tokens, config.data.max_prompt_tokens or source.prompt_tokens)
    if (model := source.skeleton()) is None:
        raise EtudeError(f"'{source.name}' cannot be built without its weights, so its memory cannot be planned.")
    job = job_of(config, source, model, source.pending_rank)
    job = on_card(job, source, config, card) if card else job
    planned = plan(job)
    return asdict(planned) | {
        "model": source.name,
        "device": f"a card of {card:g} GB" if card else str(source.device),
        "bits": 8 * job.itemsize,
        "prompt_tokens": job.prompt_tokens,
        "reply_tokens": job.reply_tokens,
        "peak": planned.peak,
        "heap_limit": planned.heap_limit if planned.keeps_freed and not job.is_gpu else None,
        "fits": planned.fits,
        "advice": None if planned.fits else advice(job, source, model),
    }


def plan_text(plan: Row) -> str:
    rows = [
        {"When": when, "Part": part, "GiB": f"{size / GIB:.2f}"}
        for phase, when in PHASES.items()
        for part, size in plan[phase].items()
        if size
    ]
    spare = plan["heap_limit"] and (
        f" With so much room, it keeps freed memory for speed, up to {plan['heap_limit'] / GIB:.1f} GiB in all. "
        "A lower optim.memory_gib stops that."
    )
    return "\n".join(
        [
            f"{plan['model']} on {plan['device']}, in {plan['bits']} bits, with prompts of {plan['prompt_tokens']} "
            f"tokens and replies of {plan['reply_tokens']}.",
            text_table(rows),
            f"A micro-batch has {plan['micro_batch_tokens']:,} tokens, {'with' if plan['recomputes'] else 'without'} "
            f"gradient checkpointing, and the cache may hold {plan['cache_tokens']:,}.",
            f"The peak is {plan['peak'] / GIB:.1f} GiB of {plan['capacity'] / GIB:.1f}. "
            + (f"It fits.{spare or ''}" if plan["fits"] else f"It does not fit. {plan['advice']}"),
        ]
    )
