"""How many cores this process has, and living with other work on them."""

import ctypes
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
# A container's quota and period, in microseconds, under cgroups version 2 and 1.
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
LOOK_SECONDS = 0.2
# The machine is busy once a thread has waited for a core for this share of one look, until it has not for CALM_SECONDS.
BUSY_SHARE, CALM_SECONDS = 0.15, 3.0


def allowed_cores() -> int:
    """The number of cores that this process may be scheduled on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The number of cores that this process may use, which is no more than its container's quota, rounded up."""
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                return min(allowed_cores(), math.ceil(quota / period))
    return allowed_cores()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Keep torch's threads within the quota, and stop them from spinning while other work wants the cores.

    A thread that spins for one that has lost its core wastes its own turn, at each of thousands of barriers. Their
    number is left alone meanwhile, since it decides how sums round.
    """
    import torch

    with ExitStack() as stack:
        threads = torch.get_num_threads()
        if threads > usable_cores() and not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(threads := usable_cores())
        statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        if threads > 1 and statistics.exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
            done = threading.Event()
            watcher = threading.Thread(target=_watch, args=(statistics, done), daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(done.set)
        yield


def waited_seconds(statistics: Path) -> float:
    """How long a thread has been ready to run, without a core."""
    return int(statistics.read_text().split()[1]) / 1e9


def _watch(statistics: Path, done: threading.Event) -> None:
    with ExitStack() as calming:
        waited, calm_at = waited_seconds(statistics), None
        while not done.wait(LOOK_SECONDS):
            before, waited = waited, waited_seconds(statistics)
            if waited - before > BUSY_SHARE * LOOK_SECONDS:
                if calm_at is None:
                    calming.enter_context(short_spins())
                calm_at = time.monotonic() + CALM_SECONDS
            elif calm_at is not None and time.monotonic() > calm_at:
                calming.close()
                calm_at = None


@contextmanager
def short_spins() -> Iterator[None]:
    """libgomp reads its settings only as it loads. But it spins 100 times, not 300,000, while it has more threads than
    the process has cores. So this holds a team of threads that sleep.
    """
    released, process = threading.Event(), ctypes.CDLL(None)

    def hold() -> None:
        process.GOMP_parallel(process.free, None, allowed_cores() + 1, 0)  # Each calls free(NULL), which does nothing.
        released.wait()

    threading.Thread(target=hold, daemon=True).start()
    try:
        yield
    finally:
        released.set()
