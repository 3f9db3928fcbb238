import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from etude.utils import cores

on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's scheduler statistics")


@pytest.fixture
def container(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    monkeypatch.setattr(cores, "allowed_cores", lambda: 16)
    (tmp_path / "cpu").mkdir()
    return lambda files: [(tmp_path / name).write_text(f"{text}\n") for name, text in files.items()]


@pytest.fixture
def four_threads(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    counts = [4]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "30000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
        ({"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_a_containers_quota_limits_the_cores(files, expected, container):
    container(files)
    assert cores.usable_cores() == expected


def test_torch_keeps_to_the_quota_for_the_job_unless_the_user_chose(container, four_threads, monkeypatch):
    container({"cpu.max": "100000 100000"})
    with cores.sharing_cores():
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 4
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    with cores.sharing_cores():
        assert torch.get_num_threads() == 4


@on_linux
def test_spins_are_short_from_a_wait_for_a_core_until_the_machine_is_calm(container, four_threads, monkeypatch):
    waits, changes, calm = iter([0, 0, 1, 2, 3]), [], threading.Event()

    @contextmanager
    def short_spins():
        changes.append("short")
        yield
        changes.append("long")
        calm.set()

    monkeypatch.setattr(cores, "short_spins", short_spins)
    monkeypatch.setattr(cores, "waited_seconds", lambda _: next(waits, 3))
    monkeypatch.setattr(cores, "LOOK_SECONDS", 0.001)
    monkeypatch.setattr(cores, "CALM_SECONDS", 0.01)
    with cores.sharing_cores():
        assert calm.wait(30)
    assert changes == ["short", "long"]


@on_linux
def test_short_spins_hold_more_threads_than_cores_and_give_them_back():
    script = "import torch; from etude.utils.cores import *\nprint(flush=True); input()\n"
    script += "with short_spins(): print(flush=True); input()\nprint(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        process = psutil.Process(child.pid)
        usual, deadline = process.num_threads(), time.monotonic() + 60
        for expected in (usual + cores.allowed_cores() + 1, usual):
            child.stdin.write(b"\n")
            child.stdin.flush()
            child.stdout.readline()
            while process.num_threads() != expected and time.monotonic() < deadline:
                time.sleep(0.01)
            assert process.num_threads() == expected
        child.communicate(b"\n")
