"""What follows a reply, where its stop token is the opening of the next turn."""

import pytest
from chat_models import byte_tokenizer
from families import Family, tokenizer_of

from etude.envs.tool_format import CallFormat
from etude.models.prompts import Prompter
from etude.rollout.conversation import Conversation
from etude.rollout.driver import Player
from etude.types import Problem, Rollout

ADD = {
    "name": "add",
    "description": "Sums.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
CALL = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
RESULT = "\n<tool_response>\nnext\n</tool_response><|assistant|>"


def continued(tokenizer, text, tools=False, **ending):
    """The reply, and all that is added for the observation 'next'."""
    prompter = Prompter(tokenizer)
    calling = CallFormat(prompter, [{"type": "function", "function": ADD}]) if tools else None
    player = Player("actor", prompter, None, tools=calling)
    rollout = Rollout([], 0, prompter.encode_text(text), **{"finish": "stop"} | ending)
    reply = (talk := Conversation(player, rollout)).read()
    assert [call.arguments for call in reply.tool_calls] == [{"a": 1}] * tools
    assert talk.extend("next")
    return tokenizer.decode(talk.latest.prompt)


@pytest.mark.parametrize(
    ("template", "reply", "ending", "added"),
    [
        ("glm4moe", "hi<|user|>", {}, "\nnext<|assistant|>"),
        ("glm4moe", "hi<|user|>", {"stopped_by_text": True}, "\nnext<|assistant|>"),
        ("glm4moe", "hi</s>", {}, "<|user|>\nnext<|assistant|>"),
        ("glm4moe", "hi", {"finish": "length"}, "<|user|>\nnext<|assistant|>"),
        ("glm4moe", f"{CALL}<|observation|>", {}, RESULT),
        ("glm4moe", f"{CALL}</s>", {}, f"<|observation|>{RESULT}"),
        ("qwen2_5", "hi<|im_start|>", {}, "user\nnext<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen2_5", "hi</s>", {}, "\n<|im_start|>user\nnext<|im_end|>\n<|im_start|>assistant\n"),
        # Phi-3 declares this stop token, which its template writes only after the observation.
        ("phi3", "hi<|assistant|>", {}, "\n<|user|>\nnext<|end|>\n<|assistant|>\n"),
    ],
)
def test_the_next_turn_has_its_marker_once(template, reply, ending, added):
    tokenizer = tokenizer_of(Family("", template, "", ""))
    assert continued(tokenizer, reply, reply.startswith(CALL), **ending) == reply + added


def test_so_it_has_where_the_marker_is_an_ordinary_token():
    tokenizer = byte_tokenizer("{% for m in messages %}#{{ m.role }} {{ m.content }}{% endfor %}#assistant ")
    assert continued(tokenizer, "hi#") == "hi#user next#assistant "


def test_a_demonstration_ends_as_the_template_ends_a_reply():
    prompter = Prompter(tokenizer_of(Family("", "glm4moe", "", "")))
    reply = prompter.encode_reply(Problem("?", None, {}, "here"), "hi")
    assert (prompter.tokenizer.decode(reply), reply[-1] in prompter.turn_ends) == ("hi<|user|>", True)
