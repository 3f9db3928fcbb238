"""Messages for the person at the terminal. They go to standard error, so that standard output stays data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from etude.utils.secrets import scrubbed

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Text from a file or a model must not drive the terminal, or show a secret."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", scrubbed(text))


@contextmanager
def hushed(quiet: bool) -> Iterator[None]:
    usual, console.quiet = console.quiet, quiet
    try:
        yield
    finally:
        console.quiet = usual


def note(text: str) -> None:
    console.print(printable(text))
