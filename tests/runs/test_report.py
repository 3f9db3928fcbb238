"""The pages, as a browser shows them, and what a run says about itself."""

import json
import re
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from helpers import etude as command
from report_pages import FIXTURE, HOSTILE, on_a_phone, shown, stored_run
from small_runs import ROWS, lay_out

import etude
from etude.config import load_config
from etude.jobs.reporting import report_job
from etude.runs import pages, progress, trackers
from etude.runs.comparison import comparison_text, summarise
from etude.runs.diagnosis import Diagnosis
from etude.runs.folder import RunFolder
from etude.training import policies


def steps_up_to(last, more=lambda step: {}):
    usual = history(lambda step: {"tokens": 100 * step, "seconds": 2.0 * step} | evaluated(step, step / 100))
    start = {"step": 0, "reward": None, "tokens": 0, "seconds": 0.0} | evaluated(0, 0.05)
    return [row | more(row["step"]) for row in [start, *usual[:last]]]


def titles(document):
    return re.findall(r'class="gtitle"[^>]*>([^<]*)', document)


def test_a_runs_page_draws_its_charts_offline_and_shows_text_as_text():
    rows = [row | {"level": HOSTILE[:70] + str(place % 2), "answer": HOSTILE} for place, row in enumerate(ROWS)]
    methods = {"curriculum": "curator", "allocation": "two-level", "eval.reward": "digits"}
    run = etude.train(lay_out(), data={"train": rows, "eval": rows}, steps=4, **methods).path
    with (run / "samples.jsonl").open("a") as file:
        for reward in (9, -9):
            sample = {"step": 4, "prompt": HOSTILE, "completion": f"{reward}{HOSTILE}", "reward": reward}
            print(json.dumps(sample | {"correct": reward > 0}), file=file)
    document = shown(report_job([run], None))
    wanted = {f"Accuracy by {axis}" for axis in ("steps", "generated tokens", "seconds of training")}
    assert wanted | {"Problems drawn, by level"} < set(titles(document))
    assert "Allocation saved about" in document
    assert "6 of 6 held-out problems are also in data.train" in document
    worst, best = document.split("Best of the latest")
    assert ">9&lt;/div&gt;&lt;/script&gt;&lt;script&gt;document" in best
    assert ">-9&lt;/div&gt;" in worst


def test_a_searchs_page_has_the_map_the_lineage_and_the_program():
    shutil.copytree(FIXTURE / "search", "search")
    with Path("search/candidates.jsonl").open("a") as file:
        print(json.dumps({"number": 4, "parent": 1, "source": HOSTILE, "error": HOSTILE}), file=file)
    document = shown(report_job([Path("search")], None))
    assert titles(document) == ["Success", "The archive: each cell's best", "Lineage"]
    assert all(text in document for text in ("The best so far", "def get_observation", "&lt;img src=x"))


def test_runs_are_laid_over_each_other_and_a_teams_page_has_its_transcript():
    for name, copy in (("agent", "a/run"), ("team", "b/<b>run")):
        shutil.copytree(FIXTURE / name, copy)
    assert command("report", "a/run", "b/<b>run").returncode == 0
    document = shown(Path("report.html"))
    assert "Training accuracy by generated tokens" in titles(document)
    assert re.findall(r'class="legendtext"[^>]*>([^<]*)', document)[:2] == ["a/run", "b/&lt;b&gt;run"]
    assert "<strong>chosen</strong>" in report_job([Path("b/<b>run")], None).read_text()
    Path("mine.html").write_text("mine")
    for runs, out, message in [
        (["a/run", "b/<b>run"], "mine.html", "not a report of Etude's"),
        (["a/run", FIXTURE / "search"], "x.html", "each kind on its own"),
        (["a"], "x.html", "not a run's folder"),
    ]:
        with pytest.raises(etude.EtudeError, match=message):
            report_job(list(map(Path, runs)), Path(out))


