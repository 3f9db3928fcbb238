"""Accuracy is given only where something says what is right, and measuring it changes no weight."""

import json
import math
import re
from pathlib import Path

import pytest
from helpers import DR_GRPO
from small_runs import outcome

import etude
from etude.algorithms.credit import credit
from etude.algorithms.objectives.exploring import add_unlikelihood
from etude.jobs.inputs import read_inputs
from etude.jobs.reporting import report_job
from etude.rewards.types import Attempt
from etude.rewards.verdicts import Verdicts
from etude.runs.comparison import comparison_text, summarise
from etude.runs.one_reply import one_reply, usual_reply
from etude.training.evaluation import measure
from etude.training.unscored import UnscoredWatch
from etude.types import Group, Problem, Rollout

ROWS = [{"prompt": f"{number}?", "answer": str(number)} for number in range(10)]
HELD_OUT = [{"prompt": f"1{number}?", "answer": str(number)} for number in range(10)]


def train(out, **settings):
    usual = {"model": "tiny", "data": ROWS, "steps": 2, "out": out, "data.eval": HELD_OUT}
    return etude.train(**usual | {"rollout": {"problems": 4, "group": 4, "max_tokens": 2}} | settings)


def page(path):
    return re.sub(r"<script.*?</script>", "", Path(path).read_text(), flags=re.DOTALL)


def number(completion):
    return json.loads(completion)


def tidy(completion):
    return 1.0


def variety(completion):
    return sum(map(ord, completion)) % 7 / 5


def verdicts(rewards, texts, weights=(), **told):
    inputs = read_inputs({"reward.use": rewards, "reward.weights": list(weights), "data.train": ROWS})
    problem = inputs.problems("data.train")[1]
    grades = inputs.grader.grade([Attempt(problem, text, [1]) for text in texts])
    return Verdicts(inputs.grader.panel, **told)([(problem, grade.details) for grade in grades])


@pytest.mark.parametrize(
    ("rewards", "texts", "told", "expected"),
    [
        ([number], ["0", "1", "null"], {}, [False, True, None]),
        ([number], ["0", "1", "0.5"], {}, [None] * 3),
        ([number], ["0", "2"], {}, [None] * 2),
        ([number], ["0", "1"], {"weights": [-1]}, [None] * 2),
        ([number, "none"], ["0", "1"], {}, [False, True]),
        (["none"], ["0"], {}, [None]),
        ([number], ["0.4", "0.5"], {"threshold": 0.5}, [False, True]),
        ([number], ["0.5", "1"], {"named": "number"}, [False, True]),
        ([tidy, number], ["0", "1"], {}, [None] * 2),
        ([tidy, number], ["0", "1"], {"threshold": 0.5}, [None] * 2),
        ([tidy, number], ["0", "1", "null"], {"named": "number"}, [False, True, None]),
        ([tidy, "exact"], ["0", "1"], {}, [False, True]),
        ([tidy, number], ["-1", '{"score": 5, "acc": 0}', '{"score": 0.2, "acc": true}'], {}, [False, False, True]),
    ],
)
def test_what_tells_right_from_wrong(rewards, texts, told, expected):
    assert verdicts(rewards, texts, **told) == expected


def test_several_rewards_show_their_means_and_no_accuracy(capsys):
    run = train("run", reward=[tidy, variety])
    said, last = capsys.readouterr().err, run.metrics[-1]
    assert [last[name] for name in ("accuracy", "eval_accuracy", "all_right", "all_wrong")] == [None] * 4
    assert not re.search(r"accuracy\D{0,20}\d", said + page("run/report.html"))
    for text in (said, page("run/report.html")):
        assert f"(tidy 1, variety {last['eval_reward/variety']:.3g})" in text
    best = json.loads(Path("run/best/etude.json").read_text())
    assert (best["accuracy"], best["reward"]) == (None, max(row.get("eval_reward", 0) for row in run.metrics))
    result = summarise({"arm": [run.metrics]}, [0])
    assert (result["arms"][0]["accuracy"], result["arms"][0]["reward"]["mean"]) == (None, last["eval_reward"])
    assert "Held-out reward" in comparison_text(result)
    train("other", reward="exact", steps=0)
    assert re.search(r"no accuracy.*Held-out reward", page(report_job([Path("run"), Path("other")], None)), re.DOTALL)


def test_a_score_between_withdraws_the_accuracy_for_good_and_across_a_resume():
    def once_half(completions, trainer_state):
        return [0.5 if trainer_state.global_step == 1 else float(text > "7") for text in completions]

    rows = train("whole", reward=once_half, steps=3).metrics
    assert [row["accuracy"] is None for row in rows[1:]] == [False, True, True]
    assert rows[-1]["eval_accuracy"] is None
    assert not re.search(r"accuracy\D{0,20}\d|[\d%] held-out accuracy", page("whole/report.html"))
    train("run", reward=once_half, **{"data.eval": None})
    train("run", reward=once_half, steps=3, **{"data.eval": None})
    assert outcome("run") == outcome(train("alone", reward=once_half, steps=3, **{"data.eval": None}).path)


