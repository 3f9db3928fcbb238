import html
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import etude
from scipy import stats
from small_runs import lay_out, outcome

from etude import EtudeError, train
from etude.cli import app
from etude.jobs.comparing import compare_job, make_arms
from etude.runs.comparison import comparison_text, summarise
from etude.runs.report import write_comparison


def curve(tokens_a_step, *accuracies):
    return [
        {"step": 10 * n, "tokens": 10 * n * tokens_a_step, "seconds": n, "eval_accuracy": accuracy}
        for n, accuracy in enumerate(accuracies)
    ]


CURVES = {
    "slow": [curve(100, 0.1, 0.3, 0.5), curve(100, 0.1, 0.5, 0.7), curve(100, 0.1, 0.2, 0.45)],
    "</script><b>fast": [curve(25, 0.1, 0.6, 0.6), curve(25, 0.1, 0.7, 0.75), curve(25, 0.1, 0.4, 0.6)],
}


def test_the_figures_equal_their_definitions():
    result = summarise(CURVES, [0, 1, 2])
    slow, fast = result["arms"]
    low, high = stats.ttest_rel([0.6, 0.75, 0.6], [0.5, 0.7, 0.45]).confidence_interval()
    difference = fast["accuracy_difference"]
    assert (difference["mean"], difference["margin"]) == pytest.approx(((low + high) / 2, (high - low) / 2))
    assert result["equal_tokens"] == 500
    assert slow["equal_tokens_accuracy"]["values"] == pytest.approx([0.2, 0.3, 0.15])
    assert (slow["step_to_match"], fast["step_to_match"]) == (20, 10)
    assert "+10.0 ± 12.4" in comparison_text(result)
    assert "500 (25.0%)" in comparison_text(result)


def ending_at(tokens_a_step, *accuracies):
    return [curve(tokens_a_step, 0.1, accuracy) for accuracy in accuracies]


def imitating(runs):
    return [[row | {"tokens": 0, "imitation/replies": 4} for row in rows] for rows in runs]


@pytest.mark.parametrize(
    ("arms", "words"),
    [
        (
            CURVES,
            r"\(500 generated tokens\), '.*fast' is ahead of 'slow' by 43.3 ± 7.2 points.*, which is beyond noise",
        ),
        # The second arm ends higher, but only by spending twice as much.
        (
            {"a": ending_at(10, 0.5, 0.6, 0.5), "b": ending_at(20, 0.7, 0.7, 0.6)},
            "'a' is ahead of 'b' by 15.0 .*beyond",
        ),
        ({"a": ending_at(10, 0.5, 0.7, 0.4), "b": ending_at(10, 0.7, 0.5, 0.6)}, "'b' is ahead of 'a' by 6.7 .*within"),
        ({"a": ending_at(10, 0.5), "b": ending_at(10, 0.9)}, "by 40.0 points.*one seed cannot tell"),
        ({"a": ending_at(10, 0.5, 0.5), "b": ending_at(10, 0.75, 0.75)}, "no measure of noise"),
        ({"a": ending_at(10, 0.5, 0.6), "b": ending_at(10, 0.6, 0.5)}, "'a' and 'b' are level"),
        (
            {"a": ending_at(10, 0.2, 0.2, 0.25), "b": ending_at(10, 0.8, 0.7, 0.8), "c": ending_at(10, 0.7, 0.75, 0.7)},
            "'b' is ahead of 'c' .* within noise; 'b' leads 'a' by 55.0 .* beyond noise",
        ),
        ({"a": ending_at(10, 0.8, 0.9), "b": imitating(ending_at(10, 0.5, 0.4))}, "seconds of training.*'a' is ahead"),
        ({"a": ending_at(10, 0.5, 0.6)}, "only one arm"),
    ],
)
def test_one_sentence_says_who_leads_at_equal_cost_in_the_terminal_and_the_page(arms, words):
    result = summarise(arms, list(range(len(next(iter(arms.values()))))))
    last = comparison_text(result).splitlines()[-1]
    assert re.search(words, last)
    assert ". " not in last
    write_comparison(Path("page.html"), result, arms)
    assert last in html.unescape(Path("page.html").read_text().partition("<table")[0])


def test_an_arms_name_stays_text_in_the_page():
    write_comparison(Path("page.html"), summarise(CURVES, [0, 1, 2]), CURVES)
    page = Path("page.html").read_text()
    assert all(f"Held-out accuracy by {axis}" in page for axis in ("steps", "generated tokens", "seconds"))
    assert "<b>fast" not in page
    assert r"\u003cb\u003efast" not in page


