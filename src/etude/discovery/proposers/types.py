"""What every proposer is given, and gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from etude.discovery.candidates import Candidate
from etude.discovery.programs import Program

MAX_REPLY_BYTES = 1 << 20
RESUMES = "No iteration was used, and the same command resumes."


@dataclass(frozen=True)
class Request:
    name: str
    """The candidate's number, and the attempt: '0007-1'."""
    prompt: str
    parent: Candidate | None
    is_new: Callable[[Program], bool] = lambda _: True


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int = 0
    """The tokens of the prompt and the reply together, if a server counted them."""
    cut_off: bool = False
    refusal: str = ""
    """Why a server that answers other prompts would not answer this one."""


class Proposer(Protocol):
    origin: str
    """Who writes the programs, for the result."""

    def propose(self, request: Request) -> Reply: ...
