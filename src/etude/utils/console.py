"""Messages for the user. At a terminal they go to standard error, so that standard output stays data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from etude.utils.notebook import in_notebook
from etude.utils.secrets import scrubbed

# A notebook shows standard error as a failure, and its kernel claims to be a terminal.
console = Console(
    stderr=not in_notebook(),
    force_terminal=False if in_notebook() else None,
    force_jupyter=False,
    highlight=False,
    markup=False,
    emoji=False,
    soft_wrap=True,
)


def printable(text: str) -> str:
    """The text without secrets or control characters, which a file or a model could drive the terminal with."""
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


class NoteOnce:
    """Shows only the first note on each topic, for what may happen at every step."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, text: str, topic: str = "") -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            note(text)
