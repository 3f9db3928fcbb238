"""The benchmarks' command, its stored results and their page. The experiments themselves are too slow to run here."""

import ast
import importlib
import json
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT

from etude import EtudeError
from etude.jobs import comparing
from etude.jobs.training import train_job
from etude.rewards.puzzles import given_answer, reaches

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # The command sets it, and this puts it back.
    return importlib.import_module("run")


@pytest.fixture
def results(run, monkeypatch):
    """The module of results, with copies of the published files and of the page."""
    monkeypatch.setattr(run.results, "RESULTS", shutil.copytree(run.results.RESULTS, Path("results").absolute()))
    monkeypatch.setattr(run.results, "PAGE", shutil.copy(run.results.PAGE, Path("results.md").absolute()))
    return run.results


@pytest.fixture
def made_up(run, results, monkeypatch):
    """The experiment `quickstart` gives a row for each seed at once, and misses its target with the seed 9."""

    def measure(options):
        seeds = options.seeds([1, 2])
        return results.Table([{"Seed": seed, "Tokens": 1} for seed in seeds], {}, ["Tokens"], ["nine"] * (9 in seeds))

    monkeypatch.setattr("experiments.learning.quickstart", measure)


@pytest.mark.parametrize("script", sorted(BENCHMARKS.rglob("*.py")), ids=lambda path: str(path.relative_to(BENCHMARKS)))
def test_what_a_benchmark_imports_from_etude_or_patches_exists(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "etude":
            names = [alias.name for alias in node.names]
            module = __import__(node.module, fromlist=names)
            assert [name for name in names if not hasattr(module, name)] == []
    for target in re.findall(r'patch\("(etude[\w.]+)"', script.read_text()):
        assert pkgutil.resolve_name(target) is not None


def test_every_experiment_is_listed_and_imports_and_has_help(run, capsys):
    run.main([])
    assert re.findall(r"^\| ([a-z][\w-]+) ", capsys.readouterr().out, re.MULTILINE) == list(run.EXPERIMENTS)
    for name, experiment in run.EXPERIMENTS.items():
        run.main([name, "--help"])
        assert capsys.readouterr().out.startswith(experiment.measure.__doc__.partition("\n")[0])


def test_the_page_is_not_stale(run):
    assert run.results.PAGE.read_text() == run.results.filled_page(), "Run `python benchmarks/run.py --page`."


def test_every_table_of_figures_on_the_page_is_generated(run):
    rest = run.results.MARKED_TABLE.sub("", run.results.PAGE.read_text())
    assert [line for line in rest.splitlines() if re.search(r"^\|.*(±|\| [\d.,]+ \|)", line)] == []


def test_every_result_names_its_script_commit_and_processor_and_the_page_names_it(run):
    page = run.results.PAGE.read_text()
    for name in (file.stem for file in run.results.RESULTS.glob("*.json")):
        result = run.Result.read(name)
        script, *words = result.command.split()
        assert (BENCHMARKS / script).exists()
        assert script != "run.py" or words[0] in run.EXPERIMENTS
        assert re.fullmatch(r"[0-9a-f]{7,}(, [0-9a-f]{7,})*", result.commit), "Commit the code before measuring it."
        assert result.processor in result.for_terminal()
        assert f"<!--table:{name}-->" in page or f"`{name}`" in page


def test_an_experiment_as_defined_replaces_its_result_and_its_table(run, results, made_up):
    run.main(["quickstart"])
    stored = json.loads((results.RESULTS / "quickstart.json").read_text())
    assert (stored["commit"], stored["processor"]) == (results.commit(), results.processor())
    assert not stored["carried_over"]
    assert stored["table"]["rows"] == [{"Seed": 1, "Tokens": 1}, {"Seed": 2, "Tokens": 1}]
    assert "| Seed |\n|---|\n| 1.0 |\n| 2.0 |\n\n*`run.py quickstart` on " in results.PAGE.read_text()


@pytest.mark.parametrize("variation", ["--tiny", "--seeds=7", "steps=3"])
def test_a_trial_leaves_the_published_figures_alone(run, results, made_up, variation):
    files = results.RESULTS / "quickstart.json", results.PAGE
    before = [file.read_text() for file in files]
    run.main(["quickstart", variation])
    assert [file.read_text() for file in files] == before
    assert len(list(Path("runs/benchmarks/quickstart").glob("*/trial.json"))) == 1


def test_a_missed_target_is_named_and_fails_the_command(run, made_up, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        run.main(["quickstart", "--seeds=9"])
    assert "Missed: nine." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quickstrat", "no experiment 'quickstrat'. Did you mean 'quickstart'"),
        ("growth --seeds 1", "'growth' takes no --seeds"),
        ("race steps=3", "'race' takes no key=value"),
        ("quickstart seed=3", "Use --seeds"),
        ("curator", "needs --data"),
        ("growth --only bnak", "'bnak'. The cases are: bank; steps"),
        ("race-tuning --show", "no result in"),
    ],
)
def test_a_bad_command_is_refused(run, results, words, message):
    with pytest.raises(EtudeError, match=message):
        run.main(words.split())


