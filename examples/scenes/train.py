"""Teach SmolVLM-256M to answer questions of colour, shape and number about a scene. README.md describes the data."""

import argparse
import random
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow.parquet

import etude

COLOURS, SHAPES = ("black", "blue", "yellow"), ("circle", "square", "triangle")
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
SYNONYMS = {word: str(number) for number, word in enumerate(NUMBERS)}
# What counts as an answer to each kind of question.
ANSWERS = {"colour": "|".join(COLOURS), "shape": "yes|no", "number": "|".join([r"\d+", *NUMBERS])}
TRAINING_SCENES, HELD_OUT_SCENES = 600, 150


def questions(objects: list[str], rng: random.Random) -> dict[str, list[tuple[str, str]]]:
    """A scene's questions of each kind, with their answers. Of those about a shape, half are answered yes."""
    counts = Counter(name.split()[0] for name in objects)
    first, second, third = sorted(COLOURS, key=lambda colour: -counts[colour])
    ranked = [("most", first)] * (counts[first] > counts[second])
    ranked += [("fewest", third)] * (counts[third] < counts[second])
    present = sorted(set(objects))
    absent = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES if f"{colour} {shape}" not in present]
    asked = [(rng.choice(present), "yes"), (rng.choice(absent), "no")] if absent else []
    return {
        "colour": [(f"Which colour has the {rank} objects: black, blue or yellow?", name) for rank, name in ranked],
        "shape": [(f"Is there a {name}? Answer yes or no.", answer) for name, answer in asked],
        "number": [
            (f"How many {name} objects are there? Answer with a number.", str(counts[name])) for name in COLOURS
        ],
    }


def problems(file: Path, scenes: int, held_out: bool = False) -> list[dict[str, Any]]:
    """All the questions about some of a file's scenes or, if `held_out`, one of each kind."""
    rng, rows, found = random.Random(0), pyarrow.parquet.read_table(file, columns=["image", "objects"]).to_pylist(), []
    for row in rng.sample(rows, min(scenes, len(rows))):
        for kind, pairs in questions(row["objects"], rng).items():
            for question, answer in rng.sample(pairs, min(1, len(pairs))) if held_out else pairs:
                found.append({"image": row["image"], "question": question, "answer": answer, "kind": kind})
    return found


def first_answer(completion: str, answer: str, kind: str, **row: Any) -> float:
    """1 if the reply's first answer is right. "There are three." counts, so that no gain comes from the form."""
    found = re.search(rf"\b({ANSWERS[kind]})\b", completion.lower())
    return float(bool(found) and SYNONYMS.get(found[0], found[0]) == answer)


def settings(folder: Path) -> dict[str, Any]:
    held_out = problems(folder / "nlvr_test.parquet", HELD_OUT_SCENES, held_out=True)
    return {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "data.train": problems(folder / "nlvr_train.parquet", TRAINING_SCENES),
        "data.eval": {kind: [row for row in held_out if row["kind"] == kind] for kind in ANSWERS},
        "eval.every": 0,
        # A scene is 400 × 100 pixels. By default the processor would enlarge it to five tiles, and take 5× as long.
        "data.processor_args": {"do_image_splitting": False},
        "reward": first_answer,
        "rollout": {"max_tokens": 12},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with nlvr_train.parquet and nlvr_test.parquet")
    parser.add_argument("--seed", type=int, default=0, help="0 by default")
    parser.add_argument("--steps", type=int, help="200 by default")
    parser.add_argument("--out", default="runs/scenes", help="the run's folder; runs/scenes by default")
    options = parser.parse_args()
    changes = {} if options.steps is None else {"steps": options.steps}
    try:
        etude.train(**settings(options.data) | changes, seed=options.seed, out=options.out)
    except FileNotFoundError as error:
        sys.exit(f"There is no {error.filename or error}. README.md says how to make it.")
    except (OSError, pyarrow.ArrowException, etude.EtudeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
