"""A streamed reply comes as its tokens do, adds up to the whole one, and never shows a stop string or a call."""

import json

import pytest
from chat_models import BARE, PLAIN, TAGS, byte_tokenizer

from etude.envs.agents.chat import Request
from etude.models.prompts import Prompter
from etude.rollout.driver import Player
from etude.serving.model import Defaults, ServedModel
from etude.serving.requests import SampledBody
from etude.types import Sampling

TOOLS = {"tools": [{"type": "function", "function": {"name": "add"}}]}
CALL = '{"name": "add", "arguments": {"a": 1}}'
JSON = {"response_format": {"type": "json_object"}}


def streamed(reply, template=PLAIN, special=(), **fields):
    """The text that was shown before the reply's last token, all the pieces, and the answer."""
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    model = ServedModel({"any": Player("actor", Prompter(tokenizer), None)}, Defaults(Sampling(99)))
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields).encode()
    generation, pieces = model.begin(Request.parse(body, SampledBody)), []
    generation.stream_to(pieces.append)
    for token in tokenizer.encode(reply):
        generation.tokens.append(token)
        generation.on_tokens()
    early, generation.finish = "".join(pieces), "stop"
    generation.tokens.append(tokenizer.eos_token_id)
    generation.on_tokens()
    return early, pieces, generation.request.answer.result(0)


def test_each_character_is_shown_once_it_is_whole():
    _, pieces, answer = streamed("né 😀!")
    assert (pieces, answer.content) == (list("né 😀!"), "né 😀!")


@pytest.mark.parametrize(
    ("reply", "fields", "early", "content"),
    [
        ("a EN", {"stop": "END"}, "a ", "a EN"),
        ("a ENx END b", {"stop": ["END"]}, "a ENx ", "a ENx "),
        ("1 < 2, and {x} ", TOOLS, "1 < 2, and {x}", "1 < 2, and {x} "),
        ('{"a": 1}', TOOLS, "", '{"a": 1}'),
        (f"<tool_call>{CALL}", TOOLS | {"tool_choice": "none"}, f"<tool_call>{CALL}", f"<tool_call>{CALL}"),
        (' {"a": 1} ', JSON, '{"a": 1}', '{"a": 1}'),
        ('<think>Hm</think> {"a": 1}', JSON, "", '{"a": 1}'),
    ],
)
def test_text_that_might_have_been_dropped_waits_until_that_is_known(reply, fields, early, content):
    shown, pieces, answer = streamed(reply, **fields)
    assert (shown, "".join(pieces), answer.content, list(answer.calls)) == (early, content, content, [])


@pytest.mark.parametrize(
    ("reply", "template", "special", "said"),
    [
        (f"Let me see. <tool_call>{CALL}</tool_call>", PLAIN, [], "Let me see."),
        (f"So <tool_call>{CALL}</tool_call> then", TAGS, [], "So  then"),
        (CALL.replace("arguments", "parameters"), BARE, [], ""),
        ('So [TOOL_CALLS]add[ARGS]{"a": 1}', PLAIN, ["[TOOL_CALLS]", "[ARGS]"], "So"),
    ],
    ids=["tags", "native", "bare", "special tokens"],
)
def test_a_call_is_not_shown_as_text(reply, template, special, said):
    early, pieces, answer = streamed(reply, template, special, **TOOLS)
    assert ("".join(pieces), answer.content, [call.arguments for call in answer.calls]) == (said, said, [{"a": 1}])
    assert early == said.removesuffix("  then")


def test_a_thought_is_shown_as_it_comes_whatever_marks_it():
    reply = f"<|channel>thought\nAdd them.<channel|>I will add.<tool_call>{CALL}</tool_call>"
    early, pieces, answer = streamed(reply, special=["<|channel>", "<channel|>"], **TOOLS)
    assert early == "".join(pieces) == "<think>Add them.</think>I will add."
    assert len(answer.calls) == 1
