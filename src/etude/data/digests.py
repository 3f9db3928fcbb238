"""Fingerprints of data, by which a run knows its own."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence

from etude.types import Problem


def digest(problems: Sequence[Problem]) -> str:
    """Depends on what the rows say, not on where or how they were saved."""
    return deque(running_digests(problems), maxlen=1)[0]


def running_digests(problems: Sequence[Problem]) -> Iterator[str]:
    """Of no rows, of the first, of the first two, and so on."""
    total, encoder = hashlib.sha256(), json.JSONEncoder(default=lambda value: type(value).__name__)
    yield total.hexdigest()
    for problem in problems:
        total.update(encoder.encode(problem.row).encode())
        yield total.hexdigest()
