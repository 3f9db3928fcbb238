"""Reading a command's words, and keeping its standard output clean."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from etude.config import Settings
from etude.config.sources import parse_overrides
from etude.errors import EtudeError


def split_arguments(words: list[str] | None) -> tuple[str | None, Settings]:
    """The leading CONFIG, if there is one, and the key=value settings after it."""
    words = words or []
    if words and (os.path.exists(words[0]) or not ("=" in words[0] or words[0].startswith("-"))):
        return words[0], parse_overrides(words[1:])
    return None, parse_overrides(words)


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.strip(" ,").split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= 1000:
            raise EtudeError(f"--seeds has '{part}'. Write whole numbers, as in 0,1,2, or a range of up to 1000: 0-9.")
        seeds += span
    return list(dict.fromkeys(seeds))


@contextmanager
def data_output() -> Iterator[TextIO]:
    """Standard output, kept for JSON alone: what a reward or its subprocess prints goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as output, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield output
        finally:
            os.dup2(output.fileno(), 1)
