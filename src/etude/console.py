"""Messages for the person at the terminal. They go to standard error, so that standard output stays data."""

import re

from rich.console import Console

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    # Text from a file or a model must not drive the terminal.
    console.print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text))
