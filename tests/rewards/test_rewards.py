"""Users' reward functions and reward models."""

import asyncio
import functools
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from etude import EtudeError
from etude.jobs.inputs import read_inputs
from etude.models.tiny import tiny_config, tiny_tokenizer
from etude.rewards.types import Attempt
from etude.trl.reward_models import as_function

ROWS = [{"prompt": "1+1?", "answer": "So:\n#### 2", "level": 3}, {"prompt": "2+2?", "answer": "4", "level": 5}]
VERL = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "1+1?"}],
    "reward_model": {"ground_truth": 2},
    "extra_info": {"index": 7},
}


def prepare(reward, rows=ROWS, texts=("2", "5"), **settings):
    inputs = read_inputs({"reward.use": reward, "data.train": rows} | {f"reward.{k}": v for k, v in settings.items()})
    problems, grader = inputs.problems("data.train"), inputs.grader
    grader.check(problems)
    return grader, [Attempt(problem, text, [1, 2]) for problem, text in zip(problems, texts, strict=False)]


def grade(*args, **settings):
    grader, attempts = prepare(*args, **settings)
    return grader.grade(attempts)


def rewards(*args, **settings):
    return [result.reward for result in grade(*args, **settings)]


class Callable:
    async def __call__(self, completions, level, **_):
        return np.array(level)


@pytest.mark.parametrize(
    "function",
    [
        lambda completion, **row: row["level"],
        lambda completion, level: np.float32(level),
        lambda text, level, unused=0: torch.tensor(level),
        lambda text, /, level: {"score": level},
        lambda level, completion: level,
        functools.partial(lambda completion, level, factor: level * factor, factor=1),
        lambda completions, level, **kwargs: level,
        lambda completions, level: torch.tensor(level),
        lambda **kwargs: kwargs["level"],
        Callable(),
    ],
)
def test_signatures_are_told_apart(function):
    assert rewards(function) == [3, 5]


def test_a_trl_function_gets_what_trl_gives():
    seen = {}

    def score(**arguments):
        seen.update(arguments)
        arguments["log_metric"]("depth", 4)
        arguments["log_extra"]("note", ["a", "b"])
        return [1.0, None]

    grader, attempts = prepare(score, [ROWS[0], VERL])
    grader.context.step = 9
    first, second = grader.grade(attempts)
    assert seen["prompts"] == ["1+1?", VERL["prompt"]]
    assert seen["completions"] == ["2", [{"role": "assistant", "content": "5"}]]
    assert seen["completion_ids"] == [[1, 2], [1, 2]]
    assert seen["answer"] == ["So:\n#### 2", None]
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (9, 200)
    assert (first.reward, first.details["score/note"], second.reward) == (1, "a", None)
    assert grader.take_metrics() == {"logged/depth": 4}


def test_a_verl_function_gets_what_verl_gives():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": 0.5, "acc": True, "seen": (data_source, solution_str, ground_truth, extra_info)}

    first, second = grade(compute_score, [VERL, ROWS[0]])
    assert (first.reward, first.correct) == (0.5, True)
    assert first.details["compute_score/seen"] == ("sums", "2", 2, {"index": 7})
    assert second.details["compute_score/seen"] == (None, "5", "2", {})


def test_a_verl_batch_function_gets_lists():
    def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, extra_infos) == (["sums"] * 2, [{"index": 7}] * 2)
        return [{"score": text == str(gold)} for text, gold in zip(solution_strs, ground_truths, strict=True)]

    assert rewards(compute_score, [VERL, VERL]) == [1, 0]


def test_headers_in_another_case_reach_a_function():
    rows = [{name.upper(): value for name, value in row.items()} for row in ROWS]
    assert rewards(lambda completion, level: level, rows) == [3, 5]
    assert rewards(lambda completions, **columns: columns["level"], rows) == [3, 5]


def test_trls_own_rewards_work_unchanged():
    trl = pytest.importorskip("trl.rewards")
    chat = [{"role": "user", "content": "Half of 2/3?"}]
    rows = [{"prompt": chat, "solution": gold} for gold in (r"\frac{1}{3}", r"\frac{1}{3}", "")]
    texts = [r"<think>so so so so</think>\boxed{\frac{1}{3}}", r"\boxed{\frac{1}{2}}", "1"]
    given = {
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [[1, 2]] * 3,
        "solution": [row["solution"] for row in rows],
    }
    functions = [trl.accuracy_reward, trl.reasoning_accuracy_reward, trl.think_format_reward]
    functions += [trl.get_soft_overlong_punishment(3, 2), trl.get_repetition_penalty_reward(1)]
    for function in [*functions, trl.get_cosine_scaled_reward(max_len=10)]:
        assert rewards(function, rows, texts) == function(**given)
    assert rewards("trl.rewards:accuracy_reward", rows, texts) == [1, 0, None]


def test_async_calls_run_side_by_side():
    barrier = asyncio.Barrier(2)

    async def score(completion):
        await barrier.wait()
        return int(completion)

    assert rewards(score, timeout=20) == [2, 5]


