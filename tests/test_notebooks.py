"""The notebooks, run in a real kernel on a small model."""

import html
import json
import os
import re
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import CompletedProcess

import nbformat
import pytest
from chat_models import PLAIN, byte_tokenizer
from helpers import ROOT
from jupyter_client.manager import start_new_kernel
from small_runs import contents
from tiny_models import make_model

from etude.errors import EtudeError
from etude.utils.notebook import in_cell

pytestmark = pytest.mark.xdist_group("notebooks")
CSV, REWARD = "train_on_your_csv", "write_your_own_reward"
SMALL = "MODEL, STEPS, EXAMPLE_STEPS, MAX_TOKENS, HELD_OUT = {!r}, 1, 1, {}, 4"
VARIED = "def reward(completion, **row):\n    return SCALE * (sum(map(ord, completion)) % 7 / 7)"
POLICIES = "import gc; print(sum(type(each).__name__ == 'Policy' for each in gc.get_objects()))"


def cells(name):
    book = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    return {cell.id: cell.source for cell in book.cells if cell.cell_type == "code"}


@dataclass
class Output:
    printed: str = ""
    pages: list[str] = field(default_factory=list)
    error: list[str] = field(default_factory=list)


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def attempt(self, code, interrupt_at=None):
        """Run a cell. Once it displays a text that holds `interrupt_at`, press the stop button."""
        output = Output()

        def receive(message):
            nonlocal interrupt_at
            content = message["content"]
            output.printed += content.get("text", "") if content.get("name") == "stdout" else ""
            output.error += content.get("traceback", [])
            if page := content.get("data", {}).get("text/html"):
                output.pages.append(page)
                if interrupt_at and interrupt_at in page:
                    interrupt_at = None
                    self._manager.interrupt_kernel()

        self._client.execute_interactive(code, output_hook=receive, stop_on_error=False, timeout=600)
        return output

    def run(self, code):
        output = self.attempt(code)
        assert not output.error, "\n".join(output.error)
        return output

    def run_notebook(self, name, changes, until=None):
        """Run the cells in order, with `changes` after the settings, and return each one's output by its id."""
        outputs = {}
        for id, code in cells(name).items():
            if id == until:
                break
            outputs[id] = self.run(f"{code}\n{changes}" if id == "settings" else code)
        return outputs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer(PLAIN)
    tokenizer.save_pretrained(folder)
    make_model(vocab_size=len(tokenizer), max_position_embeddings=512).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    manager, client = start_new_kernel(cwd=home, env=os.environ | {"IPYTHONDIR": str(home)})
    yield Kernel(manager, client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(started):
    caches = {name: os.environ[name] for name in ("ETUDE_CACHE", "HF_DATASETS_CACHE")}
    started.run(f"import os; os.chdir({os.getcwd()!r}); os.environ.update({caches!r})\n%reset -f")
    return started


@pytest.mark.parametrize("name", [CSV, REWARD])
def test_a_notebook_is_valid_and_is_stored_without_outputs(name):
    nbformat.validate(book := nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4))
    assert not any(cell.get("outputs") for cell in book.cells)
    assert cells(name)["install"] == cells(CSV)["install"]


def test_the_install_cell_takes_a_copy_and_never_a_name_on_pypi(monkeypatch):
    commands, code = [], cells(CSV)["install"]
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    monkeypatch.setattr("subprocess.run", lambda words, **_: commands.append(words) or CompletedProcess(words, 0))
    exec(code.replace('".."', repr(str(ROOT))), {})
    with pytest.raises(FileNotFoundError, match="Set SOURCE"):
        exec(code.replace('".."', '"etude"'), {})
    assert [words[-1] for words in commands] == [str(ROOT)]


