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


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.parametrize("check", [check for checks in PARTS.values() for check in checks if check != "device_tests"])
@pytest.mark.slow
def test_each_check_gives_a_verdict(check, monkeypatch, request):
    checks = importlib.import_module("gpu_checks")
    monkeypatch.setattr("shapes.apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr("etude_side.product_rate", lambda *_: 1e9)
    for task in (chains, mazes):
        monkeypatch.setattr(task, "SIZES", dict.fromkeys(task.SIZES, 50))
    monkeypatch.setenv("ETUDE_TEST_VLLM", shlex.join([sys.executable, str(TESTS / "small_vllm.py")]))
    if check == "discovery_on_mjx":
        request.getfixturevalue("isolated")
    result = json.loads(json.dumps(getattr(checks, check)(checks.Options(tiny=True))))
    if check == "step_against_trl_with_vllm":
        assert result == {"skipped": "not installed: vllm"}
    else:
        assert result["passed"] in ([True] if check in ("vllm", "learning_with_qlora") else [True, False])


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
