"""The generated benchmarks, and their checkers."""

import itertools
import json
import re
from pathlib import Path

import pytest

import etude
from etude import EtudeError
from etude.config.data import Data
from etude.data import load_problems
from etude.jobs.inspection import inspect_rows
from etude.rewards.answers import is_right
from etude.rewards.resolve import BUILT_IN
from etude.rewards.types import Attempt, Context
from etude.tasks import TASKS, arc, countdown, zebra


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for module in (arc, countdown, zebra):
        monkeypatch.setattr(module, "SIZES", {"train": 150, "eval": 60, "demonstrations": 30})
    monkeypatch.setattr(arc, "TINY_SIZES", {"train": 1500, "eval": 100})


def accepts(reward, problem, text):
    return BUILT_IN[reward](None)([Attempt(problem, text, [])], Context())[0].value == 1


def boxed(answer):
    return rf"\boxed{{{answer}}}"


def problem(**row):
    return load_problems([row], "train", Data())[0]


@pytest.mark.parametrize("name", ["countdown", "zebra", "arc"])
def test_every_gold_answer_is_accepted_and_the_hard_level_is_held_out(name):
    train, held_out, hard, shown = (
        load_problems(task, split, Data())
        for task, split in [(name, "train"), (name, "eval"), (f"{name}-hard", "eval"), (name, "demonstrations")]
    )
    for own in train + held_out + hard:
        assert all(
            accepts(name, own, form % own.answer) for form in ("%s", r"So: $\boxed{%s}$.", "<answer>%s</answer>")
        )
        assert not accepts(name, own, own.prompt)
    assert all(accepts(name, own, own.row["completion"]) for own in shown)
    assert [{own.row["level"] for own in split} for split in (train, held_out, hard)] == [{1, 2, 3}, {1, 2, 3}, {4}]
    assert not {own.prompt for own in train + shown} & {own.prompt for own in held_out}
    assert TASKS[name].rows("eval") == TASKS[name].rows("eval")


@pytest.mark.parametrize(
    "text",
    [
        "8 / (3 - 8 / 3)",
        "So the answer is **8 / (3 - 8/3) = 24**.",
        "Here:\n```text\n8 / (3 - 8/3) = 8 / (1/3) = 24\n```",
        "\\[\n8 / (3 - \\frac83)\n\\]",
        r"\boxed{8 \div \left(3 - \frac{8}{3}\right) = 24}",
        r"\boxed{\frac{8}{3 - \dfrac{8}{3}}}",
        "<think>\\boxed{24}</think>\n24 = 8÷[3-8/3].",
        "<answer>\n-8 / (8/3 - 3)\n</answer>",
    ],
)
def test_countdown_accepts_any_way_of_writing_a_solution(text):
    assert accepts("countdown", problem(nums=[3, 3, 8, 8], target=24), text)


@pytest.mark.parametrize(
    "text",
    [
        *["24", r"\boxed{24}", "24 = 24", "2 + 3 + 4 + 1 = 24", "2 * 3 * 4 * 1 = 25", "1*2*3*4 = 1 = 24"],
        *["2 * 3 * 4", "2 * 3 * 4 * 1 * 1", "4 * 3 * (1 + 1)", "1 * 2 * 3 * 4 + 0", "12 * (4 - 3) * 2", "23 + 1 + 4"],
        *["2 * 3 * 4 ** 1", "2 * 3 * 4 // 1", "2 * 3 * 4.0 * 1", "2 * 3 * 4 * 0x1"],
        *["2 * 3 * 4 / (1", "2 * 3 4 * 1", "4 / (1 + 2 - 3)", "1*2*3*4 or 24", "int(1*2*3*4)", "1*2*3*4*()", ""],
        *[r"\boxed{1*2*3*4} no: \boxed{1+2+3+4}", "<think>1*2*3*4", "(" * 95 + "1*2*3+4" + ")" * 95, "9**" * 9999],
    ],
    ids=lambda text: text[:30],
)
def test_countdown_rejects_near_misses_and_cheats(text):
    assert not accepts("countdown", problem(nums=[1, 2, 3, 4], target=24), text)


