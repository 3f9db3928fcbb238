"""Columns that belong to the problem are shown, named in a warning, or refused."""

import json
from pathlib import Path

import pytest
from small_runs import ROWS, lay_out

import etude
from etude.config.data import Data
from etude.data import load_demonstrations, load_problems
from etude.jobs.inspection import inspect_rows

PETS = ["cat", "dog", "owl", "eel"]
LETTERED = "Which flies?\n\nA. cat\nB. dog\nC. owl\nD. eel\n\nAnswer with the letter of your choice."


def read(*rows, **settings):
    return load_problems(list(rows), "train", Data(**settings))


def inspected(rows, **settings):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(inspect_rows({"data.train": "rows.jsonl"} | settings))


def test_a_body_comes_before_its_question_once():
    row = {"Body": "Ida has 3 pears.", "Question": "How many?", "Answer": 3}
    assert read(row)[0].prompt == read(row, prompt="Question")[0].prompt == "Ida has 3 pears. How many?"
    assert read(row | {"Question": "Ida has 3 pears. How many?"})[0].prompt == "Ida has 3 pears. How many?"
    assert read(row, ignore="Body")[0].prompt == "How many?"


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": PETS, "answer": 2},
        {"choices": json.dumps(PETS), "answer": "2"},
        {"Options": PETS, "answer": "(c)"},
        {"options": ["A)cat", "B)dog", "C)owl", "D)eel"], "answer": "C"},
        {"options": dict(zip("ABCD", PETS, strict=True)), "answer": "C"},
        {"choices": {"text": PETS, "label": list("1234")}, "answerKey": "3"},
        dict(zip("ABCD", PETS, strict=True)) | {"answer": "C"},
    ],
)
def test_choices_are_shown_and_the_gold_is_a_letter(columns):
    row = {"question": "Which flies?"} | columns
    [problem] = read(row)
    assert (problem.prompt, problem.answer, problem.row) == (LETTERED, "C", row)
    assert [own["reward"] for own in inspected([row | {"completion": text} for text in ("C", "B")])] == [1, 0]


def test_one_reading_of_the_golds_must_fit_every_row():
    def golds(choices, *answers):
        return [own.answer for own in read(*({"question": "?", "choices": choices, "answer": a} for a in answers))]

    assert golds(PETS, 4, 1) == ["D", "A"]
    assert golds(PETS, "owl", "cat") == ["owl", "cat"]
    assert golds(["2", "0", "7"], 2, 0) == golds(["2", "9", "7"], "2", "0") == ["C", "A"]
    with pytest.raises(etude.EtudeError, match="row 1: the answer 2 may be a choice's number or its text"):
        golds(["2", "0", "7"], "2", "0")
    with pytest.raises(etude.EtudeError, match="row 2: the answer '9' names none of its choices"):
        golds(PETS, 0, 9)


def test_choices_that_the_question_lists_are_not_repeated():
    question = "Which flies? (a) cat (b) dog (c) owl (d) eel"
    [problem] = read({"question": question, "choices": PETS, "answer": 2})
    assert (problem.prompt, problem.answer) == (question, "C")


def test_placeholder_golds_are_skipped_and_counted(capsys):
    rows = [{"problem": "?", "answer": gold} for gold in ("4", "Proof", "notfound", "proof", "None")]
    assert [problem.answer for problem in read(*rows)] == ["4", "None"]
    assert "3 of 5 rows, from the train data, row 2 on" in (said := capsys.readouterr().err)
    assert "2 'proof', 1 'notfound'" in said
    assert len(read(*rows, placeholders=[])) == len(load_demonstrations(rows, Data(), None)) == 5
    with pytest.raises(etude.EtudeError, match="No row is left"):
        read(rows[1])


def test_a_run_that_began_with_placeholders_keeps_them():
    rows = [*ROWS, {"prompt": "9?", "answer": "proof"}]
    etude.train(lay_out(), data=rows, steps=1, **{"data.placeholders": []})
    manifest = json.loads(Path("run/manifest.json").read_text())
    del manifest["settings"]["data.placeholders"]
    Path("run/manifest.json").write_text(json.dumps(manifest))
    assert etude.train("job.toml", data=rows, steps=2).metrics[-1]["step"] == 2


@pytest.mark.parametrize(
    "columns",
    [
        {"images": ["a.PNG"]},
        {"Image": {"bytes": b"\0", "path": None}},
        {"image_1": object()},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]},
    ],
)
def test_images_are_refused(columns):
    with pytest.raises(etude.EtudeError, match=r"row 1.* image"):
        read({"prompt": "?"} | columns)


def test_what_is_no_image_is_let_through():
    assert read({"prompt": "?", "images": [], "image": "python:3.11", "figure": None})
    assert read({"prompt": "?", "images": ["a.png"]}, ignore=["images"])


def test_a_reply_in_parts_and_a_file_of_one_conversation_are_read():
    parts = [{"type": "text", "text": "1"}, {"type": "text", "text": "8"}]
    assert (
        read({"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": parts}]})[0].answer
        == "18"
    )
    [row] = inspected([{"conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": "18"}]}])
    assert row["answer"] == "18"


@pytest.mark.parametrize(
    ("columns", "settings", "warns"),
    [
        ({"Passage": "Owls fly."}, {}, True),
        ({"sql_context": ["CREATE TABLE pets"]}, {}, True),
        ({"choices": PETS}, {}, True),
        ({"context": "Which  flies"}, {}, False),
        ({"context": "", "solution_text": "Owls do.", "question_type": "easy"}, {}, False),
        ({"context": "Owls fly."}, {"data.ignore": "context"}, False),
        ({"context": "Owls fly."}, {"reward.use": "mine.py:score"}, False),
    ],
)
def test_a_column_that_is_neither_shown_nor_used_is_named(columns, settings, warns, capsys):
    Path("mine.py").write_text("def score(completion, context):\n    return 0\n")
    inspected([{"prompt": "Which flies?", "answer": "owl"} | columns], **settings)
    assert (f"not shown {next(iter(columns))!r}, as in rows.jsonl, line 1" in capsys.readouterr().err) == warns


def test_the_warning_is_in_a_runs_report():
    run = etude.train(lay_out(), data=[row | {"passage": "Long ago"} for row in ROWS], steps=1)
    assert "The model is not shown &#39;passage&#39;" in (run.path / "report.html").read_text()
