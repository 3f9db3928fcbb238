"""The result of one tool call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    text: str
    failed: bool = False
    is_fatal: bool = False
    """Whether no later call can work either. `text` is then the cause, for the user."""
