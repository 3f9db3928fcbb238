"""An export's chat template gives the prompt that the run's `Prompter` gave."""

import importlib.util
from pathlib import Path

import pytest
from chat_models import PLAIN, byte_tokenizer
from exported_runs import SYSTEM, TEMPLATE, chat_tokenizer
from hypothesis import given
from hypothesis import strategies as st

from etude.exporting.chat_template import RunPrompt, as_taken, standalone_template
from etude.models.prompts import Prompter
from etude.types import Problem

REAL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
QUESTION = [{"role": "user", "content": "Why?"}]
SHOTS = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
TOKENIZER = byte_tokenizer(PLAIN)


def system(text):
    return [{"role": "system", "content": text}]


def written(tokenizer, prompt, messages=QUESTION, for_llama_cpp=False, **arguments):
    template = standalone_template(tokenizer, prompt, for_llama_cpp)
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    return tokenizer.apply_chat_template(as_taken(tokenizer, messages), **options, **arguments)


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma", "gemma3", "phi3", "gptoss"])
def test_real_templates_write_the_runs_prompt(name):
    tokenizer, arguments = byte_tokenizer((REAL / f"{name}.jinja").read_text()), {"enable_thinking": False}
    run = Prompter(tokenizer, SYSTEM, chat_args=arguments).render(Problem("Why?", None, {}, "here"))
    assert written(tokenizer, RunPrompt(system(SYSTEM), arguments)) == run


@given(st.text() | st.lists(st.sampled_from(["{{", "}}", "{%", "%}", "{#", "\\", '"', "\r", "\n", "é"])).map("".join))
def test_any_system_prompt_stays_text(text):
    assert written(TOKENIZER, RunPrompt(system(text))) == f"<s>system\n{text}</s>\n<s>user\nWhy?</s>\n<s>assistant\n"


def test_the_callers_system_prompt_and_arguments_win():
    prompt, tokenizer = RunPrompt([*system("Run's."), *SHOTS], {"mood": "!"}), chat_tokenizer()
    messages = [*system("Mine."), *QUESTION]
    assert written(tokenizer, prompt, messages, mood="?") == tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, mood="?"
    )


def test_worked_turns_are_not_written_twice():
    whole = TOKENIZER.apply_chat_template([*SHOTS, *QUESTION], tokenize=False)
    assert written(TOKENIZER, RunPrompt(SHOTS)) == written(TOKENIZER, RunPrompt(SHOTS), [*SHOTS, *QUESTION]) == whole


def test_llama_cpps_own_value_does_not_turn_thinking_back_on():
    tokenizer, prompt = byte_tokenizer("{{ enable_thinking }}"), RunPrompt([], {"enable_thinking": False})
    assert written(tokenizer, prompt, for_llama_cpp=True, enable_thinking=True).strip() == "False"


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_a_run_on_plain_text_is_prompted_with_plain_text(template):
    assert written(chat_tokenizer(template), RunPrompt(system("Be brief."), is_plain=True)) == "Be brief.\n\nWhy?"
