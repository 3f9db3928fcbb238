"""A user's own environment, curriculum, allocator, objective and callback. Most are the manual's."""

import inspect
import re
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, write_manuals_classes
from small_runs import lay_out, outcome

import etude
from etude.config.sources import parse_overrides
from etude.jobs import comparing
from etude.jobs.frozen import audit_job
from etude.jobs.training import train_job
from etude.runs import checkpoints
from etude.training.loop import Trainer

NAMED = {
    "curriculum": ["curriculum=mine.py:Retry", "curriculum.args.share=0.7"],
    "allocation": ["allocation=mine.py:DropHesitant", "allocation.args.floor=0.5"],
    "objective": ["objective=mine.py:Ranked", "optim.epochs=2"],
    "environment": ["environment=mine.py:Guess", "environment.turns=3", "reward=", "allocation=mine.py:DropHesitant"],
    "callback": ["callbacks=[{use='mine.py:Patience', evaluations=2}]", "eval.threshold=0.5"],
}
SHOWN = {
    "curriculum": "curriculum/teaching",
    "allocation": "allocation/finished",
    "objective": "ratio",
    "environment": "allocation/finished",
    "callback": "best_accuracy",
}


@pytest.fixture
def job():
    write_manuals_classes()
    return lay_out()


@pytest.mark.parametrize("kind", NAMED)
def test_a_class_named_in_settings_trains_and_resumes_from_its_runs_own_settings(job, kind, capsys):
    Path("sums.jsonl").write_text("".join(f'{{"prompt": "{n}?", "secret": {n}}}\n' for n in range(10)))
    settings = parse_overrides(NAMED[kind]) | {"steps": 8}
    whole = etude.train(job, out="whole", **settings)
    assert SHOWN[kind] in whole.metrics[-1]
    etude.train(job, **settings | {"steps": 4})
    etude.train("run/config.toml", steps=8)
    ours, theirs = outcome("run"), outcome("whole")
    if kind == "environment":  # It is async, so the sampler's batches and rounding may differ.
        ours, theirs = ([(row["reward"], row["tokens"]) for row in rows] for rows, *_ in (ours, theirs))
    assert ours == theirs
    assert "afresh" not in capsys.readouterr().err


def test_other_arguments_are_another_run_and_a_built_in_drops_them(job):
    etude.train(job, steps=1, **parse_overrides(NAMED["curriculum"]))
    with pytest.raises(etude.EtudeError, match=r"curriculum.args was \{'share': 0.7\}"):
        etude.train("run/config.toml", **{"curriculum.args.share": 0.1})
    assert etude.train("run/config.toml", curriculum="uniform", out="other").metrics[-1]["step"] == 1


def test_a_function_ends_the_run_at_its_step_with_an_evaluation_and_a_model(job):
    seen = []
    run = etude.train(job, callbacks=[lambda metrics: metrics["step"] >= 3, seen.append])
    assert [row["step"] for row in seen] == [1, 2, 3]
    assert (run.metrics[-1]["step"], run.metrics[-1]["stopped"]) == (3, True)
    assert etude.evaluate("run", callbacks=[])["length"] == run.metrics[-1]["eval_length"]
    assert outcome("run")[2] == outcome(etude.train(job, steps=3, out="three").path)[2]


def test_a_class_hears_of_everything_in_order(job):
    heard = []

    class Listener:
        def on_step(self, metrics):
            metrics.update(reward=99, extra=np.float32(0.5))
            heard.append(f"step {metrics['step']}")

        def on_evaluation(self, metrics):
            heard.append(f"eval {metrics['step']}")

        def on_checkpoint(self, step, folder):
            heard.append(f"saved {step} {(folder / 'state.json').exists()}")

        def on_end(self, model):
            heard.append(f"end {(model / 'config.json').exists()}")

        def close(self):
            heard.append("closed")

    last = etude.train(job, steps=3, callbacks=Listener()).metrics[-1]
    assert ", ".join(heard) == (
        "eval 0, step 1, step 2, eval 2, saved 2 True, step 3, eval 3, saved 3 True, end True, closed"
    )
    assert (last["extra"], last["reward"] < 2) == (0.5, True)


