import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import etude
from small_runs import lay_out
from tiny_models import make_policy, make_samples, plain_logprobs

from etude import EtudeError, train
from etude.algorithms.allocation.audit import Frozen, audit
from etude.algorithms.allocation.design import Forecast
from etude.algorithms.allocation.pair import Plan
from etude.jobs.frozen import audit_job
from etude.learner.scoring import Scorer
from etude.learner.sketch import Sketcher


def frozen_batches(logits, count=4):
    """With orthonormal scores, equal lengths and an exact predictor."""
    rng, batches = np.random.default_rng(0), []
    for _ in range(count):
        mean = 1 / (1 + np.exp(-rng.choice(logits, (12, 1)) - rng.normal(0, 1, (12, 8))))
        rewards, lengths = (rng.random(mean.shape) < mean).astype(float), np.full(mean.shape, 50.0)
        informative = np.flatnonzero(np.ptp(rewards, axis=1)).tolist()
        forecast = Forecast(mean, mean * (1 - mean), lengths - 1, lengths)
        gram = torch.eye(8 * len(informative), dtype=torch.float64)
        batches.append(Frozen(forecast, 1.0, rewards, lengths, informative, gram))
    return batches


def test_only_the_unweighted_designs_are_biased_and_two_level_errs_least():
    rows = {row["design"]: row for row in audit(frozen_batches([-6, -3, 0, 5]), Plan(0.4), 20_000, seed=0)}
    assert [name for name, row in rows.items() if row["biased"]] == ["adaptive, no weights", "marginal weights only"]
    rivals = [rows[name] for name in ("uniform thinning", "fewer problems", "pair")]
    assert all(row["tokens"] == pytest.approx(0.4, abs=0.003) for row in [*rivals, rows["two-level"]])
    assert all(rows["two-level"]["mse"] < row["mse"] for row in rivals)
    assert rows["two-level"]["efficiency"] > 1.3
    # Keeping a share q of orthogonal groups has error (1 - q) / q, and gains nothing for the tokens.
    assert rows["fewer problems"]["mse"] == pytest.approx(1.5, rel=0.03)
    assert rows["fewer problems"]["efficiency"] == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(("name", "lora"), [("llama", None), ("llama", []), ("bloom", None)])
def test_sketches_keep_the_inner_products_of_real_gradients(name, lora):
    policy, samples = make_policy(name, lora), make_samples()
    gradients = []
    for sample in samples:
        logprob = plain_logprobs(policy.model, sample.tokens, sample.mask).sum()
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(logprob, list(policy.trained.values()))]))
    exact = torch.stack(gradients).cpu()
    norms = torch.outer(exact.norm(dim=1), exact.norm(dim=1))
    for size, tolerance in ((32_749, 1e-4), (1009, 5 / 1009**0.5)):
        sketches = Sketcher(policy, Scorer(policy, 1.0, 1000), size)(samples)
        assert ((sketches @ sketches.T - exact @ exact.T) / norms).abs().max() < tolerance


@pytest.mark.slow
def test_the_command_prints_only_json_and_writes_nothing():
    words = lay_out(), "rollout.max_tokens=20", "rollout.group=8", "--practice", "2", "--batches", "2"
    result = json.loads(etude("audit", *words, "--json").stdout)
    biased = {row["design"] for row in result["designs"] if row["biased"]}
    assert "marginal weights only" in biased
    assert not biased & {"uniform thinning", "fewer problems", "pair", "two-level"}
    assert not result["pays"]  # Every group's rewards differ.
    assert not Path("run").exists()


def test_a_run_is_audited_at_its_checkpoint():
    job = lay_out()
    train(job, optim={"lora_rank": 2, "lr": 0.05})
    before, after = (audit_job(source, {"optim.lora_rank": 2}, 1, 2, 100) for source in (job, "run"))
    assert before["designs"][0]["mse"] != after["designs"][0]["mse"]


def test_nothing_to_audit_is_an_error():
    with pytest.raises(EtudeError, match="no group's rewards differed"):
        audit_job(lay_out(), {"reward.use": lambda completion, **_: 1.0}, 1, 2, 100)
    with pytest.raises(EtudeError, match=r"rollout\.problems must be at least 2"):
        audit_job("job.toml", {"rollout.problems": 1}, 1, 2, 100)
