"""A folder where prompts appear and replies are dropped, for a person or a coding assistant."""

import threading
from concurrent.futures import CancelledError
from pathlib import Path

from etude.discovery.proposers.types import MAX_REPLY_BYTES, Reply, Request
from etude.errors import EtudeError
from etude.utils.console import note
from etude.utils.files import read_text, write_text

POLL_SECONDS = 0.5


class Mailbox:
    origin = "replies dropped in a folder"

    def __init__(self, folder: Path) -> None:
        self._folder, self._closed = folder, threading.Event()

    def propose(self, request: Request) -> Reply:
        self._folder.mkdir(parents=True, exist_ok=True)
        prompt, reply = (self._folder / f"{request.name}.{kind}.md" for kind in ("prompt", "reply"))
        if reply.exists() and prompt.exists() and prompt.read_text(encoding="utf-8") != request.prompt:
            raise EtudeError(f"{reply} answers another prompt. Remove it, or choose another proposer.folder.")
        write_text(prompt, request.prompt)
        note(f"Read {prompt}, and save a reply as {reply.name} beside it. Waiting.")
        # It is whole once it has stopped changing.
        seen = None
        while (now := _stamp(reply)) is None or now != seen:
            seen = now
            if self._closed.wait(POLL_SECONDS):
                raise CancelledError
        return request.answered(read_text(reply, MAX_REPLY_BYTES))

    def close(self) -> None:
        self._closed.set()


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return (status.st_size, status.st_mtime_ns) if status.st_size else None
