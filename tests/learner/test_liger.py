"""Liger's kernels in the update."""

import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from test_scoring import assert_equals_plain
from tiny_models import DEVICE, make_policy, make_samples, relative_error, take_gradient
from torch.nn.functional import gelu, rms_norm, silu
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from etude.learner.scoring import Scorer
from etude.models import liger

IN_TORCH = {
    "LigerSiLUMulFunction": lambda gate, up: silu(gate) * up,
    "LigerGELUMulFunction": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "LigerRMSNormFunction": lambda x, weight, eps, offset, *_: rms_norm(x, x.shape[-1:], offset + weight, eps),
    "LigerRopeFunction": apply_rotary_pos_emb,
}


@pytest.fixture
def calls(monkeypatch):
    counted, apply = Counter(), liger._apply
    monkeypatch.setattr(liger, "DEVICE", torch.device(DEVICE).type)
    monkeypatch.setattr(liger, "_apply", lambda name, *given: counted.update([name]) or apply(name, *given))
    liger._works.cache_clear()
    yield counted
    liger._works.cache_clear()


def install(monkeypatch, **changes):
    """Plain torch under Liger's names."""
    kernels = {name: SimpleNamespace(apply=function) for name, function in (IN_TORCH | changes).items()}
    monkeypatch.setitem(sys.modules, "liger_kernel.ops", SimpleNamespace(**kernels))
    monkeypatch.setattr(liger, "find_spec", bool)


@pytest.mark.parametrize("is_real", [False, True], ids=["in torch", "real"])
@pytest.mark.parametrize(
    ("name", "lora", "kinds"), [("qwen2", None, 2), ("qwen3", [], 2), ("gemma3_text", None, 3), ("qwen3_5_text", [], 3)]
)
def test_the_gradient_is_the_plain_one_with_and_without_checkpointing(name, lora, kinds, is_real, calls, monkeypatch):
    if not is_real:
        install(monkeypatch)
    elif DEVICE == "cpu":
        pytest.skip("Liger's kernels need a GPU")
    else:
        pytest.importorskip("liger_kernel")
    policy, gradients = make_policy(name, lora), []
    assert liger._works(policy.device, policy.dtype)
    calls.clear()
    assert_equals_plain(policy)
    assert len(calls) == kinds
    for recomputes in (False, True):
        Scorer(policy, 1.0, 1000, recomputes)(make_samples()[:2]).sum().backward()
        gradients.append(take_gradient(policy))
    assert relative_error(*gradients) < 1e-5
    calls.clear()
    policy.model(input_ids=torch.tensor([[1, 2]], device=DEVICE))
    assert not calls


@pytest.mark.parametrize("broken", [lambda *_: 1 / 0, lambda query, key, *_: (query, key)])
def test_kernels_that_fail_or_are_wrong_are_left_out(broken, calls, monkeypatch):
    install(monkeypatch, LigerRopeFunction=broken)
    with pytest.warns(UserWarning, match="goes without Liger"):
        assert_equals_plain(make_policy())


def test_a_hook_on_a_projection_keeps_the_kernels_out(calls, monkeypatch):
    install(monkeypatch)
    policy = make_policy()
    assert liger._works(policy.device, policy.dtype)
    policy.network.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, output: output.tanh())
    calls.clear()
    assert_equals_plain(policy)
    assert not calls
