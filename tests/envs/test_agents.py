"""An agent's own code, with the real `openai` client, against the policy's server."""

import asyncio
import json
import random
import resource
import socket
import threading
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import openai
import pydantic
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
from etude.rollout import driver
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.runner import Runner
from etude.types import Problem, Sampling

HI = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call></s>'


def run(agent, replies=None, template=PLAIN, size=1, context=None, engine=None, problems=1, **settings):
    """The last group, and each sample's whole text with the part that is trained on."""
    config = load_config({"agent.use": "<python> agent"} | {f"agent.{key}": value for key, value in settings.items()})
    script = iter(replies or ())
    engine = engine or Engine(lambda _: next(script, "ok</s>"))
    player = Player("actor", Prompter(byte_tokenizer(template)), engine, context)
    with closing(AgentWorld(config, None, agent)) as world:
        runner = Runner(Rules(world.spec(), {"actor": player}), Sampling(99), (0,))
        groups = finish(runner.run([Problem("Hi", None, {}, "here")] * problems, size)).groups
    texts = [
        (TOKENIZER.decode(s.tokens), TOKENIZER.decode([t for t, on in zip(s.tokens, s.mask, strict=True) if on]))
        for s in credit(groups, DR_GRPO)
        if s.rollout.reward is not None
    ]
    return groups[-1], texts


def chat(base_url, api_key):
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0).chat.completions


def by_socket(base_url):
    """The short cut knows the server only by its address."""
    return base_url.replace("127.0.0.1", "localhost")


def test_a_requests_arguments_for_the_chat_template_shape_each_of_its_turns():
    def agent(problem, base_url, api_key):
        ask, brief = chat(base_url, api_key).create, {"chat_template_kwargs": {"enable_thinking": False}}
        first = ask(model="any", messages=HI, extra_body=brief).choices[0].message
        ask(model="any", messages=[*HI, first, *HI], extra_body=brief)
        ask(model="any", messages=HI)
        return 1.0

    _, texts = run(
        agent, template=PLAIN + "{% if add_generation_prompt and enable_thinking is false %}Now: {% endif %}"
    )
    turn = "<s>user\nHi</s>\n<s>assistant\n"
    assert [whole for whole, _ in texts] == [f"{turn}Now: ok</s>\n{turn}Now: ok</s>", f"{turn}ok</s>"]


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


@pytest.mark.parametrize("route", [str, by_socket], ids=["in process", "by socket"])
def test_parallel_calls_streams_and_stop_strings(route):
    async def agent(problem, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=route(base_url), api_key=api_key) as client:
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
    given, transport = [], dict(vars(httpx2.HTTPTransport))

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
    assert vars(httpx2.HTTPTransport) == transport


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


def test_an_agent_with_roles_saves_the_allocator_that_it_uses():
    class Counting(etude.Allocator):
        batches = 0

        def observe(self, groups):
            self.batches += 1
            self.metrics = {"allocation/batches": self.batches}

        def state(self):
            return {"batches": self.batches}

    def team(problem, base_url, api_key):
        return bool(chat(base_url, api_key).create(model="first", messages=HI))

    settings = {"model": "tiny", "data": ROWS, "agent": {"use": team, "roles": ["first", "second"]}, "out": "run"}
    for steps in (1, 2):
        done = etude.train(**settings, allocation=Counting, rollout={"problems": 1, "max_tokens": 1}, steps=steps)
    assert [row["allocation/batches"] for row in done.metrics] == [1, 2]


def sync_agent(problem, base_url, api_key):
    return bool(chat(base_url, api_key).create(model="any", messages=HI))


async def async_agent(problem, base_url, api_key):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    return bool(await client.chat.completions.create(model="any", messages=HI))


def agent_with_a_loop_and_a_socket(problem, base_url, api_key):
    return asyncio.run(async_agent(problem, by_socket(base_url), api_key))


@pytest.mark.parametrize("agent", [sync_agent, async_agent, agent_with_a_loop_and_a_socket])
def test_512_episodes_run_under_a_hard_limit_of_1024_files(agent, monkeypatch):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, usual[1]))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))  # A real hard limit could not be undone.
    try:
        _, texts = run(agent, size=8, problems=64)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    assert [trained for _, trained in texts] == ["ok</s>"] * 512


