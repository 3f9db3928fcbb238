"""Environments of the `verifiers` library, in both of its interfaces, against the real package."""

import itertools
import json
import os
import re
import signal
from contextlib import closing
from pathlib import Path

import pictures
import pytest
from chat_models import TAGS, byte_tokenizer
from played import Engine

import etude
from etude.jobs.inputs import read_inputs
from etude.jobs.training_data import read_training_data
from etude.models.prompts import Prompter
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.runner import Runner
from etude.types import Sampling

verifiers = pytest.importorskip("verifiers")
classic = pytest.mark.skipif(verifiers.__version__ >= "0.4", reason="verifiers 0.4 has only the current interface")
PUBLISHED = Path(__file__).parents[1] / "published"
TOKENIZER = byte_tokenizer(TAGS)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.syspath_prepend(PUBLISHED)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(PUBLISHED), os.environ.get("PYTHONPATH", "")]))


def inputs_of(name, settings=None, **arguments):
    usual = {"environment.use": "verifiers", "environment.args": {"name": name, **arguments}}
    return read_inputs(usual | {"environment.turns": 3, "environment.seeds": 5} | (settings or {}))


def play(inputs, reply, size=2, context=None):
    """Two groups. `reply` is given the conversation so far, and the right answer."""

    def scripted(rollout):
        seen = TOKENIZER.decode(rollout.prompt)
        return reply(seen, int(re.search(r"(\d+)\+1\?", seen)[1]) + 1) + "</s>"

    with closing(inputs.world) as world:
        player = Player("actor", Prompter(TOKENIZER), Engine(scripted), context)
        runner = Runner(Rules(world.spec(), {"actor": player}), Sampling(9), (0,))
        return finish(runner.run(inputs.problems("data.train")[:2], size)).groups


def calling(tool, form):
    def reply(seen, answer):
        call = json.dumps({"name": tool, "arguments": {"a": answer - 1, "b": 1}})
        result = re.search(r"<s>tool\n(\d+)", seen)
        return form.format(result[1]) if result else f"<tool_call>{call}</tool_call>"

    return reply


def questions(problems):
    return [problem.messages[-1]["content"] for problem in problems]


@classic
def test_a_rubric_scores_each_group_with_its_parser_and_its_group_functions():
    forms = itertools.cycle(["<answer>{}</answer>", "So: <answer>{}</answer>", ""])
    groups = play(inputs_of("owner/classic-sums"), lambda _, answer: next(forms).format(answer), size=3)
    for group in groups:
        assert group.rollouts[0].opening[0] == {"role": "system", "content": "Use tags."}
        assert {rollout.text[:3]: rollout.reward for rollout in group.rollouts} == {"<an": 1, "So:": 1, "": 0.25}
        assert sorted(rollout.details["shortest"] for rollout in group.rollouts) == [0, 0, 1]


@classic
def test_its_own_data_sets_are_used_and_kept_apart():
    before = signal.getsignal(signal.SIGTERM)
    data = read_training_data(inputs_of("classic-sums"))
    assert questions(data.held_out) == ["19+1?", "20+1?", "21+1?"]
    assert questions(data.bank) == [f"{n}+1?" for n in range(19)]
    data = read_training_data(inputs_of("classic-sums", evaluation=False))
    assert (questions(data.held_out), len(data.bank)) == (["0+1?", "10+1?"], 18)
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize(
    ("name", "arguments", "tool", "form", "reward"),
    [
        pytest.param("classic-sums", {"kind": "tools"}, "add", "<answer>{}</answer>", 1.25, marks=classic),
        pytest.param("tools-v1", {}, "calculator_add", "{}", 2, marks=pytest.mark.slow),
    ],
)
def test_tools_are_called_within_one_sequence(name, arguments, tool, form, reward):
    groups = play(inputs_of(name, **arguments), calling(tool, form))
    assert [group.rewards for group in groups] == [[reward] * 2] * 2
    assert len(groups[0].rollouts[0].inserted) == 1


@pytest.mark.parametrize(
    ("name", "arguments", "form", "reward"),
    [
        pytest.param("classic-sums", {"kind": "nagging"}, "<answer>{}</answer>", 1.25, marks=classic),
        ("nagging-v1", {}, "{}", 2),
    ],
)
@pytest.mark.parametrize("is_cramped", [False, True])
def test_an_endless_conversation_is_scored_where_the_turns_or_the_context_end(
    name, arguments, form, reward, is_cramped
):
    context = 62 + len(form) if is_cramped else None
    [group, _] = play(inputs_of(name, **arguments), lambda _, answer: form.format(answer), context=context)
    assert group.rewards == [reward] * 2
    assert len(group.rollouts[0].inserted) == (0 if is_cramped else 2)


