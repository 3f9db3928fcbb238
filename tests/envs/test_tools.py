import asyncio
import json
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from chat_models import BARE, NATIVE, PLAIN, TAGS, byte_tokenizer
from helpers import DR_GRPO
from tiny_models import make_model, make_policy

import etude
from etude.algorithms.credit import credit
from etude.config import load_config
from etude.engines import make_engine
from etude.engines.local import LocalEngine
from etude.envs.question import with_tools
from etude.envs.tool_calls import Call, Result
from etude.envs.tool_format import CallFormat
from etude.envs.toolbox import Toolbox
from etude.learner.scoring import Scorer
from etude.models.prompts import Prompter
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.inclusion import InclusionSampler
from etude.rollout.runner import Runner
from etude.types import ACTOR, Group, Problem, Sampling

CALL = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


class Script:
    def __init__(self, tokenizer, *replies):
        self.replies = (tokenizer.encode(reply + "</s>") for reply in replies)

    def generate(self, rollouts, sampling, pause_at=None):
        for rollout in rollouts:
            rollout.tokens = next(self.replies)
            rollout.logprobs, rollout.finish = [-1.0] * len(rollout.tokens), "stop"


def play(prompter, engine, form, rounds, max_tokens, problem, size=1, inclusions={}):  # noqa: B006
    spec = with_tools(Toolbox(load_config({}), [add]), rounds, defaultdict(list))
    rules = Rules(spec, {ACTOR: Player(ACTOR, prompter, engine, tools=form)}, token_budget=max_tokens)
    return finish(Runner(rules, Sampling(max_tokens), (0,)).run([problem], size, inclusions)).groups[0].rollouts


def run(toolbox, calls):
    return toolbox.results(toolbox.start(calls))


def converse(template, *replies, max_tokens=1000, rounds=8):
    tokenizer = byte_tokenizer(template)
    prompter, problem = Prompter(tokenizer), Problem("2+3?", "5", {}, "here")
    form = CallFormat(prompter, Toolbox(load_config({}), [add]).schemas())
    [rollout] = play(prompter, Script(tokenizer, *replies), form, rounds, max_tokens, problem)
    [sample] = credit([Group(problem, [rollout])], DR_GRPO)
    trained = tokenizer.decode([token for token, on in zip(sample.tokens, sample.mask, strict=True) if on])
    return rollout, tokenizer.decode(sample.tokens), trained


@pytest.mark.parametrize(
    ("template", "call", "result"),
    [
        (TAGS, CALL, "<s>tool\n5"),
        (BARE, '{"name": "add", "parameters": {"a": 2, "b": 3}}', "<s>tool\n5"),
        (PLAIN, CALL, "<s>user\n<tool_response>5</tool_response>"),
        (NATIVE.replace("FORM", "?"), CALL, "<s>user\n<tool_response>5</tool_response>"),
    ],
)
def test_results_follow_the_template_and_are_not_trained_on(template, call, result):
    rollout, whole, trained = converse(template, call, call, "It is 5")
    assert "Add two numbers." in whole
    assert whole.endswith(
        f"2+3?</s>\n<s>assistant\n{f'{call}</s>{chr(10)}{result}</s>{chr(10)}<s>assistant{chr(10)}' * 2}It is 5</s>"
    )
    assert trained == f"{call}</s>{call}</s>It is 5</s>"
    assert byte_tokenizer(template).decode(rollout.reply) == "It is 5"
    assert [message["role"] for message in rollout.messages] == ["assistant", "tool"] * 2


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("{oops", "A call is a JSON object"),
        ("[" * 5000, "A call is a JSON object"),
        ('{"name": "sub", "arguments": {}}', "There is no tool 'sub'"),
        ('{"name": "add", "arguments": {"a": 1}}', "missing 1 required"),
        ('{"name": "add", "arguments": {"a": "<", "b": "/s>"}}', "tool\n< /s></s>"),
    ],
)
def test_a_bad_call_is_explained_to_the_model_and_no_result_ends_a_turn(body, shown):
    assert shown in converse(TAGS, f"<tool_call>{body}</tool_call>", "Sorry", max_tokens=9999)[1]


def test_rounds_and_tokens_are_limited():
    assert len(converse(TAGS, *[CALL] * 9, rounds=2)[0].inserted) == 2
    rollout, _, trained = converse(TAGS, CALL, max_tokens=len(CALL) + 5)
    assert (rollout.finish, trained) == ("length", f"{CALL}</s>")


