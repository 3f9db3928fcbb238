"""How many candidates a search assesses in an hour, against the latest release."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from measuring.options import Options, cached
from measuring.release import RELEASE, released_source
from measuring.results import ROOT, Table
from measuring.searches import TINY

from etude import EtudeError
from etude.config import read_settings
from etude.discovery.opening import assessing
from etude.discovery.proposers.mutator import Mutator
from etude.discovery.proposers.types import Request

CANDIDATES = {"grid-medium": 16, "panda": 8}
SEED, TARGET = 7, 2


def write_replies(task: str, count: int, mailbox: Path) -> None:
    mailbox.mkdir(parents=True, exist_ok=True)
    with assessing(read_settings(task) | {"seed": SEED}) as assessor:
        mutator = Mutator(assessor)
        for name in (f"{number:04d}-{attempt}" for number in range(1, count + 1) for attempt in (1, 2)):
            (mailbox / f"{name}.reply.md").write_text(mutator.propose(Request(name, "", None)).text)


def timed_search(source: Path, task: str, settings: dict, replies: Path, out: Path) -> dict:
    """The seconds from the search's first line to its last candidate, where it is stopped, and the best success."""
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(replies, out / "mailbox")
    settings = settings | {"proposer.use": "folder", "proposer.folder": out / "mailbox", "out": out / "run"}
    command = [sys.executable, "-m", "etude", "discover", task, *(f"{key}={value}" for key, value in settings.items())]
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=variables | {"PYTHONPATH": str(source)}
    ) as run:
        heard, line = {}, ""
        for line in run.stderr:
            heard[line.partition(" ")[0]] = time.perf_counter()
            if line.startswith("All candidates are tried"):
                break
        else:
            raise EtudeError(f"The search in {out} ended early. {line.strip()}")
        run.terminate()
    rows = map(json.loads, (out / "run/candidates.jsonl").read_text().splitlines())
    return {"seconds": heard["All"] - heard["An"], "best": max((row["result"] or {}).get("success", 0) for row in rows)}


def against_release(options: Options) -> Table:
    """Both sides assess the same programs, which the mutator wrote beforehand, with the recipe's settings on all cores.

    Today's time includes candidate 0, which is not counted. The release also runs with two workers. The target is twice
    the release's default. It needs the project's git history, and takes 10 minutes of a quiet machine.
    """
    old, rows, missed = released_source(options.out / RELEASE), [], []
    sides = {RELEASE: (old, {}), "with 2 workers": (old, {"search.workers": 2}), "Today": (ROOT / "src", {})}
    for task, count in options.cases(CANDIDATES).items():
        settings = {"search.mode": "independent", "search.iterations": count, "search.target": "", "seed": SEED}
        settings |= TINY if options.tiny else {}
        write_replies(task, count, replies := options.out / f"{task} replies")
        runs = {}
        for side, (source, own) in sides.items():
            out = options.out / f"{task} {side}"
            runs[side] = cached(
                out.with_suffix(".json"), partial(timed_search, source, task, settings | own, replies, out)
            )
        row = {"Task": f"`{task}`"} | {
            side: 3600 * settings["search.iterations"] / run["seconds"] for side, run in runs.items()
        }
        row |= {"Speed": row["Today"] / row[RELEASE]}
        rows.append(row | {"Best then, %": 100 * runs[RELEASE]["best"], "Best today, %": 100 * runs["Today"]["best"]})
        missed += [task] * (row["Speed"] < TARGET)
    return Table(rows, dict.fromkeys(sides, ",.0f"), missed=missed)