def test_arrays_and_tensors_come_back_as_they_were_after_the_last_whole_step(job):
    class Counting(etude.Curriculum):
        def setup(self, run):
            self.problems, self.array, self.tensor = run.problems, np.zeros(2, np.int32), torch.zeros(1)

        def draw(self, count):
            self.array += 1
            self.tensor += 1
            assert self.array[0] != fails
            return self.problems[:count]

        def state(self):
            return {"array": self.array, "tensor": self.tensor}

    fails = 4
    with pytest.raises(etude.EtudeError, match=r"Counting.draw failed with AssertionError.*test_protocols.py, line"):
        etude.train(job, curriculum=Counting())
    fails = None
    etude.train(job, curriculum=(resumed := Counting()))
    assert (resumed.array.tolist(), resumed.array.dtype, resumed.tensor.item()) == ([6, 6], np.int32, 6)


def test_a_state_that_cannot_be_stored_loses_no_step_and_a_counter_stays_one(job):
    class Counting(etude.Allocator):
        def __init__(self):
            self.seen = Counter()

        def observe(self, groups):
            self.seen[str(len(self.seen))] += 1

        def state(self):
            return {"seen": set() if len(self.seen) == breaks_at else self.seen}

    breaks_at = 3
    with pytest.raises(etude.EtudeError, match="holds a set"):
        etude.train(job, allocation=Counting)
    assert checkpoints.steps(Path("run/checkpoints"))[-1] == 3
    breaks_at = None
    assert etude.train(job, allocation=Counting).metrics[-1]["step"] == 6


def test_a_misspelt_method_is_pointed_out(job, capsys):
    etude.train(job, steps=0, objective=type("Mine", (), {"advantage": first_problems, "loss": first_problems}))
    assert re.search(r"never calls Mine.advantage .* Did you mean 'advantages'", capsys.readouterr().err)


def test_a_class_that_changes_and_saves_nothing_is_pointed_out(job, capsys):
    class Forgetful:
        def __init__(self):
            self.batches = 0

        def observe(self, groups):
            self.batches += 1

    etude.train(job, allocation=Forgetful)
    assert capsys.readouterr().err.count("changes its 'batches' and has no `state` method") == 1


async def never_run(*_):
    return True


def first_problems(self, count):
    return self.problems[:count]


CURRICULUM = {"setup": lambda self, run: vars(self).update(problems=run.problems), "draw": first_problems}
AT = r" \(at .*test_protocols.py, line \d+\)"