def test_the_pages_of_finished_stopped_crashed_and_killed_runs_say_so_and_fit_a_phone():
    def ending(error):
        def reward(completions, wanted, trainer_state, **_):
            if error and trainer_state.global_step == 1:
                raise error
            return [int(text[-1]) / 4 + len(set(reply)) / 1000 for reply, text in zip(completions, wanted, strict=True)]

        return reward

    rows = [{"prompt": f"{place}+1?", "wanted": f"{'x' * 90}{place % 3}"} for place in range(6)]
    settings = {"data": {"train": rows, "eval": rows}, "steps": 2, "eval.reward": "reward"}
    etude.train(lay_out(), reward=ending(None), out="finished", **settings)
    for out, error in (("stopped", KeyboardInterrupt()), ("crashed", ValueError(HOSTILE))):
        with pytest.raises((KeyboardInterrupt, ValueError, etude.EtudeError)):
            etude.train("job.toml", reward=ending(error), out=out, **settings)
    RunFolder(Path(shutil.copytree("stopped", "killed"))).write_status("running")
    pages = [Path(name, "report.html") for name in ("finished", "stopped", "crashed")]
    finished, stopped, crashed = on_a_phone(*pages)

    assert all(text in finished["text"] for text in ("Finished: 2 of 2 steps", "Model\ntiny", "Best model"))
    assert f"{Path('finished/model').absolute()}, from step 2" in finished["text"]
    assert re.search(r"As of \d{4}-\d\d-\d\d \d\d:\d\d", finished["text"])
    failures = finished["tables"]["Held-out failures at step 2"]
    assert sorted(row["Prompt"] for row in failures) == [row["prompt"] for row in rows]
    assert all(f"wanted: {rows[int(row['Prompt'][0])]['wanted']}" in row["Row"] for row in failures)
    for page, state in ((stopped, "Stopped"), (crashed, "Failed")):
        assert f"{state}: 1 of 2 steps" in page["text"]
        assert "(95% interval 0.0% to 39.0%) at step 0. The model has trained for 1 step since." in page["text"]
        assert all(text in page["text"] for text in ("only evaluation", "none yet", "resumes from the last checkpoint"))
    assert HOSTILE in crashed["text"]
    assert "Killed: 1 of 2 steps" in report_job([Path("killed")], None).read_text()


def test_each_set_and_source_is_shown_and_an_overlay_compares_like_with_like():
    def named(step):
        row = {f"eval/{HOSTILE}/{key[5:]}": value for key, value in evaluated(step, 0.5).items()}
        sources = {"sums": (0.5, 1.0), "words": (0.5, 0.2)} if step % 2 else {"sums": (1.0, 0.4)}
        for name, (share, accuracy) in sources.items() if step else ():
            row |= {f"source/{name}/share": share, f"source/{name}/accuracy": accuracy, f"source/{name}/reward": 0.5}
        return row | ({"teacher_kl": 0.1, "staleness": 1.0} if step else {}) | ({"stopped": True} if step == 25 else {})

    long = stored_run("long", steps_up_to(25, named), steps=30, **{"optim.lr": 0.5, "data.system": HOSTILE})
    short = stored_run("short", steps_up_to(10), steps=10, **{"optim.lr": 0.25})
    long.write_status("finished")
    mixed = stored_run(
        "mixed", [], **{"data.train": [{"use": "a.jsonl", "name": "a", "weight": 2}, {"use": "b.jsonl"}]}
    )
    assert "a.jsonl (name a, weight 2), b.jsonl" in report_job([mixed.path], None).read_text()
    attempt = {"step": 20, "set": HOSTILE, "columns": {HOSTILE: HOSTILE}, "completion": HOSTILE, "correct": False}
    scored = [("again", 0)] * 9 + [(str(place), 0) for place in range(9)] + [("partly", 0.5), ("skipped", None)]
    long.write_held_out([attempt | {"prompt": prompt, "reward": reward} for prompt, reward in scored])
    run, overlay = on_a_phone(report_job([long.path], None), report_job([long.path, short.path], None))

    assert "Ended by a callback: 25 of 30 steps" in run["text"]
    assert "at step 20. The model has trained for 5 steps since." in run["text"]
    assert "The first evaluation gave 5.0% (0.0% to 10.0%) at step 0." in run["text"]
    [held_out] = run["tables"]["Each held-out set: accuracy with its 95% interval, or else reward"]
    assert (held_out["Set"], held_out["Latest"]) == (HOSTILE, "50.0% (45.0% to 55.0%) at step 20")
    sources = run["tables"]["Training sources, over the last 10 steps"]
    assert [(row["Share"], row["Accuracy"]) for row in sources] == [("75.0%", "60.0%"), ("25.0%", "20.0%")]
    assert run["charts"]["Share by source"]["words"][:3] == [0.5, 0, 0.5]
    assert {"Accuracy by held-out set", "KL divergence from the teacher", "Staleness of rollouts"} < set(run["charts"])
    failures = run["tables"][f"Held-out failures in {HOSTILE} at step 20"]
    assert [row["Prompt"] for row in failures] == ["again", "0", "1", "2", "partly", "skipped"]

    assert "differ in length, from 10 to 25 steps" in overlay["text"]
    differing = overlay["tables"]["Runs"][1]["Settings that differ"]
    assert set(differing.splitlines()) == {"steps = 10", "optim.lr = 0.25", "data.system = (unset)"}
    accuracy = overlay["tables"]["Held-out accuracy, with 95% intervals"][0]
    assert accuracy["At the same step"] == "10.0% (5.0% to 15.0%) at step 10"
    assert accuracy["Latest"] == "20.0% (15.0% to 25.0%) at step 20"
    assert overlay["charts"]["Held-out accuracy by steps"] == {"long": [0.05, 0.1, 0.2], "short": [0.05, 0.1]}
    assert overlay["charts"]["Training accuracy by steps"] == {"long": [0.5] * 25, "short": [0.5] * 10}


