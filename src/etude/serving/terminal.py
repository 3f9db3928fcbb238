"""`etude chat`: a conversation at a terminal, or a reply to each line of standard input."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TextIO

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from etude.errors import EtudeError
from etude.serving.chat import Chat, OnText
from etude.types import Messages, Row
from etude.utils.console import NoteOnce, note, printable

TRAINED, BASE = "trained", "base"
HELP = "Type a message. /new forgets the conversation, /image FILE adds an image to the next message, and /exit ends."
CUT_OFF = "A reply was cut off at the run's limit on tokens. To raise that, add eval.max_tokens=1000."


@dataclass
class Terminal:
    """Shows each model's replies to the user's messages."""

    chats: Mapping[str, Chat]
    """The models, by the labels of their replies."""
    output: TextIO
    images: Sequence[str] = ()
    """The images that are shown with the first message of each conversation."""
    options: Row = field(default_factory=dict)
    _histories: dict[str, Messages] = field(default_factory=dict)
    _was_cut_off: bool = False
    _note_once: NoteOnce = field(default_factory=NoteOnce)

    def converse(self) -> None:
        """Hold a conversation with the person at the terminal. A bad message, or Ctrl-C in a reply, does not end it."""
        note(HELP)
        attached: list[str] = []
        for line in _typed_lines():
            command, _, argument = line.partition(" ")
            try:
                if command in ("/exit", "/quit", "/bye"):
                    return
                if command == "/new":
                    self._histories, attached = {}, []
                elif command == "/image":
                    attached.append(self._image(argument))
                elif command == "/help":
                    note(HELP)
                else:
                    self._show_replies(line, attached)
                    attached = []
            except EtudeError as error:
                note(f"Error: {error}" + " /new starts again." * bool(self._histories))
            except KeyboardInterrupt:
                note("\nStopped. That message is forgotten.")

    def answer_lines(self, lines: Iterable[str], keeps_history: bool, as_json: bool) -> None:
        """Answer each line that is not blank, as a conversation of its own unless it `keeps_history`."""
        attached: list[str] = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            self._histories = self._histories if keeps_history else {}
            try:
                if as_json:
                    replies = self._replies(_json_prompt(line), (), {})
                    print(json.dumps({"reply": replies.pop(TRAINED)} | replies), file=self.output, flush=True)
                elif line.startswith("/image "):
                    attached.append(self._image(line.removeprefix("/image ")))
                else:
                    self._show_replies(line.rstrip("\r\n"), attached)
                    attached = []
            except EtudeError as error:
                raise EtudeError(f"Standard input, line {number}: {error}") from error

    def _image(self, typed: str) -> str:
        """The checked file after /image. A terminal quotes a file that is dropped on it, or escapes its spaces."""
        self.chats[TRAINED].as_messages("", file := typed.strip().strip("'\"").replace("\\ ", " "))
        return file

    def _show_replies(self, prompt: str, attached: Sequence[str]) -> None:
        if len(self.chats) == 1:
            self._replies(prompt, attached, {TRAINED: self._write})
            self._write("\n")
        elif self.output.isatty():
            with _columns(list(self.chats), self.output) as writers:
                self._replies(prompt, attached, writers)
        else:
            self._write("".join(f"{label}: {text}\n" for label, text in self._replies(prompt, attached, {}).items()))
        if self._was_cut_off:
            self._note_once(CUT_OFF)

    def _replies(self, prompt: str | Messages, attached: Sequence[str], writers: Mapping[str, OnText]) -> Row:
        """Each model's reply. The histories take in the exchange only once all have answered."""
        images = [*(() if self._histories else self.images), *attached]
        new, histories, replies = self.chats[TRAINED].as_messages(prompt, images), {}, {}
        for label, chat in self.chats.items():
            messages = [*self._histories.get(label, []), *new]
            turn = chat.turn(messages, writers.get(label), **self.options)
            histories[label], replies[label] = [*messages, *turn.messages], turn.text
            self._was_cut_off |= turn.truncated
        self._histories = histories
        return replies

    def _write(self, text: str) -> None:
        print(printable(text), end="", file=self.output, flush=True)


def _typed_lines() -> Iterator[str]:
    """The lines that are typed, until Ctrl-D or Ctrl-C."""
    with suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` its editing keys and history.
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            with redirect_stdout(sys.__stdout__):  # `input` edits a line only on the process's own streams.
                line = input("> ").strip()
            if line:
                yield line
    print(file=sys.stderr)


def _json_prompt(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise EtudeError("With --json, each line must be a JSON text or a list of messages.") from None


@contextmanager
def _columns(labels: Sequence[str], output: TextIO) -> Iterator[dict[str, OnText]]:
    """Shows a column of text for each label, and gives the functions that add to them."""
    texts, table = {label: Text() for label in labels}, Table(box=None, expand=True, pad_edge=False)
    for label in labels:
        table.add_column(label, ratio=1, overflow="fold")
    table.add_row(*texts.values())
    with Live(table, console=Console(file=output), refresh_per_second=10):
        yield {label: partial(_append, text) for label, text in texts.items()}


def _append(text: Text, piece: str) -> None:
    text.append(printable(piece))
