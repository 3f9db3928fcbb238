"""What the commands share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any, TextIO

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def split_arguments(words: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """The leading CONFIG, if there is one, and the key=value settings after it."""
    from etude.config.sources import parse_overrides

    words = words or []
    if words and (os.path.exists(words[0]) or not ("=" in words[0] or words[0].startswith("-"))):
        return words[0], parse_overrides(words[1:])
    return None, parse_overrides(words)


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