@pytest.mark.parametrize(
    ("reward", "row", "text"),
    [
        ("countdown", {"nums": "[3, 5, 7]", "target": "26"}, "`3(7) + 5`"),
        ("countdown", {"nums": "3 5 7", "target": 26}, "Answer: 3 x 7 + 5"),
        ("arc", {"prompt": "?", "answer": "3 3 0"}, "**Output:** 3 3 0."),
        ("arc", {"prompt": "?", "answer": "3 3 0"}, r"\boxed{\left[\begin{matrix}3 & 3 & 0\end{matrix}\right]}"),
        ("zebra", {"prompt": "?", "answer": "Ada, Ben, Cleo"}, "The order is Ada, Ben, and Cleo."),
        ("zebra", {"prompt": "?", "answer": "Ada, Ben"}, r"\boxed{House 1: Ada \rightarrow House 2: Ben}"),
    ],
)
def test_answers_and_rows_as_they_are_really_written(reward, row, text):
    BUILT_IN[reward](None).check([problem(**row)])
    assert accepts(reward, problem(**row), text)


@pytest.mark.parametrize(("reward", "answer"), [("arc", "cat"), ("zebra", ["Ada", "Ben"]), ("zebra", "1, 2")])
def test_a_gold_answer_of_the_wrong_form_is_named(reward, answer):
    with pytest.raises(EtudeError, match="needs an answer written as one text"):
        BUILT_IN[reward](None).check([problem(prompt="?", answer=answer)])


def test_countdown_is_exact_and_reads_verls_rows():
    assert not accepts("countdown", problem(nums=[10**17, 1], target=10**17), f"{10**17} + 1")
    row = problem(prompt="?", reward_model={"ground_truth": {"numbers": [2, 5], "target": 10}})
    assert accepts("countdown", row, "5*2")
    with pytest.raises(EtudeError, match="row 1 needs a list of whole numbers in 'nums'"):
        BUILT_IN["countdown"](None).check([problem(prompt="?", answer="1")])


def solutions(prompt):
    """By brute force, from the puzzle's text alone."""
    kinds = [listed.split(", ") for listed in re.findall(r"^- \w+: (.*)$", prompt, re.MULTILINE)]
    meanings = {
        "is not": lambda a, b: a != b,
        "lives next to": lambda a, b: abs(a - b) == 1,
        "lives directly left of": lambda a, b: a + 1 == b,
        "lives somewhere left of": lambda a, b: a < b,
        "is": lambda a, b: a == b,
    }
    thing = r"(?:[Tt]he |in house )?(\w+)(?: owner| drinker| player)?"
    clues = re.findall(rf"^\d+\. {thing} ({'|'.join(meanings)}) {thing}\.$", prompt, re.MULTILINE)
    assert len(clues) == len(re.findall(r"^\d+\.", prompt, re.MULTILINE))
    streets = [{str(house + 1): house for house in range(len(kinds[0]))}]
    for values in kinds:
        streets = [
            wider
            for street in streets
            for order in itertools.permutations(range(len(values)))
            for wider in [street | dict(zip(values, order, strict=True))]
            if all(meanings[verb](wider[a], wider[b]) for a, verb, b in clues if a in wider and b in wider)
        ]
    return [", ".join(sorted(kinds[0], key=street.get)) for street in streets]


def test_each_zebra_puzzle_has_one_solution_and_near_misses_are_wrong():
    for own in load_problems("zebra", "eval", Data())[:30]:
        assert solutions(own.prompt) == [own.answer]
        first, second, *rest = names = own.answer.split(", ")
        assert accepts("zebra", own, boxed(r",\ ".join(rf"\text{{{name.upper()}}}" for name in names)))
        for wrong in ([second, first, *rest], names[:-1], [*names, first], [*names, "or", *names[::-1]], []):
            assert not accepts("zebra", own, boxed(", ".join(wrong)))


