"""`etude serve`, through the real `openai` client."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from talking_runs import QUESTIONS, evaluated, serving, train

import etude
from etude.engines.general import GeneralEngine
from etude.engines.local import LocalEngine
from etude.envs.agents import api, http
from etude.jobs.talking import open_server
from etude.serving.batcher import Batcher
from etude.serving.generation import Generation

ENDLESS = {"rollout.stop": [], "eval.max_tokens": 40}
WAIT_SECONDS = 30


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(run):
    with serving(run) as client:
        yield client


@pytest.fixture(params=["fast", "general"])
def path(request, monkeypatch):
    if request.param == "general":
        monkeypatch.setattr("etude.training.worker.make_engine", lambda policy, size, *_: GeneralEngine(policy, size))


def ask(client, text, **options):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **options)


def reply(client, text, **options):
    return ask(client, text, **options).choices[0].message.content


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def after_tokens(monkeypatch, hook):
    """Have the engine's thread call `hook` with a generation, each time that it has reported its tokens."""
    usual = Generation.on_tokens
    monkeypatch.setattr(Generation, "on_tokens", lambda self: (usual(self), hook(self))[0])


def test_held_out_questions_get_the_replies_of_eval(run, client, monkeypatch):
    replies = []

    def noting(completion, **_):
        replies.append(completion)
        return 0.0

    etude.evaluate(run, eval=[{"prompt": text} for text in QUESTIONS], reward=noting, **{"reward.check": False})
    assert replies == evaluated(run)
    with ThreadPoolExecutor(len(QUESTIONS)) as threads:
        assert list(threads.map(lambda text: reply(client, text, temperature=0), QUESTIONS)) == replies
        assert list(threads.map(lambda text: text_of(ask(client, text, stream=True)), QUESTIONS)) == replies


def test_a_completion_has_usage_logprobs_and_its_reason_and_the_run_is_listed(client):
    whole = ask(client, QUESTIONS[0], max_tokens=1, logprobs=True)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (1, "length")
    assert whole.choices[0].logprobs.content[0].logprob < 0
    *_, last = ask(client, QUESTIONS[0], max_tokens=1, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage
    assert [model.id for model in client.models.list()] == ["run"]


def test_a_system_message_and_template_arguments_replace_the_runs(client):
    def prompt_tokens(*messages, **options):
        messages = [*messages, {"role": "user", "content": "Hi"}]
        return client.chat.completions.create(model="any", messages=messages, **options).usage.prompt_tokens

    assert prompt_tokens() - prompt_tokens({"role": "system", "content": "Be."}) == len(" kind")
    assert prompt_tokens() - prompt_tokens(extra_body={"chat_template_kwargs": {"brief": False}}) == len("Briefly: ")


def test_a_requests_stop_string_is_left_out_of_its_reply(run):
    with serving(run, **ENDLESS) as client:
        whole = reply(client, QUESTIONS[0])
        stop = re.findall("[!-~]", whole)[3]
        cut = whole[: whole.index(stop)]
        assert (
            reply(client, QUESTIONS[0], stop=stop) == text_of(ask(client, QUESTIONS[0], stop=stop, stream=True)) == cut
        )


def test_text_reaches_the_client_before_the_reply_ends_and_a_hang_up_ends_it(run, path, monkeypatch):
    seen, paused, cancelled = [], threading.Event(), threading.Event()

    def wait_for_hang_up(generation):
        if generation.request.body.stream and len(generation.tokens) == 10:
            seen.append(generation)
            generation.request.answer.add_done_callback(lambda _: cancelled.set())
            paused.set()
            cancelled.wait(WAIT_SECONDS)

    after_tokens(monkeypatch, wait_for_hang_up)
    with serving(run, **ENDLESS) as client:
        with ask(client, QUESTIONS[0], stream=True) as stream:
            assert next(chunk for chunk in stream if chunk.choices[0].delta.content)
            paused.wait(WAIT_SECONDS)
        assert ask(client, QUESTIONS[0]).usage.completion_tokens == 40
    assert (seen[0].request.answer.cancelled(), len(seen[0].tokens)) == (True, 11)


def test_requests_join_a_running_batch_each_with_its_own_sampling(run, monkeypatch):
    others = [{"temperature": 1.0, "seed": 1}, {"temperature": 0.5, "top_p": 0.5, "seed": 2}, {"temperature": 0}]
    submitted, begun, order, submit = threading.Semaphore(0), threading.Event(), [], Batcher.submit

    def wait_for_the_others(generation):
        order.extend([len(generation.tokens)] * bool(generation.finish))
        if not begun.is_set():
            begun.set()
            assert all(submitted.acquire(timeout=WAIT_SECONDS) for _ in range(1 + len(others)))

    with serving(run, **ENDLESS) as client, ThreadPoolExecutor(4) as threads:
        alone = [reply(client, QUESTIONS[0], max_tokens=8, **options) for options in others]
        after_tokens(monkeypatch, wait_for_the_others)
        monkeypatch.setattr(Batcher, "submit", lambda *given: (submit(*given), submitted.release()))
        long = threads.submit(reply, client, QUESTIONS[0])
        begun.wait(WAIT_SECONDS)
        assert list(threads.map(lambda options: reply(client, QUESTIONS[0], max_tokens=8, **options), others)) == alone
        assert long.result()[:3] == alone[2][:3]
    assert (order[:4], len(set(alone))) == ([8, 8, 8, 40], 3)


@pytest.mark.parametrize("options", [{"temperature": 1e-40}, {"temperature": 1, "top_p": 0}])
def test_sampling_at_the_edge_of_its_range_is_greedy(run, client, options):
    assert reply(client, QUESTIONS[0], **options) == evaluated(run)[0]


def test_a_tool_is_called_and_its_result_is_shown(run, monkeypatch):
    call, prompts = 'So. <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call></s>', []

    def scripted(self, generations, *_, **__):
        for generation in generations:
            tokenizer = generation.player.prompter.tokenizer
            prompts.append(tokenizer.decode(generation.prompt))
            generation.tokens, generation.finish = tokenizer.encode(call), "stop"
            generation.on_tokens()

    monkeypatch.setattr(LocalEngine, "generate", scripted)
    options = {"model": "any", "tools": [{"type": "function", "function": {"name": "add"}}]}
    with serving(run) as client:
        messages = [{"role": "user", "content": "Hi"}]
        with client.chat.completions.stream(messages=messages, **options) as stream:
            [choice] = stream.get_final_completion().choices
        [made] = choice.message.tool_calls
        result = {"role": "tool", "tool_call_id": made.id, "content": "It is 2."}
        client.chat.completions.create(messages=[*messages, choice.message, result], **options)
    assert (choice.finish_reason, choice.message.content, made.function.arguments) == ("tool_calls", "So.", '{"a": 1}')
    assert all(text in prompts[1] for text in ("TOOLS", "Be kind.", '{"a": 1}', "It is 2."))


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"messages": [{"role": "user", "content": "Hi" * 999}]}, "context_length_exceeded", "messages"),
        ({"max_tokens": 500, "stream": True}, "context_length_exceeded", "messages"),
        ({"messages": []}, "invalid_request", "messages"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "invalid_request", "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "invalid_request", "messages.0.content"),
        ({"messages": [{"role": "user"}]}, "invalid_request", "messages.0"),
        ({"temperature": -1}, "invalid_request", "temperature"),
        ({"n": 2}, "invalid_request", "n"),
        ({"stop": ["x" * 201]}, "invalid_request", "stop"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "invalid_request", "chat_template_kwargs"),
    ],
)
def test_a_bad_request_gets_openais_error_and_the_server_goes_on(run, client, fields, code, param):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(client, "Hi", extra_body=fields)
    assert (raised.value.type, raised.value.code) == ("invalid_request_error", code)
    assert raised.value.param.startswith(param)
    assert reply(client, QUESTIONS[0]) == evaluated(run)[0]