@pytest.mark.parametrize("by", ["the client", "its caller", "its caller, in process"])
def test_a_retry_gets_the_first_reply_and_a_repeated_question_a_new_one(by):
    script, retried = iter(["one</s>", "two</s>"]), threading.Event()

    async def agent(problem, base_url, api_key):
        sent = []

        async def count(request):
            sent.append(request)
            if len(sent) > 1:
                retried.set()

        url, http = base_url if "process" in by else by_socket(base_url), {"event_hooks": {"request": [count]}}
        async with openai.AsyncOpenAI(base_url=url, api_key=api_key, http_client=httpx2.AsyncClient(**http)) as client:
            ask = client.chat.completions.create
            if by != "the client":
                first = asyncio.ensure_future(ask(model="any", messages=HI))
                await asyncio.to_thread(sampling.wait)
                first.cancel()
                await asyncio.sleep(0.1)
            replies = [await ask(model="any", messages=HI, timeout=0.3), await ask(model="any", messages=HI)]
        return [reply.choices[0].message.content for reply in replies] == ["one", "two"]

    def slow(rollout):
        sampling.set()
        retried.wait(20)
        return next(script)

    sampling = threading.Event()
    group, texts = run(agent, engine=Engine(slow))
    assert (group.rewards, [trained for _, trained in texts]) == ([1], ["one</s>", "two</s>"])


class Sum(pydantic.BaseModel):
    value: int


@pytest.mark.parametrize("bad", ["three</s>", '{"sum": 3}</s>', '{"val', "</s>"])
def test_a_reply_that_parse_rejects_is_trained_on_with_the_lowest_reward(bad):
    def agent(problem, base_url, api_key):
        answer = chat(base_url, api_key).parse(model="any", messages=HI, response_format=Sum)
        return answer.choices[0].message.parsed.value

    good = '<think>1+2</think>{"value": 3}</s>'
    group, texts = run(agent, [good, bad], size=2)
    assert (group.rewards, [trained for _, trained in texts]) == ([3, 0], [good, bad])
    assert '"required": ["value"]' in texts[0][0]


@pytest.mark.parametrize(("text", "rewards"), [(None, [0]), ("<html>", [])], ids=["the reply", "a service's page"])
def test_json_that_does_not_load_counts_against_the_model_only_if_it_wrote_it(text, rewards):
    def agent(problem, base_url, api_key):
        reply = chat(base_url, api_key).create(model="any", messages=HI).choices[0].message.content
        return json.loads(text or reply)

    assert run(agent, max_failures=1)[0].rewards == rewards


@pytest.mark.parametrize("reply", [CALL.replace("add", "invented"), CALL], ids=["no such tool", "out of turns"])
def test_what_the_agents_framework_rejects_is_trained_on(reply):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def agent(problem, base_url, api_key):
        model = agents.OpenAIChatCompletionsModel("any", openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
        adder = agents.Agent(name="Adder", tools=[agents.function_tool(lambda a, b: 3, name_override="add")])
        return bool(await agents.Runner.run(adder, "Hi", max_turns=1, run_config=agents.RunConfig(model=model)))

    group, [(_, trained)] = run(agent, [reply])
    assert (group.rewards, trained) == ([0], reply)


TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "sub")]
TWO_CALLS = CALL.removesuffix("</s>") + CALL.replace("add", "sub")


@pytest.mark.parametrize("rewrites", [False, True])
def test_results_are_paired_with_their_calls_by_id(rewrites):
    def agent(problem, base_url, api_key):
        ask = chat(base_url, api_key).create
        said = ask(model="any", messages=HI, tools=TOOLS).choices[0].message
        results = [{"role": "tool", "tool_call_id": c.id, "content": f"of {c.function.name}"} for c in said.tool_calls]
        return bool(ask(model="any", messages=[*HI * (1 + rewrites), said, *reversed(results)], tools=TOOLS))

    _, texts = run(agent, [TWO_CALLS])
    assert len(texts) == 1 + rewrites
    assert texts[-1][0].index("of add") < texts[-1][0].index("of sub")


@pytest.mark.parametrize(("reply", "reward"), [(TWO_CALLS, 1), ("no</s>", 0)])
def test_one_call_is_given_if_one_is_asked_for_and_none_counts_against_the_model(reply, reward):
    def agent(problem, base_url, api_key):
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        return len(chat(base_url, api_key).create(model="any", messages=HI, **options).choices[0].message.tool_calls)

    assert run(agent, [reply])[0].rewards == [reward]


