"""Countdown, Zebra and 1D-ARC. Prompts are terse, since a step's time is mostly its tokens."""

import operator
import random

from etude.tasks import arc, zebra
from etude.tasks.task import Split, generate

SIZES = {"train": 4000, "eval": 250, "demonstrations": 3000}
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
MAX_TARGET = 99
# The least and the most tries in a demonstration, by the count of numbers.
TRIES = {3: (4, 9), 4: (3, 6)}
CARELESS = 0.7
NAMES = ["Tom", "Ben", "Sam", "Ann", "Max", "Joe", "Eve", "Kim", "Dan", "Amy", "Bob", "Jim", "Tim", "Ted", "Lee", "Ray"]
# In the order of zebra.RELATIONS.
WORDINGS = ("{} is {}", "{} not {}", "{} beside {}", "{} just before {}", "{} before {}")
PLACES = ("first", "second", "third", "fourth", "fifth")


def _rows(make, split: Split, identity=operator.itemgetter("prompt")) -> list[dict]:
    return generate(make, identity, split, SIZES[split])


def _expression(numbers, signs) -> str:
    return str(numbers[0]) + "".join(f"{sign}{number}" for sign, number in zip(signs, numbers[1:], strict=True))


def _value(numbers, signs) -> int:
    terms = [numbers[0]]
    for sign, number in zip(signs, numbers[1:], strict=True):
        terms[-1:] = [terms[-1] * number] if sign == "*" else [terms[-1], OPERATIONS[sign](0, number)]
    return sum(terms)


def _countdown(rng: random.Random, count: int) -> dict:
    while True:
        numbers, signs = [rng.randint(1, 9) for _ in range(count)], rng.choices("+-*", k=count - 1)
        if 0 < (target := _value(numbers, signs)) <= MAX_TARGET:
            shown = rng.sample(numbers, count)
            row = {"prompt": f"{','.join(map(str, shown))} make {target}:", "answer": _expression(numbers, signs)}
            return row | {"nums": shown, "target": target, "level": count}


def _same_countdown(row: dict) -> str:
    return f"{sorted(row['nums'])} {row['target']}"


def countdown(split: Split) -> list[dict]:
    """`3,7,5 make 22:` has the answer `3*5+7`. The level is how many digits, from 2 to 4."""
    return _rows(lambda rng: _countdown(rng, rng.randint(2, 4)), split, _same_countdown)


def _street(rng: random.Random) -> dict:
    houses = rng.randint(3, 5)
    names, places = rng.sample(NAMES, houses), rng.sample(range(houses), houses)
    clues = zebra.draw_clues(rng, [1 << place for place in places + list(range(houses))], houses)
    things = [*names, *PLACES]
    said = [WORDINGS[zebra.RELATIONS.index(relation)].format(things[a], things[b]) for relation, a, b in clues]
    order = " ".join(name for _, name in sorted(zip(places, names, strict=True)))
    return {"prompt": f"Order {' '.join(names)}: {', '.join(said)}.", "answer": f" {order}", "level": houses}


def streets(split: Split) -> list[dict]:
    """`Order Tom Eve Sam: Sam just before Tom, Eve is first.` The level is how many houses, from 3 to 5."""
    return _rows(_street, split)


def rows_of_cells(split: Split) -> list[dict]:
    """`arc-tiny`: one example and a question, of 8 cells each. The level is the rule, of 11."""
    return arc.tiny_rows(split)[: SIZES[split]]


def _attempt(numbers: list[int], signs: list[str]) -> tuple[str, int, str]:
    """One try, from left to right: its working, its value and its expression."""
    value, steps, expression = numbers[0], [], str(numbers[0])
    for sign, number in zip(signs, numbers[1:], strict=True):
        expression = f"({expression}){sign}{number}" if steps else f"{expression}{sign}{number}"
        steps.append(f"{value}{sign}{number}={(value := OPERATIONS[sign](value, number))}")
    return ",".join(steps), value, expression


def _searched(rng: random.Random) -> dict:
    count, (least, most) = rng.choice(list(TRIES.items()))
    while True:
        numbers = [rng.randint(1, 9) for _ in range(count)]
        tries = [_attempt(rng.sample(numbers, count), rng.choices("+-*", k=count - 1)) for _ in range(5 * most)]
        tries = [each for each in dict.fromkeys(tries) if "=-" not in each[0] and 0 < each[1] <= MAX_TARGET]
        if not tries:
            continue
        working, target, expression = tries[0]
        if len(misses := [f"{text} no\n" for text, value, _ in tries if value != target]) >= most:
            shown = "".join(misses[: rng.randint(least, most) - 1]) + f"{working} yes\n{expression}"
            row = {"prompt": f"{','.join(map(str, numbers))} make {target}:\n", "answer": expression}
            return row | {"nums": numbers, "target": target, "level": count, "working": shown}


def countdown_with_working(split: Split) -> list[dict]:
    """Three or four digits. A demonstration makes some tries, as `3*5=15,15+7=22 yes`, and then answers."""
    return _rows(_searched, split, _same_countdown)


def careless_countdown(split: Split) -> list[dict]:
    """Those with three digits. Most demonstrations find the answer, and then give only its first operation."""
    rng, rows = random.Random(0), [row for row in countdown_with_working(split) if row["level"] == 3]
    for row in rows:
        if rng.random() < CARELESS:
            row["working"] = row["working"].removesuffix(row["answer"]) + row["answer"][1:4]
    return rows
