"""Two real processes against one."""

import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import vision_models
from distributed_runs import RUNS, train
from helpers import TESTS, write_manuals_classes
from safetensors.torch import load_file
from small_runs import lay_out, save_model
from small_vllm import serving

import etude
from etude.utils.distributed import ProcessGroup

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
pytestmark = pytest.mark.xdist_group("processes")


def launch(*words, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"} | variables
    return subprocess.run([*TORCHRUN, *words], capture_output=True, text=True, env=environment, timeout=400)


def lay_out_pictures():
    """Most rows differ only in their picture, and two have none, so that a process may meet no image."""
    vision_models.save("Qwen3-VL", "seeing")
    for number in range(2, 6):
        vision_models.picture(number, (8 * number, 16)).save(f"{number}.png")
    rows = [{"prompt": "?" + "!" * (n == 1), "image": f"{n}.png" if n > 1 else None} for n in range(6)]
    Path("pictures.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("processes")):
        lay_out()
        write_manuals_classes()
        lay_out_pictures()
        with serving(save_model()) as server:
            train("fsdp-passes", "from-one", steps=2)
            result = launch(TESTS / "distributed_runs.py", server.url)
    assert result.returncode == 0, result.stderr[-5000:]
    return folder, result


def assert_alike(ours, theirs):
    def rows(folder, name):
        return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]

    assert rows(ours, "choices.jsonl") == rows(theirs, "choices.jsonl")
    for one, other in zip(rows(ours, "metrics.jsonl"), rows(theirs, "metrics.jsonl"), strict=True):
        shared = [name for name in one if "seconds" not in name and (name in other or not name.startswith("eval"))]
        figures = {name: one[name] for name in shared if isinstance(one[name], int | float)}
        assert figures == pytest.approx({name: other[name] for name in figures}, rel=2e-3, abs=1e-4)
    assert any(row.get("grad_norm") for row in rows(ours, "metrics.jsonl"))
    for name in ("checkpoints/step-000003/tensors.safetensors", *map(str, _models(ours))):
        one, other = (load_file(Path(folder, name)) for folder in (ours, theirs))
        assert one.keys() == other.keys()
        for key in (key for key in one if not key.startswith(("curriculum", "allocator"))):
            # Adam makes a whole step of a gradient that is only rounding, so single entries may differ.
            assert (one[key] - other[key]).norm() <= 2e-3 * one[key].norm() + 1e-7, key


def _models(folder):
    return [file.relative_to(folder) for file in Path(folder, "model").rglob("*.safetensors")]


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_do_what_one_does(launched, name, monkeypatch):
    monkeypatch.chdir(launched[0])
    with serving(str(launched[0] / "base")) as server:
        train(name, f"one/{name}", server.url if "vllm" in name else None)
    assert_alike(f"one/{name}", f"two/{name}")


def test_a_run_resumes_with_another_number_of_processes(launched, monkeypatch):
    monkeypatch.chdir(launched[0])
    train("fsdp-passes", "to-one")
    assert_alike("to-one", "two/fsdp-passes")
    assert_alike("from-one", "two/fsdp-passes")


def test_sharded_masters_stay_in_fp32_under_bf16(launched):
    [weights] = _models(folder := launched[0] / "bf16")
    assert all((own != own.bfloat16()).any() for own in load_file(folder / weights).values())
    assert json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["sampler_gap"] < 0.1


def test_the_leader_alone_speaks_and_tells_of_anothers_fault(launched):
    result = launched[1]
    assert result.stderr.count("Finished step 3") == len(RUNS) + 2
    assert "0 The reward 'broken'" in result.stdout
    assert "ZeroDivisionError" in result.stdout


@pytest.mark.slow
def test_a_killed_process_ends_the_job_and_it_resumes():
    job = lay_out()
    result = launch("-m", "etude", "train", job, STOP_AT="3", STOP_WITH="SIGKILL", STOP_RANK="1")
    assert result.returncode != 0
    assert "Error: Another process of this job has stopped" in result.stderr
    assert "Saved step 3" in result.stderr
    assert [row["step"] for row in etude.train(job).metrics] == list(range(7))


def test_work_is_dealt_evenly_and_stays_at_home_on_a_tie():
    processes = ProcessGroup()
    processes.size = 2
    assert processes.shard([1, 5, 2, 2]) == [1, 0, 1, 1]
    assert processes.shard([4, 4, 4, 4], [1, 0, 1, 1]) == [1, 0, 1, 0]


def test_qlora_trains_an_adapter_on_four_bit_weights():
    pytest.importorskip("bitsandbytes")
    settings = {"model": save_model(), "optim": {"lora_rank": 4, "quantize": "nf4", "gradient_checkpointing": True}}
    rows = etude.train(lay_out(), **settings, steps=2).metrics
    assert all(row["grad_norm"] > 0 and row["sampler_gap"] < 0.02 for row in rows[1:])
    assert all(torch.any(own != 0) for own in load_file("run/model/adapter_model.safetensors").values())
    assert etude.evaluate("run")["length"] == rows[-1]["eval_length"]
    plain = etude.train("job.toml", **settings | {"optim": {"lora_rank": 4}}, steps=1, out="plain").metrics
    assert plain[1]["entropy"] != rows[1]["entropy"]
    with pytest.raises(etude.EtudeError, match="needs an adapter"):
        etude.train("job.toml", **settings | {"optim": {"quantize": "nf4"}}, out="other")
