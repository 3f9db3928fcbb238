"""Trains several runs at once, each in its own process with its share of the machine."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from etude.config import Settings
from etude.errors import EtudeError
from etude.jobs.training import train_job
from etude.utils.console import note
from etude.utils.cores import usable_cores
from etude.utils.interrupts import interruptible
from etude.utils.secrets.scrubbing import copy_scrubbed

LOG = "log.txt"
# The default limit on runs at a time. Each holds its own copy of the model, so more must be asked for.
USUAL_MOST = 4
LAST_LINES_SECONDS = 2


def train_all(runs: dict[str, Settings], processes: int | None) -> None:
    """Train every run. One that fails does not stop the others, and the error comes once they have ended."""
    if not runs:
        return
    import torch

    cores = usable_cores() if "OMP_NUM_THREADS" in os.environ else min(torch.get_num_threads(), usable_cores())
    gpus = torch.cuda.device_count() if any(run.get("device") != "cpu" for run in runs.values()) else 0
    processes = min(len(runs), processes or gpus or min(cores, USUAL_MOST))
    threads = min(torch.get_num_threads(), max(1, cores // processes))
    # Forked from a server that has done the imports, a run starts seconds sooner. CUDA does not survive a fork.
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" and not gpus else "spawn")
    context.set_forkserver_preload(["etude.training.loop"])

    waiting, slots = deque(runs), list(range(processes))
    running: dict[Any, tuple[Any, str, int]] = {}
    failures = []
    with interruptible():
        try:
            while waiting or running:
                while waiting and slots:
                    name, slot = waiting.popleft(), slots.pop()
                    Path(runs[name]["out"]).mkdir(parents=True, exist_ok=True)
                    process = context.Process(target=_train, args=(runs[name], threads, slot % gpus if gpus else None))
                    process.start()
                    running[process.sentinel] = process, name, slot
                for sentinel in wait(running):
                    process, name, slot = running.pop(sentinel)
                    process.join()
                    slots.append(slot)
                    outcome = f"failed. {_cause(process.exitcode, runs[name])}" if process.exitcode else "finished."
                    note(f"[{len(runs) - len(waiting) - len(running)}/{len(runs)}] {name}: {outcome}")
                    failures += [name] if process.exitcode else []
        finally:
            for process, *_ in running.values():
                process.terminate()
            for process, *_ in running.values():
                process.join()
            if running:
                note("Stopped. The same command resumes.")
    if failures:
        raise EtudeError(
            f"{len(failures)} of {len(runs)} runs failed, as said above. "
            "Mend the cause or leave those arms out, and run it again: finished runs are kept."
        )


def _cause(code: int, settings: Settings) -> str:
    log = Path(settings["out"], LOG)
    if code < 0:
        return f"It was ended by {signal.Signals(-code).name}. If memory ran out, lower --processes."
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
    return f"{lines[-1] if lines else ''} (from {log})"


def _train(settings: Settings, threads: int, gpu: int | None) -> None:
    import torch

    # Ctrl-C reaches every process, and the parent passes it on too. A second signal would abandon the update.
    if hasattr(os, "setsid"):
        os.setsid()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    with _output_to(Path(settings["out"], LOG)):
        try:
            train_job(settings)
        except EtudeError as error:
            note(str(error))
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(130)


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Send all that this process and its children print to a log, without secrets."""
    log, (reading, writing) = path.open("a", encoding="utf-8"), os.pipe()
    copying = threading.Thread(target=copy_scrubbed, args=(os.fdopen(reading, "rb"), log), daemon=True)
    copying.start()
    _redirect(writing)
    os.close(writing)
    try:
        yield
    finally:
        _redirect(log.fileno())
        copying.join(LAST_LINES_SECONDS)  # A child that is still running holds the pipe open.


def _redirect(descriptor: int) -> None:
    for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
        stream.flush()
        os.dup2(descriptor, number)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
