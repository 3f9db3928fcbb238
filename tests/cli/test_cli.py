import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TESTS, etude
from small_runs import lay_out

from etude.config import recipes

IMPORT_TIMES = ["-X", "importtime"]


def imported(result):
    """The modules that a command imported, as its table of import times names them."""
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "etude.cli" in modules) == (0, True)
    return modules


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["recipes"], ["inspect", "smallest"]])
def test_light_commands_import_neither_torch_nor_transformers(words):
    result = etude(*words, python=IMPORT_TIMES)
    assert result.stdout
    assert not {"torch", "transformers"} & imported(result)


@pytest.mark.parametrize("runs", [["default"], ["default", "team"], ["search"]])
def test_a_report_imports_neither_torch_nor_transformers(runs):
    copies = [shutil.copytree(TESTS / "format-1" / run, run) for run in runs]
    result = etude("report", *copies, "--out", "page.html", python=IMPORT_TIMES)
    assert not {"torch", "transformers"} & imported(result)
    assert Path("page.html").exists()


def test_train_shows_progress_and_eval_prints_only_json():
    job = lay_out()
    Path("scoring.py").write_text("def digits(completion, answer):\n    return sum(map(str.isdigit, completion)) / 6")
    trained = etude("train", job, "steps=2", "eval.threshold=0.5", python=IMPORT_TIMES)
    assert not {"peft", "datasets", "pandas", "math_verify"} & imported(trained)
    assert all(word in trained.stderr for word in ("step 2/2", "reward", "accuracy", "tokens/s", "left"))
    result = json.loads(etude("eval", "run", "eval.samples=4").stdout)
    assert {"pass@1", "pass@4", "pass@4_interval"} < set(result)


def test_inspect_scores_the_rows_that_have_a_completion():
    rows = [{"question": "q", "answer": "#### 1,200", "completion": text} for text in ("So 1200.", "So 12.", None)]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shown = [json.loads(line) for line in etude("inspect", "a.jsonl").stdout.splitlines()]
    assert [row.get("reward") for row in shown] == [1, 0, None]
    assert shown[2] == {"prompt": "q", "answer": "1,200"}


def test_inspect_reads_a_settings_file_as_training_does():
    Path("a.csv").write_text("ask,title\nfirst,second\n")
    Path("a.toml").write_text('[data]\ntrain = "a.csv"\nprompt = "ask"')
    assert json.loads(etude("inspect", "a.toml").stdout)["prompt"] == "first"
    assert json.loads(etude("inspect", "a.toml", "data.prompt=title").stdout)["prompt"] == "second"
    Path("a.toml").write_text("steps = 1")
    assert "No training data is set" in etude("inspect", "a.toml").stderr


def test_a_recipe_prints_as_it_is():
    assert etude("recipes", "chains").stdout == recipes.text("chains")
    assert [line.split()[0] for line in etude("recipes").stdout.splitlines()] == list(recipes.names())


@pytest.mark.parametrize(
    "words",
    [["train"], ["train", "chains", "stepz=1"], ["eval", "."], ["inspect", "no\x1b[2J.csv"], ["recipes", "../x"]],
)
def test_bad_input_exits_with_one_line(words):
    result = etude(*words)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ")
    assert result.stderr.count("\n") == 1
    assert "\x1b" not in result.stderr


@pytest.mark.slow
def test_a_script_needs_no_main_guard():
    Path("script.py").write_text(
        "import etude\nprint('ran')\n"
        "etude.train(model='tiny', data=[{'prompt': '1+1?', 'answer': 2}], steps=1, rollout={'max_tokens': 3})\n"
    )
    assert subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True).stdout == "ran\n"
