"""`make gpu` at a tiny size on a CPU, where only its figures may fail."""

import importlib
import json
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TESTS

from etude.tasks import chains, mazes

BENCHMARKS = ROOT / "benchmarks"
PARTS = runpy.run_path(str(BENCHMARKS / "gpu.py"))["PARTS"]
MUST_PASS = ("first_steps", "step", "long_step", "vllm", "learning_with_qlora")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.parametrize("check", [check for checks in PARTS.values() for check in checks if "tests" not in check])
@pytest.mark.slow
def test_each_check_gives_a_verdict(check, monkeypatch, request):
    checks = importlib.import_module("gpu_checks")
    monkeypatch.setattr("shapes.apart", lambda function, *arguments: function(*arguments))
    for task in (chains, mazes):
        monkeypatch.setattr(task, "SIZES", dict.fromkeys(task.SIZES, 50))
    monkeypatch.setenv("ETUDE_TEST_VLLM", shlex.join([sys.executable, str(TESTS / "small_vllm.py")]))
    if check == "discovery_on_mjx":
        request.getfixturevalue("isolated")
    result = json.loads(json.dumps(getattr(checks, check)(checks.Options(tiny=True))))
    if check.endswith("_with_vllm"):
        assert result == {"skipped": "not installed: vllm"}
    else:
        assert result["passed"] in ([True] if check in MUST_PASS else [True, False])


def test_a_race_is_judged_by_tokens_a_second_and_against_vllm_by_memory_too():
    verdict, theirs = importlib.import_module("gpu_race").verdict, {"tokens": 100, "seconds": 10, "gib": 40}
    figures = [("warm-up", 100, 99), ("informative", 150, 10), ("half_flat", 95, 5)]
    ours = {"steps": [dict(zip(("kind", "tokens", "seconds"), step, strict=True)) for step in figures], "gib": 41}
    assert verdict(ours, theirs, "vllm")["speeds"] == {"informative": 1.5, "half_flat": 1.9}
    assert verdict(ours, theirs, "vllm")["missed"] == ["half_flat", "memory"]
    assert verdict(ours, theirs, "generate")["missed"] == ["informative"]


@pytest.mark.slow
def test_results_gather_in_one_file_and_a_check_that_overruns_is_ended(monkeypatch):
    gpu = importlib.import_module("gpu")
    for name, seconds, status in [("device_tests", gpu.PART_SECONDS, "^0$"), ("discovery", 0, "Failed: discovery_on")]:
        monkeypatch.setattr(sys, "argv", ["gpu.py", name, "--tiny"])
        monkeypatch.setattr(gpu, "PART_SECONDS", seconds)
        with pytest.raises(SystemExit, match=status):
            gpu.main()
    results = json.loads(Path("runs/gpu.json").read_text())
    assert "tests collected" in results["device_tests"]["summary"]
    assert results["discovery_on_mjx"]["error"] == "its part's 0 seconds ran out"
