"""The manual's links lead somewhere, and its examples run as written, on a small model and for a step or two."""

import json
import re
import shlex
from pathlib import Path

import pytest
from chat_models import TAGS, byte_tokenizer
from helpers import ROOT
from tiny_models import make_model

from etude.cli import app
from etude.config import Config
from etude.jobs import comparing
from etude.jobs.training import train_job
from etude.tasks import chains, mazes

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Results takes hours, and test_discovery runs the searches. Servers have their own tests.
PAGES = [page for page in MANUAL if page.stem not in ("results", "discovery")]
ELSEWHERE = re.compile(r"engine|^etude (discover|chat|serve)")
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)
SAVED = re.compile(r"Save this as `(.+?)`:\n\n```\w+\n(.*?)```", re.DOTALL)
SMALL = {
    "rollout": {"problems": 2, "group": 4, "max_tokens": 4},
    "eval": {"problems": 2, "max_tokens": 4},
    "warm_start": {"steps": 1, "batch": 1, "until": None, "cache": False},
}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", re.sub(r"\]\(.*?\)", "", prose(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, source, folder):
    name, _, anchor = link.partition("#")
    target = folder / name if name else source
    return target.exists() and (not anchor or anchor in anchors(target / "README.md" if target.is_dir() else target))


def test_every_relative_link_leads_to_a_file_and_a_heading():
    pages = [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*/README.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)(.+?)\)", prose(page))]
    assert links
    assert [(page.name, link) for page, link in links if not leads_somewhere(link, page, page.parent)] == []


def test_every_page_that_the_code_names_exists():
    files = [ROOT / "Makefile", *ROOT.glob("src/**/*.py")]
    links = [(file, link) for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())]
    assert links
    assert [(file.name, link) for file, link in links if not leads_somewhere(link, file, ROOT)] == []


def test_the_readme_links_to_every_page():
    assert {page.name for page in MANUAL[1:]} <= set(re.findall(r"\(docs/([\w-]+\.md)", prose(MANUAL[0])))


def varied(completion, **_):
    return sum(map(ord, completion)) % 7 / 7


@pytest.fixture
def small(monkeypatch):
    tokenizer = byte_tokenizer(TAGS)
    tokenizer.save_pretrained("small")
    make_model(vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained("small")
    for name in ("train.jsonl", "test.jsonl"):
        Path(name).write_text(json.dumps({"question": f"3 + {len(name)}?", "answer": "7"}))
    Path("job.toml").write_text('model = "a/hub-name"\ndata = "train.jsonl"')
    validate = Config.model_validate

    def shrunk(given):
        given |= {name: given.get(name, {}) | own for name, own in SMALL.items()}
        if given.get("curriculum", {}).get("use") in ("curator", "pcl", "guided"):
            given["curriculum"]["warmup_steps"] = 0
        if given.get("model") == "tiny" and not given.get("team", {}).get("use"):
            given["reward"] = {"use": "test_manual:varied"}  # Untrained, it is never right.
        if given.get("model") not in (None, "tiny") and not Path(given["model"]).exists():
            given["model"] = str(Path("small").absolute())
        return validate(given | {"steps": 1})

    monkeypatch.setattr(Config, "model_validate", shrunk)
    for task in (chains, mazes):
        monkeypatch.setattr(task, "SIZES", dict.fromkeys(task.SIZES, 50))
    monkeypatch.setattr(comparing, "train_all", lambda runs, _: [train_job(own) for own in runs.values()])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.stem
)
def test_the_examples_run(page, small, isolated):
    ran = 0
    for name, text in SAVED.findall(page.read_text()):
        Path(name).write_text(text)
    for language, text in EXAMPLE.findall(page.read_text()):
        if language == "python":
            text = text.replace('Trainer(\n    model="HuggingFaceTB/SmolLM2-135M-Instruct"', 'Trainer(model="small"')
            exec(compile(text, str(page), "exec"), {"__name__": "example"})
            ran += 1
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
            if line.startswith("etude ") and not ELSEWHERE.search(command := re.split(" #| >", line)[0]):
                words = shlex.split(command)[1:]
                if "job.toml" in words:
                    words.append(f"out=job-{ran}")
                assert app(words, standalone_mode=False) is None, line
                ran += 1
    assert ran
