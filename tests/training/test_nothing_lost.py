"""Damage, moves, odd values and failures leave a run whole, or say what is wrong."""

import asyncio
import itertools
import json
import shutil
import threading
from decimal import Decimal
from pathlib import Path
from urllib.error import HTTPError

import numpy as np
import pytest
import torch
from small_runs import ROWS, lay_out, outcome, save_model

import etude
from etude.algorithms.curricula.curator import Curator
from etude.config import load_config
from etude.learner.optimizer import Optimizer
from etude.models.prompts import Prompter
from etude.models.tiny import tiny_tokenizer
from etude.rewards.grader import Grader
from etude.rewards.types import Attempt
from etude.runs import checkpoints
from etude.types import Problem


def graded(reward, row=None, count=3, text="7", **settings):
    grader, problem = Grader(load_config(settings), [reward]), Problem("?", "7", row or {}, "line 1")
    grader.check([problem])
    return grader.grade([Attempt(problem, text, [7])] * count), grader.take_metrics()


def zero_half(file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def change_a_digit(file):
    file.write_text(file.read_text().replace('"version": 4', '"version": 3'))


@pytest.mark.parametrize(("name", "damage"), [("tensors.safetensors", zero_half), ("state.json", change_a_digit)])
def test_a_checkpoint_damaged_at_its_right_size_is_set_aside(name, damage, capsys):
    etude.train(lay_out(), steps=4)
    damage(Path("run/checkpoints/step-000004", name))
    assert outcome(etude.train("job.toml").path) == outcome(etude.train("job.toml", out="whole").path)
    assert "is damaged, so step 2's is used" in capsys.readouterr().err
    assert Path("run/checkpoints/damaged-step-000004").is_dir()


def test_a_damaged_warm_start_in_the_cache_is_trained_again():
    settings = {"warm_start": {"data": ROWS, "steps": 2, "cache": True}, "steps": 1}
    first = outcome(etude.train(lay_out(), **settings).path)
    zero_half(next(Path("cache").glob("warm-*.safetensors")))
    assert outcome(etude.train("job.toml", out="again", **settings).path) == first


def take(numbers):
    numbers["left"].remove(1)
    numbers["array"] += 1
    return float(numbers["array"].sum())


@pytest.mark.parametrize(
    "reward",
    [
        lambda completion, extra_info, **row: take(extra_info),
        lambda completions, extra_info, **columns: list(map(take, extra_info)),
        lambda solution_str, extra_info: take(extra_info),
        lambda solution_strs, extra_infos: list(map(take, extra_infos)),
    ],
)
def test_a_reward_cannot_change_a_row(reward):
    row = {"extra_info": {"left": [1], "array": np.zeros(2), "lock": threading.Lock()}}
    assert [grade.reward for grade in graded(reward, row)[0]] == [2, 2, 2]
    assert (row["extra_info"]["left"], row["extra_info"]["array"].sum()) == ([1], 0)


def test_a_copied_run_trains_the_copy():
    before = outcome(etude.train(lay_out(), steps=2).path)
    shutil.copytree("run", "copy")
    assert etude.train("copy/config.toml", steps=4).path == Path("copy").absolute()
    assert outcome("run") == before
    assert outcome("copy") == outcome(etude.train("run/config.toml", steps=4).path)


def test_a_project_can_be_moved(monkeypatch, tmp_path):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    settings = {"model": save_model(), "optim.lora_rank": 2}
    whole = outcome(etude.train(lay_out(), steps=4, out="whole", **settings).path)
    etude.train("job.toml", steps=2, **settings)
    monkeypatch.chdir(tmp_path)
    Path("deeper").mkdir()
    Path("old").rename("deeper/new")
    assert etude.evaluate("deeper/new/run", reward=lambda completion: 1)["accuracy"] == 1
    assert outcome(etude.train("deeper/new/run/config.toml", steps=4).path) == whole
    assert not Path("old").exists()


def test_a_huge_reward_is_refused_by_name_and_row_and_the_steps_are_kept():
    def wild(completions, trainer_state):
        return [1e300 if trainer_state.global_step == 3 else len(text) for text in completions]

    with pytest.raises(etude.EtudeError, match=r"'wild' returned 1e\+300 for sums.jsonl, line \d"):
        etude.train(lay_out(), reward=wild)
    assert checkpoints.steps(Path("run/checkpoints")) == [2, 3]


@pytest.mark.parametrize(
    ("kind", "method", "saved"), [(Curator, "draw", 2), (Optimizer, "backward", 2), (Curator, "observe", 3)]
)
def test_any_exception_saves_the_last_whole_step(kind, method, saved, monkeypatch):
    usual, calls, settings = getattr(kind, method), itertools.count(1), {"checkpoint.every": 0}
    with monkeypatch.context() as patched:
        patched.setattr(kind, method, lambda *arguments: 1 / 0 if next(calls) == 3 else usual(*arguments))
        with pytest.raises(ZeroDivisionError):
            etude.train(lay_out(), **settings)
    assert checkpoints.steps(Path("run/checkpoints")) == [saved]
    resumed, whole = (outcome(etude.train("job.toml", out=out, **settings).path) for out in ("run", "whole"))
    # A curriculum that failed has not seen that step, so it draws other problems afterwards.
    assert [row["reward"] for row in resumed[0][:4]] == [row["reward"] for row in whole[0][:4]]
    assert resumed == whole or method == "observe"


def test_a_rewards_numbers_of_any_type_are_logged_or_skipped_aloud(capsys):
    signs = itertools.cycle([float("inf"), 3, -float("inf")])

    def rich(completion):
        values = {"single": np.float32(0.5), "tensor": torch.tensor([2.0]), "flag": np.True_, "exact": Decimal(4)}
        return values | {"score": len(completion), "odd": next(signs), "vast": 10**400}

    row = etude.train(lay_out(), reward=rich, steps=1).metrics[-1]
    assert [row[f"reward/rich/{name}"] for name in ("single", "tensor", "flag", "exact", "odd")] == [0.5, 2, 1, 4, 3]
    assert capsys.readouterr().err.count("as 'odd'. Such values are left out") == 1

    def logs(completions, log_metric):
        for value in (float("nan"), 2):
            log_metric("mine", value)
        return [0] * len(completions)

    assert graded(logs)[1] == {"logged/mine": 2}


def test_settings_take_numpys_numbers_and_name_what_cannot_be_stored():
    optim = {"lr": np.float32(0.5), "betas": (0.9, np.float64(0.99)), "gradient_checkpointing": np.False_}
    assert etude.train(lay_out(), steps=np.int64(1), optim=optim).metrics[-1]["lr"] == 0.5
    with pytest.raises(etude.EtudeError, match=r"data\.chat_args\.x is None"):
        etude.train("job.toml", out="other", **{"data.chat_args": {"x": None}})
    assert not Path("other").exists()


@pytest.mark.parametrize("passes", [{"epochs": 2}, {"minibatches": 3}, {"epochs": 2, "minibatches": 2}])
def test_nothing_is_clipped_if_nothing_moved(passes, monkeypatch):
    monkeypatch.setattr("etude.engines.kernels.library", lambda _: None)  # With them, the two passes round alike.
    optim = {"dtype": "bfloat16", "lr": 0} | passes
    rows = etude.train(lay_out(), model=save_model(), objective="gspo", optim=optim, steps=2).metrics[1:]
    assert [row["clipped"] for row in rows] == [0, 0]
    assert all(row["sampler_gap"] > 3e-4 for row in rows)


def flaky(failing):
    calls = itertools.count()

    def judge(completion, seen):
        seen.append(1)
        if next(calls) in failing:
            raise ConnectionError("429")
        return len(seen)

    async def remote(completion, seen):
        await asyncio.sleep(0)
        return judge(completion, seen)

    return judge, remote, lambda completions, seen: list(map(judge, completions, seen))


@pytest.mark.parametrize("kind", range(3))
def test_a_reward_that_raises_is_tried_again_after_a_growing_wait(kind, monkeypatch):
    waits = []
    monkeypatch.setattr("etude.clients.retries.FIRST_WAIT_SECONDS", 1)
    monkeypatch.setattr("time.sleep", waits.append)
    grades, logged = graded(flaky({0, 1})[kind], {"seen": []})
    assert ([grade.reward for grade in grades], logged) == ([1, 1, 1], {"logged/reward_retries": 2})
    waits.clear()
    with pytest.raises(etude.EtudeError, match=r"line 1 with ConnectionError: 429.* tried 4 times"):
        graded(flaky(range(99))[kind], {"seen": []})
    assert waits == [1, 2, 4]
    with pytest.raises(etude.EtudeError, match="429"):
        graded(flaky({0})[kind], {"seen": []}, **{"reward.retries": 0})


def test_calls_that_fail_together_wait_once_for_as_long_as_their_server_asks(monkeypatch):
    async def limited(completion, seen):
        if seen.append(1) or len(waits) < 1:
            raise HTTPError("", 429, "Slow down", {"Retry-After": "7"}, None)
        return 1

    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    grades, logged = graded(limited, {"seen": []})
    assert ([grade.reward for grade in grades], logged, waits) == ([1, 1, 1], {"logged/reward_retries": 3}, [7])


def test_trls_own_rewards_read_replies_to_plain_prompts():
    trl = pytest.importorskip("trl.rewards")
    for reward in (trl.accuracy_reward, trl.think_format_reward):
        [grade], _ = graded(reward, {"solution": "$7$"}, count=1, text=r"<think>Hm.</think> \boxed{7}")
        assert grade.reward == 1


def test_a_reward_that_wants_messages_is_told_the_cause():
    with pytest.raises(etude.EtudeError, match="completions that are plain text") as raised:
        etude.train(lay_out(), reward=lambda completions: [len(own[0]["content"]) for own in completions])
    assert "reward.check" not in str(raised.value)


def test_a_vast_prompt_is_refused_or_skipped_without_being_tokenised(monkeypatch, capsys):
    kind, longest = type(tiny_tokenizer()), []
    usual = kind.encode
    monkeypatch.setattr(
        kind, "encode", lambda self, text, **more: longest.append(len(text)) or usual(self, text, **more)
    )
    Path("vast.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*ROWS, {"prompt": "1+" * 2_000_000}]))
    with pytest.raises(etude.EtudeError, match="line 7 is too long: it has 4,000,000 characters"):
        etude.train(lay_out(), data="vast.jsonl")
    with pytest.raises(etude.EtudeError, match="row 1 has more than"):
        etude.train("job.toml", warm_start=[{"prompt": "1", "completion": "1+" * 2_000_000}])
    etude.train("job.toml", data={"train": "vast.jsonl", "eval": None, "max_prompt_tokens": 9}, steps=1)
    assert "Skipping 1 of 7" in capsys.readouterr().err
    assert sum(longest) < 200_000
    assert not Prompter(tiny_tokenizer()).far_over("1" * 100_000, 100_000)


def test_a_damaged_model_gives_way_to_the_checkpoint(capsys):
    run = etude.train(job := lay_out(), steps=2)
    whole = (file := run.model / "model.safetensors").read_bytes()
    file.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    assert etude.evaluate("run")["length"] == run.metrics[-1]["eval_length"]
    assert "has changed since it was written" in capsys.readouterr().err
    etude.train(job, steps=2)
    assert file.read_bytes() == whole


def test_completions_that_no_reward_scored_are_counted_and_are_not_wrong():
    def reward(completions, **_):
        return [1.0 if index % 4 < 2 else None for index in range(len(completions))]

    row = etude.train(lay_out(), steps=1, reward=reward).metrics[-1]
    assert (row["accuracy"], row["unscored"], row["all_wrong"]) == (1, 0.5, 0)