@pytest.mark.parametrize(
    ("setting", "members", "message"),
    [
        ("curriculum", {"observe": lambda *_: None}, "needs a method 'draw'"),
        ("curriculum", {"draw": lambda self, count: [0] * count}, rf"Mine.draw{AT} returned \[0, 0, 0\]"),
        ("curriculum", CURRICULUM | {"draw": lambda self, _: self.problems}, "asked for 3 problems, and returned 6"),
        ("curriculum", CURRICULUM | {"observe": lambda *_: 1 / 0}, f"Mine.observe failed with ZeroDivision.*{AT}"),
        ("curriculum", CURRICULUM | {"state": lambda _: {"seen": {1: 2}}}, "has 'seen', which holds the key 1"),
        ("curriculum", CURRICULUM | {"state": lambda _: {"seen": set()}}, "which holds a set"),
        ("curriculum", CURRICULUM | {"metrics": {"a": "b"}}, "must be a dict of numbers"),
        ("curriculum", CURRICULUM | {"__init__": lambda self, size: None}, "from curriculum.args: missing .* 'size'"),
        ("curriculum", CURRICULUM | {"metrics": {"reward": 9}}, "would replace Etude's"),
        ("curriculum", {"draw": lambda self: []}, rf"Mine.draw{AT} must take \(self, count\)"),
        ("allocation", {"chances": lambda *_: None}, "has none of the methods of etude.Allocator"),
        ("allocation", {"probabilities": lambda *_: [1, 1]}, "a number for each of the 3 groups"),
        ("allocation", {"probabilities": lambda *_: [1, 0, 1]}, "returned 0. A probability must"),
        ("allocation", {"probabilities": lambda *_: [[1, 1, 1, 0]] * 3, "prefix": 1}, "never finished"),
        ("allocation", {"probabilities": lambda *_: [1, float("nan"), 1]}, "returned nan"),
        ("allocation", {"probabilities": lambda *_: None, "prefix": 0.5}, "prefix=0.5"),
        ("objective", {"advantages": lambda *_: [1.0]}, f"Mine.advantages{AT} returned .* here 4"),
        ("objective", {"loss": lambda _, tokens: tokens.logprobs.mean()}, r"shape \(\). It must give each token's"),
        ("objective", {"loss": lambda _, tokens: tokens.advantages}, "has no gradient"),
        ("objective", {"token_advantages": lambda _, samples: [[0.0] * 99] * len(samples)}, "trained tokens"),
        ("callbacks", {"on_step": lambda _, metrics: metrics["eval_accuracy"]}, f"KeyError: 'eval_accuracy'{AT}"),
        ("callbacks", {"on_step": never_run}, "is async"),
        ("environment", {"step": lambda *_: 1.0}, f"Mine.step{AT} returned 1.0 .* must return an etude.Step"),
        ("environment", {"step": lambda *_: etude.Step(1.0)}, "needs an `observation` or a `prompt`"),
        ("environment", {"step": lambda *_: etude.Step(None, done=True)}, "must be a finite number"),
        ("environment", {"step": lambda *_: {}[0]}, rf"Mine.step failed on .*line \d with KeyError: 0{AT}"),
        ("environment", {"step": lambda *_: None, "reset": lambda *_: ("text", {})}, "It must give text"),
        ("environment", {"step": lambda *_: None, "roles": ("a", "b")}, "name it in team.use"),
    ],
)
def test_a_mistake_is_told_with_its_place(job, setting, members, message):
    with pytest.raises(etude.EtudeError, match=message):
        etude.train(job, **{setting: type("Mine", (), members)})


def test_a_callbacks_fault_loses_no_step(job):
    with pytest.raises(etude.EtudeError, match=r"callback <lambda> failed on step 3 with ZeroDivisionError"):
        etude.train(job, callbacks=[lambda metrics: 0 / (3 - metrics["step"])])
    assert checkpoints.steps(Path("run/checkpoints"))[-1] == 3
    assert outcome(etude.train(job).path) == outcome(etude.train(job, out="whole").path)


def test_an_allocator_that_keeps_no_group_makes_an_empty_step(job):
    rare = type("Rare", (), {"probabilities": lambda self, groups: [1e-9] * len(groups)})
    assert [row["tokens"] for row in etude.train(job, steps=2, allocation=rare).metrics] == [0, 0, 0]


def test_classes_are_compared_and_audited(job, monkeypatch):
    monkeypatch.setattr(comparing, "train_all", lambda runs, _: [train_job(settings) for settings in runs.values()])
    arms = comparing.make_arms([], ["curriculum=uniform,mine.py:Retry"])
    assert len(comparing.compare_job(job, {"steps": 2}, arms, [0, 1], 1)["arms"]) == 2
    row = audit_job(job, parse_overrides(NAMED["allocation"]), 1, 2, 2000)["designs"][-1]
    assert (row["design"], row["biased"], row["mse"] > 0, 0.5 < row["tokens"] < 1) == (
        "DropHesitant",
        False,
        True,
        True,
    )


def test_the_manual_shows_the_loop_as_it_is():
    manual = (ROOT / "docs/architecture.md").read_text()
    loop = re.search(r"\n\n(    def run.*?)\n\n\S", manual, re.DOTALL)[1]
    assert loop == f"{inspect.getsource(Trainer.run)}\n{inspect.getsource(Trainer._step)}".rstrip()
    assert len(textwrap.dedent(loop).splitlines()) < 25