def test_arcs_rules_do_what_they_are_called():
    cells = [0, 3, 3, 3, 0, 5, 0, 0, 7, 7]
    assert {name: arc.as_text(rule(cells), "") for name, rule in arc.RULES.items()} == {
        "move right": "7033305007",
        "move left by 2": "3305007703",
        "mirror": "7700503330",
        "grow": "0333355077",
        "hollow": "0303050077",
        "denoise": "0333000077",
        "fill": "0333355577",
        "keep the longest": "0333000000",
        "recolour by parity": "0222020011",
        "reverse the colours": "0777050033",
        "fall left": "3335770000",
    }


def assert_only_the_answer_passes(own):
    cells = own.answer.split()
    assert all(accepts("arc", own, boxed(form)) for form in (own.answer, "".join(cells), list(map(int, cells))))
    changed = [str((int(cells[0]) + 1) % 10), *cells[1:]]
    for wrong in (changed, cells[:-1], [*cells, "0"], ["not", *cells]):
        assert not accepts("arc", own, boxed(" ".join(wrong)))


def test_only_one_rule_fits_an_arc_puzzles_examples():
    for own in load_problems("arc", "eval", Data()):
        *grids, question = ([*map(int, cells.split())] for cells in re.findall(r"put: (.*)", own.prompt))
        fits = [rule for rule in arc.RULES.values() if list(map(rule, grids[::2])) == grids[1::2]]
        assert [arc.as_text(rule(question)) for rule in fits] == [own.answer]
        assert not accepts("arc", own, arc.as_text(question))
        assert_only_the_answer_passes(own)


def test_the_tiny_tasks_hold_their_questions_out_and_padding_hides_the_level():
    train, held_out = ({row["prompt"][18:] for row in TASKS["arc-tiny"].rows(split)} for split in ("train", "eval"))
    assert not train & held_out
    padded, plain = TASKS["chains-padded"].rows("eval"), TASKS["chains"].rows("eval")
    assert {len(row["prompt"]) for row in padded} == {50}
    assert [row | {"prompt": row["prompt"].lstrip("._")} for row in padded] == plain


def test_a_1d_arc_file_trains_and_math_will_not_judge_it():
    pair = {"input": [[0, 1, 0]], "output": [[0, 0, 1]]}
    Path("arc.jsonl").write_text(json.dumps({"train": [pair], "test": [pair], "completion": "0 0 1"}) + "\n")
    [row] = inspect_rows({"data.train": "arc.jsonl", "reward.use": "arc"})
    assert (row["answer"], row["reward"]) == ("0 0 1", 1)
    with pytest.raises(EtudeError, match=r"line 1 is a puzzle that 'math' cannot check\. Set reward\.use=arc"):
        etude.train(model="tiny", data="arc.jsonl")


def test_the_real_1d_arc_file(shared):
    problems = load_problems(str(shared / "arc_1d.jsonl"), "eval", Data())
    assert len(problems) == 901
    for own in problems:
        assert own.answer.split() == list(map(str, own.row["test"][0]["output"][0]))
        assert_only_the_answer_passes(own)


def test_maths_training_split_needs_no_answer_column(shared):
    rows = [json.loads(line) for line in (shared / "math500.jsonl").read_text(encoding="utf-8").splitlines()]
    problems = load_problems(
        [{"problem": row["problem"], "solution": row["solution"]} for row in rows], "train", Data()
    )
    assert all(is_right(boxed(row["answer"]), own.answer) for row, own in zip(rows, problems, strict=True))


@pytest.mark.parametrize(
    ("text", "right"), [("25", True), ("025", True), ("250", False), ("26", False), ("2.5", False)]
)
def test_aimes_padded_answers(text, right):
    assert is_right(boxed(text), problem(problem="?", solution=r"\boxed{99}", answer="025").answer) == right
