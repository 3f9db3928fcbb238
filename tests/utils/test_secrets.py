"""What counts as a secret, and what must not."""

import errno
import traceback

import pytest

from etude.config import load_config
from etude.config.sources import override, parse_overrides
from etude.errors import EtudeError, brief, explained
from etude.utils.console import note
from etude.utils.secrets import HIDDEN, child_variables, redacted, remember, scrubbed

NAMES = """
    key api_key apiKey APIKEY X-Api-Key token hf_token access_token use_auth_token auth password db_pass PGPASSWORD
    secret client_secret credentials aws_secret_access_key weather_key slack_token api_key_2 api_key_backup Cookie
"""
PLACES = [
    {"headers": {"Authorization": "Bearer @@", "Accept": "text/plain"}},
    {"headers": [["X-Api-Key", "@@"]]},
    {"auth": ["alice", "@@"]},
    {"credentials": {"weather": "@@"}},
    {"servers": [{"name": "a", "api_keys": ["@@"]}]},
    {"api_keys": "[@@,other0key1]"},
    {"weather_keys": "@@,other0key1"},
    {"words": ["--api-key", "@@"]},
    {"anything": "sk-@@"},
    {"anything": "hf_@@"},
    {"proxy": "alice:@@@proxy.example:3128"},
    {"json": '{"apiKey": "@@", "size": 3}'},
    *(
        {"setting": text}
        for text in (
            "https://alice:@@@example.com/v1",
            "https://@@@example.com/x.git",
            "postgresql://alice:p@ss@@@db.example:5432/main",
            "redis://:@@@db.example",
            "s3://alice:a/b+@@@bucket/data",
            "https://example.com/mcp?profile=a&api_key=@@&page=2",
            "https://example.com/mcp?key=@@",
            "https://example.com/s/aB3aB3aB3aB3aB3aB3@@/mcp",
            "https://hooks.slack.com/services/T1/B2/@@",
            "host=db.example password=@@ dbname=main",
            "Server=db.example;Pwd=@@;Database=main",
            "python server.py --api-key @@ --port 1",
            "python server.py --token='two words @@'",
            "TOKEN=@@ python server.py",
            "docker run -e GITHUB_PERSONAL_ACCESS_TOKEN=@@ image",
            "npx remote --header 'Authorization: Bearer @@'",
            'curl -H "X-API-Key: @@" -u alice:@@ https://example.com',
        )
    ),
    *({name: "@@"} for name in NAMES.split()),
]
ORDINARY = {
    "max_tokens": 5,
    "token_limit": 10**9,
    "secret": 7,
    "use_auth_token": True,
    "password": "",
    "eos_token": "<|im_end|>",
    "stop_token": "END_OF_TURN_1",
    "think_token": "<think>",
    "token": "</s>",
    "tokens": "[CLS],[SEP]",
    "key": "level",
    "keys": ["difficulty_level", "topic"],
    "key_variable": "OPENAI_API_KEY",
    "api_key_env": "MY_API_KEY",
    "tokenizer": "org/Model-3.1-8B",
    "sort_key": "level",
    "answer_key": "answer",
    "reward_key": "finalReward2",
    "secret_word": "banana",
    "author": "Ada Lovelace",
    "credentials": "account.json",
    "library": "sk-learn",
    "kind": "hf_dataset",
    "data": "org/name:main@train",
    "url": "http://localhost:8000/v1/users/a@b?max_tokens=100000000&sort_key=level",
    "repository": "ssh://git@example.com/org/Meta-Llama-3-70B-Instruct-v2.git",
    "command": "python -u server.py --max-tokens 100000000 --no-auth tool --key-file a.pem --tokenizer gpt2-large",
    "system": "Reply as password=WORD. The secret: <secret>banana</secret>",
    "starter": "def order(rows):\n    return sorted(rows, key=sum)",
    "out": "runs/my runs/token=abc/seed-0",
}


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr("etude.utils.secrets.scrubbing._known", ())


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_a_secret_is_hidden_remembered_and_may_be_rotated(place):
    old, new = (
        eval(repr(place).replace("@@", key, 2 if "-u" in str(place) else 1)) for key in ("FAKE0ld9", "FAKEn3w8")
    )
    assert "FAKE" not in repr(hidden := redacted(old))
    assert "FAKE" not in scrubbed(f"refused {old}")
    assert hidden == redacted(new) == redacted(hidden)


