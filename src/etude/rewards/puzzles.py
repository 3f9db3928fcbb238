"""Exact checkers for Countdown, Zebra and ARC-1D. They take time linear in a bounded answer, so need no worker."""

import ast
import operator
import re
from collections.abc import Sequence
from fractions import Fraction

from etude.errors import EtudeError
from etude.rewards.extraction import TAGGED, TAIL_CHARS, last_box
from etude.rewards.types import Attempt, Context, Score
from etude.rewards.verifiers import Verifier
from etude.tasks.layouts import countdown_of
from etude.types import Problem

MAX_EXPRESSION_CHARS = 200
OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
SPELLINGS = {
    r"\\times|\\cdot|×": "*",
    r"\\div|÷": "/",
    "\N{MINUS SIGN}": "-",
    r"\\left|\\right|\\[()\[\]]|\$": "",
    r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}": r"((\1)/(\2))",
    r"\[": "(",
    r"\]": ")",
}


def given_answer(completion: str) -> str:
    """What is boxed, else tagged, else on the last line."""
    text = completion.rpartition("</think>")[2]
    if "<think>" in text:
        return ""  # It was cut off while thinking.
    found = last_box(text)
    if found is None:
        found = (TAGGED.findall(text[-TAIL_CHARS:]) or text.strip().splitlines() or [""])[-1]
    # LaTeX's ways of writing words and spaces.
    return re.sub(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}|\\[,;! ]|\\quad|~", r" \1 ", found[: TAIL_CHARS + 1]).strip()


def reaches(answer: str, numbers: Sequence[int], target: int) -> bool:
    if len(answer) > MAX_EXPRESSION_CHARS:
        return False
    for pattern, plain in [*SPELLINGS.items()] * 3:  # Fractions nest.
        answer = re.sub(pattern, plain, answer)
    sides = [side.strip() for side in answer.rstrip(".").split("=")]
    if len(sides) == 2 and str(target) in sides:
        sides.remove(str(target))
    if len(sides) > 1 or not re.fullmatch(r"[0-9+\-*/()\s]+", sides[0]):
        return False
    if sorted(map(int, re.findall("[0-9]+", sides[0]))) != sorted(map(abs, numbers)):
        return False
    try:
        return _value(ast.parse(" ".join(sides[0].split()), mode="eval").body) == target
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return False


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.UnaryOp(ast.USub(), inner):
            return -_value(inner)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATIONS:
            return Fraction(OPERATIONS[type(sign)](_value(left), _value(right)))
    raise ValueError


class Countdown(Verifier):
    name = "countdown"

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if countdown_of(problem.row) is None:
                raise EtudeError(
                    f"{problem.place} needs a list of whole numbers in 'nums' and a whole number in 'target', "
                    "for the reward 'countdown'."
                )

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        puzzles = (countdown_of(attempt.problem.row) for attempt in attempts)
        return [
            Score(float(puzzle is not None and reaches(given_answer(attempt.text), *puzzle)))
            for attempt, puzzle in zip(attempts, puzzles, strict=True)
        ]


class _SameItems(Verifier):
    """The answer must list what the gold one does, in order, and nothing else."""

    item: re.Pattern[str]

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        def items(text: str | None) -> list[str]:
            return self.item.findall((text or "").casefold())

        return [
            Score(float(items(given_answer(attempt.text)) == items(attempt.problem.answer) != []))
            for attempt in attempts
        ]


class Zebra(_SameItems):
    name = "zebra"
    item = re.compile(r"\w+")


class Arc(_SameItems):
    name = "arc"
    item = re.compile(r"[^\s,\[\]]")
