"""Exact checkers for Countdown, Zebra and ARC-1D. They take time linear in a bounded answer, so need no worker."""

import ast
import operator
import re
from collections.abc import Sequence
from fractions import Fraction

from etude.errors import EtudeError
from etude.rewards.extraction import TAGGED, TAIL_CHARS, last_box
from etude.rewards.verifiers import Verifier
from etude.tasks.layouts import countdown_of
from etude.types import Problem
from etude.utils.syntax import syntax_tree

MAX_EXPRESSION_CHARS = 200
OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
SPELLINGS = {
    r"\\times|\\cdot|[×x]": "*",
    r"\\div|÷": "/",
    "\N{MINUS SIGN}": "-",
    r"\\[dt]?frac(\d)(\d)": r"(\1/\2)",
    r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}": r"((\1)/(\2))",
    r"\[": "(",
    r"\]": ")",
    r"(?<=[\d)])\s*\(": "*(",
}
# What LaTeX and Markdown put around an answer, or between its parts.
MARKUP = re.compile(
    r"\\(?:text|mathrm|textbf)\{([^{}]*)\}|\\(?:begin|end)\{\w+\}|\\(?:left|right|quad|to|rightarrow)\b"
    r"|\\[,;! ()\[\]]|```\w*|[~&$`]"
)
LABEL = re.compile(r"^\W*(?:[A-Za-z]+,? ){0,6}?(?:answer|output|expression|order|solution)(?: is)?\b[*:\s]*", re.I)


def given_answer(completion: str) -> str:
    """A puzzle's answer in a completion: what is boxed, else tagged, else on the last line that says anything."""
    text = completion.rpartition("</think>")[2]
    if "<think>" in text:
        return ""  # It was cut off while thinking.
    tail, boxed = text[-TAIL_CHARS:], last_box(text)
    places = [boxed] if boxed is not None else TAGGED.findall(tail) or tail.splitlines()
    plain = (MARKUP.sub(r" \1 ", place[: TAIL_CHARS + 1]).strip() for place in reversed(places))
    return LABEL.sub("", next(filter(None, plain), "")).strip("*. \n")


def reaches(answer: str, numbers: Sequence[int], target: int) -> bool:
    """Whether `answer` makes the target from the numbers. It may read '3*7+5 = 21+5 = 26', or start with 'target ='."""
    if len(answer) > MAX_EXPRESSION_CHARS:
        return False
    for pattern, plain in [*SPELLINGS.items()] * 3:  # Fractions nest.
        answer = re.sub(pattern, plain, answer)
    if not re.fullmatch(r"[0-9+\-*/()=\s]+", answer):
        return False
    sides = [" ".join(side.split()) for side in answer.split("=")]
    expression = sides[1] if len(sides) > 1 and sides[0] == str(target) else sides[0]
    if sorted(map(int, re.findall("[0-9]+", expression))) != sorted(map(abs, numbers)):
        return False
    try:
        return all(_value(syntax_tree(side, "eval").body) == target for side in sides)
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

    def is_right(self, reply: str, problem: Problem) -> bool:
        puzzle = countdown_of(problem.row)
        return puzzle is not None and reaches(given_answer(reply), *puzzle)


class _SameItems(Verifier):
    """A verifier for which the answer must list the gold answer's items, in order, and nothing else."""

    item: re.Pattern[str]
    gold: re.Pattern[str]
    example: str

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if not self.gold.fullmatch(problem.answer or ""):
                raise EtudeError(
                    f"The reward '{self.name}' needs an answer written as one text, such as '{self.example}', but "
                    f"{problem.place} has none. If it is in another column, name that with data.answer=NAME."
                )

    def is_right(self, reply: str, problem: Problem) -> bool:
        given, gold = (self.item.findall(text.casefold()) for text in (given_answer(reply), problem.answer or ""))
        return bool(gold) and given == gold


class Zebra(_SameItems):
    name = "zebra"
    example = "Ada, Ben, Cleo"
    gold = re.compile(r"\W*[^\W\d].*", re.DOTALL)
    item = re.compile(r"\b(?!and\b|house\b)[^\W\d]\w*")


class Arc(_SameItems):
    name = "arc"
    example = "0 3 3 0"
    gold = re.compile(r"[0-9\s,\[\]]+")
    item = re.compile(r"[^\s,\[\]]")
