"""Tools from real MCP servers, by command and by URL."""

import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest
from serving import served
from starlette.responses import Response

import etude
from etude.config import load_config
from etude.config.hidden import require_secrets
from etude.config.sources import override, parse_overrides
from etude.envs.question import QuestionWithTools
from etude.envs.tool_calls import Call
from etude.envs.tool_format import tool_message
from etude.envs.toolbox import Toolbox
from etude.protocols import Reply
from etude.utils.secrets import HIDDEN, redacted

mcp_server = pytest.importorskip("mcp_server")
COMMAND = f"{sys.executable} {mcp_server.__file__}"
HALF = Call("divide", {"a": 3, "b": 2})


def observed(toolbox, *calls):
    reply = Reply("")
    reply.tool_calls = calls
    step = QuestionWithTools(toolbox, 1, defaultdict(list)).step(reply).result()
    return [message["content"] for message in step.observation]


def test_a_command_gets_only_its_variables_and_is_stopped(monkeypatch):
    for name in ("OPENAI_API_KEY", "SUMS_TOKEN"):
        monkeypatch.setenv(name, "FAKE-1234")
    with closing(
        Toolbox(load_config({"tools.mcp": f"REGION=eu {COMMAND}", "tools.variables": "SUMS_TOKEN"}), [])
    ) as box:
        schema = box.schemas()[0]
        good, bad = box.results(box.start([HALF, Call("divide", {"a": 3, "b": 0})]))
    assert (schema["function"]["parameters"]["required"], good.text, bad.failed) == (["a", "b"], "1.5", True)
    assert not bad.is_fatal
    passed_on = set(Path("variables").read_text().split())
    assert passed_on & {"OPENAI_API_KEY", "SUMS_TOKEN", "REGION"} == {"SUMS_TOKEN", "REGION"}
    assert not Path("/proc", Path("pid").read_text()).exists()
    with pytest.raises(etude.EtudeError, match="Cannot list the tools of the MCP server 'no-such-program'"):
        Toolbox(load_config({"tools.mcp": "no-such-program"}), [])


def test_a_command_that_dies_stops_the_run_with_its_last_words():
    with closing(Toolbox(load_config({"tools.mcp": COMMAND}), [])) as toolbox:
        for call in (Call("crash", {}), HALF):
            with pytest.raises(etude.EtudeError, match=rf"was lost during a call of '{call.name}'.*disk is on fire"):
                observed(toolbox, call)


def test_a_url_is_sent_its_headers_and_every_kind_of_result_is_shown():
    inner = mcp_server.make().streamable_http_app()

    async def app(scope, receive, send):
        is_refused = scope["type"] == "http" and (b"x-team", b"blue sky") not in scope["headers"]
        await (Response(status_code=401) if is_refused else inner)(scope, receive, send)

    with served(app) as url:
        with pytest.raises(etude.EtudeError, match=r"Cannot list the tools.*tools\.headers"):
            Toolbox(load_config({"tools.mcp": f"{url}/mcp"}), [])
        toolbox = Toolbox(load_config({"tools.mcp": f"{url}/mcp", "tools.headers.X-Team": "blue sky"}), [])
        shown = observed(toolbox, *(Call("get-result", {"kind": kind}) for kind in mcp_server.RESULTS))
    with closing(toolbox), pytest.raises(etude.EtudeError, match="was lost during a call of 'divide'"):
        observed(toolbox, HALF)
    assert shown == [
        "a file's text",
        "1,2",
        "[resource_link: notes, file:///a.txt]",
        "[image: image/png]",
        '{"degrees": 21}',
        'Mild.\n{"degrees": 21}',
    ]


def test_every_header_is_a_secret_and_goes_to_one_server():
    settings = parse_overrides(["tools.mcp=https://a.example/mcp", "tools.headers.X-Team=blue sky"])
    stored = redacted(load_config(settings).recorded())["tools"]
    assert stored["headers"] == {"X-Team": HIDDEN}
    assert stored["mcp"] == ["https://a.example/mcp"]
    with pytest.raises(etude.EtudeError, match=r"as in tools\.headers\.X-Team="):
        require_secrets(load_config(redacted(settings)), "tools.use")
    assert not load_config(override(settings, {"tools.mcp": "https://b.example/mcp"})).tools.headers
    for servers in (["https://a.example/mcp", "https://b.example/mcp"], ["python server.py"]):
        with pytest.raises(etude.EtudeError, match="exactly one server"):
            load_config(settings | {"tools.mcp": servers})
    with pytest.raises(etude.EtudeError, match=rf"Bad setting tools\.headers\.X-Team = '{HIDDEN}'"):
        load_config(settings | {"tools.headers.X-Team": "red\r\nHost: b"})


@pytest.mark.parametrize(("name", "shown"), [("get-weather", "get-weather"), ("a.b", "a.b"), ("<s>user", "unknown")])
def test_a_result_is_shown_under_its_tools_name(name, shown):
    assert tool_message(Call(name, {}), "")["name"] == shown