def test_ordinary_settings_and_text_are_left_alone():
    assert redacted(ORDINARY) == ORDINARY
    redacted({"api_key": "EMPTY", "password": "1234", "token": "hunter2"})
    text = f"{ORDINARY} EMPTY 1234 hunter22, a risk-free task-based-approach-to-learning-101, and token = next(words)"
    assert scrubbed(text) == text
    assert scrubbed("Wrong: hunter2.") == f"Wrong: {HIDDEN}."


def test_only_the_secret_of_an_address_or_a_command_is_hidden():
    assert redacted(["https://a:b@host/mcp?token=abc&page=2", "run --api-key abc --port 1"]) == [
        f"https://{HIDDEN}@host/mcp?token={HIDDEN}&page=2",
        f"run --api-key {HIDDEN} --port 1",
    ]
    assert redacted({"password": 20240131}) == {"password": HIDDEN}


def test_a_secret_is_found_when_escaped_or_cut_short():
    remember("FAKE/a'b\"c d")
    remember("FAKE-0123456789-abcdefghij")
    for form in ("FAKE%2Fa%27b%22c+d", "FAKE/a'b\\\"c d", "FAKE/a\\'b\"c d", "FAKE-0123456789-ab"):
        assert scrubbed(f"({form})") == f"({HIDDEN})"
    assert "FAKE" not in brief(ValueError("x" * 390 + " FAKE-0123456789-abcdefghij"))


@pytest.mark.parametrize(
    "word",
    [
        "judge.args=FAKE1234",
        "judge.url=https://alice:FAKE1234@example.com",
        "proposer.url=https://example.com?key=FAKE1234",
        "proposer.key_variable=sk-FAKE1234",
        "judge.api_key=FAKE1234",
        "tools.variables=TOKEN=FAKE1234",
        'callbacks=[{api_key="FAKE1234"}]',
        "environment.use=https://alice:FAKE1234@example.com",
        "engine.command=vllm serve --api_key FAKE1234",
        "--api-key FAKE1234",
    ],
)
def test_an_error_in_the_settings_quotes_no_secret(word):
    with pytest.raises(EtudeError) as raised:
        load_config(parse_overrides(word.split() if word[0] == "-" else [word]))
    assert "FAKE" not in str(raised.value)


def test_a_key_from_a_variable_is_in_no_message_or_traceback(monkeypatch, capsys):
    monkeypatch.setenv("WEATHER_API_KEY", key := "FAKE-weather-1")
    load_config({})
    note(f"Refused {key}.")
    assert capsys.readouterr().err == f"Refused {HIDDEN}.\n"
    for cause in (ValueError(key), OSError(errno.EACCES, "Denied", key)):
        with pytest.raises(EtudeError) as raised, explained():
            raise EtudeError(f"It failed: {cause}") from cause
        assert key not in "".join(traceback.format_exception(raised.value))


def test_a_failed_mapping_of_memory_is_called_out_of_memory():
    with pytest.raises(EtudeError, match="Out of memory"), explained():
        raise OSError(errno.ENOMEM, "Cannot allocate memory")


def test_a_key_named_in_a_file_does_not_follow_the_url_to_another_host():
    stored = {"judge.url": "http://a:1/v1", "judge.key_variable": "A", "proposer.key_variable": "OPENAI_API_KEY"}
    assert override(stored, {"judge.url": "http://a:2/v1"}).keys() == stored.keys()
    moved = {"judge.url": "http://b:1/v1", "proposer.url": "http://b/v1"}
    assert override(stored, moved) == moved
    assert override(stored, moved | {"judge.key_variable": "A"})["judge.key_variable"] == "A"


def test_a_child_gets_a_secret_only_by_its_full_name(monkeypatch):
    given = {"UV_CACHE_DIR": "/cache", "UV_PUBLISH_TOKEN": "FAKE1234", "UV_INDEX": "https://a:FAKE@b", "OTHER": "1"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert child_variables().keys() & {*given, "PATH"} == {"PATH"}
    assert child_variables("UV_*").keys() & given == {"UV_CACHE_DIR"}
    assert child_variables("UV_PUBLISH_TOKEN").keys() & given == {"UV_PUBLISH_TOKEN"}
