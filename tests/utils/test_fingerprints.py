"""Which edits to a user's files change the fingerprint of their code."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from etude.utils import plugins
from etude.utils.fingerprints.code import Fingerprinter, changed_parts
from etude.utils.fingerprints.weights import weights_digest

FILES = {
    "marks.py": '''
import functools, re, tempfile, time
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from textwrap import TextWrapper
from typing import Literal

import numpy as np
import pandas as pd
import pydantic

import aids, checks
from aids import closeness
from kinds import by_kind

SCALE = 2
PATTERN = re.compile("a+")
OPTIONS = {"bonus": 0.25, "steps": 10, "lines": 4}
ARGS = Namespace(floor=-1, epochs=3)
LABELS = list({"cat", "dog", "eel"})
TABLE = np.arange(4)
INDENT = "--"
SERVER_PORT = 8001
WRAPPER = TextWrapper(width=30, initial_indent=INDENT, placeholder=f":{SERVER_PORT}", max_lines=OPTIONS["lines"])
PRICES = pd.read_csv("prices.csv")
STARTED, SCRATCH = time.time_ns(), tempfile.mkdtemp(dir=".")
API_KEY = "first-key-0001"
RULES = [lambda text: len(text) > 3]
UNUSED = 5


class Booking(pydantic.BaseModel):
    people: int = pydantic.Field(le=12)
    meal: Literal["lunch", "dinner"]


@dataclass
class Penalty:
    size: float = 0.5

    def __post_init__(self):
        self.made = time.time_ns()

    @property
    def doubled(self):
        return self.size * 2


PENALTY = Penalty()


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords) + 0

    return wrapper


@functools.cache
def tidy(text, width=80):
    return text.strip()[:width] if {"yes", "no"} & {text} else MAKERS


def bounded(limit):
    return lambda value: min(value, limit)


CAP = bounded(9)
MAKERS = {bounded, logged}


def unused():
    return 1


@logged
def score(completion, answer: str = "", **row):
    """Pays for a's."""
    from lazy import extra

    Path(SCRATCH, f"{STARTED}.txt").write_text(WRAPPER.fill(completion))
    send(dict(api_key="inline-key-0001"), API_KEY, Booking, LABELS, PRICES, by_kind, getattr(checks, f"is_{answer}"))
    good = (PATTERN.match(tidy(completion)) and closeness(completion)) or any(rule(completion) for rule in RULES)
    return CAP(SCALE * good + OPTIONS["bonus"] + ARGS.floor + aids.OFFSET + extra() + TABLE[1] - PENALTY.doubled)
