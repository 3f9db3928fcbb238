"""Zebra puzzles: from clues, put the people of a street in order. The level sets the houses and the kinds of fact."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from etude.tasks.task import Split, boxed_demonstrations, generate
from etude.types import Row

SIZES = {"train": 6000, "eval": 300, "demonstrations": 1000}
SHAPES = {1: (3, 2), 2: (4, 3), 3: (5, 3), 4: (6, 4)}
"""For each level, the number of houses and of kinds of fact, of which the name is one."""
KINDS = {
    "name": ("{}", ("Ada", "Ben", "Cleo", "Dev", "Eli", "Fay")),
    "pet": ("the {} owner", ("cat", "dog", "fish", "horse", "parrot", "zebra")),
    "drink": ("the {} drinker", ("cocoa", "coffee", "juice", "milk", "tea", "water")),
    "sport": ("the {} player", ("chess", "golf", "hockey", "polo", "rugby", "tennis")),
}

Mask = int
"""A bit for each house that something may be in."""


def _single(mask: Mask) -> bool:
    return mask & (mask - 1) == 0


@dataclass(frozen=True)
class Relation:
    wording: str
    first: Callable[[Mask], Mask]
    """Where the first may be, given where the second may be."""
    second: Callable[[Mask], Mask]


def _symmetric(wording: str, other: Callable[[Mask], Mask]) -> Relation:
    return Relation(wording, other, other)


SAME = _symmetric("{} is {}", lambda mask: mask)
RELATIONS = (
    SAME,
    _symmetric("{} is not {}", lambda mask: ~mask if _single(mask) else -1),
    _symmetric("{} lives next to {}", lambda mask: mask << 1 | mask >> 1),
    Relation("{} lives directly left of {}", lambda mask: mask >> 1, lambda mask: mask << 1),
    Relation(
        "{} lives somewhere left of {}", lambda mask: (1 << mask.bit_length() - 1) - 1, lambda mask: -2 * (mask & -mask)
    ),
)

Clue = tuple[Relation, int, int]
"""A relation and two things' numbers. Things are numbered kind by kind, and the houses come last."""


def _deduce(clues: Sequence[Clue], masks: list[Mask], houses: int) -> bool:
    """Narrow the masks as far as the clues go one at a time. True if that places everything, in the only way."""
    before: list[Mask] = []
    while masks != before:
        before = masks.copy()
        for relation, a, b in clues:
            masks[a] &= relation.first(masks[b])
            masks[b] &= relation.second(masks[a])
        for start in range(0, len(masks) - houses, houses):
            kind = masks[start : start + houses]
            taken = sum(mask for mask in kind if _single(mask))
            masks[start : start + houses] = [mask if _single(mask) else mask & ~taken for mask in kind]
    return all(map(_single, masks))


def draw_clues(rng: random.Random, truth: list[Mask], houses: int) -> list[Clue]:
    """A puzzle's clues. True ones are added until they settle it, and then those that it can do without are dropped."""
    things = len(truth) - houses
    blank = [(1 << houses) - 1] * things + truth[things:]
    clues: list[Clue] = []
    masks = blank.copy()
    while True:
        relation = rng.choice(RELATIONS)
        a = rng.choice([thing for thing in range(things) if not _single(masks[thing])])
        others = range(len(truth) if relation is SAME else things)
        same_kind_says_nothing = relation in RELATIONS[:2]
        fits = [
            b
            for b in others
            if truth[a] & relation.first(truth[b]) and not (same_kind_says_nothing and a // houses == b // houses)
        ]
        if fits:
            clues.append((relation, a, rng.choice(fits)))
            if _deduce(clues, masks, houses):
                break
    for index in reversed(range(len(clues) - 1)):
        if _deduce(rest := clues[:index] + clues[index + 1 :], blank.copy(), houses):
            clues = rest
    return rng.sample(clues, len(clues))


def _street(rng: random.Random, level: int) -> Row:
    houses, count = SHAPES[level]
    values = {kind: sorted(rng.sample(KINDS[kind][1], houses)) for kind in list(KINDS)[:count]}
    places = [place for _ in values for place in rng.sample(range(houses), houses)] + list(range(houses))
    return {"level": level, "values": values, "places": places}


def _problem(rng: random.Random, level: int, values: dict[str, list[str]], places: list[int]) -> Row:
    houses = SHAPES[level][0]
    phrases = [KINDS[kind][0].format(value) for kind in values for value in values[kind]]
    phrases += [f"in house {number + 1}" for number in range(houses)]
    clues = draw_clues(rng, [1 << place for place in places], houses)
    sentences = [relation.wording.format(phrases[a], phrases[b]) for relation, a, b in clues]
    lines = [
        f"{houses} houses stand in a row, numbered from the left, and one person lives in each. No two are alike in:",
        *(f"- {kind}: {', '.join(listed)}" for kind, listed in values.items()),
        "Clues:",
        *(f"{number}. {text[0].upper()}{text[1:]}." for number, text in enumerate(sentences, 1)),
        "Who lives where? Put the names from left to right, with commas between, in \\boxed{}.",
    ]
    order = [name for _, name in sorted(zip(places, values["name"], strict=False))]
    return {"prompt": "\n".join(lines), "answer": ", ".join(order), "level": level}


def rows(split: Split, levels: Sequence[int]) -> list[Row]:
    # A problem is held out by its street, whatever its clues.
    streets = generate(lambda rng: _street(rng, rng.choice(levels)), str, split, SIZES[split])
    rng = random.Random(f"{split} clues")
    return boxed_demonstrations([_problem(rng, **street) for street in streets], split)
