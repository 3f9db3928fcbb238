"""An agent's own code, with the real `openai` client, against the policy's server."""

import asyncio
import json
import random
import socket
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
from chat_models import PLAIN, TAGS, byte_tokenizer
from helpers import DR_GRPO
from played import TOKENIZER, Engine
from small_runs import ROWS

import etude
from etude.algorithms.credit import credit
from etude.config import load_config
from etude.envs.agents.world import AgentWorld
from etude.models.prompts import Prompter
from etude.rollout.episode import Rules
from etude.rollout.runner import Runner
from etude.rollout.scheduler import Sampler, finish
from etude.types import Problem, Sampling

HI = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call></s>'


def run(agent, replies=None, template=PLAIN, size=1, context=None, **settings):
    """The group, and each sample's whole text with the part that is trained on."""
    config = load_config({"agent.use": "<python> agent"} | {f"agent.{key}": value for key, value in settings.items()})
    script = iter(replies or ())
    sampler = Sampler("actor", Prompter(byte_tokenizer(template)), Engine(lambda _: next(script, "ok</s>")), context)
    with closing(AgentWorld(config, None, agent)) as world:
        runner = Runner(Rules(world.spec(), {"actor": sampler}), Sampling(99), (0,))
        [group] = finish(runner.run([Problem("Hi", None, {}, "here")], size)).groups
    texts = [
        (TOKENIZER.decode(s.tokens), TOKENIZER.decode([t for t, on in zip(s.tokens, s.mask, strict=True) if on]))
        for s in credit([group], DR_GRPO)
    ]
    return group, texts


def chat(base_url, api_key):
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0).chat.completions


def test_a_growing_history_is_one_sequence_and_a_rewritten_one_begins_another():
    def agent(problem, base_url, api_key):
        ask = chat(base_url, api_key).create
        first = ask(model="any", messages=HI).choices[0].message
        ask(model="any", messages=[*HI, {"role": "assistant", "content": first.content.strip()}, *HI])
        ask(model="any", messages=[*HI, {"role": "assistant", "content": "In short"}, *HI])
        return {"reward": 0.5, "success": True}

    group, texts = run(agent, [" one </s>", "two</s>", "three</s>"])
    turn = "<s>user\nHi</s>\n<s>assistant\n"
    assert texts == [
        (f"{turn} one </s>\n{turn}two</s>", " one </s>two</s>"),
        (f"{turn}In short</s>\n{turn}three</s>", "three</s>"),
    ]
    assert (group.rewards, group.rollouts[0].correct) == ([0.5], True)


def test_parallel_calls_streams_and_stop_strings():
    async def agent(problem, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            ask = client.chat.completions.create
            whole, stream = await asyncio.gather(
                ask(model="any", messages=HI, stop="k"),
                ask(model="any", messages=HI, stream=True, stream_options={"include_usage": True}),
            )
            chunks = [chunk async for chunk in stream]
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
        return (whole.choices[0].message.content, streamed, chunks[-1].usage.completion_tokens) == ("o", "ok", 3)

    group, texts = run(agent)
    assert (group.rewards, sorted(trained for _, trained in texts)) == ([1.0], ["ok", "ok</s>"])


@pytest.mark.parametrize(("template", "streams"), [(PLAIN, False), (TAGS, True)], ids=["tags", "native and streamed"])
def test_the_openai_agents_framework_calls_a_tool(template, streams):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return f"sum {a + b}"

    async def agent(problem, base_url, api_key):
        model = agents.OpenAIChatCompletionsModel("any", openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
        adder = agents.Agent(name="Adder", instructions="Add.", tools=[add], model=model)
        if streams:
            async for _ in (result := agents.Runner.run_streamed(adder, problem.prompt)).stream_events():
                pass
        else:
            result = await agents.Runner.run(adder, problem.prompt)
        return result.final_output == "3"

    group, [(whole, trained)] = run(agent, [CALL, "3</s>"], template)
    assert (group.rewards, trained) == ([1.0], f"{CALL}3</s>")
    assert "sum 3" in whole


def test_a_key_is_for_one_episode_and_the_port_closes():
    given = []

    def agent(problem, base_url, api_key):
        given.append((base_url, api_key))
        with pytest.raises(openai.AuthenticationError):
            chat(base_url, "another").create(model="any", messages=HI)
        with pytest.raises(openai.BadRequestError, match="n=1"):
            chat(base_url, api_key).create(model="any", messages=HI, n=2)
        with pytest.raises(openai.BadRequestError, match="fill the model's context"):
            chat(base_url, api_key).create(model="any", messages=HI * 9)
        return 1

    assert run(agent, size=2, context=60)[0].rewards == [1, 1]
    (url, key), (_, other) = given
    assert (urlsplit(url).hostname, key != other) == ("127.0.0.1", True)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(url).port))


@pytest.mark.parametrize(("limit", "told"), [({"calls": 2}, "agent.calls = 2"), ({"context": 90}, "context is full")])
@pytest.mark.parametrize(("paid", "least"), [(1, 0), (-3, -3)])
def test_an_agent_that_rambles_past_a_limit_is_trained_on_and_gains_nothing(limit, told, paid, least, capsys):
    def agent(problem, base_url, api_key):
        ask, messages = chat(base_url, api_key).create, HI
        while (reply := ask(model="any", messages=messages).choices[0].message.content) != "done":
            messages = [*messages, {"role": "assistant", "content": reply}, *HI]
        return paid

    group, texts = run(agent, ["done</s>"], size=2, **limit)
    assert group.rewards == [paid, least]
    assert texts[1][1].startswith("ok</s>ok</s>")
    assert told in capsys.readouterr().err


def test_an_agent_that_returns_nothing_is_named():
    with pytest.raises(etude.EtudeError, match="returned None on here"):
        run(lambda problem, base_url, api_key: None)


@pytest.mark.parametrize("generator", [random, random.Random()], ids=["global", "its own"])
def test_an_agent_that_makes_up_its_problem_shares_it_or_is_stopped(generator):
    def agent(problem, base_url, api_key):
        chat(base_url, api_key).create(model="any", messages=[{"role": "user", "content": str(generator.random())}])
        return 1

    if generator is random:
        assert len({whole for whole, _ in run(agent, size=2)[1]}) == 1
    else:
        with pytest.raises(etude.EtudeError, match="agent gave different first prompts on here"):
            run(agent, size=2)


def test_an_agent_that_hides_a_refused_request_is_told_so_once(capsys):
    def careless(problem, base_url, api_key):
        with pytest.raises(openai.AuthenticationError):
            chat(base_url, "EMPTY").create(model="any", messages=HI)
        return 0.0

    run(careless, size=2)
    assert capsys.readouterr().err.count("careless got no reply from the model on here") == 1


def test_named_roles_train_a_policy_each():
    def team(problem, base_url, api_key):
        ask, said = chat(base_url, api_key).create, problem.prompt
        for role in ("second", "first"):
            said += ask(model=role, messages=[{"role": "user", "content": said}]).choices[0].message.content
        return sum(map(ord, said)) % 7

    agent, rollout = {"use": team, "roles": ["first", "second"]}, {"problems": 1, "group": 4, "max_tokens": 2}
    done = etude.train(model="tiny", data=ROWS, agent=agent, team={"policies": "per-role"}, rollout=rollout, steps=1)
    assert all(done.metrics[-1][f"role/{role}/grad_norm"] > 0 for role in agent["roles"])
    assert len(json.loads(Path(done.path, "samples.jsonl").read_text().splitlines()[0])["messages"]) == 2
