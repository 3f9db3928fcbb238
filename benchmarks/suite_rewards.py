"""The rewards of suite.py's own tasks. They import nothing of Etude's, so that an earlier release can load them."""

import json


def same_slots(completion: str, answer: str) -> float:
    try:
        return float(json.loads(completion) == json.loads(answer))
    except ValueError:
        return 0.0


def same_words(completion: str, original: str) -> float:
    return float(completion.lower().strip(" ?\n").split() == original.lower().strip(" ?\n").split())