def test_an_evaluation_counts_only_verdicts_that_stand_at_its_end():
    sources = [{"use": ROWS[:2], "name": "a", "reward": "exact"}, {"use": ROWS[:2], "name": "b", "reward": number}]
    inputs, texts = read_inputs({"data.train": sources}), iter(["0", "7", "1", "0.5"])
    by_rewards, attempts = Verdicts(inputs.grader.panel), []

    def play(problems, samples):
        [grade] = inputs.grader.grade([Attempt(problems[0], next(texts), [1])])
        return [Group(problems[0], [Rollout([0], 0, [1], reward=grade.reward, details=grade.details)])]

    result = measure(inputs.problems("data.train"), 1, play, by_rewards.mark, chunk=1, attempts=attempts)
    assert (result["accuracy"], result["judged"]) == (0.5, 0.5)
    assert (result["sets"]["b"]["accuracy"], result["sets"]["b"]["reward"]) == (None, 0.75)
    assert [attempt["correct"] for attempt in attempts] == [True, False, None, None]


def test_no_setting_of_evaluation_changes_the_weights():
    def hit(completion, answer):
        return float(int(answer) < 5 and completion.startswith("7"))

    demonstrations = [row | {"completion": "7"} for row in ROWS]
    warm_start = {"data": demonstrations, "lr": 5e-3, "until": 0.45, "check_every": 15, "check_problems": 10}
    usual = {"reward": hit, "warm_start": warm_start | {"steps": 30, "batch": 4}, "steps": 3}
    usual["rollout.distinct"] = False
    assert any(row.get("safeguard/doubted") for row in train("plain", **usual | {"data.eval": None}).metrics)
    for place, changed in enumerate([{"threshold": -1, "every": 1}, {"reward": "hit", "threshold": 2, "samples": 3}]):
        assert outcome(train(f"run-{place}", eval=changed, **usual).path)[2] == outcome("plain")[2]


def test_a_flat_group_just_under_another_is_not_pushed_down():
    inputs = read_inputs({"reward.use": number, "data.train": ROWS, "eval.threshold": 1.02, "eval.reward": "number"})
    problem = inputs.problems("data.train")[0]
    grades = inputs.grader.grade([Attempt(problem, text, [1]) for text in ("0.99", "0.99", "1.05", "1.05")])
    rollouts = [Rollout([0], 0, [1], [math.log(0.9)], "stop", reward=g.reward, correct=g.correct) for g in grades]
    groups = [Group(problem, rollouts[:2]), Group(problem, rollouts[2:])]
    samples, _ = add_unlikelihood(groups, credit(groups, DR_GRPO))
    assert not any(sample.advantage for sample in samples)


@pytest.mark.parametrize(
    ("replies", "answers", "correct", "share"),
    [
        ("x" * 10, [None] * 10, True, 1),
        ("x" * 19 + "y", "abcd" * 5, None, 0.95),
        ("n" * 20, "n" * 19 + "y", None, 1),
        ("x" * 10, "a" * 10, False, 1),
        ("x" * 5, "abcde", False, None),
        ("x" * 16 + "abcd", "abcd" * 5, False, None),
        ("a" * 10, "a" * 10, True, None),
        ("n" * 19 + "y", "n" * 19 + "y", True, None),
    ],
)
def test_one_reply_everywhere_is_noticed_unless_problems_are_few_or_call_for_it(replies, answers, correct, share):
    groups = [
        Group(Problem(str(place), answer, {}, ""), [Rollout([0], 0, [1], text=reply, correct=correct)])
        for place, (reply, answer) in enumerate(zip(replies, answers, strict=True))
    ]
    assert one_reply(list(map(usual_reply, groups * 2))).get("one_reply") == share


@pytest.mark.parametrize("held_out", [HELD_OUT, None])
def test_one_reply_everywhere_is_said_first(held_out, capsys):
    warm_start = {"data": [row | {"completion": "0"} for row in ROWS], "lr": 5e-3, "steps": 25, "batch": 4}
    train("run", reward=tidy, warm_start=warm_start, steps=3, **{"data.eval": held_out})
    lines, text = capsys.readouterr().err.splitlines(), page("run/report.html")
    [end] = [place for place, line in enumerate(lines) if line.startswith("Finished")]
    assert re.match(r"The model gives the same reply to 100% of .*: '0'", lines[end - 1])
    assert sum("gives the same reply" in line for line in lines[: end - 1]) == 1
    assert text.index("gives the same reply") < text.index("Finished")


@pytest.mark.parametrize(
    "settings",
    [{"steps": 1}, {"steps": 0}, {"steps": 99}, {"steps": 9, "callbacks": [lambda row: True]}, {"beside": [variety]}],
)
def test_a_reward_that_always_gives_none_stops_the_run(settings):
    def forgetful(completion):
        len(completion)

    settings = {"steps": 3} | settings
    with pytest.raises(etude.EtudeError, match="'forgetful' returned None for every reply"):
        train("run", reward=[*settings.pop("beside", []), forgetful], **settings)
    assert json.loads(Path("run/status.json").read_text())["state"] == "failed"
    assert not Path("run/model").exists()
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) < 10


def test_a_reward_that_skips_most_rows_goes_on_until_it_falls_silent():
    watch = UnscoredWatch(lambda problem: ["rare"], 1000)

    def step(score):
        groups = [Group(Problem("", None, {}, ""), [Rollout([0], 0, reward=score, details={"rare": score})])]
        watch.observe(groups)
        watch.check(groups, is_last=False)

    for score in ([None] * 9 + [1.0]) * 10 + [None] * 300:
        step(score)
    with pytest.raises(etude.EtudeError, match="in the last 320 steps"):
        list(map(step, [None] * 20))