def test_the_csv_notebook_trains_on_a_users_file_and_exports_it(kernel, model):
    assert "500 rows to train on" in kernel.run_notebook(CSV, "", until="train")["data"].printed
    rows = [f'"{number} is, odd?",{["no", "yes"][number % 2]},unused' for number in [*range(24), 3]]
    Path("mine.csv").write_text("\n".join(["asked,said,hint", *rows, ",yes,"]), encoding="utf-8-sig")
    own = "CSV, PROMPT, ANSWER = 'mine.csv', 'asked', 'said'"
    outputs = kernel.run_notebook(CSV, f"{SMALL.format(model, 4)}\n{own}")
    assert "20 rows to train on, 4 to test on, 2 blank or repeated" in outputs["data"].printed
    assert re.search(r'<progress value="1" max="1">.*step 1/1', outputs["train"].pages[-1])
    assert "held-out accuracy" in outputs["train"].printed
    [frame] = outputs["report"].pages
    assert Path("runs/my-csv/report.html").read_text() in html.unescape(frame)
    assert re.search("Trained: .*Before: ", outputs["chat"].printed, re.DOTALL)
    assert outputs["use"].printed.strip() in outputs["chat"].printed
    kernel.run(cells(CSV)["export"])


def test_the_reward_notebook_runs_and_its_reward_pays_for_right_working_alone(kernel, model):
    outputs = kernel.run_notebook(REWARD, SMALL.format(model, 2))
    assert outputs["chat"].printed.count("Trained:") == 3
    assert "| This export, on the same" in Path("runs/word-problems/export/README.md").read_text()
    replies = ["14 - 6", "(14) - 6 ", "14 + 6", "8", "8 + 0", "14 ** 6", "14 (6)", "-14 - 6", "14 -", "... 14 6", ""]
    scores = kernel.run(f"print([reward(reply, **example) for reply in {replies!r}])").printed
    assert json.loads(scores) == [1, 1] + [0] * 9


def test_an_interrupt_never_leaves_a_library_half_imported(kernel):
    Path("library.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nIS_WHOLE = True\n")
    Path("scores.py").write_text("import library\ndef score(completion, **row):\n    return 0.0\n")
    job = "model='tiny', data=[{'prompt': '1?'}], reward='scores.py:score', steps=10_000, safeguards={'dead_after': 0}"
    assert kernel.attempt(f"import etude\netude.train({job})").error == ["Interrupted."]
    assert kernel.run("import sys\nprint(sys.modules['library'].IS_WHOLE)").printed == "True\n"


@pytest.mark.parametrize("error", [KeyboardInterrupt, EtudeError])
def test_a_job_that_is_stopped_inside_a_closure_keeps_nothing_alive(error, monkeypatch):
    monkeypatch.setattr("etude.utils.notebook.in_notebook", lambda: True)
    alive = weakref.WeakSet()

    @in_cell()
    def job():
        alive.add(weights := type("Weights", (), {}))

        def step():
            raise error(weights.__name__)

        step()

    with pytest.raises(error) as kept:
        job()
    assert (kept.value.args, len(alive)) == (("Weights",), 0)


@pytest.mark.slow
def test_a_cell_is_interrupted_and_its_reward_is_edited_without_a_restart(kernel, model):
    train, first = cells(REWARD)["train"], Path("runs/word-problems").absolute()
    kernel.run_notebook(REWARD, SMALL.format(model, 2), until="train")

    failed = kernel.attempt(f"def reward(completion, **row):\n    return 1 / 0\n{train}")
    assert re.fullmatch(r"EtudeError: The reward 'reward' failed .* \(at Cell In\[\d+\], line 2\).*", *failed.error)

    kernel.run(f"SCALE, STEPS = 1, 10_000\n{VARIED}")
    stopped = kernel.attempt(train, interrupt_at="step 1/")
    assert stopped.error == ["Interrupted."]
    assert kernel.run(POLICIES).printed == "0\n"
    step = int(re.search(r"Saved step (\d+)", stopped.printed)[1])

    kernel.run(f"STEPS = {step + 1}\n# A comment changes nothing.\n{VARIED}")
    assert f"Resuming from step {step}." in kernel.run(train).printed
    before = contents(first)

    edited = kernel.run(f"{VARIED.replace('% 7', '% 5')}\n{train}\nprint(run.path.name)").printed
    assert re.search(r"reward 'reward' has changed.*A new run begins in \S+-2, from the base", edited, re.DOTALL)
    assert edited.endswith("word-problems-2\n")
    assert contents(first) == before

    undone = kernel.run(f"{VARIED}\n{train}\nprint(run.path.name)").printed
    assert "A new run" not in undone
    assert undone.endswith("word-problems\n")