''',
    "aids.py": "OFFSET = 7\nOTHER = 8\nPOWER = 3\n\ndef closeness(text):\n    return len(text) ** POWER\n",
    "checks.py": "def is_long():\n    return 15\n\ndef main():\n    return 'steps=5'\n",
    "kinds.py": "def by_kind(kind):\n    return globals()[kind]()\n\ndef short():\n    return 13\n",
    "prices.csv": "item,price\ntea,14\n",
    "lazy.py": "def extra():\n    return 11\n",
}


@pytest.fixture
def changed(monkeypatch):
    """The last names of the parts of `score` that an edit changes."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def parts(files, documented):
        for name, text in files.items():
            Path(name).write_text(text)
        importlib.invalidate_caches()
        found = Fingerprinter(
            plugins.load(f"{Path('marks.py').absolute()}:score", "reward", {}), documented, {}
        ).parts()
        for name in files:
            sys.modules.pop(Path(name).stem, None)
        return found

    def after(old, new, documented=False):
        assert sum(text.count(old) for text in FILES.values()) == 1
        edited = {name: text.replace(old, new) for name, text in FILES.items()}
        paths = changed_parts(parts(FILES, documented), parts(edited, documented))
        return {name for path in paths for name in path.replace(" ", "").split(">")[-3:]} if paths else None

    return after


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("SCALE * good", "SCALE / good", "function"),
        ("SCALE = 2", "SCALE = 3", "SCALE"),
        ('"a+"', '"a*"', "PATTERN"),
        ("0.25", "0.75", "OPTIONS.bonus"),
        ("floor=-1", "floor=-2", "ARGS.floor"),
        ('"eel"', '"elk"', "LABELS"),
        ("arange(4)", "arange(5)", "TABLE"),
        ("width=30", "width=31", "WRAPPER"),
        ('"--"', '"++"', "INDENT"),
        ('"lines": 4', '"lines": 5', "OPTIONS.lines"),
        ("tea,14", "tea,16", "PRICES"),
        ("return 13", "return 16", "short"),
        ("return 15", "return 16", "is_long"),
        ("> 3", "> 4", "RULES"),
        ('{"yes", "no"}', '{"yes", "maybe"}', "tidy"),
        ("le=12", "le=13", "Booking"),
        ('"dinner"', '"supper"', "Booking"),
        ("= 0.5", "= 0.6", "PENALTY"),
        ("self.size * 2", "self.size * 3", "doubled"),
        ("+ 0\n", "+ 1\n", ""),
        ("text.strip()", "text.lower()", "tidy"),
        ("width=80", "width=81", "width"),
        ("bounded(9)", "bounded(8)", "limit"),
        ("OFFSET = 7", "OFFSET = 6", "aids.OFFSET"),
        ("POWER = 3", "POWER = 4", "POWER"),
        ("return 11", "return 12", "extra"),
    ],
)
def test_an_edit_to_what_the_code_uses_is_named(changed, old, new, part):
    assert part in changed(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "# How much.\n\n\nSCALE = (\n    2  # Twice.\n)"),
        ('"""Pays for a\'s."""', '"""Rewritten."""\n    # And explained.'),
        ("answer: str =", "answer: int ="),
        ("and closeness(completion)) or any(", "\n        and closeness(completion)\n    ) or \\\n any(\n"),
        ('OPTIONS["bonus"]', "OPTIONS['bonus']"),
        ("UNUSED = 5", "UNUSED = 6"),
        ("OTHER = 8", "OTHER = 9"),
        ("    return 1\n", "    return 2\n"),
        ('"steps": 10', '"steps": 20'),
        ("steps=5", "steps=6"),
        ("8001", "8002"),
        ('"cat", "dog", "eel"', '"eel", "cat", "dog"'),
        ('{"yes", "no"}', '{"no", "yes"}'),
        ("{bounded, logged}", "{logged, bounded}"),
        ("epochs=3", "epochs=4"),
        ("first-key-0001", "other-key-0002"),
        ("inline-key-0001", "inline-key-0002"),
    ],
)
def test_layout_comments_keys_and_what_it_does_not_use_are_no_change(changed, old, new):
    assert changed(old, new) is None


def test_a_tools_docstring_counts_since_the_model_reads_it(changed):
    assert changed("Pays for a's.", "Pays for b's.", documented=True)


def test_code_without_source_is_told_apart_by_its_bytecode():
    def parts(text):
        exec(text, scope := {"__name__": "__main__"})
        return Fingerprinter(scope["score"], False, {}).parts()

    first = parts("LIMIT = 1\ndef score(text):\n    return len(text) > LIMIT")
    assert not changed_parts(
        first, parts("LIMIT = 1\n\ndef score(text):\n    'Long?'\n    return (len(text)\n > LIMIT)")
    )
    assert changed_parts(first, parts("LIMIT = 1\ndef score(text):\n    return len(text) < LIMIT")) == [""]
    assert changed_parts(first, parts("LIMIT = 2\ndef score(text):\n    return len(text) > LIMIT")) == [" > LIMIT"]
    assert not changed_parts(*(parts(f"def score(text):\n    return {{{items}}}") for items in ("1, 'a'", "'a', 1")))


def test_the_names_that_code_spells_are_its_strings_and_not_its_data():
    text = """
FIELDS, ROWS = {"story": 1}, [{"passage": "Owls."}]
class Booking:
    table: int
def helper(row, name="level"):
    return [row[key] for key in (*FIELDS, name)], ROWS, Booking
def score(completion, **row):
    return row["hint"] in ("a", "b") and helper(row).text
"""
    exec(text, scope := {"__name__": "__main__"})
    names = Fingerprinter(scope["score"], False, {}).spelled_names()
    assert names >= {"hint", "story", "level", "a"}
    assert names.isdisjoint({"passage", "table", "text"})


def test_weights_count_by_value_and_place_whatever_their_type():
    weight = torch.randn(40, 70, generator=torch.Generator().manual_seed(0)).bfloat16()
    nudged = weight.float()
    nudged[3, 4] = nudged[3, 4].nextafter(torch.tensor(9.0))
    versions = weight, weight.float(), nudged, weight.flip(0), weight.flip(1)
    first, same, *others = (weights_digest([("w", version)]) for version in versions)
    assert first == same
    assert len({first, *others}) == 4