def test_without_held_out_data_distinct_training_samples_are_shown_with_their_columns():
    rows = [{"prompt": f"{place}+1?", "wanted": f"only {place}"} for place in range(3)]

    def reward(completion, wanted):
        return len(set(completion)) / 100

    run = etude.train(lay_out(), data=rows, reward=reward, eval=None, steps=1)
    page = (run.path / "report.html").read_text()
    assert "There is no held-out evaluation" in page
    failures = page.split("Worst of the latest training samples")[1].split("</table>")[0]
    found = re.findall(r'"text">(\d)\+1\?<.*?<b>wanted:</b> only (\d)', failures, re.DOTALL)
    assert sorted(found) == [(digit, digit) for digit in "012"]


def test_an_overlay_leaves_each_runs_report_alone_and_warns_of_other_held_out_problems(monkeypatch):
    one, other = (stored_run(name, steps_up_to(10), **{"data.eval": "<python> eval"}) for name in ("one", "other"))
    manifest = other.manifest()
    manifest["data"]["data.eval"] = "0123456789"
    (other.path / "manifest.json").write_text(json.dumps(manifest))
    before = report_job([one.path], None).read_text()
    monkeypatch.chdir("one")
    page = report_job([Path(), Path("../other")], None)
    assert page == one.path / "overlay.html"
    assert all(text in page.read_text() for text in ("different held-out problems", "(digest 01234567)"))
    assert "differ in length" not in page.read_text()
    for runs in ([one.path, other.path], [other.path]):
        with pytest.raises(etude.EtudeError, match="the report of the folder that it is in"):
            report_job(runs, Path("../one/report.html"))
    assert one.report.read_text() == before


def test_the_page_is_refreshed_during_a_run(monkeypatch):
    monkeypatch.setattr(pages, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(pages, "REFRESH_SHARE", 1e9)
    seen = set()

    def peek(completion):
        seen.update(
            re.findall(r"Running: (\d+) of 3 steps, about", page.read_text())
            if (page := Path("run/report.html")).exists()
            else []
        )
        return len(completion)

    etude.train(lay_out(), reward=peek, steps=3, rollout={"problems": 1, "group": 2}, eval=None)
    assert seen == {"1", "2"}


def history(change):
    usual = {"all_wrong": 0.3, "all_right": 0.3, "truncated": 0.1, "entropy": 1.0, "accuracy": 0.5, "reward": 0.5}
    return [usual | {"step": step} | change(step) for step in range(1, 31)]


def evaluated(step, accuracy):
    return {} if step % 10 else {"eval_accuracy": accuracy, "eval_pass@1_interval": [accuracy - 0.05, accuracy + 0.05]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda step: {"all_wrong": 0.9}, "90% of groups were all wrong.*curriculum=curator"),
        (lambda step: {"all_right": 0.9}, "90% of groups were all right.*data.train"),
        (lambda step: {"curriculum/chosen": float(step > 5)}, "now chooses.*curriculum=uniform"),
        (lambda step: {"truncated": 0.6}, "60% of completions were cut off.*rollout.max_tokens"),
        (lambda step: {"entropy": 1.0 if step <= 10 else 0.1}, "entropy had collapsed from 1 to.*optim.lr"),
        (lambda step: {"reward": step} | evaluated(step, 0.8 - step / 100), "fell from 70.0% to 60.0%.*objective.kl"),
        (lambda step: evaluated(step, 0.8 if step < 30 else 0.1), "fell from 80.0% at step 20 to 10.0%"),
        (lambda step: {"reward": step, "eval_accuracy": 1 - step / 2e3, "eval_pass@1_interval": [0.9, 0.999]}, None),
        (lambda step: {"entropy": 1.0 if step <= 10 else 0.1, "accuracy": 0.95}, None),
        (lambda step: {"entropy": 1.0 if step <= 10 else 0.1} | evaluated(step, 0.95), None),
        (lambda step: {"reward": step} | evaluated(step, 0.8 - step / 1000), None),
        (lambda step: {"reward": -step} | evaluated(step, 0.8 - step / 100), None),
        (lambda step: {"all_wrong": float(step < 6)}, None),
    ],
)
def test_each_trouble_is_named_once_with_a_setting_and_noise_is_not(change, words):
    diagnosis = Diagnosis()
    said = [text for row in history(change) for text in diagnosis.news(row)]
    assert len(said) == len(diagnosis.findings()) == bool(words)
    assert not words or re.search(words, said[0])


