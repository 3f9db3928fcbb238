"""Runs that imitate their rows' replies, and runs that have nothing to learn from."""

import json
from pathlib import Path

import pytest
import torch
from small_runs import outcome
from tiny_models import make_policy, make_samples, plain_logprobs, relative_error, take_gradient

import etude
from etude import EtudeError
from etude.config import load_config
from etude.jobs.comparing import arm_settings, make_arms
from etude.learner.imitation import ImitationLearner
from etude.learner.optimizer import Optimizer
from etude.learner.scoring import Scorer
from etude.runs import fallbacks
from etude.runs.events import IMITATED, IMITATION_CHOICE
from etude.runs.folder import RunFolder
from etude.training.worker import PolicyWorker

ROWS = [{"prompt": f"{number}?", "answer": str(7 * number % 100)} for number in range(3, 11)]
JOB = {"model": "tiny", "data": ROWS, "reward": "exact", "rollout": {"problems": 4, "group": 4, "max_tokens": 4}}
JOB["optim.dtype"] = "float32"


def imitating(rows):
    return [row["step"] for row in rows if IMITATED in row]


@pytest.fixture
def impatient(monkeypatch):
    """Imitation ends at its second check, after step 4."""
    for name, value in {"CHECK_EVERY": 2, "PATIENCE": 1, "LEAST_FALL": 100}.items():
        monkeypatch.setattr(f"etude.training.imitation.{name}", value)


@pytest.mark.parametrize("batch_tokens", [20, 1000])
def test_the_gradient_is_that_of_the_mean_cross_entropy(batch_tokens, monkeypatch):
    policy, samples = make_policy(), make_samples()
    monkeypatch.setattr(optimizer := Optimizer(policy), "step", lambda rate: 0.0)
    report = ImitationLearner(policy, Scorer(policy, 1.0, batch_tokens), optimizer).step(samples, 0.0)
    ours = take_gradient(policy)
    (loss := -torch.cat([plain_logprobs(policy.model, s.tokens, s.mask) for s in samples]).mean()).backward()
    assert report["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(ours, take_gradient(policy)) < 1e-4


def test_the_defaults_learn_what_sampling_never_finds_and_then_sample():
    run = etude.train(**JOB, steps=170, out="run", **{"eval.every": 0})
    last = imitating(run.metrics)[-1]
    assert imitating(run.metrics) == list(range(1, last + 1))
    assert run.metrics[last]["accuracy"] > 0.8
    choices = [row[IMITATION_CHOICE] for row in run.metrics if IMITATION_CHOICE in row]
    assert ["column 'answer'" in choices[0], f"after step {last}," in choices[1]] == [True, True]
    assert f"Imitation ends after step {last}," in Path("run/report.html").read_text()


def test_a_run_that_stops_at_any_step_equals_an_unbroken_one(impatient):
    job = JOB | {"reward": lambda completion, answer: float(completion == answer) or len(completion) / 99}
    job |= {"objective.kl": 0.1, "checkpoint.every": 1}
    whole = etude.train(**job, steps=6, out="whole")
    for steps in range(7):
        etude.train(**job, steps=steps, out="broken")
    assert imitating(whole.metrics) == [1, 2, 3, 4]
    assert outcome("broken") == outcome("whole")
    assert whole.metrics[4]["kl"] < 1e-9 < whole.metrics[5]["kl"]  # The imitated weights are the reference.


def test_the_ending_says_when_a_named_method_never_ran(impatient, capsys):
    for steps in (2, 5):
        etude.train(**JOB, steps=steps, allocation="two-level", out="run")
        assert ("so allocation=two-level never ran" in capsys.readouterr().err) == (steps == 2)


def test_recovery_never_goes_back_past_imitation(impatient):
    run = etude.train(**JOB, steps=6, out="run")
    assert fallbacks.stored_step(RunFolder(run.path).fallback) == 4


def test_only_right_replies_are_imitated_and_no_row_that_the_checks_read(monkeypatch):
    rows = [{"prompt": f"{number}?", "answer": str(number), "valid": number % 5 > 0} for number in range(100, 180)]
    trained, checked = set(), set()

    def watch(owner, name, seen):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda self, own, *rest: seen.update(tuple(s.tokens) for s in own) or method(self, own, *rest)
        )

    watch(ImitationLearner, "step", trained)
    watch(PolicyWorker, "total_logprob", checked)
    job = JOB | {"data": rows, "reward": lambda completion, answer, valid: float(valid and completion == answer)}
    etude.train(**job, steps=16, out="run")
    assert checked
    assert len(trained) + len(checked) == len(trained | checked) == 64


@pytest.mark.parametrize("settings", [{"imitation": False}, {"objective": "explore"}, {"warm_start.data": ROWS}])
def test_one_setting_keeps_a_run_to_sampling(settings):
    few = {"warm_start.steps": 1} if "warm_start.data" in settings else {}
    assert not imitating(etude.train(**JOB, **settings, **few, steps=1, out="run").metrics)


def test_a_comparison_of_methods_does_not_imitate():
    def uses(varied):
        return [load_config(arm).imitation.use for arm in arm_settings({}, {}, make_arms([], [varied])).values()]

    assert uses("objective=auto,dapo") == uses("curriculum=curator,uniform") == [False, False]
    assert (uses("rollout.group=4,8"), uses("imitation=true,false")) == ([True, True], [True, False])


