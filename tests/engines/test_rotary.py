"""Where rotary frequencies depend on the length, a token gets what transformers gives for its own prefix alone."""

import copy
import random

import pytest
import torch
from tiny_models import DEVICE, make_model, random_tokens, relative_error, take_gradient

from etude.engines import make_engine
from etude.learner.scoring import Scorer
from etude.models.policy import Policy
from etude.types import Rollout, Sample, Sampling

SWITCH = 72
LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
FORMS = {
    "longrope": {"rope_parameters": LONGROPE | {"original_max_position_embeddings": SWITCH}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": SWITCH},
}


def alone(model, tokens):
    """The next token's log-probabilities, and the state that they come from."""
    ids = torch.tensor([tokens], device=DEVICE)
    model.model.rotary_emb(ids.float(), ids[:, :1] * 0)  # Dynamic NTK remembers the last long sequence.
    output = model(ids, output_hidden_states=True, use_cache=False)
    return output.logits[0, -1].log_softmax(-1), output.hidden_states[-1][0, -1].detach()


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("phi3", "longrope"),
        ("llama", "longrope"),
        ("granite", "longrope"),
        ("llama", "dynamic"),
        ("granite", "dynamic"),
    ],
)
def test_a_rollout_does_not_depend_on_its_batch(name, form):
    extra = {"original_max_position_embeddings": SWITCH, "sliding_window": None} if name == "phi3" else {}
    model = make_model(name, **copy.deepcopy(FORMS[form]), **extra)
    plain, policy = copy.deepcopy(model), Policy(model, torch.float32, frozenset())
    assert bool(policy.why_unsupported) == (name == "granite")
    engine, scorer, rng = make_engine(policy, 10_000), Scorer(policy, 1.0, 10_000), random.Random(0)
    opening = random_tokens(rng, 64, 64)  # Long enough to be run once for all.
    lengths = [65, SWITCH - 2, SWITCH, SWITCH + 1, SWITCH + 9]
    rollouts = [Rollout(opening + random_tokens(rng, n - 64, n - 64), n, keeps_history=True) for n in lengths]

    engine.generate(rollouts, Sampling(4), pause_at=2)
    bare = [Sample(rollout.prompt + rollout.tokens[:-1], [], 0.0) for rollout in rollouts]
    for rollout, sample, state in zip(rollouts, bare, scorer.last_states(bare), strict=True):
        expected = alone(plain, sample.tokens)[1]
        assert relative_error(torch.tensor(rollout.hidden, device=DEVICE), expected) < 1e-4
        assert relative_error(state, expected) < 1e-4
    engine.generate(rollouts, Sampling(4))
    later = [Rollout(r.prompt + r.tokens + [9] * 4, 0, history=r.history) for r in (rollouts[0], rollouts[-1])]
    engine.generate(later, Sampling(2))

    rollouts += later
    samples = [Sample(r.prompt + r.tokens, [False] * len(r.prompt) + [True] * len(r.tokens), 1.0) for r in rollouts]
    expected = torch.stack(
        [alone(plain, s.tokens[:i])[0][token] for s in samples for i, token in enumerate(s.tokens) if s.mask[i]]
    )
    assert len(expected) == 24
    assert [value for r in rollouts for value in r.logprobs] == pytest.approx(expected.tolist(), abs=2e-4)
    scored = scorer(samples)
    assert scored.tolist() == pytest.approx(expected.tolist(), abs=2e-4)
    (scored.sum() + expected.sum()).backward()
    assert relative_error(take_gradient(policy), torch.cat([w.grad.flatten() for w in plain.parameters()])) < 1e-4
