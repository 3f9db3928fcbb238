"""The weights that keep rare successes alive, and going back from damage."""

import itertools
import math
import random
from pathlib import Path

import pytest
import torch
from helpers import DR_GRPO
from small_runs import outcome

import etude
from etude.algorithms.credit import credit, weighed
from etude.algorithms.objectives.exploring import (
    MAX_ODDS,
    UNLIKELIHOOD_WEIGHT,
    Exploring,
    add_unlikelihood,
    rarity,
    weight_by_rarity,
)
from etude.learner.optimizer import Optimizer
from etude.training.loop import Trainer
from etude.training.recovery import Recovery
from etude.types import Group, Problem, Rollout


def group_of(rewards):
    return Group(Problem("?", None, {}, ""), [Rollout([0], 0, [1], finish="stop", reward=r) for r in rewards])


@pytest.mark.parametrize("chance", [0.05, 0.5, 0.9])
def test_the_expected_gradient_is_that_of_a_truncated_log_of_success(chance):
    """Against MaxRL's series, by enumerating the groups of a policy with one logit."""
    size, expected = 5, 0.0
    for rewards in itertools.product([0.0, 1.0], repeat=size):
        groups = [group_of(rewards)]
        samples, _ = weight_by_rarity(groups, credit(groups, DR_GRPO))
        gradient = sum(sample.advantage * (sample.rollout.reward - chance) for sample in samples) / size
        expected += gradient * math.prod(chance if reward else 1 - chance for reward in rewards)
    series = sum((1 - chance) ** power for power in range(size - 1))
    assert expected == pytest.approx(series * chance * (1 - chance))


def unlikelihood(chance, rewards, correct=False, others=(0.0, 1.0)):
    """The advantages of a group whose replies each had this chance, beside a group with a right reply."""
    groups = [group_of(rewards), group_of(others)]
    for rollout in groups[0].rollouts:
        rollout.logprobs, rollout.correct = [math.log(chance)], correct
    for rollout in groups[1].rollouts:
        rollout.correct = rollout.reward == 1
    samples, _ = add_unlikelihood(groups, credit(groups, DR_GRPO))
    return [sample.advantage for sample in samples[: len(rewards)]]


@pytest.mark.parametrize("logit", [0.3, 2.0])
def test_a_likely_wrong_reply_follows_the_gradient_of_the_log_of_every_other_reply(logit):
    logit = torch.tensor(logit, dtype=torch.float64, requires_grad=True)
    [wanted] = torch.autograd.grad(UNLIKELIHOOD_WEIGHT * 0.7 * torch.log(1 - logit.sigmoid()), logit)
    chance = logit.sigmoid().item()
    assert [advantage * (1 - chance) for advantage in unlikelihood(chance, [0.3, 0.3])] == pytest.approx(
        [wanted.item()] * 2
    )


def test_only_a_likely_wrong_reply_of_a_flat_group_is_pushed_down_and_only_if_another_was_right():
    assert unlikelihood(1.0, [0, 0]) == [-UNLIKELIHOOD_WEIGHT * MAX_ODDS] * 2
    assert (
        unlikelihood(0.4, [0, 0])
        == unlikelihood(0.9, [0.5, 0.5], True)
        == unlikelihood(0.9, [0, 0], others=[0, 0.9])
        == [0, 0]
    )
    assert unlikelihood(0.9, [0, 0.5]) == [-0.25, 0.25]


def test_rarity_ignores_scale_and_offset_and_is_at_most_the_groups_size():
    assert rarity(group_of([0, 0, 0, 1, None])) == rarity(group_of([-7, -7, -7, 1e9])) == 4
    assert rarity(group_of([0.7] * 8)) == rarity(group_of([None, None])) == 1


def test_the_weights_go_on_copies_of_the_samples():
    samples = credit(groups := [group_of([0, 0, 0, 1])], DR_GRPO)
    assert [sample.advantage for sample in weighed(groups, samples, Exploring(DR_GRPO))] == [-1, -1, -1, 3]
    assert [sample.advantage for sample in samples] == [-0.25, -0.25, -0.25, 0.75]


def test_any_objective_may_explore_and_a_fault_in_its_weights_names_it():
    class Forgetful(etude.Objective):
        def weigh_samples(self, groups, samples):
            return samples[1:]

    explores = {"safeguards.explore": True, "steps": 1}
    assert train("dapo", objective="dapo", **explores).metrics[-1]["safeguard/rarity"] > 1
    with pytest.raises(etude.EtudeError, match=r"Forgetful\.weigh_samples .* a list of 72 samples"):
        train("own", objective=Forgetful, **explores)


ROWS = [{"prompt": f"{number}?"} for number in range(40)]


def sevens(completion):
    return float("7" in completion)


def train(out, **settings):
    usual = {"model": "tiny", "data": ROWS, "reward": sevens, "steps": 20, "checkpoint.every": 12, "out": out}
    return etude.train(**usual | {"rollout": {"problems": 12, "group": 6, "max_tokens": 2}} | settings)


@pytest.fixture
def wrecked(monkeypatch):
    """The weights are scrambled in step 14."""
    record, steps = Trainer._record, [14]

    def scramble(self, *arguments):
        record(self, *arguments)
        if self._state.tally.step in steps:
            worker, generator = self._policies.workers["actor"], torch.Generator().manual_seed(0)
            worker.load({k: torch.randn(w.shape, generator=generator) * 0.02 for k, w in worker.weights().items()})
            worker.sync()

    monkeypatch.setattr(Trainer, "_record", scramble)
    return steps