def test_conversations_train_with_no_reward_and_a_branch_goes_on_with_one():
    def talks(words):
        return [
            {"messages": [{"role": "user", "content": f"{w}?"}, {"role": "assistant", "content": "+-+"}]} for w in words
        ]

    for name, rows in (("train", talks(range(8))), ("test", talks(range(8, 11)))):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = etude.train(
        model="tiny", data="train.jsonl", eval="test.jsonl", steps=20, rollout={"max_tokens": 4}, out="run"
    )
    first, last = run.metrics[0], run.metrics[-1]
    assert imitating(run.metrics) == list(range(1, 21))
    assert last["eval_loss"] < first["eval_loss"] / 2
    assert last["eval_accuracy"] is last["eval_reward"] is None
    assert not Path("run/best").exists()
    assert etude.evaluate("run")["loss"] == pytest.approx(last["eval_loss"], rel=1e-4)
    assert "The held-out loss was" in Path("run/report.html").read_text()
    assert not imitating(
        etude.train(start_from="run", data="train.jsonl", reward="exact", steps=1, out="branch").metrics
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"rollout": {"max_tokens": 1}},
            "column 'answer' have 2 tokens or more, and rollout.max_tokens cuts a reply at 1",
        ),
        ({"imitation.column": "prompt"}, "most rows have no reply there that earns the top reward"),
        ({"imitation.column": "answr"}, "Did you mean 'answer'"),
        ({"reward": "none", "optim.lr": 1e-5}, "Give imitation.lr=1e-05"),
        ({"reward": None, "data": [{"prompt": "2?"}, {"prompt": "1?", "completion": "+"}]}, "row 1 has no reply"),
        ({"imitation.batch": 4, "objective": "dapo"}, "imitation.batch needs imitation"),
        ({"imitation": True, "environment": "game.py:Game"}, "imitation is for questions"),
        ({"reward": None, "data": [{"prompt": "1?", "completion": "+"}, {"prompt": "2?"}]}, "row 2 has no reply"),
        ({"reward": None, "data": [{"prompt": "1?", "completion": "+" * 9000}]}, "row 1 has 9003 tokens"),
    ],
)
def test_faults_show_before_the_model_loads(settings, message, monkeypatch):
    monkeypatch.setattr("etude.models.source.ModelSource.load_copies", None)
    with pytest.raises(EtudeError, match=message):
        etude.train(**JOB | settings, out="run")


def test_a_dead_run_stops_and_shows_a_reply_beside_what_was_wanted(capsys):
    job = JOB | {"reward": lambda completion, answer: float(completion == f"<{answer}>"), "out": "run"}
    with pytest.raises(EtudeError, match=r"(?s)none of the last 96 problems.*Reply: .*\(reward 0\)\n  Wanted:  '\d+'"):
        etude.train(**job)
    said = " ".join(capsys.readouterr().err.split())
    assert said.index("pay nothing for the rows' own answers") < said.index("Step 1 ")
    assert etude.train(**job, steps=26, safeguards={"dead_after": 0}).metrics[-1]["step"] == 26


def test_a_run_whose_graded_rewards_have_become_equal_is_not_dead():
    def settling(completions, trainer_state, **_):
        return [0.5 + index % 2 / 4 * (trainer_state.global_step == 0) for index in range(len(completions))]

    run = etude.train(**JOB | {"reward": settling}, steps=8, safeguards={"dead_after": 4}, out="run")
    assert [row["informative"] for row in run.metrics] == [1] + [0] * 7


def test_a_job_that_is_only_evaluated_has_its_warm_start():
    Path("job.toml").write_text('model = "tiny"')
    job = {"eval": ROWS, "reward": "exact", "rollout.max_tokens": 4, "optim.dtype": "float32"}
    warm = {"warm_start": {"data": [{"prompt": "2?", "completion": "21"}], "steps": 20, "batch": 1, "lr": 3e-3}}
    assert [etude.evaluate("job.toml", **own)["accuracy"] for own in (job, job | warm)] == [0, 1 / 8]


def test_a_warm_start_goes_on_from_where_it_was_stopped_unless_it_has_changed(monkeypatch):
    job = JOB | {"warm_start": {"data": ROWS, "steps": 7, "batch": 3, "lr": 1e-3}, "steps": 1}
    etude.train(**job, out="whole")
    step, calls = ImitationLearner.step, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) in (5, 13):
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(ImitationLearner, "step", counted)
    with pytest.raises(KeyboardInterrupt):
        etude.train(**job, out="broken")
    etude.train(**job, out="broken")
    assert len(calls) == 8
    assert outcome("broken") == outcome("whole")
    assert imitating(RunFolder(Path("broken/warm_start")).read_metrics()) == list(range(1, 8))
    assert not Path("broken/warm_start/checkpoints").exists()
    assert "it becomes step 0" in Path("broken/warm_start/report.html").read_text()

    with pytest.raises(KeyboardInterrupt):
        etude.train(**job | {"warm_start": job["warm_start"] | {"lr": 0.1}}, out="changed")
    etude.train(**job, out="changed")
    assert outcome("changed") == outcome("whole")
