"""ARC in one dimension: find the rule from examples, and apply it to a row of coloured cells. 0 is the background.

The rules are of the kinds in 1D-ARC (Xu et al. 2023). The level sets the row's length.
"""

import random
from collections.abc import Callable, Sequence
from itertools import groupby

from etude.tasks.task import Split, boxed_demonstrations, generate
from etude.types import Row

Cells = list[int]
Pair = tuple[Cells, Cells]

SIZES = {"train": 10_000, "eval": 300, "demonstrations": 2000}
LENGTHS = {1: 10, 2: 20, 3: 30, 4: 40}
EXAMPLES = 3
TINY_SIZES = {"train": 10_000, "eval": 500, "demonstrations": 20_000}
TINY_LENGTH = 8


def _runs(cells: Cells) -> list[Cells]:
    return [list(same) for _, same in groupby(cells)]


def _each_block(change: Callable[[Cells], Cells]) -> Callable[[Cells], Cells]:
    return lambda cells: [cell for run in _runs(cells) for cell in (change(run) if run[0] else run)]


def _keep_longest(cells: Cells) -> Cells:
    longest = max(len(run) for run in _runs(cells) if run[0])
    return _each_block(lambda run: run if len(run) == longest else [0] * len(run))(cells)


def _spread_right(cells: Cells) -> Cells:
    return [next((cell for cell in cells[place::-1] if cell), 0) for place in range(len(cells))]


def _reverse_colours(cells: Cells) -> Cells:
    colours = [run[0] for run in _runs(cells) if run[0]]
    return _each_block(lambda run: [colours.pop()] * len(run))(cells)


RULES: dict[str, Callable[[Cells], Cells]] = {
    "move right": lambda cells: cells[-1:] + cells[:-1],
    "move left by 2": lambda cells: cells[2:] + cells[:2],
    "mirror": lambda cells: cells[::-1],
    "grow": lambda cells: [cell or before for before, cell in zip([0, *cells], cells, strict=False)],
    "hollow": _each_block(lambda run: [cell * (place in (0, len(run) - 1)) for place, cell in enumerate(run)]),
    "denoise": _each_block(lambda run: run if len(run) > 1 else [0]),
    "fill": _spread_right,
    "keep the longest": _keep_longest,
    "recolour by parity": _each_block(lambda run: [1 + len(run) % 2] * len(run)),
    "reverse the colours": _reverse_colours,
    "fall left": lambda cells: sorted(cells, key=lambda cell: not cell),
}


def as_text(cells: Cells, gap: str = " ") -> str:
    return gap.join(map(str, cells))


def prompt(examples: Sequence[Pair], question: Cells) -> str:
    shown = "".join(f"Input: {as_text(before)}\nOutput: {as_text(after)}\n\n" for before, after in examples)
    return (
        f"One rule turns each input into its output.\n\n{shown}Input: {as_text(question)}\n"
        "Apply the rule to this input. Put the output's digits, with spaces between, in \\boxed{}."
    )


def _cells(rng: random.Random, length: int) -> Cells:
    cells = [0] * rng.randrange(3)
    while len(cells) < length:
        cells += [rng.randint(1, 9)] * rng.randint(1, 4) + [0] * rng.randint(1, max(2, length // 4))
    return cells[:length]


def _puzzle(rng: random.Random, family: str, length: int, examples: int) -> list[Pair]:
    """A puzzle's examples and then its question. The rule changes each, and no other rule fits the examples."""
    rule = RULES[family]
    while True:
        pairs: list[Pair] = []
        while len(pairs) <= examples:
            cells = _cells(rng, length)
            if (after := rule(cells)) != cells and (cells, after) not in pairs:
                pairs.append((cells, after))
        if not any(all(other(a) == b for a, b in pairs[:-1]) for other in RULES.values() if other is not rule):
            return pairs


def _problem(rng: random.Random, level: int) -> Row:
    family = rng.choice(list(RULES))
    *examples, (question, answer) = _puzzle(rng, family, LENGTHS[level], EXAMPLES)
    return {"prompt": prompt(examples, question), "answer": as_text(answer), "family": family, "level": level}


def rows(split: Split, levels: Sequence[int]) -> list[Row]:
    made = generate(lambda rng: _problem(rng, rng.choice(levels)), lambda row: row["prompt"], split, SIZES[split])
    return boxed_demonstrations(made, split)


def _tiny_problem(rng: random.Random) -> Row:
    """`03300500=00330050#44007000?` has the answer `04400700`. The level is the rule's number."""
    level, family = rng.choice(list(enumerate(RULES, 1)))
    example, (question, answer) = _puzzle(rng, family, TINY_LENGTH, 1)
    text = f"{as_text(example[0], '')}={as_text(example[1], '')}#{as_text(question, '')}?"
    return {"prompt": text, "answer": as_text(answer, ""), "family": family, "level": level}


def tiny_rows(split: Split) -> list[Row]:
    # A problem is held out by its question, whatever its example.
    return generate(_tiny_problem, lambda row: row["prompt"].partition("#")[2], split, TINY_SIZES[split])
