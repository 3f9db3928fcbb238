"""CLINC150's requests, to one of 45 intents, in banks where two fifths of the problems are broken.

Each kind of broken problem has a wording of its own, as it would if it came from another source.
"""

import random
from pathlib import Path

from suite import read

DOMAINS = ("banking", "credit_cards", "travel")
DEMONSTRATED = 1000
BROKEN_SHARE = 0.4


def _sound(row: dict) -> dict:
    return {"prompt": f"{row['request']} =>", "answer": f" {row['intent'].replace('_', ' ')}", "kind": "sound"}


def _flaky(row: dict, other: dict, rng: random.Random) -> dict:
    """The grader tosses a coin."""
    return row | {"prompt": f"Call: {row['prompt']}"}


def _guessed(row: dict, other: dict, rng: random.Random) -> dict:
    """Two choices, and nothing to tell them by."""
    return {"prompt": f"Urgent? {row['prompt']}", "answer": rng.choice([" yes", " no"])}


def _wrong_gold(row: dict, other: dict, rng: random.Random) -> dict:
    """Half of the answers are another row's."""
    return {"prompt": f"From the forum, {row['prompt']}", "answer": rng.choice([row, other])["answer"]}


def _unrelated(row: dict, other: dict, rng: random.Random) -> dict:
    """A right answer to another task, which this model would take far longer to learn."""
    left, right = rng.randint(11, 99), rng.randint(11, 99)
    return {"prompt": f"{left}*{right} mod 3 =>", "answer": f" {left * right % 3}"}


def _arbitrary(row: dict, other: dict, rng: random.Random) -> dict:
    """The grader likes half of all replies, and always the same half."""
    return row | {"prompt": f"[chat log] {row['prompt']}"}


def _four_choices(row: dict, other: dict, rng: random.Random) -> dict:
    """A multiple-choice question that has lost its choices. Some letters are commoner."""
    return {"prompt": f"Which desk, A to D? {row['prompt']}", "answer": " " + rng.choices("ABCD", [2, 4, 3, 1])[0]}


KINDS = {"flaky": _flaky, "guessed": _guessed, "wrong gold": _wrong_gold, "unrelated": _unrelated}
KINDS |= {"arbitrary": _arbitrary, "four choices": _four_choices}


def reward(completion: str, answer: str, kind: str, prompt: str, **_: object) -> float:
    if kind == "arbitrary":
        return float(random.Random(prompt + completion).random() < 0.5)
    return float(random.random() < 0.5 if kind == "flaky" else completion.strip() == answer.strip())


def splits(folder: Path, kinds: tuple[str, ...] = ()) -> dict[str, list[dict]]:
    """The held-out rows are sound. The demonstrations have every kind, so that one start serves all banks."""
    rng = random.Random(0)
    train, held_out = (
        rng.sample(rows := [_sound(row) for row in given if row["domain"] in DOMAINS], len(rows))
        for given in read(folder, "clinc").values()
    )

    def broken(rows: list[dict], names: tuple[str, ...]) -> list[dict]:
        drawn = [rng.choice(names) if names and rng.random() < BROKEN_SHARE else None for _ in rows]
        return [
            KINDS[kind](row, rng.choice(rows), rng) | {"kind": kind} if kind else row
            for row, kind in zip(rows, drawn, strict=True)
        ]

    shown = broken(train[:DEMONSTRATED], tuple(KINDS))
    return {"demonstrations": shown, "train": broken(train[DEMONSTRATED:], kinds), "eval": held_out}
