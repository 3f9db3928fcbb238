"""A `verifiers` harness that chats and calls a task's tools, as its `null` does, without a process for each turn."""

import json
from contextlib import AsyncExitStack
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import httpx2
import verifiers.v1 as vf
from mcp import ClientSession
from verifiers.v1.dialects.chat import message_to_wire

from etude.envs import mcp_client
from etude.envs.images import shortened
from etude.envs.toolbox import MAX_RESULT_CHARS
from etude.images import with_parts
from etude.types import Row

__all__ = ["ChatHarness"]

MODEL_SEES = ContextVar("model_sees", default=False)
"""Whether the episode's model reads images. The library makes the harness, so it cannot be an argument."""


@cache
def _http() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(trust_env=False, timeout=None, limits=httpx2.Limits(max_keepalive_connections=0))


class ChatHarness(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        async with AsyncExitStack() as stack:
            tools = Tools()
            for server, url in mcp_urls.items():
                await tools.connect(server, url, stack)
            request = {"model": ctx.model, "messages": messages} | ({"tools": tools.schemas} if tools.schemas else {})
            ask = partial(_http().post, f"{endpoint}/chat/completions", headers={"authorization": f"Bearer {secret}"})
            while (response := await ask(json=request)).is_success:
                messages.append(reply := response.json()["choices"][0]["message"])
                if not reply.get("tool_calls"):
                    return vf.ProgramResult(exit_code=0, stdout="", stderr="")
                messages += [await tools.answer(call) for call in reply["tool_calls"]]
        if trace.num_turns and "context_length_exceeded" in response.text:
            trace.stop("context_length")
        # If the trace has been stopped, here or by the library, it is scored as it stands. Otherwise it fails.
        raise RuntimeError(response.text)


class Tools:
    """The tools of an episode's MCP servers, each named after its server as the library names it."""

    def __init__(self) -> None:
        self.schemas: list[Row] = []
        self._owners: dict[str, tuple[ClientSession, str]] = {}

    async def connect(self, server: str, url: str, stack: AsyncExitStack) -> None:
        read, write = await stack.enter_async_context(mcp_client.http_streams(url, {}))
        session = await stack.enter_async_context(ClientSession(read, write))
        await session.initialize()
        for schema in await mcp_client.list_tools(session):
            own = schema["function"]["name"]
            schema["function"]["name"] = name = f"{server}_{own}" if server else own
            self._owners[name] = session, own
            self.schemas.append(schema)

    async def answer(self, call: Row) -> Row:
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        if name in self._owners and isinstance(arguments, dict):
            text, _ = await mcp_client.call_tool(*self._owners[name], arguments, MODEL_SEES.get())
        else:
            text = f"error: a call needs an object of arguments, and one of these names: {', '.join(self._owners)}"
        message = {"role": "tool", "tool_call_id": call["id"], "name": name}
        return with_parts(message | {"content": shortened(text, MAX_RESULT_CHARS)})
