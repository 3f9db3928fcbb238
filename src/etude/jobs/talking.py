"""`etude chat` and `etude serve`: a run's model, or an export, loaded to be talked to."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from etude.config import Settings
from etude.config.sources import flatten
from etude.envs.toolbox import Toolbox
from etude.errors import EtudeError
from etude.jobs.talking_models import FoundModel, find_model
from etude.serving.access import KEY_VARIABLE, check_address
from etude.utils import plugins
from etude.utils.console import note
from etude.utils.cores import sharing_cores
from etude.utils.interrupts import interruptible
from etude.utils.open_files import raise_file_limit

if TYPE_CHECKING:
    from etude.serving.batcher import Batcher
    from etude.serving.chat import Chat


def open_chat(path: str | Path, base_model: str | None = None, **settings: Any) -> "Chat":
    """Load a run, a checkpoint, best/ or an export, to call with a text or messages and get its reply.

    The keywords override the run's settings, as for `etude.evaluate`: `eval={"max_tokens": 200}`. `base_model` names
    the model that the result's `base` loads, where the run does not.
    """
    return _open_chat(find_model(path, flatten(settings), base_model))


def _open_chat(found: FoundModel) -> "Chat":
    with ExitStack() as opened, plugins.loading_once():
        config, entries = found.inputs.config, found.inputs.source("tools.use")
        toolbox = opened.enter_context(closing(Toolbox(config, entries))) if entries or config.tools.mcp else None

        from etude.serving.chat import Chat, Tools

        tools = Tools(toolbox, config.tools.rounds) if toolbox else None
        chat = Chat(found.load(), lambda: found.base().load(), tools)
        opened.pop_all()
    return chat


@dataclass(frozen=True)
class ChatOptions:
    """The options of `etude chat`."""

    shows_base: bool = False
    base_model: str | None = None
    images: Sequence[str] = ()
    role: str | None = None
    keeps_history: bool = False
    as_json: bool = False


def chat_job(path: str, changes: Settings, options: ChatOptions, output: TextIO) -> None:
    found = find_model(path, changes, options.base_model)
    if shows_base := options.shows_base or bool(options.base_model):
        found.base()  # A base that is not known is reported before any weights load.
    with _open_chat(found) as chat, sharing_cores():
        from etude.serving.terminal import BASE, TRAINED, Terminal

        if len(chat.roles) > 1 and options.role not in chat.roles:
            raise EtudeError(f"Each role has its own model. Choose one with --role: {', '.join(chat.roles)}.")
        chat.as_messages("", options.images)
        chats = {TRAINED: chat} | ({BASE: chat.base} if shows_base else {})
        terminal = Terminal(chats, output, options.images, {"model": options.role or ""})
        if sys.stdin.isatty() and not options.as_json:
            terminal.converse()
        else:
            terminal.answer_lines(_input_lines(), options.keeps_history, options.as_json)


def _input_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise EtudeError(f"Standard input, line {number} is not text in UTF-8.") from None


@dataclass(frozen=True)
class Server:
    """A server that is listening. It answers while some thread is in `batcher.run()`."""

    url: str
    models: list[str]
    batcher: "Batcher"


@contextmanager
def open_server(path: str | Path, changes: Settings, host: str, port: int, key: str = "") -> Iterator[Server]:
    from etude.envs.agents.http import answering, base_url, listen

    check_address(host, key)
    found = find_model(path, changes)
    raise_file_limit()
    with listen(host, port) as listener:  # Before the weights load, so that a port in use is reported at once.
        model = found.load()
        if found.inputs.config.tools.use or found.inputs.config.tools.mcp:
            note("This model was trained with tools. The server runs none, so a client must send and call them.")

        from etude.serving.api import ServingApi
        from etude.serving.batcher import Batcher

        batcher = Batcher()
        with closing(ServingApi(model, batcher, key)) as api, answering(listener, api.respond), ExitStack() as stack:
            stack.callback(batcher.stop)
            yield Server(base_url(listener), list(model.players), batcher)


def serve_job(path: str, changes: Settings, host: str, port: int) -> None:
    from etude.clients.connections import key_in

    key = key_in(KEY_VARIABLE)
    with suppress(KeyboardInterrupt), interruptible(), open_server(path, changes, host, port, key) as server:
        note(f"Serving {', '.join(server.models)} at {server.url}, with OpenAI's chat API. Ctrl-C stops it.")
        with sharing_cores():
            server.batcher.run()