def test_arms_combine():
    arms = make_arms(["plain", "small: rollout.group=4 data.system='Be brief, please'"], ["allocation=full, pair"])
    assert list(arms) == [f"{arm} allocation={use}" for arm in ("plain", "small") for use in ("full", "pair")]
    expected = {"rollout.group": 4, "data.system": "Be brief, please", "allocation.use": "pair"}
    assert arms["small allocation=pair"] == expected


@pytest.mark.parametrize(
    ("named", "varied", "changes", "message"),
    [
        ([], ["steps"], {}, "--vary needs a setting and its values"),
        ([], ["steps=1,1"], {}, "would share a folder"),
        (["a/b:", "a b:"], [], {}, "would share a folder"),
        (["a: steps=1"], ["steps=2,3"], {}, "sets steps twice"),
        (["a: data.system='open"], [], {}, "no closing quotation"),
        ([], ["seed=1,2"], {}, "Use --seeds"),
        ([], ["allocation.use=full,par"], {}, "In the arm 'allocation.use=par'"),
        ([], ["data.train=sums.jsonl,gone.jsonl"], {}, "There is no file gone.jsonl"),
        ([], [], {"data.eval": None}, "No held-out data"),
        ([], [f"{key}=" + ",".join(map(str, range(99))) for key in "abc"], {}, "the limit"),
    ],
)
def test_faults_show_before_any_run_starts(named, varied, changes, message):
    with pytest.raises(EtudeError, match=re.escape(message)):
        compare_job(lay_out(), changes, make_arms(named, varied), [0], 1)
    assert not Path("run-compare").exists()


@pytest.mark.slow
def test_a_stopped_comparison_resumes_and_its_runs_are_ordinary_ones(capfd):
    words = ["compare", lay_out(), "steps=16", "--vary", "allocation.use=full,pair", "--seeds", "3-4"]
    words += ["--processes", "2", "--json"]
    metrics = Path("run-compare/allocation.use=pair/seed-3/metrics.jsonl")
    with subprocess.Popen([sys.executable, "-m", "etude", *words], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 3):
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        assert "The same command resumes" in process.stderr.read()
    assert process.returncode == 130
    assert "Saved step" in metrics.with_name("log.txt").read_text()

    result = json.loads(etude(*words).stdout)
    assert result == json.loads(Path("run-compare/comparison.json").read_text())
    alone = train("job.toml", steps=16, seed=3, allocation="pair")
    assert outcome(metrics.parent) == outcome("run")
    assert result["arms"][1]["tokens"]["values"][0] == alone.metrics[-1]["tokens"]
    app(words, standalone_mode=False)
    assert "0 of 4 runs to train" in capfd.readouterr().err
    with pytest.raises(EtudeError, match=r"optim.lr was 0.001 and is now 0.5"):
        app([*words, "optim.lr=0.5"], standalone_mode=False)


@pytest.mark.slow
def test_a_failed_run_is_named_and_the_others_finish():
    Path("faulty.py").write_text("def absent(completion):\n    return 'no score'\n")
    arms = ["--arm", "bad: reward.use=faulty.py:absent", "--arm", "good"]
    result = etude("compare", lay_out(), "steps=1", *arms, "--seeds", "0")
    assert result.returncode == 1
    assert re.search(r"bad, seed 0: failed.*absent", result.stderr)
    assert "Traceback" not in result.stderr
    assert Path("run-compare/good/seed-0/model").is_dir()


def test_an_environments_held_out_seeds_are_enough_to_compare_on(monkeypatch):
    Path("game.py").write_text(
        "class Game:\n    def reset(self, seed=None, options=None):\n        return str(seed % 9), {}\n\n"
        "    def step(self, reply):\n        return '', float(len(reply) % 2), True, False, {}\n"
    )
    job = {"model": "tiny", "environment.use": "game.py:Game", "environment.eval_seeds": 4, "out": "games"}
    job |= {"steps": 1, "rollout.problems": 2, "rollout.max_tokens": 2}
    monkeypatch.setattr("etude.jobs.comparing.train_all", lambda runs, _: [train(**own) for own in runs.values()])
    result = compare_job(None, job, make_arms([], ["rollout.group=2,4"]), [0], 1)
    assert [arm["name"] for arm in result["arms"]] == ["rollout.group=2", "rollout.group=4"]