def test_the_engine_is_given_stop_strings_and_the_agent_logprobs_and_models():
    seen = {}

    def agent(problem, base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        options = {"model": "any", "messages": HI, "logprobs": True, "stop": ["never"]}
        seen["whole"] = client.chat.completions.create(**options).choices[0].logprobs.content
        with client.chat.completions.stream(**options) as stream:
            seen["streamed"] = stream.get_final_completion().choices[0].logprobs.content
        return client.models.retrieve("org/model").id == "org/model"

    group, _ = run(agent, engine=Engine(lambda rollout: "é!</s>" if rollout.stop == ("never",) else "</s>"))
    assert group.rewards == [1]
    for tokens in seen.values():
        assert [(token.token, token.logprob) for token in tokens] == [("", -1), ("é", -1), ("!", -1)]


def test_agents_that_take_turns_behind_a_lock_all_play(monkeypatch):
    monkeypatch.setattr(driver, "STALL_SECONDS", 0.05)
    lock = threading.Lock()

    def agent(problem, base_url, api_key):
        with lock:
            return sync_agent(problem, base_url, api_key)

    group, texts = run(agent, size=3)
    assert (group.rewards, texts) == ([1] * 3, [("<s>user\nHi</s>\n<s>assistant\nok</s>", "ok</s>")] * 3)


def test_a_key_that_episodes_share_through_a_global_is_refused():
    keys, both = [], threading.Barrier(2, timeout=20)

    def agent(problem, base_url, api_key):
        keys.append(api_key)
        both.wait()
        return sync_agent(problem, base_url, keys[-1])

    with pytest.raises(etude.EtudeError, match="another episode's key"):
        run(agent, size=2, max_failures=0)


def test_an_async_agent_that_blocks_is_told_so():
    async def agent(problem, base_url, api_key):
        return sync_agent(problem, base_url, api_key)

    with pytest.raises(etude.EtudeError, match="async agent called a blocking client"):
        run(agent, size=2)


@pytest.mark.parametrize("wrong", [("add", "invented"), ('"b"', '"c"'), (', "b": 2', ""), ("}}", "}")])
def test_a_call_that_fits_no_tool_counts_against_the_model(wrong):
    schema = {"properties": {"a": {}, "b": {}}, "required": ["a", "b"]}

    def agent(problem, base_url, api_key):
        tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
        [call] = chat(base_url, api_key).create(model="any", messages=HI, tools=tools).choices[0].message.tool_calls
        return {"add": lambda a, b: a + b}[call.function.name](**json.loads(call.function.arguments))

    assert run(agent, [CALL, CALL.replace(*wrong)], size=2)[0].rewards == [3, 0]


@pytest.mark.parametrize(("continues", "end"), [(False, "So</s>\n<s>assistant\nok</s>"), (True, "Sook</s>")])
def test_a_last_message_of_the_assistants_is_continued_only_if_asked(continues, end):
    def agent(problem, base_url, api_key):
        messages, extra = [*HI, {"role": "assistant", "content": "So"}], {"continue_final_message": continues}
        return bool(chat(base_url, api_key).create(model="any", messages=messages, extra_body=extra))

    [(whole, _)] = run(agent)[1]
    assert whole.endswith(end)


def test_a_game_trains_alike_through_an_agent_and_an_environment():
    class Game:
        def reset(self, seed=None, options=None):
            return "1?", {}

        def step(self, reply):
            return "+", len(set(reply)), False, False, {}

    def agent(problem, base_url, api_key):
        ask, messages, reward = chat(base_url, api_key).create, [{"role": "user", "content": "1?"}], 0
        for _ in range(2):
            reply = ask(model="any", messages=messages).choices[0].message
            messages, reward = [*messages, reply, {"role": "user", "content": "+"}], reward + len(set(reply.content))
        return reward

    shared = {"model": "tiny", "data": [{"seed": 1}, {"seed": 2}], "curriculum": "uniform", "steps": 2}
    shared["rollout"] = {"problems": 2, "group": 4, "max_tokens": 4}
    one = etude.train(**shared, agent=agent, out="one").metrics[-1]
    other = etude.train(**shared, environment={"use": Game, "turns": 2}, out="other").metrics[-1]
    assert one["grad_norm"] > 0
    for key in ("tokens", "reward", "grad_norm"):
        assert one[key] == pytest.approx(other[key], rel=1e-3)