def test_figures_are_shown_with_their_intervals(run):
    figures = importlib.import_module("measuring.figures")
    ours, theirs = figures.mean([1, 2, 3]), figures.mean([3, 3, 3])
    assert figures.text(ours) == "2.0 ± 2.5"
    assert figures.text(figures.difference(ours, theirs), "+.1f") == "\N{MINUS SIGN}1.0 ± 2.5"
    assert figures.text(figures.geometric_mean([1, 2, 4]), ".2f") == "2.00 (0.36 to 11.19)"
    assert figures.text(figures.mean([5])) == figures.text(figures.geometric_mean([5])) == "5.0"


def test_arms_train_as_a_comparison_and_finished_runs_are_reused(run, monkeypatch):
    arms, trained = importlib.import_module("measuring.arms"), []
    monkeypatch.setattr(comparing, "train_all", lambda runs, _: trained.extend(map(train_job, runs.values())))
    options, rows = run.Options(Path("out").absolute(), tiny=True), [{"prompt": "2 3", "answer": "5"}]
    task = {"data": rows * 2, "eval": [{"prompt": "4 5", "answer": "9"}], "reward": "exact", "curriculum": "uniform"}
    given = {"`usual`": {}, "a rate, by hand": {"optim.lr": 1e-4, "steps": 50}}
    first, again = (arms.arms_table(arms.compare(options, None, task, given, [3])) for _ in range(2))
    assert [folder.settings()["optim.lr"] for folder in trained] == ["auto", 1e-4]
    assert [(row["Arm"], row["Steps"]) for row in first.rows] == [("`usual`", 2), ("a rate, by hand", 2)]
    assert first == again


def test_seconds_to_an_accuracy_are_read_between_evaluations(run):
    timed_runs = importlib.import_module("measuring.timed_runs")
    curves = [[(10, 30), (20, 50)], [(10, 60), (20, 30)], [(10, 25), (20, 39)]]
    runs = [{"curve": [{"seconds": seconds, "accuracy": accuracy} for seconds, accuracy in own]} for own in curves]
    assert timed_runs.Runs(runs, before=20).seconds_to(40) == [15, 5, None]


def test_the_small_puzzles_answers_are_right_and_their_tests_are_held_out(run, monkeypatch):
    puzzles = importlib.import_module("small.puzzles")
    monkeypatch.setattr(puzzles, "SIZES", dict.fromkeys(puzzles.SIZES, 60))
    for rows in (puzzles.countdown, puzzles.countdown_with_working):
        assert all(reaches(given_answer(r.get("working", r["answer"])), r["nums"], r["target"]) for r in rows("train"))
    for rows in (puzzles.countdown, puzzles.countdown_with_working, puzzles.streets):
        assert not {row["prompt"] for row in rows("train")} & {row["prompt"] for row in rows("eval")}
