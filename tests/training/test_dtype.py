"""What `optim.dtype=auto` becomes on a CPU."""

import json
from pathlib import Path

import pytest
import torch
from small_runs import lay_out, save_model

import etude
from etude.models import hardware


@pytest.fixture
def processor(monkeypatch):
    def become(has_bf16):
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)

    return become


@pytest.mark.parametrize(
    ("has_bf16", "width", "dtype"),
    [(True, 576, torch.bfloat16), (True, 64, torch.float32), (False, 576, torch.float32)],
)
def test_bf16_is_chosen_for_a_wide_model_on_a_processor_that_has_it(has_bf16, width, dtype, processor):
    processor(has_bf16)
    assert hardware.choose_dtype("auto", torch.device("cpu"), width=width) == dtype


@pytest.mark.parametrize(("began_with_bf16", "is_recorded"), [(True, True), (False, True), (False, False)])
def test_a_run_goes_on_and_is_evaluated_in_its_first_type(began_with_bf16, is_recorded, processor, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "LEAST_BF16_WIDTH", 1)
    processor(began_with_bf16)
    job, settings = lay_out(), {"model": save_model(), "device": "cpu", "optim.dtype": "auto", "eval.at_start": False}
    run = etude.train(job, steps=1, **settings)
    if not is_recorded:
        manifest = json.loads((file := Path(run.path, "manifest.json")).read_text())
        del manifest["dtypes"]
        file.write_text(json.dumps(manifest))
    processor(not began_with_bf16)
    etude.evaluate(run.path)
    etude.train(job, steps=2, **settings)
    assert capsys.readouterr().err.count("on cpu, in bfloat16" if began_with_bf16 else "on cpu, in float32") == 3