@classic
def test_a_broken_environment_stops_the_run_and_is_torn_down():
    from classic_sums import torn_down

    torn_down.clear()
    with pytest.raises(etude.EtudeError, match=r"environment\.max_failures.*classic-sums, row 1.*sandbox is gone"):
        play(inputs_of("classic-sums", kind="nagging"), lambda *_: "Break.")
    assert len(torn_down) == 1


def test_a_taskset_is_played_as_a_plain_chat_and_pays_its_weighted_rewards():
    wrong = itertools.cycle([0, 1])
    for group in play(inputs_of("sums-v1"), lambda _, answer: str(answer + next(wrong))):
        assert [turn["content"] for turn in group.rollouts[0].opening] == ["Be brief.", *questions([group.problem])]
        assert sorted((r.reward, r.details["right"], r.details["turns"]) for r in group.rollouts) == [
            (0, 0, 1),
            (2, 1, 1),
        ]


def test_an_endless_taskset_is_bounded_and_may_have_a_held_out_config():
    few = {"environment.eval_seeds": 2}
    for arguments, held_out, first in (({}, [0, 1], 2), ({"eval": {"first": 50}}, [50, 51], 0)):
        data = read_training_data(inputs_of("sums-v1", few, **arguments))
        assert questions(data.held_out) == [f"{n}+1?" for n in held_out]
        assert questions(data.bank) == [f"{n}+1?" for n in range(first, first + 5)]


@pytest.mark.parametrize("env", [{"retries": {"max_retries": 1}}, {"agent": {"retries": {"max_retries": 1}}}])
def test_an_attempt_that_fails_is_left_out_and_never_paid_for_a_retry(env, capsys):
    replies = iter(["Break."])
    groups = play(inputs_of("sums-v1", env=env), lambda _, answer: next(replies, str(answer)))
    assert sorted(reward for group in groups for reward in group.rewards) == [2, 2, 2]
    assert "`retries` is ignored" in capsys.readouterr().err


def test_the_policy_is_not_trained_on_a_simulated_users_turns():
    with pytest.raises(etude.EtudeError, match="Give each other agent a `model`"):
        play(inputs_of("sums-v1", env={"id": "user-sim"}), lambda *_: "###DONE###")


@pytest.mark.parametrize(
    ("name", "settings", "arguments", "message"),
    [
        (None, {}, {}, "needs an installed environment's name"),
        ("no-such-environment", {}, {}, "Is it installed"),
        ("sums-v1", {"data.train": "chains"}, {}, "brings its own problems"),
        ("sums-v1", {"eval.reward": "right"}, {}, "eval.reward and eval.threshold do nothing"),
        ("sums-v1", {}, {"frist": 1}, "frist"),
        ("programs-v1", {}, {}, "Give it a container"),
        ("sums-v1", {}, {"env": {"agent": {"harness": {"id": "bash"}}}}, "Give it a container"),
    ],
)
def test_what_cannot_be_played_is_refused_with_the_cause(name, settings, arguments, message):
    with pytest.raises(etude.EtudeError, match=message):
        inputs_of(name, settings, **arguments).problems("data.train")


def test_a_taskset_trains_and_resumes_by_its_name():
    environment = {"use": "verifiers", "args": {"name": "sums-v1"}, "seeds": 4, "eval_seeds": 2}
    for steps in (1, 2):
        rollout = {"problems": 1, "group": 2, "max_tokens": 2}
        run = etude.train(model="tiny", environment=environment, rollout=rollout, steps=steps, out="run")
    assert [(row["step"], row["reward/turns"]) for row in run.metrics[1:]] == [(1, 1), (2, 1)]


@pytest.mark.parametrize(
    "name", [pytest.param("classic-colours", marks=classic), pytest.param("camera-v1", marks=pytest.mark.slow)]
)
def test_pictures_from_a_prompt_or_a_tool_reach_the_model(name):
    def say(colours):
        return " ".join(colours) or '<tool_call>{"name": "camera_look", "arguments": {}}</tool_call>'

    settings = {"environment.use": "verifiers", "environment.args": {"name": name}}
    groups = pictures.play(settings, say)
    assert [group.rewards for group in groups] == [[1 if name == "classic-colours" else 2] * 2] * 2
    assert pictures.replies(groups) == (["red", "blue"] if name == "classic-colours" else ["red", "red"])
    assert [len(group.problem.images) for group in groups] == [int(name == "classic-colours")] * 2