def test_what_is_no_chat_request_gets_openais_error(client, monkeypatch):
    for module in (api, http):
        monkeypatch.setattr(module, "MAX_REQUEST_BYTES", 1000)
    with httpx2.Client(base_url=client.base_url, trust_env=False) as raw:
        bodies = b"{", b"\xff", b"[]", b"[" * 999, b" " * 300_000
        responses = [raw.post("chat/completions", content=body) for body in bodies]
        responses += [raw.post("embeddings"), raw.delete("files/1")]
    assert [response.status_code for response in responses] == [400] * 4 + [413, 404, 404]
    assert all(response.json()["error"]["message"] for response in responses)


def test_a_failure_in_the_engine_fails_its_batch_and_not_the_server(run, client, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("etude.engines.scheduler.Scheduler._step", fail)
        with pytest.raises(openai.InternalServerError, match="ran out of memory"):
            ask(client, "Hi")
        with pytest.raises(openai.APIError, match="ran out of memory"):
            text_of(ask(client, "Hi", stream=True))
    assert reply(client, QUESTIONS[0]) == evaluated(run)[0]


def test_a_key_is_required_once_it_is_set(run):
    with serving(run, key="a-long-key") as client:
        assert reply(client, QUESTIONS[0]) == evaluated(run)[0]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="another").models.list()


@pytest.mark.parametrize("header", [{"Host": "site.example"}, {"Origin": "https://site.example"}, {"Origin": "null"}])
def test_without_a_key_a_web_pages_request_is_refused(client, header):
    with pytest.raises(openai.PermissionDeniedError, match="ETUDE_API_KEY"):
        ask(client, "Hi", extra_headers=header)


def test_another_address_without_a_key_and_a_port_in_use_are_refused_before_the_model_loads(run, monkeypatch):
    monkeypatch.delattr("etude.jobs.talking_models.FoundModel.load")
    for host in ("0.0.0.0", "", "::", "site.example"):
        with pytest.raises(etude.EtudeError, match="so it needs a key"), open_server(run, {}, host, 0):
            pass
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(etude.EtudeError, match=f"Port {port} is in use"), open_server(run, {}, "127.0.0.1", port):
            pass


@pytest.mark.slow
def test_the_commands_answer_and_stop_cleanly(run):
    command, variables = [sys.executable, "-m", "etude"], os.environ | {"ETUDE_API_KEY": "a-long-key"}
    words = [*command, "serve", run, "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=variables) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            with openai.OpenAI(base_url=url, api_key="a-long-key") as client:
                assert reply(client, QUESTIONS[0]) == evaluated(run)[0]
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.stderr.read(), server.wait()) == ("", 0)
    printed = subprocess.check_output([*command, "chat", run, "--json"], input=json.dumps(QUESTIONS[0]), text=True)
    assert json.loads(printed) == {"reply": evaluated(run)[0]}
