"""Columns that belong to the problem are shown or refused."""

import json
from pathlib import Path

import pytest

import etude
from etude.config.data import Data
from etude.data import load_problems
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


def test_choices_in_columns_that_may_count_from_either_are_refused():
    with pytest.raises(etude.EtudeError, match="from 0 or from 1"):
        read({"question": "?", "answer": 2} | dict(zip("ABCD", PETS, strict=True)))


def test_a_row_is_skipped_only_if_the_reward_cannot_score_its_answer(capsys):
    def kept(golds, **settings):
        return [row["answer"] for row in inspected([{"problem": "?", "answer": gold} for gold in golds], **settings)]

    golds = ["4", "Proof", "notfound", "proof", "N/A", "not found"]
    assert kept(golds) == ["4", "N/A", "not found"]
    assert "3 of 6 rows, from rows.jsonl, line 2 on" in (said := capsys.readouterr().err)
    assert "2 'proof', 1 'notfound'" in said
    assert kept(golds, **{"reward.use": "exact"}) == kept(golds, **{"data.placeholders": []}) == golds
    assert kept(golds, **{"data.placeholders": ["auto", "n/a"]}) == ["4", "not found"]
    assert kept(["todo", "done"]) == ["todo", "done"]
    with pytest.raises(etude.EtudeError, match="No row is left"):
        kept(["proof"])


def test_exact_takes_a_heading_whole():
    rows = [{"prompt": "?", "answer": "#### Été", "completion": text} for text in ("#### Été", "Été", "#### E\u0301té")]
    assert [row["reward"] for row in inspected(rows, **{"reward.use": "exact"})] == [1, 0, 1]


@pytest.mark.parametrize(
    "columns",
    [
        {"images": ["a.PNG"]},
        {"Image": {"bytes": b"\0", "path": None}},
        {"image_1": object()},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]},
    ],
)
def test_images_that_cannot_be_shown_are_refused(columns):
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


REWARDS = """
FIELDS = ("story",)

def by_name(completion, context):
    return 0

def by_key(completion, **row):
    return len(row["hint"]) + helper(row)

def helper(row):
    return sum(len(row[name]) for name in FIELDS)

def blind(completion, **row):
    return 0
"""
ASKED = "Which flies?"


def prompt_of(columns, settings):
    Path("mine.py").write_text(REWARDS)
    row = ({} if "question" in columns else {"prompt": ASKED}) | {"answer": "owl"} | columns
    return inspected([row], **settings)[0]["prompt"]


@pytest.mark.parametrize(
    ("columns", "settings", "prompt"),
    [
        ({"Passage": "Owls fly."}, {}, f"Passage: Owls fly.\n\n{ASKED}"),
        ({"context": "Owls fly."}, {"reward.use": "mine.py:blind"}, f"Context: Owls fly.\n\n{ASKED}"),
        ({"question": "?", "context": "Owls."}, {"reward.use": "mine.py:by_name"}, "Context: Owls.\n\n?"),
        ({"metadata": {"context": "Owls fly."}}, {}, f"Context: Owls fly.\n\n{ASKED}"),
        ({"ctxs": [{"text": "Owls.", "answer": "owl"}, {"text": "Eels."}]}, {}, f"Ctxs:\nOwls.\nEels.\n\n{ASKED}"),
        ({"table": [[1, 2]], "input": "7 kg"}, {}, f"Table: [[1, 2]]\n\n{ASKED}\n\nInput: 7 kg"),
        ({"hint": "It hoots."}, {"data.context": "hint"}, f"{ASKED}\n\nHint: It hoots."),
        (
            {"prompt": [{"role": "user", "content": "?"}], "context": "Owls."},
            {},
            [{"role": "user", "content": "Context: Owls.\n\n?"}],
        ),
        ({"context": "Which  flies", "paragraph": 3}, {}, ASKED),
        ({"context": "", "solution_text": "Owls do.", "question_type": "easy", "story": "owl"}, {}, ASKED),
        ({"text": f"{ASKED} The owl."}, {}, ASKED),
        ({"passage": "Owls fly."}, {"data.answer": "passage"}, ASKED),
        ({"context": "Owls fly."}, {"data.ignore": "context"}, ASKED),
        ({"context": "Owls fly.", "hint": "It hoots."}, {"data.context": []}, ASKED),
        ({"context": "Owls fly."}, {"reward.use": "mine.py:by_name"}, ASKED),
        ({"hint": "It hoots.", "story": "Once."}, {"reward.use": "mine.py:by_key"}, ASKED),
    ],
)
def test_what_a_question_is_about_is_shown_with_it(columns, settings, prompt):
    assert prompt_of(columns, settings) == prompt


@pytest.mark.parametrize("columns", [{"hint": "It hoots."}, {"choices": PETS}, {"story": "Once.", "answer": None}])
def test_a_column_that_may_or_may_not_be_for_the_model_is_refused(columns):
    with pytest.raises(etude.EtudeError, match=f"line 1 has '{next(iter(columns))}', which looks like part of"):
        prompt_of(columns, {"reward.use": "mine.py:blind"})


def test_every_row_is_looked_at():
    rows = [{"prompt": "?", "context": "Rare." * (number == 701)} for number in range(1000)]
    assert [row["prompt"] for row in inspected(rows)][700:702] == ["?", "Context: Rare.\n\n?"]