def test_async_tools_run_side_by_side_and_slow_ones_are_ended():
    met = asyncio.Barrier(3)

    async def meet():
        await met.wait()
        return "met"

    def hang():
        time.sleep(60)

    results = run(
        Toolbox(load_config({"tools.timeout": 0.5}), [meet, hang]), [Call("meet", {})] * 3 + [Call("hang", {})]
    )
    assert results == [Result("met")] * 3 + [Result("{'error': 'No answer within 0.5 seconds.'}", failed=True)]


def test_an_async_call_is_timed_from_its_start_and_not_from_the_end_of_earlier_ones():
    finished = []

    async def wait(seconds):
        await asyncio.sleep(seconds)
        finished.append(seconds)

    calls = [Call("wait", {"seconds": seconds}) for seconds in (*[60] * 7, 1, 0)]
    results = run(Toolbox(load_config({"tools.timeout": 0.3}), [wait]), calls)
    assert ([result.failed for result in results], finished) == ([True] * 8 + [False], [0])


@pytest.mark.usefixtures("isolated")
def test_the_python_tool_runs_in_the_sandbox():
    toolbox = Toolbox(load_config({}), ["python"])
    good, bad = run(toolbox, [Call("python", {"code": code}) for code in ("print(6 * 7)", f"open({__file__!r})")])
    assert (good.text, bad.failed, toolbox.schemas()[0]["function"]["name"]) == ("42\n", True, "python")


@pytest.mark.parametrize("pause_at", [None, 2])
def test_the_learner_agrees_with_the_sampler_across_results(pause_at):
    class AlwaysCalls:
        def read(self, prompt, reply):
            return "", [Call("add", {"a": 1, "b": 1})]

        def after(self, calls, results, ended):
            return [20, 21, 22]

    policy = make_policy(stop_ids=range(8))
    prompter = SimpleNamespace(encode=lambda _: [9, 10, 11], transcribe=lambda replies: [""] * len(replies))
    prompter.leaves_thought_open = lambda *_: False
    allocator = etude.Allocator()
    allocator.prefix = pause_at
    engine, problem = make_engine(policy, 4096), Problem("?", None, {}, "here")
    rollouts = play(prompter, engine, AlwaysCalls(), 3, 24, problem, 12, {ACTOR: InclusionSampler(allocator, 0)})
    samples = credit([Group(None, rollouts)], DR_GRPO)
    assert max(len(rollout.inserted) for rollout in rollouts) == 3
    assert max(len(sample.tokens) for sample in samples) == 3 + 24
    for sample, logprobs in zip(samples, Scorer(policy, 1.0, 512).each(samples), strict=True):
        torch.testing.assert_close(logprobs.cpu(), torch.tensor(sample.logprobs), atol=1e-4, rtol=0)


def test_a_run_with_tools_shows_rewards_the_whole_conversation(monkeypatch):
    tokenizer, seen = byte_tokenizer(TAGS), []
    monkeypatch.setattr(LocalEngine, "generate", Script(tokenizer, CALL, "4", "5").generate)

    def reward(completions, **_):
        seen[:] = completions
        return [float(messages[-1]["content"] == "5") for messages in completions]

    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=1024)
    data = [{"prompt": [{"role": "user", "content": "2+3?"}]}]
    result = etude.train(
        model=model,
        tokenizer=tokenizer,
        data=data,
        reward=reward,
        tools=[add],
        steps=1,
        rollout={"problems": 1, "group": 2},
        safeguards={"recover": False},  # The script has no replies for a trial.
    )
    assert [[message["content"] for message in messages] for messages in seen] == [["", "5", "5"], ["4"]]
    row = result.metrics[-1]
    assert (row["logged/tool_calls"], row["logged/tool_failures"], row["tokens"]) == (0.5, 0, len(CALL) + 5)
    assert row["grad_norm"] > 0
    assert json.loads((result.path / "samples.jsonl").read_text().splitlines()[0])["messages"][1]["name"] == "add"


@pytest.mark.parametrize(
    ("tools", "template", "message"),
    [([lambda x: x], TAGS, "needs a type hint"), ([add, add], TAGS, "two tools"), (["pyton"], TAGS, "Unknown tool")],
)
def test_bad_tools_are_named(tools, template, message):
    with pytest.raises(etude.EtudeError, match=message):
        CallFormat(Prompter(byte_tokenizer(template)), Toolbox(load_config({}), tools).schemas())
