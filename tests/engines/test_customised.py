"""A model's hooks and replaced parts run in sampling and in the update, whenever they are added."""

from contextlib import ExitStack

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from tiny_models import DEVICE, make_model, plain_logprobs, relative_error, take_gradient
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import register_parametrization

from etude.engines import make_engine
from etude.learner.scoring import Scorer
from etude.models.policy import Policy
from etude.types import Rollout, Sample, Sampling


def doubled(module, inputs, output):
    return 2 * output


def doubled_logits(module, inputs, output):
    output.logits = 2 * output.logits


def patch(module):
    forward = module.forward
    module.forward = lambda *inputs, **options: 2 * forward(*inputs, **options)


def subclass(module):
    class Doubling(type(module)):
        def forward(self, states):
            return 2 * super().forward(states)

    module.__class__ = Doubling


class AccelerateDoubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


def layer(model):
    return model.get_decoder().layers[0]


CHANGES = {
    "forward hook": lambda m: layer(m).mlp.register_forward_hook(doubled),
    "pre-hook": lambda m: layer(m).self_attn.v_proj.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "backward hook": lambda m: layer(m).mlp.register_full_backward_hook(lambda _, grads, __: (9 * grads[0],)),
    "weight's hook": lambda m: layer(m).mlp.up_proj.weight.register_hook(lambda grad: 9 * grad),
    "embedding's hook": lambda m: m.get_input_embeddings().register_forward_hook(lambda *call: call[2][:, :, :] * 2),
    "head's hook": lambda m: m.lm_head.register_forward_hook(doubled),
    "model's hook": lambda m: m.register_forward_hook(doubled_logits),
    "global hook": lambda m: register_module_forward_hook(lambda *call: 2 * call[2] if call[0] is m.lm_head else None),
    "accelerate's hook": lambda m: add_hook_to_module(layer(m).mlp, AccelerateDoubling()),
    "patched layer": lambda m: patch(layer(m)),
    "patched head": lambda m: patch(m.lm_head),
    "subclass": lambda m: subclass(m.model.norm),
    "replaced module": lambda m: setattr(layer(m).mlp, "act_fn", nn.Tanh()),
    "parametrised weight": lambda m: register_parametrization(layer(m).mlp.up_proj, "weight", nn.Softsign()),
}


def assert_runs_its_own_code(policy, engine, recomputes=False):
    rollouts = [Rollout([5, 6, 7][: 2 + seed % 2], seed) for seed in range(3)]
    engine.generate(rollouts, Sampling(3, trains=True))
    samples = [Sample(r.prompt + r.tokens, [False] * len(r.prompt) + [True] * len(r.tokens), 1.0) for r in rollouts]
    scored = Scorer(policy, 1.0, 1000, recomputes, training_pass=getattr(engine, "training_pass", None))(samples)
    scored.sum().backward()
    gradient = take_gradient(policy)
    expected = torch.cat([plain_logprobs(policy.model, sample.tokens, sample.mask) for sample in samples])
    expected.sum().backward()
    assert [value for r in rollouts for value in r.logprobs] == pytest.approx(expected.tolist(), abs=2e-4)
    assert scored.tolist() == pytest.approx(expected.tolist(), abs=2e-4)
    assert relative_error(gradient, take_gradient(policy)) < 1e-4


def started(model):
    policy = Policy(model, torch.float32, frozenset())
    return policy, make_engine(policy, 1000)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "during", "during, without kernels"])
def test_a_change_takes_effect(change, when, monkeypatch):
    if "kernels" in when:
        monkeypatch.setattr("etude.engines.kernels.library", lambda _: None)
    model = make_model("qwen3")
    if when != "before":
        policy, engine = started(model)
        engine.generate([Rollout([5, 6], 0)], Sampling(3, trains=True))
    with ExitStack() as stack:
        if hasattr(handle := CHANGES[change](model), "remove"):
            stack.enter_context(handle)
        if when == "before":
            policy, engine = started(model)
        engine.sync(1)
        assert_runs_its_own_code(policy, engine)


def test_a_hook_that_changes_nothing_is_called_and_the_fast_path_returns_without_it():
    (policy, engine), calls = started(make_model()), []
    with layer(policy.model).mlp.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled())):
        engine.generate([Rollout([5], 0)], Sampling(1))
        calls.clear()  # The probe made these calls.
        engine.generate([Rollout([6], 0)], Sampling(2))
        Scorer(policy, 1.0, 1000, training_pass=engine.training_pass)([Sample([5, 6], [False, True], 1.0)])
    assert calls == [False, False, True]
    assert engine.training_pass is None or engine.training_pass.is_usable
    assert_runs_its_own_code(policy, engine)


def test_a_hook_on_a_peft_model_takes_effect():
    policy, engine = started(make_model(lora=[]))
    policy.model.register_forward_hook(doubled_logits)
    assert_runs_its_own_code(policy, engine)


def test_checkpointing_keeps_a_patched_forward():
    patch(layer(model := make_model()))
    assert_runs_its_own_code(*started(model), recomputes=True)


def test_a_patched_class_is_not_fused(monkeypatch):
    kind = type(layer(model := make_model()).mlp)
    monkeypatch.setattr(kind, "forward", lambda self, states, forward=kind.forward: forward(self, states))
    assert not started(model)[1].fused


@pytest.mark.parametrize("lora", [None, []])
def test_the_libraries_own_hooks_keep_the_fast_path(lora):
    model = make_model(lora=lora)
    model.enable_input_require_grads()
    model(torch.tensor([[5]], device=DEVICE), output_hidden_states=True)
    for module in (model, layer(model)):
        add_hook_to_module(module, AlignDevicesHook(DEVICE))
    policy, engine = started(model)
    assert engine.fused
    assert_runs_its_own_code(policy, engine)
