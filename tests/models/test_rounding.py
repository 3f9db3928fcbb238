import pytest
import torch
from tiny_models import make_model

from etude.models.policy import Policy
from etude.models.rounding import PERIOD, round_into


def rounded(exact):
    return round_into(torch.empty_like(exact, dtype=torch.bfloat16), exact).float()


@pytest.mark.parametrize("step", [2e-5, -2e-5])
def test_an_update_far_below_the_spacing_is_right_on_average_and_exact_values_stay(step):
    start = (0.2 * torch.randn(3, PERIOD - 5, generator=torch.Generator().manual_seed(0))).bfloat16().float()
    start[0, :3] = torch.tensor([0.0, -0.0, 1.0])
    assert torch.equal(rounded(start), start)
    assert (rounded(start + step) - start).mean().item() == pytest.approx(step, rel=0.05)
    assert ((start + step).bfloat16().float() - start).mean().abs() < 0.1 * abs(step)


def test_a_policy_rounds_alike_after_an_update_a_resume_and_a_fresh_load():
    trained, resumed = (Policy(make_model().cpu(), torch.bfloat16, frozenset()) for _ in range(2))
    for master in trained.masters.values():
        master.add_(1e-4)
    trained.refresh()
    resumed.load(trained.masters)
    (saved := make_model().cpu()).load_state_dict(trained.masters, strict=False)
    for other in (resumed, Policy(saved, torch.bfloat16, frozenset(), trainable=False)):
        assert all(map(torch.equal, trained.model.parameters(), other.model.parameters()))