def test_weights_skips_and_accuracy():
    def style(completion):
        return None if completion == "2" else 4.0

    for results in (
        grade([style, "exact"], weights=[0.5, 0.25]),
        grade([{"use": style, "weight": 0.5}, {"use": "exact", "weight": 0.25}]),
    ):
        assert [(result.reward, result.correct) for result in results] == [(0.25, True), (2.0, False)]


def test_rewards_from_files_and_modules():
    Path("lib").mkdir()
    Path("lib/neighbour.py").write_text("BONUS = 10")
    Path("lib/json.py").write_text(
        "from __future__ import annotations\nimport dataclasses, json, neighbour\n"
        "@dataclasses.dataclass\nclass Kept:\n    value: int\n"
        "def compute_score(solution_str, **_): return json.loads(solution_str) + neighbour.BONUS\n"
    )
    assert rewards("lib/json.py") == rewards("lib/json.py:compute_score") == [12, 15]
    assert rewards("builtins:len") == [1, 1]
    with pytest.raises(EtudeError, match=r"no function 'score'\. It has: Kept, compute_score"):
        rewards("lib/json.py:score")


def test_a_reward_may_set_an_alarm_as_math_verify_does():
    def score(completion):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return signal.alarm(0)

    assert rewards(score) == [0, 0]


async def raises_later(completion):
    return 1 / (5 - int(completion))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completion: 1 / (5 - int(completion)), "row 2 with ZeroDivisionError: division by zero (at "),
        (raises_later, "'raises_later' failed on the train data, row 2 with ZeroDivisionError"),
        (lambda completion: exit(0), "SystemExit"),
        (lambda completion: float("nan"), "returned NaN for the train data, row 1"),
        (lambda completions: [0, float("inf")], "returned inf for the train data, row 2"),
        (lambda completion: "1", "returned '1'"),
        (lambda completion: {"value": 1}, "a dict with 'score'"),
        (lambda completions: [1], "a list of 2 scores"),
        (lambda completions: 1.0, "a list of 2 scores"),
        (lambda completion, solution: 1, "needs 'solution', but the train data, row 1 has no such column"),
        (lambda completions, solution: [], "needs 'solution'"),
        ("maths", "Did you mean 'math'?"),
        ("nowhere.py:score", "no reward file nowhere.py"),
        ("nowhere:score", "ModuleNotFoundError"),
        ("nobody/nothing", "Cannot find the reward model 'nobody/nothing'"),
    ],
)
def test_faults_are_named(reward, message):
    with pytest.raises(EtudeError, match=re.escape(message)):
        rewards(reward)


def test_a_verifier_needs_an_answer_in_every_row():
    with pytest.raises(EtudeError, match="row 2 has no answer"):
        rewards("exact", [ROWS[0], {"prompt": "p"}])


def sleeps(completion):
    try:
        time.sleep(0 if completion == "2" else 30)
    except Exception:
        return 0


async def waits(completion):
    await asyncio.sleep(0 if completion == "2" else 30)


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("reward", [sleeps, waits])
def test_a_stall_is_named(reward, threaded):
    call = functools.partial(rewards, reward, timeout=0.5)
    with pytest.raises(EtudeError, match=r"no answer within 0\.5 seconds on the train data, row 2"):
        ThreadPoolExecutor(1).submit(call).result() if threaded else call()


@pytest.mark.parametrize("pad", [0, None])
def test_a_reward_model_scores_prompt_and_reply(pad):
    torch.manual_seed(0)
    config, tokenizer = tiny_config(), tiny_tokenizer()
    config.num_labels, config.pad_token_id = 1, pad
    model = AutoModelForSequenceClassification.from_config(config)
    model.save_pretrained("judge")
    tokenizer.save_pretrained("judge")
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in ("1+1?2", "2+2?555")]
    assert rewards("judge", texts=("2", "555")) == pytest.approx(expected, abs=5e-3)
    assert abs(expected[0] - expected[1]) > 1e-2


@pytest.mark.parametrize("drop_in", [False, True])
def test_a_text_too_long_for_a_reward_model_is_scored_counted_and_told(drop_in, capsys):
    config, tokenizer = tiny_config(), tiny_tokenizer()
    config.num_labels, config.max_position_embeddings = 1, 8
    model = AutoModelForSequenceClassification.from_config(config)
    model.save_pretrained("short")
    tokenizer.save_pretrained("short")
    reward = as_function(model, tokenizer, torch.device("cpu"), {}, {}) if drop_in else "./short"
    grader, attempts = prepare(reward, texts=("2", "0123456789"))
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in ("1+1?2", "23456789")]
    for _ in range(2):
        assert [result.reward for result in grader.grade(attempts)] == pytest.approx(expected, abs=5e-3)
    assert grader.take_metrics() == {"logged/reward_model_cut": 2}
    assert capsys.readouterr().err.count("reads 8 tokens, and a prompt with its reply has 14") == 1
    assert tokenizer.truncation_side == "right"
