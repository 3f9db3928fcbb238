"""Which of a row's columns count as a right reply."""

import json

import pytest

from etude.data.demonstrations import ANSWER, reply_columns
from etude.jobs.inputs import read_inputs
from etude.rewards.right_replies import ReplyGrader, right_replies

ROWS = [{"prompt": f"{n} + {n}?", "answer": str(2 * n), "sum": f"{n}+{n}", "id": f"row-{n}"} for n in range(1, 9)]


def found(rewards, rows=ROWS):
    inputs = read_inputs({"data.train": rows, "reward.use": rewards})
    problems, grade = inputs.problems("data.train"), ReplyGrader(inputs.grader, lambda _, text: list(text.encode()))
    rights = (right_replies(grade, problems, column) for column in reply_columns(problems, inputs.config.data))
    return {right.column: len(right.replies) for right in rights if right}


def right(completion, answer):
    return float(answer in completion.split())


def tagged(completion):
    return 0.5 * completion.startswith("<answer>")


def adds_up(completion, answer):
    first, second = map(int, completion.split("+"))  # It raises on the other columns.
    return float(first + second == int(answer))


@pytest.mark.parametrize(
    ("rewards", "columns"),
    [
        ("exact", {"answer": 8}),
        (adds_up, {"sum": 8}),
        (lambda completion, answer: float(completion == answer) - 1, {"answer": 8}),
        (lambda completion, answer: float(completion == answer != "4"), {"answer": 7}),
        ([right, lambda completion: 0.25 * completion.isdigit()], {"answer": 8}),
        # A bare answer lacks the format, whether that has a reward of its own or is part of one.
        ([right, tagged], {}),
        (lambda completion, answer: 0.5 * right(completion, answer) + tagged(completion), {}),
        # These pay every row's reply alike, or few of them in full.
        (lambda completion: 1.0, {}),
        (lambda completion: float(len(completion) < 50), {}),
        (lambda completion, answer: float(completion == answer == "4"), {}),
        (lambda completion: None, {}),
    ],
)
def test_a_column_is_right_only_if_it_earns_the_top_score_on_its_own_row(rewards, columns):
    assert found(rewards) == columns


def test_working_comes_before_the_bare_answer():
    rows = [{"prompt": row["prompt"], "answer": f"Twice that.\n#### {row['answer']}"} for row in ROWS]
    assert list(found(lambda completion, answer: right(completion, answer.split()[-1]), rows)) == ["answer", ANSWER]


def test_a_column_of_objects_is_imitated_as_json():
    rows = [{"prompt": row["prompt"], "slots": {"total": row["answer"]}} for row in ROWS]
    assert found(lambda completion, slots: float(json.loads(completion) == slots), rows) == {"slots": 8}