@pytest.mark.parametrize(("score", "words"), [(0.0, "all wrong"), (1.0, "all right")])
def test_a_run_says_what_is_wrong_in_the_terminal_and_the_page(score, words, capsys):
    held_out = [{"prompt": "9+9?"}, {"prompt": " 1+1?\n"}]
    run = etude.train(lay_out(), reward=lambda completion: score, eval=held_out, steps=10, checkpoint={"every": 0})
    for text in (capsys.readouterr().err, (run.path / "report.html").read_text()):
        assert f"100% of groups were {words}" in text
        assert "Leaving out 1 of the 6 rows of data.train" in text
        assert "sums.jsonl, line 2, which repeats the eval data, row 2" in text


def test_tensorboard_gets_every_step_once_across_a_resume():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    etude.train(lay_out(), tracker="tensorboard", steps=4)
    shutil.rmtree("run/checkpoints/step-000004")
    rows = etude.train("job.toml", tracker="tensorboard").metrics
    board = events.EventAccumulator("run/tensorboard").Reload()
    assert [own.step for own in board.Scalars("reward")] == [row["step"] for row in rows[1:]]
    assert [own.value for own in board.Scalars("reward")] == pytest.approx([row["reward"] for row in rows[1:]])
    assert [own.step for own in board.Scalars("eval_reward")] == [0, 2, 4, 6]
    assert not [name for name in board.Tags()["scalars"] if "accuracy" in name]


def test_two_runs_of_one_name_each_resume_their_own_record_in_trackio(monkeypatch):
    def init(name, **_):
        names.append(name)
        return SimpleNamespace(name=name)

    names = []
    monkeypatch.setitem(sys.modules, "trackio", SimpleNamespace(init=init))
    for out in ("one/run", "other/run", "one/run"):
        Path(out).mkdir(parents=True, exist_ok=True)
        trackers.Trackers(load_config({"tracker.use": "trackio", "out": out}), 0)
    assert names[0] == names[2] != names[1]


@pytest.mark.parametrize(
    ("name", "logs", "opens"), [("wandb", "run.log", "init"), ("mlflow", "log_metrics", "start_run")]
)
def test_a_record_that_the_script_began_is_logged_to_and_left_open(monkeypatch, name, logs, opens):
    library = Mock(**{"run.id": "1", "active_run.return_value.info.run_id": "1"})
    monkeypatch.setitem(sys.modules, name, library)
    with closing(trackers.Trackers(load_config({"tracker.use": name, "out": "."}), 0)) as tracker:
        tracker.on_log({"step": 1, "reward": 0.5})
    assert {call[0] for call in library.mock_calls} & {logs, opens, "run.finish", "end_run"} == {logs}


def test_a_tracker_that_fails_does_not_stop_the_run_and_a_missing_one_is_named(monkeypatch, capsys):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr(trackers.TensorBoard, "log", lambda *_: 1 / 0)
    assert len(etude.train(lay_out(), tracker="tensorboard", steps=2).metrics) == 3
    assert capsys.readouterr().err.count("'tensorboard' failed") == 1
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(etude.EtudeError, match="pip install wandb"):
        etude.train("job.toml", tracker=["wandb"])


def test_with_several_rewards_the_judge_is_named_wherever_accuracy_is_shown(capsys):
    def tidy(completion):
        return 1.0

    def right(completion):
        return len(completion) / 100

    job = lay_out()
    run = etude.train(job, reward=[tidy, right], eval={"reward": "tidy"}, steps=1)
    said = capsys.readouterr().err
    assert "Accuracy counts a score of at least 1 from 'tidy'" in said
    assert "accuracy (tidy) 100%" in said
    assert re.search(r"held-out accuracy 100.0% .*, judged by 'tidy' \(eval.reward\)", said)
    page = (run.path / "report.html").read_text()
    assert all(text in page for text in ("judged by &#39;tidy&#39;", "Accuracy (tidy) by steps", "Learning rate"))
    assert "judged by 'tidy'" in comparison_text(summarise({"arm": [run.metrics]}, [0]))
    result = etude.evaluate("run", reward=[tidy, right], eval={"reward": "right"})
    assert (result["judge"], result["accuracy"]) == ("right", 0)
    assert "judge" not in etude.train(job, reward=right, steps=1, out="one").metrics[-1]


def test_a_long_evaluation_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_HEARTBEAT", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(policies, "CPU_CHUNK", 2)

    def slow(completion):
        time.sleep(0.1)
        return 1.0

    etude.evaluate(lay_out(), reward=slow, device="cpu")
    assert set(re.findall(r"evaluating: (\d)/6 problems", capsys.readouterr().err)) >= {"0", "2", "4"}
