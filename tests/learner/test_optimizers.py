"""bitsandbytes' AdamW, transformers' schedules and the routers' loss."""

import pytest
import torch
from safetensors.torch import load, save
from tiny_models import make_model, relative_error
from transformers import get_scheduler

from etude import EtudeError
from etude.config import load_config
from etude.learner.optimizer import Optimizer
from etude.learner.scoring import Scorer
from etude.models.policy import Policy
from etude.training.optimizing import check_optimizer, schedule_of
from etude.types import Sample

MATRIX, TABLE = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"


def optimizer_of(kind, dtype=torch.float32):
    pytest.importorskip("bitsandbytes")
    policy = Policy(make_model(intermediate_size=160, vocab_size=160), dtype, frozenset())
    return policy, Optimizer(policy, weight_decay=0.1, kind=kind)


def descend(policy, optimizer, steps):
    """Returns how the matrix moved, and the slopes that steering was given."""
    before, slopes = policy.masters[MATRIX].detach().clone(), []
    for step in steps:
        tokens = torch.arange(step, step + 24, device=policy.device)[None]
        optimizer.backward(policy.model(tokens, labels=tokens).loss)
        optimizer.step(lambda given: slopes.extend(given) or 1e-3)
    return policy.masters[MATRIX].detach() - before, slopes


@pytest.mark.parametrize(("kind", "size"), [("paged_adamw_8bit", 1), ("paged_adamw_32bit", 4)])
def test_smaller_moments_give_nearly_adamws_steps_and_slopes(kind, size):
    (policy, optimizer), plain = optimizer_of(kind), optimizer_of("adamw")
    (moved, slopes), (expected, their_slopes) = descend(policy, optimizer, range(3)), descend(*plain, range(3))
    assert relative_error(moved, expected) < (0.05 if size == 1 else 1e-3)
    assert slopes == pytest.approx(their_slopes, rel=0.02)
    assert [optimizer.state()[f"exp_avg_sq/{name}"].element_size() for name in (MATRIX, TABLE)] == [size, 4]
    optimizer.drop_momentum()
    before = policy.masters[MATRIX].detach().clone()
    optimizer.coast(1e-2)
    assert torch.allclose(policy.masters[MATRIX], before * (1 - 1e-3))


@pytest.mark.parametrize(
    ("first", "then", "error"),
    [("adamw_8bit", "adamw_8bit", 0), ("adamw", "adamw_8bit", 0.05), ("adamw_8bit", "adamw", 0.05)],
)
def test_saved_moments_go_on_in_either_size(first, then, error):
    whole, (policy, optimizer) = optimizer_of(first, torch.bfloat16), optimizer_of(then, torch.bfloat16)
    descend(*whole, range(2))
    policy.load(whole[0].masters)
    optimizer.restore(load(save(whole[1].state())))
    assert relative_error(descend(policy, optimizer, [2, 3])[0], descend(*whole, [2, 3])[0]) <= error


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("cosine_warmup_with_min_lr", {"min_lr": 0.1, "warmup_lr_rate": 0.3}),
        ("polynomial", {"power": 2.0, "lr_end": 0.1}),
        ("inverse_sqrt", {}),
        ("warmup_stable_decay", {"num_decay_steps": 3, "min_lr_ratio": 0.2}),
    ],
)
def test_a_schedule_gives_the_rates_of_transformers(name, options):
    optim = {"lr": 0.5, "schedule": name, "schedule_args": options, "warmup_steps": 2, "updates": 9}
    schedule = schedule_of(load_config({f"optim.{key}": value for key, value in optim.items()}))
    theirs = get_scheduler(name, sgd := torch.optim.SGD([torch.zeros(1)], 0.5), 2, 9, options)
    for done in range(9):
        assert [schedule(done)] == pytest.approx(theirs.get_last_lr())
        sgd.step()
        theirs.step()


@pytest.mark.parametrize(
    ("settings", "device", "message"),
    [
        ({"optim.schedule": "cosine", "optim.schedule_args": {"cycles": 2}}, "cpu", "'cosine' cannot be made.*cycles"),
        ({"optim.use": "adamw_8bit", "optim.parallel": "fsdp"}, "cpu", "cannot be sharded"),
        ({"optim.use": "adamw_8bit"}, "mps", "optim.use=adamw works everywhere"),
    ],
)
def test_what_cannot_be_made_is_named_before_the_weights_load(settings, device, message):
    with pytest.raises(EtudeError, match=message):
        check_optimizer(load_config(settings), torch.device(device))


@pytest.mark.parametrize("general", [False, True])
def test_the_routers_loss_is_the_models_own(general):
    model, rows = make_model("mixtral"), [[1, 2, 3, 4, 5], [1, 2, 3, 9], [7, 8]]
    if general:
        model.lm_head.register_forward_hook(lambda *_: None)
    policy = Policy(model, torch.float32, frozenset())
    assert bool(policy.why_unsupported) == general
    tokens = torch.tensor([row + [0] * (5 - len(row)) for row in rows], device=policy.device)
    theirs = model(tokens, attention_mask=tokens > 0, output_router_logits=True).aux_loss
    samples = [Sample(row, [False] + [True] * (len(row) - 1), 0.0) for row in rows]
    ours = Scorer(policy, 1.0, 100, recomputes=True).router_losses(samples).mean()
    gradients = [torch.autograd.grad(loss, model.model.embed_tokens.weight)[0] for loss in (ours, theirs)]
    assert ours.item() == pytest.approx(theirs.item())
    assert relative_error(*gradients) < 1e-4
