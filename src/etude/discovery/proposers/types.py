"""What every proposer is given, and gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from etude.discovery.archive import Archive
from etude.discovery.candidates import Candidate

MAX_REPLY_BYTES = 1 << 20
CHARS_PER_TOKEN = 4
RESUMES = "No iteration was used, and the same command resumes."


@dataclass(frozen=True)
class Request:
    name: str
    """The candidate's number, and the attempt: '0007-1'."""
    prompt: str
    parent: Candidate | None
    archive: Archive = field(default_factory=Archive)
    """The results that it may use."""
    is_new: Callable[[str], bool] = lambda _: True
    """Whether a source is unlike those that have been tried."""

    def answered(self, text: str, tokens: int = 0, cut_off: bool = False) -> "Reply":
        """The reply with this text. Its tokens are estimated, unless a server has counted them."""
        return Reply(text, tokens or (len(self.prompt) + len(text)) // CHARS_PER_TOKEN, cut_off)


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int = 0
    """The tokens of the prompt and the reply together."""
    cut_off: bool = False
    refusal: str = ""
    """Why a server that answers other prompts would not answer this one."""


class Proposer(Protocol):
    origin: str
    """Who writes the programs, for the result."""

    def propose(self, request: Request) -> Reply: ...

    def close(self) -> None:
        """Stop waiting for the replies that are still out."""
