"""What a run trains on, and the fingerprints by which it knows its data."""

import dataclasses
import datetime
import hashlib
import json
import os
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from etude.data.digests import encoded
from etude.jobs.inputs import read_inputs
from etude.jobs.training_data import read_training_data
from etude.runs.upgrade import upgraded_manifest, with_data

ROWS = [{"prompt": f"{n}+1?", "answer": str(n + 1), "id": n} for n in range(4)]


def read(train, held_out=None, **settings):
    return read_training_data(read_inputs({"data.train": train, "data.eval": held_out} | settings))


def test_held_out_rows_are_not_trained_on_or_imitated():
    held_out = [{"question": " 1+1?", "answer": 2.0, "id": 9, "system": "Be brief."}]
    data = read(ROWS, held_out, **{"warm_start.data": ROWS[1:3]})
    assert [problem.row["id"] for problem in data.bank] == [0, 2, 3]
    assert [reply for _, reply in data.demonstrations] == ["3"]
    assert data.warnings[0].startswith("Leaving out 1 of the 4 rows of data.train")
    assert data.warnings[1].startswith("Leaving out 1 of the 2 rows of warm_start.data")
    assert data.fingerprints["data.train"] == read(ROWS).fingerprints["data.train"]


def test_where_all_are_held_out_all_are_trained_on_and_the_run_says_so():
    data = read(ROWS, ROWS)
    assert len(data.bank) == 4
    assert "figures are of training problems" in data.warnings[0]
    sources = [{"name": "a", "use": ROWS[:2], "weight": 1}, {"name": "b", "use": ROWS[2:], "weight": 1}]
    assert [problem.row["id"] for problem in read(sources, ROWS[:3]).bank] == [0, 1, 3]


@pytest.mark.parametrize("column", ["answer", "passage", "slots"])
def test_one_prompt_may_be_two_problems(column):
    rows = [{"prompt": "Who?", column: value} for value in ("Ada", "Ben")]
    data = read(rows, rows[:1], **{"reward.use": lambda completion, slots=None: 0})
    assert [problem.row for problem in data.bank] == rows[1:]


@dataclasses.dataclass(slots=True)
class Point:
    x: int


def holding_itself(n):
    point = Point(n)
    point.x = [n, point]
    return point


@pytest.mark.parametrize(
    "make",
    [
        Decimal,
        np.int64,
        np.float32,
        lambda n: np.arange(5000) * (np.arange(5000) == 2500) * n,
        lambda n: torch.tensor([n], dtype=torch.bfloat16),
        lambda n: datetime.date(2024, 1, n),
        datetime.timedelta,
        bytes,
        lambda n: {"a", n},
        lambda n: {(1, 2): n, "lock": threading.Lock()},
        lambda n: 10**5000 + n,
        Point,
        holding_itself,
    ],
)
def test_a_fingerprint_changes_with_any_value(make):
    first, again, other = (read([{"prompt": "?", "value": make(n)}]).fingerprints for n in (1, 1, 2))
    assert first == again != other


def test_a_fingerprint_is_the_same_in_another_process():
    value = "[set('abcdef'), object(), len, range(3)]"
    code = f"from etude.data.digests import encoded; print(encoded({value}))"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == encoded(eval(value))


def test_a_fingerprint_does_not_depend_on_the_format():
    rows = [{"prompt": "a?", "answer": 2, "level": 0.5}, {"prompt": "b?", "answer": 3}]
    Path("a.csv").write_text("level;answer;prompt\n0,5;2;a?\n;3;b?\n0,5;5;Total\n")
    sources = [rows, iter(rows), datasets.Dataset.from_list(rows), "a.csv"]
    assert len({read(source).fingerprints["data.train"] for source in sources}) == 1


def upgraded(data, rows):
    """Whether a run that stored a digest of these rows knows `data` as its own, and whether its bank has changed."""
    digest = hashlib.sha256("".join(map(json.dumps, rows)).encode()).hexdigest()
    manifest = with_data(upgraded_manifest({"settings": {}, "data": {"data.train": digest}}), data, 3)
    return manifest["data"]["data.train"] == data.fingerprints["data.train"], manifest["upgraded"]["has_other_bank"]


def test_a_run_without_fingerprints_knows_its_data_though_it_is_read_better():
    Path("a.csv").write_text("prompt;answer;context\na?;1,5;One.\nb?;n/a;\nTotal;1,5;\n")
    then = [{"prompt": "a?", "answer": "1,5", "context": "One."}, {"prompt": "Total", "answer": "1,5", "context": ""}]
    data = read("a.csv")
    assert upgraded(data, then) == (True, True)
    assert upgraded(data, then[:1]) == (False, True)
    assert upgraded(read(ROWS, ROWS[:1]), ROWS) == (True, True)
    padded = datasets.Dataset.from_list([{"prompt": "?", "slots": {name: 1}} for name in "ab"])
    assert upgraded(read(padded), padded) == (True, False)
    assert upgraded(read(iter(ROWS)), ROWS) == (True, False)
