"""The same held-out problems at a run's start and at its end."""

import shutil
from pathlib import Path

from report_pages import FIXTURE, HOSTILE, on_a_phone, stored_run
from small_runs import ROWS, lay_out

import etude
from etude.jobs.reporting import report_job
from etude.runs.before_after import before_after
from etude.runs.folder import RunFolder
from etude.training import evaluation
from etude.training.evaluation import measure, store_evaluation
from etude.types import Group, Problem, Rollout

HELD_OUT = [{"prompt": f"{digit}+2?"} for digit in range(5)]


def section(name):
    folder = RunFolder(Path(name))
    return before_after(folder, folder.read_metrics())


def replies(name, column):
    return {each[column]["prompt"]: each[column]["completion"] for each in section(name).problems}


def latest(name):
    return {attempt["prompt"]: attempt["completion"] for attempt in RunFolder(Path(name)).held_out.rows()}


def test_the_first_replies_outlast_resuming_and_branching():
    job = {"data": ROWS, "eval": HELD_OUT, "optim.lr": 0.01}
    etude.train(lay_out(), steps=0, out="untrained", **job)
    assert section("untrained") is None
    for steps in (2, 4):
        etude.train("job.toml", steps=steps, **job)
        assert section("run").headings == ["Before (step 0)", f"After (step {steps})"]
        assert replies("run", 0) == latest("untrained") != latest("run") == replies("run", 1)

    ended = latest("run")
    etude.train(start_from="run", out="branch", steps=1, **job)
    shutil.rmtree("run")
    etude.train(start_from="run", out="branch", steps=2, **job)
    assert section("branch").headings == ["Earlier run, run (step 0)", "Before (step 0)", "After (step 2)"]
    assert [replies("branch", column) for column in range(3)] == [latest("untrained"), ended, latest("branch")]
    etude.train(start_from="branch", out="twig", steps=1, **job)
    assert replies("twig", 0) == latest("untrained")
    etude.train(start_from="branch", out="other", steps=1, **job | {"eval": [{"prompt": "9+9?"}]})
    assert section("other").headings == ["Before (step 0)", "After (step 1)"]


def test_an_earlier_versions_run_goes_on_without_the_section():
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    etude.train("steered.toml", out="steered", steps=4)
    assert section("steered") is None
    assert "before and after" not in Path("steered/report.html").read_text()


def test_every_problem_is_counted_and_each_kind_of_change_is_shown_side_by_side_on_a_phone(monkeypatch):
    monkeypatch.setattr(evaluation, "ATTEMPTS_KEPT", 15)
    folder = stored_run("run", [])
    problems = [Problem(f"{number}{HOSTILE}", "yes", {}, f"line {number}") for number in range(60)]
    for step, is_right in ((0, lambda number: number < 2), (3, lambda number: 0 < number < 50 and number != 5)):

        def play(batch, samples, is_right=is_right):
            said = [(is_right(problems.index(problem)), problem) for problem in batch]
            texts = {True: "yes", False: "no" * 200}
            return [Group(p, [Rollout([0], 0, [1], text=texts[ok], reward=float(ok), correct=ok)]) for ok, p in said]

        result = measure(problems, 1, play, lambda groups: None, attempts=(attempts := []))
        store_evaluation(folder, step, attempts, None)
        folder.metrics.append([{"step": step, "tokens": 0, "seconds": 0, "eval_accuracy": result["accuracy"]}])
    [page] = on_a_phone(report_job([folder.path], None))

    assert "Of 60 held-out problems, 47 went from wrong to right, and 1 from right to wrong." in page["text"]
    table = page["tables"]["before-after"]
    verdicts = [tuple("right" in row[heading] for heading in ("Before (step 0)", "After (step 3)")) for row in table]
    assert verdicts == [(False, True)] * 5 + [(True, False), (False, False), (True, True)]
    assert HOSTILE in table[0]["Problem"]
    assert page["replies_side_by_side"]