def test_weights_that_were_damaged_just_before_a_checkpoint_do_not_become_the_fallback(wrecked):
    wrecked[:] = [18]
    rows = train("run", **{"checkpoint.every": 6}).metrics
    assert [row["safeguard/went_back_to"] for row in rows if "safeguard/went_back_to" in row] == [12]


def test_a_damaged_run_goes_back_says_so_and_never_reads_the_held_out_problems(wrecked, capsys):
    run = train("run")
    [row] = [row for row in run.metrics if "safeguard/went_back_to" in row]
    assert row["safeguard/went_back_to"] == 12
    assert row["safeguard/damaged_reward"] < 0.3 < row["safeguard/restored_reward"]
    assert run.metrics[-1]["reward"] > 0.6
    for text in (capsys.readouterr().err, (run.path / "report.html").read_text()):
        assert f"By step {row['step']} the model was damaged" in text
    assert outcome(train("judged", eval=[{"prompt": "99?"}]).path)[1:] == outcome("run")[1:]


@pytest.mark.parametrize("stop", [13, 15, 17])
def test_a_run_that_goes_back_resumes_exactly(wrecked, stop):
    train("run", steps=stop)
    assert outcome(train("run").path) == outcome(train("whole").path)


def test_an_interrupted_trial_is_held_again(wrecked, monkeypatch):
    play, calls = Recovery._play, itertools.count()

    def failing(self, step):
        if next(calls) == 1:  # While the fallback's weights are loaded.
            raise etude.EtudeError("the judge is away")
        return play(self, step)

    monkeypatch.setattr(Recovery, "_play", failing)
    with pytest.raises(etude.EtudeError, match="the judge is away"):
        train("run", steps=15)
    assert "safeguard/went_back_to" in train("run", steps=15).metrics[-1]
    assert outcome(train("run").path) == outcome(train("whole").path)


def test_a_reward_that_merely_falls_sends_no_run_back():
    def taxed(completions, trainer_state):
        return [sevens(text) - 5 * (trainer_state.global_step > 13) for text in completions]

    guarded, plain = (train(f"run-{on}", reward=taxed, safeguards={"recover": on}) for on in (True, False))
    assert sum("safeguard/trial_tokens" in row for row in guarded.metrics) == 1
    assert outcome(guarded.path)[1:] == outcome(plain.path)[1:]
    assert "did not do clearly better" in (guarded.path / "report.html").read_text()
    assert not (plain.path / "fallback.safetensors").exists()


def test_going_back_halves_the_steps_and_drops_the_momentum(wrecked, monkeypatch):
    dropped, drop = [], Optimizer.drop_momentum
    monkeypatch.setattr(Optimizer, "drop_momentum", lambda self: dropped.append(drop(self)))
    rows = train("run", reward=lambda completion: sevens(completion) + random.random() / 100).metrics
    [back] = [row["step"] for row in rows if "safeguard/went_back_to" in row]
    assert len(dropped) == 1
    assert max(row.get("moved", 0) for row in rows[back:]) <= rows[0]["moved"] / 2 * 1.001


@pytest.mark.parametrize("ending", [{"steps": 11}, {"callbacks": [lambda row: row["step"] == 14]}])
def test_damage_by_the_last_update_does_not_reach_the_model(wrecked, ending, capsys):
    wrecked[:], whole = [ending.get("steps", 14)], 10 if "steps" in ending else 12
    run = train("run", eval=ROWS[:4], **ending)
    assert (run.metrics[-1]["safeguard/went_back_to"], run.metrics[-1]["eval_accuracy"]) == (whole, 1)
    assert "went back to those weights and ends with them" in capsys.readouterr().err
    assert outcome("run")[2] == outcome(train("shorter", eval=ROWS[:4], steps=whole, optim={"average": False}).path)[2]
    assert [file.name for file in run.path.glob("*.safetensors")] == ["fallback.safetensors"]


def test_a_sound_last_update_is_not_tried_and_a_trial_that_it_wins_leaves_no_trace(monkeypatch):
    trials, trial = [], Recovery._trial
    monkeypatch.setattr(Recovery, "_trial", lambda *given: trials.append(given) or trial(*given))
    train("plain", steps=3)
    assert not trials
    monkeypatch.setattr("etude.training.recovery.SUSPICIOUS_NATS", -math.inf)
    train("tried", steps=2)
    assert len(trials) == 1
    assert outcome(train("tried", steps=3).path) == outcome("plain")


def test_small_falls_between_checkpoints_add_up_to_a_trial(monkeypatch):
    recovery, rng, tried = Recovery(None, [], Path("fallback"), None, None), random.Random(0), []
    monkeypatch.setattr(recovery, "store", lambda step: None)
    monkeypatch.setattr(recovery, "_trial", lambda step, file, its_step: tried.append(its_step) or (1.0, {}))
    monkeypatch.setattr(recovery, "_stored_step", lambda file: recovery.state()["fallback_step"])
    for step in range(60):
        spread = rng.sample(range(48), 48)
        recovery.observe([group_of([place - 2 * (step // 4)]) for place in spread], step, step % 4 == 0)
        recovery.review(step + 1, step % 4 == 3)
    assert tried
    assert tried[0] < 20


def test_a_lost_fallback_is_replaced():
    train("run", steps=2)
    Path("run/fallback.safetensors").write_bytes(b"junk")
    train("run", steps=3)
    assert Path("run/fallback.safetensors").stat().st_size > 100_000
