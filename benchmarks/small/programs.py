"""Functions of one line, in MBPP's columns, for the built-in coder and tester."""

import itertools
import operator
import random
from collections.abc import Callable

from etude.envs.teams.coding import CODER, TESTER, Coding
from etude.tasks.task import Split, generate
from etude.types import Problem

SIZES = {"train": 1000, "eval": 60, "demonstrations": 32}
TESTS = 3
# Each step's words, its code, and what it does to x, given a digit n.
STEPS: tuple[tuple[str, str, Callable[[int, int], int]], ...] = (
    ("adds {n}", "({x}+{n})", operator.add),
    ("takes away {n}", "({x}-{n})", operator.sub),
    ("multiplies by {n}", "({x}*{n})", operator.mul),
    ("takes that from {n}", "({n}-{x})", lambda x, n: n - x),
    ("caps it at {n}", "min({x},{n})", min),
    ("raises it to at least {n}", "max({x},{n})", max),
    ("takes the remainder by {n}", "({x}%{n})", operator.mod),
    ("takes the distance from {n}", "abs({x}-{n})", lambda x, n: abs(x - n)),
)


def _program(rng: random.Random) -> dict:
    given = rng.sample(range(10), TESTS)
    said, code, values = [], "x", given
    for words, form, apply in rng.sample(STEPS, 2):
        n = rng.randint(2, 9)
        said.append(words.format(n=n))
        code, values = form.format(x=code, n=n), [apply(value, n) for value in values]
    tests = [f"assert f({x}) == {value}" for x, value in zip(given, values, strict=True)]
    return {"prompt": f"f(x) {', then '.join(said)}.", "code": f"def f(x): return {code}", "test_list": tests}


def rows(split: Split) -> list[dict]:
    """`f(x) adds 3, then caps it at 7.` Programs are held out by their words."""
    return generate(_program, operator.itemgetter("prompt"), split, SIZES[split])


def demonstrations() -> list[dict]:
    """Each role's right reply in a first turn, and in a second that follows another problem's code."""
    game, problems, shown = Coding(), rows("demonstrations"), []
    for row, other in zip(problems, problems[1:] + problems[:1], strict=True):
        first = game.start(Problem(row["prompt"], None, row, "a demonstration"))
        second = game.step(game.step(first, CODER, other["code"]).state, TESTER, game.demonstrate(first, TESTER)).state
        moves = itertools.product((first, second), (CODER, TESTER))
        shown += [{"prompt": game.prompt(*move), "completion": game.demonstrate(*move)} for move in moves]
    return shown
