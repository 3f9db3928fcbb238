"""Talking to a run from Python and from `etude chat`: which weights answer, and under which prompt."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import TESTS
from talking_runs import QUESTIONS, evaluated, train

import etude
from etude.jobs.talking import ChatOptions, chat_job, open_chat

EXAMPLES = [
    {"role": "system", "content": "Call."},
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "f(1)"},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("talking"))


def user(text):
    return [{"role": "user", "content": text}]


def typed(run, text, monkeypatch, changes=None, terminal=False, **options):
    """What `etude chat` prints, given this standard input."""
    stdin, output = io.TextIOWrapper(io.BytesIO(text.encode())), io.StringIO()
    stdin.isatty = output.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdin", stdin)
    chat_job(str(run), changes or {}, ChatOptions(**options), output)
    return output.getvalue()


@pytest.mark.parametrize("part", ["", "model", "checkpoints/step-000002"])
def test_a_chat_replies_as_the_run_was_evaluated(run, part):
    chat = open_chat(run / part)
    assert [chat(question) for question in QUESTIONS] == evaluated(run)
    assert len(set(evaluated(run))) > 3
    assert chat(user(QUESTIONS[0])) == evaluated(run)[0]


def test_the_base_replies_as_the_untrained_model_was_evaluated(run):
    untrained = train(".", model=str(run.parent / "base"), steps=0)
    assert [open_chat(run).base(question) for question in QUESTIONS[:2]] == evaluated(untrained)[:2]
    assert evaluated(untrained)[:2] != evaluated(run)[:2]


def test_an_earlier_checkpoint_and_best_have_their_own_weights(run):
    earlier = train(".", model=str(run.parent / "base"), steps=1)
    chat = open_chat(run / "checkpoints/step-000001")
    assert [chat(question) for question in QUESTIONS] == evaluated(earlier) != evaluated(run)
    step = json.loads((run / "best/etude.json").read_text())["step"]
    assert open_chat(run / "best")(QUESTIONS[0]) == {0: chat.base(QUESTIONS[0]), 2: evaluated(run)[0]}[step]


def test_an_adapter_and_its_base(run):
    adapted = train(".", model=str(run.parent / "base"), optim={"lora_rank": 2, "lr": 0.1, "dtype": "float32"})
    chat = open_chat(adapted)
    assert [chat(question) for question in QUESTIONS] == evaluated(adapted)
    assert chat.base(QUESTIONS[0]) == open_chat(run).base(QUESTIONS[0]) != evaluated(adapted)[0]


def test_the_system_message_and_examples_that_all_rows_share_are_supplied(run):
    prompts = [EXAMPLES + user(question) for question in QUESTIONS]
    shared = train(".", prompts, model=str(run.parent / "base"), steps=0, **{"data.chat": False})
    chat, replies = open_chat(shared), evaluated(shared)
    assert [chat(question) for question in QUESTIONS] == replies
    assert chat(prompts[0]) == chat(prompts[0][1:]) == replies[0]


def test_a_system_column_that_all_rows_share_is_supplied_unless_the_command_sets_another(run):
    rows = [{"prompt": question, "system": "Call."} for question in QUESTIONS]
    shared = train(".", rows, model=str(run.parent / "base"), steps=0)
    assert open_chat(shared)(QUESTIONS[0]) == evaluated(shared)[0]
    assert open_chat(shared, data={"system": "Be kind."})(QUESTIONS[0]) == open_chat(run).base(QUESTIONS[0])


@pytest.mark.parametrize("rank", [0, 2], ids=["whole", "adapter"])
def test_an_export_replies_as_its_run_was_evaluated(run, rank):
    optim = {"lora_rank": rank, "lr": 0.1, "dtype": "float32"}
    trained = train(".", model=str(run.parent / "base"), optim=optim, steps=1)
    chat = open_chat(etude.export(trained, "export", check=False), base_model=str(run.parent / "base"))
    assert [chat(question) for question in QUESTIONS] == evaluated(trained)
    assert chat.base(QUESTIONS[0]) == open_chat(trained).base(QUESTIONS[0])


def test_a_run_on_plain_text_is_given_plain_text(run):
    plain = train(".", model=str(run.parent / "base"), **{"data.chat": False})
    assert open_chat(plain)(QUESTIONS[0]) == evaluated(plain)[0]


def test_options_and_settings_override_the_runs(run):
    chat, pieces = open_chat(run, rollout={"stop": []}, eval={"max_tokens": 30}), []
    long = chat(QUESTIONS[0], on_text=pieces.append)
    assert "".join(pieces) == long
    assert len(long) > len(chat(QUESTIONS[0], max_tokens=12))
    assert chat("Hi", temperature=1, seed=1) == chat("Hi", temperature=1, seed=1) != chat("Hi", temperature=1, seed=2)
    with pytest.raises(etude.EtudeError, match="Did you mean 'temperature'"):
        chat("Hi", temperatur=1)
    with pytest.raises(etude.EtudeError, match="fill the model's context"):
        chat("Hi" * 999)
    with pytest.raises(etude.EtudeError, match="A prompt is a text, or a list of messages"):
        chat(["Hi"])


def test_a_plain_model_has_the_limits_of_its_generation_settings_and_the_base_on_its_card(run):
    folder = shutil.copytree(run / "model", "export")
    changes = {"data": {"system": "Be kind.", "chat_args": {"brief": True}}}
    Path(folder, "generation_config.json").write_text(json.dumps({"max_new_tokens": 12, "stop_strings": [*"aeiou123"]}))
    chat = open_chat(folder, **changes)
    assert [chat(question) for question in QUESTIONS] == evaluated(run)
    with pytest.raises(etude.EtudeError, match="Nothing says which model export was trained from"):
        chat.base("Hi")
    Path(folder, "README.md").write_text(f"---\nbase_model: {run.parent / 'base'}\n---\n")
    assert open_chat(folder, **changes).base(QUESTIONS[0]) == open_chat(run).base(QUESTIONS[0])


def test_a_chat_makes_the_calls_to_its_tools_for_as_many_rounds_as_the_run_allows(run, monkeypatch):
    prompts = []

    def add(a: int) -> int:
        """Add one.

        Args:
            a: A number.
        """
        return a + 1

    def scripted(self, generations, *_):
        for generation in generations:
            tokenizer = generation.player.prompter.tokenizer
            prompts.append(tokenizer.decode(generation.prompt))
            call = json.dumps({"name": "add", "arguments": {"a": 40 + len(prompts)}})
            generation.tokens, generation.finish = tokenizer.encode(f"So.<tool_call>{call}</tool_call></s>"), "stop"
            generation.on_tokens()

    monkeypatch.setattr("etude.engines.local.LocalEngine.generate", scripted)
    with open_chat(run, tools={"use": [add], "rounds": 1}) as chat:
        assert chat("Hi") == "So."
    assert len(prompts) == 2
    assert '"return": {"type": "integer"}' in prompts[0]
    assert "<s>tool\n42</s>" in prompts[1]


def test_each_line_of_standard_input_is_answered(run, monkeypatch):
    lines = "".join(f"{json.dumps(prompt)}\n\n" for prompt in (QUESTIONS[0], user(QUESTIONS[1])))
    rows = [json.loads(line) for line in typed(run, lines, monkeypatch, as_json=True, shows_base=True).splitlines()]
    assert [row["reply"] for row in rows] == evaluated(run)[:2]
    assert rows[0]["base"] == open_chat(run).base(QUESTIONS[0])
    with pytest.raises(etude.EtudeError, match="line 2: These messages fill"):
        typed(run, "Hi\n" + "Hi" * 999, monkeypatch)


def test_a_terminal_keeps_a_conversation_until_told_and_outlives_a_bad_message(run, monkeypatch, capsys):
    first, second = QUESTIONS[:2]
    alone, together = (typed(run, f"{first}\n{second}\n", monkeypatch, keeps_history=keeps) for keeps in (False, True))
    assert alone != together
    lines = [first, "Hi" * 999, "/image gone.png", second, "/new", first, "/new", second, "/exit", first]
    assert typed(run, "\n".join(lines), monkeypatch, terminal=True) == together + alone
    said = capsys.readouterr().err
    assert "fill the model's context" in said
    assert "'gone.png' is missing" in said


def test_a_terminal_shows_the_base_beside_the_trained_model(run, monkeypatch):
    shown = typed(run, "Hi", monkeypatch, terminal=True, shows_base=True)
    assert any("trained" in line and "base" in line for line in shown.splitlines())


def test_each_role_of_an_earlier_releases_team_answers_with_its_own_model(monkeypatch):
    shutil.copytree(TESTS / "format-1", "old")
    monkeypatch.chdir("old")
    chat = open_chat("roles")
    assert len(chat.roles) == 2
    assert all(isinstance(chat("1+1?", model=role), str) for role in chat.roles)
    with pytest.raises(etude.EtudeError, match="Choose one with --role"):
        typed("roles", "1+1?", monkeypatch)


def test_a_run_with_no_weights_and_a_folder_with_no_model_are_named(run):
    shutil.copytree(run, "early", ignore=shutil.ignore_patterns("checkpoints", "model", "best"))
    Path("runs").mkdir()
    causes = {"early": "has no weights yet", "early/model": "has no weights yet", "runs": "is not a run's folder"}
    Path("gguf").mkdir()
    Path("gguf/model.gguf").touch()
    for path, cause in (causes | {"runs/gone": "There is no folder runs/gone", "gguf": "is in GGUF"}).items():
        with pytest.raises(etude.EtudeError, match=cause):
            open_chat(path)
