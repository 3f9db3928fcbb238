"""The functions that `tools.use` names, and calling them as a model asks."""

import asyncio
import copy
import inspect
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any

import PIL.Image

from etude.config import Config
from etude.config.agents import Tools
from etude.envs.images import loader_for, marked_content, shortened
from etude.envs.tool_calls import Call, Result
from etude.errors import EtudeError, brief
from etude.images.loading import has_images, source_in
from etude.rewards.calling import event_loop
from etude.rewards.deadline import Deadline, Overdue
from etude.rewards.functions import function_name
from etude.sandbox.process import Sandbox
from etude.types import Row
from etude.utils import plugins
from etude.utils.console import NoteOnce
from etude.utils.cores import usable_cores

PYTHON = "python"
# Longer results could not fit any reply, and would take long to tokenise.
MAX_RESULT_CHARS = 100_000


class Running:
    """An async call, timed from its start."""

    def __init__(self, name: str, call: Coroutine[Any, Any, Any], seconds: float | None) -> None:
        self.name = name
        self._deadline = seconds and time.monotonic() + seconds
        self.future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(call, seconds), event_loop())

    def result(self) -> Any:
        # Timed from this thread too, in case the call blocks the loop or ignores its cancellation.
        return self.future.result(self._deadline and max(0, self._deadline - time.monotonic()))


def _joined_blocks(value: Any) -> Any:
    """The text of a list of text blocks, which is what a chat template would show. Any other value is kept."""
    is_blocks = isinstance(value, list) and all(isinstance(b, dict) and b.get("type") == "text" for b in value)
    return "".join(str(block.get("text", "")) for block in value) if is_blocks and value else value


def _has_pixels(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(source_in(part), PIL.Image.Image) for part in parts)


def _python_tool(sandbox: Sandbox) -> Callable[..., Any]:
    sandbox.check()
    threads = ThreadPoolExecutor(usable_cores())

    async def python(code: str) -> str:
        """Run a Python program, and return what it prints.

        Args:
            code: The whole program. Nothing is kept from earlier calls.
        """
        ran = await asyncio.wrap_future(threads.submit(sandbox.run, code))
        if ran.error:
            raise RuntimeError(ran.output[-MAX_RESULT_CHARS // 2 :] + ran.error)
        return ran.output or "It printed nothing."

    return python


class Toolbox:
    """A run's tools by name: functions, the sandbox's `python`, and those of MCP servers."""

    def __init__(self, config: Config, entries: Sequence[Any]) -> None:
        self._seconds = config.tools.timeout
        self._functions: dict[str, Callable[..., Any]] = {}
        self._python: Callable[..., Any] | None = None
        self._given_schemas: dict[str, Row] = {}
        self._servers: list[Any] = []
        self._loader, self._note_once = loader_for(config), NoteOnce()
        self.model_sees = False
        """Whether the model reads images. If not, it is only told that an MCP server sent one."""
        modules: dict[str, ModuleType] = {}
        for entry in entries:
            if entry == PYTHON:
                seconds = min(config.sandbox.seconds, self._seconds)
                entry = self._python = _python_tool(config.sandbox.model_copy(update={"seconds": seconds}).make())
            elif isinstance(entry, str) and plugins.is_reference(entry):
                entry = plugins.load(entry, "tool", modules)
            if not callable(entry):
                raise EtudeError(
                    f"Unknown tool {entry!r:.80}. Use '{PYTHON}', 'file.py:function' or 'package.module:function'."
                )
            self._add(function_name(entry), entry)
        try:
            for address in config.tools.mcp:
                self._connect(address, config.tools)
        except BaseException:
            self.close()
            raise

    def _add(self, name: str, function: Callable[..., Any]) -> None:
        if name in self._functions:
            raise EtudeError(f"tools.use has two tools named '{name}'.")
        self._functions[name] = function

    def _connect(self, address: str, settings: Tools) -> None:
        try:
            from etude.envs.mcp_tools import McpServer
        except ImportError as error:
            raise EtudeError(f"tools.mcp needs its client: pip install 'etude-rl[mcp]' ({brief(error)})") from error
        self._servers.append(server := McpServer(address, settings, lambda: self.model_sees))
        if not (tools := server.tools()):
            raise EtudeError(f"The MCP server '{address}' has no tools.")
        for schema, function in tools:
            self._add(name := schema["function"]["name"], function)
            self._given_schemas[name] = schema

    def plus(self, functions: Sequence[Callable[..., Any]]) -> "Toolbox":
        """These tools and some more, such as the methods of one episode's environment."""
        more = copy.copy(self)
        more._functions = dict(self._functions)
        for function in functions:
            more._add(function.__name__, function)
        return more

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()

    def schemas(self) -> list[dict[str, Any]]:
        from transformers.utils import get_json_schema

        schemas = []
        for name, function in self._functions.items():
            try:
                schemas.append(self._given_schemas.get(name) or get_json_schema(function))
            except Exception as error:  # transformers raises several kinds of its own.
                raise EtudeError(
                    f"The tool '{name}' cannot be described to the model. It needs a type hint for each argument, "
                    f"and a docstring with an 'Args:' line for each. ({brief(error)})"
                ) from error
        return schemas

    def start(self, calls: Sequence[Call]) -> list[Result | Running]:
        """Start the calls. A failure becomes a result for the model to read. Async tools go on running side by side."""
        started = ((call.name, self._attempt(partial(self._start, call))) for call in calls)
        return [given if isinstance(given, Running) else self._as_result(name, given) for name, given in started]

    def results(self, started: Sequence[Result | Running]) -> list[Result]:
        try:
            return [
                self._as_result(call.name, self._attempt(call.result)) if isinstance(call, Running) else call
                for call in started
            ]
        finally:
            for call in started:
                if isinstance(call, Running):
                    call.future.cancel()

    def _start(self, call: Call) -> Any:
        if not isinstance(call.arguments, dict):
            raise ValueError('A call is a JSON object with a "name" and an object of "arguments".')
        if call.name not in self._functions:
            raise ValueError(f"There is no tool '{call.name:.80}'. The tools are: {', '.join(self._functions)}.")
        function = self._functions[call.name]
        [result] = Deadline(self._seconds).map(lambda arguments: function(**arguments), [call.arguments])
        if not inspect.iscoroutine(result):
            return result
        # Programs wait their turn for a core, and the sandbox times each from when it starts.
        return Running(call.name, result, None if function is self._python else self._seconds)

    def _as_result(self, name: str, value: Any) -> Result:
        """What the model reads. For one that cannot see, a block that only names an image is data like any other."""
        if isinstance(value, Result):
            return value
        try:
            if has_images(value) and (self.model_sees or _has_pixels(value)):
                value = marked_content(value, self._loader, f"The tool '{name}'")
        except EtudeError as error:
            self._note_once(f"{error} The model gets that as an error, and logged/tool_failures counts it.", topic=name)
            return Result(str({"error": str(error)}), failed=True)
        # `str` of a marked text would no longer hold its images.
        return Result(shortened(value if isinstance(value, str) else str(_joined_blocks(value)), MAX_RESULT_CHARS))

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (Overdue, TimeoutError):
            reason = f"No answer within {self._seconds:g} seconds."
        except (Exception, SystemExit) as error:
            reason = str(error)[:MAX_RESULT_CHARS]
        return Result(str({"error": reason}), failed=True)
