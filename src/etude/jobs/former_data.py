"""The data as it was read for a run that was stored without fingerprints, whose manifest has a digest of that."""

import hashlib
import json
from collections.abc import Sequence

from etude.config.data import AUTO
from etude.console import hushed
from etude.data.placeholders import ABSENT, UNSOLVED
from etude.errors import EtudeError
from etude.jobs.inputs import Inputs
from etude.types import Problem


def former_problems(inputs: Inputs, key: str) -> list[Problem]:
    """Its rows verbatim, less those with any placeholder, whatever the reward."""
    try:
        with hushed(True):
            problems = inputs.read_again_verbatim(key)
    except EtudeError:  # A generator gives its rows once, and is never tidied.
        problems = inputs.as_read(key)
    listed = {text.casefold() for text in inputs.config.data.placeholders}
    skipped = set() if key == "warm_start.data" else {*listed, *UNSOLVED, *ABSENT} if AUTO in listed else listed
    return [problem for problem in problems if (problem.answer or "").casefold() not in skipped]


def former_digest(problems: Sequence[Problem]) -> str:
    total, encoder = hashlib.sha256(), json.JSONEncoder(default=lambda value: type(value).__name__)
    for problem in problems:
        total.update(encoder.encode(problem.row).encode())
    return total.hexdigest()
