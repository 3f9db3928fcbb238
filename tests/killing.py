"""Kills a job at random moments, resumes it, and checks that it ends as an unbroken one does.

    python tests/killing.py train 50
    python tests/killing.py discover 50     # about ten minutes

Each life is a fork, so that the moments fall in Etude's work and not in imports.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from importlib import import_module
from itertools import count
from pathlib import Path

from small_runs import lay_out, outcome

import etude
from etude.runs import checkpoints


class Training:
    modules = (
        "etude.training.loop",
        "etude.training.policies",
        "transformers.models.llama.modeling_llama",
        "plotly.io._html",
    )
    outcome = staticmethod(outcome)

    def run(self, out):
        methods = {
            "curriculum": "curator",
            "curriculum.prior": 0,
            "curriculum.warmup_steps": 1,
            "allocation": "two-level",
        }
        etude.train("job.toml", **methods, steps=8, out=out)

    def progress(self, out):
        return max(checkpoints.steps(Path(out, "checkpoints")), default=0)


class Discovery:
    modules = ("etude.discovery.search", "etude.discovery.winner")

    def run(self, out):
        from line_world import QUICK, task

        etude.discover(**QUICK, task=task, out=out, search={"iterations": 3})

    def progress(self, out):
        file = Path(out, "candidates.jsonl")
        return len(list(Path(out).glob("proposals/*.reply.md"))) + (
            file.read_text().count("\n") if file.exists() else 0
        )

    def outcome(self, out):
        rows = [json.loads(row) | {"seconds": 0} for row in Path(out, "candidates.jsonl").read_text().splitlines()]
        return rows, *(Path(out, name).read_text() for name in ("result.json", "interface.py"))


def live(job, out, seconds=None):
    """Whether it was killed."""
    process = multiprocessing.get_context("fork").Process(target=job.run, args=[out])
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"{out} did not resume"
    return process.exitcode != 0


def main(kind, wanted):
    job, rng = {"train": Training, "discover": Discovery}[kind](), random.Random(0)
    for module in job.modules:
        import_module(module)
    lay_out()
    if kind == "train":
        job.run("warm")  # For what is imported on first use. JAX could not be forked afterwards.
    started = time.monotonic()
    live(job, "whole")
    duration, kills = time.monotonic() - started, 0
    for out in map(str, count()):
        reached = 0
        while live(job, out, rng.uniform(0, duration * 0.6) if kills < wanted else None):
            kills += 1
            assert job.progress(out) >= reached, f"{out} lost work"
            reached = job.progress(out)
        assert job.outcome(out) == job.outcome("whole"), f"{out} ended differently"
        assert Path(out, "report.html").exists()
        if kills >= wanted:
            return print(f"{kills} kills in {int(out) + 1} runs, which all ended as the unbroken one.")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(sys.argv[1], int(sys.argv[2]))
