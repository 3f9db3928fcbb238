"""Images: a step against TRL's, and what the defaults learn from pictures."""

import os
import random
import statistics
from collections import Counter, defaultdict
from functools import partial
from unittest.mock import patch

import image_steps
import shapes
import torch
from image_steps import Side
from measuring import figures
from measuring.examples import example
from measuring.options import Options, cached
from measuring.results import Table, digest
from measuring.timing import user_seconds
from step_speed import ALLOCATOR

import etude

STEP_TARGET, GAIN_TARGET = 10, 20
PROCESSORS = {"One tile a picture": {"do_image_splitting": False}, "Five tiles, the processor's default": {}}
# TRL's weights' type, attention, and replies in a micro-batch.
TRLS_SETTINGS = [("float32", "sdpa", 4), ("bfloat16", "sdpa", 16), ("bfloat16", "sdpa", 4), ("bfloat16", "eager", 4)]


def against_trl(options: Options) -> Table:
    """A step of 2 problems × 8 replies of 8 tokens with SmolVLM-256M, in processor seconds of one thread.

    Every step has new pictures, and every group teaches. Both sides have the same processor, freeze the tower, and
    compute in bf16 if the CPU has it. TRL's fastest settings are found with one tile. --data holds nlvr_train.parquet.
    It needs the `benchmarks` extra, and takes about 12 minutes.
    """
    dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"

    def measured(side: Side) -> tuple[float, float]:
        rows = image_steps.rows_of(options.data / "nlvr_train.parquet", 2 * (side.steps + 1))
        measure = partial(shapes.apart, image_steps.time_side, side, image_steps.MODEL, rows, dtype)
        with patch.dict(os.environ, ALLOCATOR):
            found = cached(options.out / f"{side.name}-{digest(repr(side))}.json", measure)
        return statistics.median(found["processor_seconds"]), found["gib"]

    def trl(processor_args: dict, weights: str, attention: str, micro_batch: int) -> Side:
        return Side("trl", processor_args, 1, weights, attention, {"per_device_train_batch_size": micro_batch})

    tried = TRLS_SETTINGS[: 1 if options.tiny else None]
    ranked = sorted(tried, key=lambda settings: measured(trl(PROCESSORS["One tile a picture"], *settings)))
    rows, missed = [], []
    for title, processor_args in options.cases(PROCESSORS).items():
        our_seconds, our_gib = measured(Side("etude", processor_args, 1 if options.tiny else 3))
        for settings in ranked if processor_args else ranked[:1]:
            their_seconds, their_gib = measured(trl(processor_args, *settings))
            row = {"Processor": title, "TRL's weights, attention, micro-batch": ", ".join(map(str, settings))}
            row |= {"TRL, s": their_seconds, "Etude, s": our_seconds, "Speed": their_seconds / our_seconds}
            rows.append(row | {"TRL, GiB": their_gib, "Etude, GiB": our_gib})
            if settings == ranked[0]:
                missed += [f"{title}: speed"] * (row["Speed"] < STEP_TARGET) + [f"{title}: memory"] * (
                    our_gib > their_gib
                )
    return Table(rows, missed=missed)


def scenes(options: Options) -> Table:
    """examples/scenes on the defaults, over 3 seeds: accuracy on 150 held-out scenes, before and after.

    The constant answer is each question's commonest one in the held-out set itself. For the last column, the trained
    model is asked the same questions with each scene's picture swapped for another's. The target is a gain of 20
    points. --data holds nlvr_train.parquet and nlvr_test.parquet. A seed takes under 30 minutes of one core.
    """
    runs = [
        cached(options.out / f"seed-{seed}.json", partial(shapes.apart, _one_seed, options, seed))
        for seed in options.seeds([0, 1, 2])
    ]
    sets = _task(options)["data.eval"]
    rows = []
    for kind, held_out in (sets | {"all": [row for rows in sets.values() for row in rows]}).items():
        before, after, shuffled = (
            figures.mean([run[when][kind] for run in runs]) for when in ("before", "after", "shuffled")
        )
        row = {"Questions": f"{kind.capitalize()} ({len(held_out)})", "Constant answer": _constant(held_out)}
        row |= {"Untrained": before["mean"], "Trained": after, "Gain": figures.difference(after, before)}
        rows.append(row | {"Pictures shuffled": shuffled})
    rows[-1]["Minutes"] = statistics.fmean(run["seconds"] for run in runs) / 60
    return Table(rows, {"Gain": "+.1f"}, missed=[f"a gain of {GAIN_TARGET}"] * (rows[-1]["Gain"]["mean"] < GAIN_TARGET))


def _task(options: Options) -> dict:
    task = example("scenes.train").settings(options.data)
    if options.tiny:
        task |= {"data.train": task["data.train"][:4], "steps": 1}
        task["data.eval"] = {kind: rows[:2] for kind, rows in task["data.eval"].items()}
    return task | options.settings


def _one_seed(options: Options, seed: int) -> dict:
    task, started = _task(options), user_seconds()
    run = etude.train(**task, seed=seed, out=options.out / f"seed-{seed}")
    seconds = user_seconds() - started
    first, last = (
        {kind: 100 * row[f"eval/{kind}/accuracy"] for kind in task["data.eval"]} | {"all": 100 * row["eval_accuracy"]}
        for row in (run.metrics[0], run.metrics[-1])
    )
    blind = etude.evaluate(run.path, reward=task["reward"], **{"data.eval": _shuffled(task["data.eval"])})
    shuffled = {kind: 100 * own["accuracy"] for kind, own in (blind["sets"] | {"all": blind}).items()}
    return {"before": first, "after": last, "shuffled": shuffled, "seconds": seconds}


def _shuffled(sets: dict[str, list[dict]]) -> dict[str, list[dict]]:
    pictures = list(dict.fromkeys(row["image"]["bytes"] for rows in sets.values() for row in rows))
    random.Random(0).shuffle(pictures)
    following = dict(zip(pictures, pictures[1:] + pictures[:1], strict=True))
    return {kind: [row | {"image": following[row["image"]["bytes"]]} for row in rows] for kind, rows in sets.items()}


def _constant(rows: list[dict]) -> float:
    answers = defaultdict(Counter)
    for row in rows:
        answers[row["question"]][row["answer"]] += 1
    return 100 * sum(max(counts.values()) for counts in answers.values()) / len(rows)
