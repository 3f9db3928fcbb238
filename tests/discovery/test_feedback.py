"""How a search spends its candidates, and what the mutator reads from random play."""

import json
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from line_world import GOOD
from test_discovery import candidates, discover, drop, edit

from etude.discovery import GymTask, bundled_task
from etude.discovery.archive import Archive
from etude.discovery.arena import Arena
from etude.discovery.assessment import Assessor
from etude.discovery.candidates import Candidate
from etude.discovery.edits import lesson_in, program_in
from etude.discovery.episodes import play
from etude.discovery.instructions import NOTHING_LEARNED, OFTEN_SUCCEEDS, instruction
from etude.discovery.programs import Program, Rejected
from etude.discovery.prompts import _lessons
from etude.discovery.proposers.clues import Clues
from etude.discovery.proposers.grammar import HELPERS, Grammar
from etude.discovery.proposers.mailbox import Mailbox
from etude.discovery.strategy import choose, is_on_plateau
from etude.discovery.tuning import tuned
from etude.sandbox.inside.state_view import StateView

MARK = 0.05


def made(number, success, way="fresh", parent=None):
    result = {"success": success, "curve": [0], "measures": {}, "barred": False, "stage": "full"}
    return Candidate(number, parent, "", result | {"observation_size": 1, "reward_nodes": 1}, way=way)


def ways(history):
    rng = np.random.default_rng(0)
    return Counter(choose(Archive(history), MARK, lambda _: True, rng)[0] for _ in range(200))


def test_the_bandit_leaves_a_parent_whose_edits_fail_and_stays_with_one_whose_edits_gain():
    failing = [made(1, 0.1), *(made(number, 0.1, "edit", 1) for number in range(2, 8))]
    gaining = [made(1, 0.1), *(made(number, number / 10, "edit", number - 1) for number in range(2, 8))]
    assert ways([]) == {"fresh": 200}
    assert ways(failing)["edit"] < 50 < 170 < ways(gaining)["edit"]
    assert [is_on_plateau(history, MARK) for history in (failing, failing[:-1], gaining)] == [True, False, False]
    assert "tune" not in ways([made(1, 0.01)])
    assert ways([made(0, 0.5, "own")])["edit"] > 100


def test_an_instruction_suits_the_parent_and_the_mode():
    rng = np.random.default_rng(0)
    assert {instruction(0, False, ("get_observation", "compute_reward"), rng) for _ in range(50)} == {*NOTHING_LEARNED}
    told = {instruction(0.9, True, ("compute_reward",), rng) for _ in range(50)}
    assert told == {text for text in OFTEN_SUCCEEDS if "observation" not in text}


def test_the_lessons_do_not_pass_a_controller_off_as_a_success():
    honest, barred = (replace(made(number, 0.9), lesson="Pay less.") for number in (1, 2))
    barred.result["barred"] = True
    lines = _lessons(Archive([honest, barred]))[0].splitlines()[1:]
    assert ["cannot win" in line for line in lines] == [False, True]


def test_edits_are_applied_as_models_write_them():
    reply = f"<think>{edit('gap', 'x')}</think>**Lesson:** Pay less.\n```python\n{edit('-0.1', '-0.5')}```\n"
    reply += edit("import jax.numpy as jnp", "import math\nimport jax.numpy as jnp")
    expected = "import math\n" + GOOD.replace("-0.1", "-0.5")
    assert program_in(reply.replace("\n", "\r\n"), GOOD, "joint") == expected
    assert (lesson_in(reply), lesson_in(GOOD)) == ("Pay less.", "")
    assert program_in(f"Title\n=======\n```python\n{GOOD}```", "other", "joint") == GOOD


@pytest.mark.parametrize(
    ("reply", "message"),
    [(edit("gap(", "x"), "3 times"), (edit("far", "x"), "no such text"), (edit("-0.1", "x")[:-16], "cannot be read")],
)
def test_an_edit_that_is_unclear_is_refused(reply, message):
    with pytest.raises(Rejected, match=message):
        program_in(reply, GOOD, "joint")


def test_tuning_changes_only_the_rewards_own_constants():
    source = GOOD.replace('"time": -0.1', '"é": -0.1, "b": WIDTH * action**2.0 + 1e-9').replace("[st", "[0.7 * st")
    program, rng = Program(f"WIDTH = 3.0\n{source}", "joint"), np.random.default_rng(0)
    assert sorted(value for *_, value in program.constants()) == [0.1, 3.0]
    for _ in range(20):
        before, after = program.outline(), Program(tuned(program, rng), "joint").outline()
        changed = {old for old, new in zip(before.fractions, after.fractions, strict=True) if old != new}
        assert (after.shape, bool(changed), changed <= {0.1, 3.0}) == (before.shape, True, True)


@pytest.mark.slow
def test_a_tuned_candidate_asks_nothing_of_the_proposer(isolated, monkeypatch):
    monkeypatch.setattr("etude.discovery.making.choose", lambda archive, *_: ("tune", archive[1]))
    Path("mine.py").write_text(GOOD)
    result = discover(proposer="folder", search={"programs": ["mine.py"], "iterations": 2, "in_flight": 1})
    assert result["tokens"] == 0
    assert (candidates()[1]["source"] != GOOD, candidates()[1]["result"] is not None) == (True, True)


def test_prompts_are_out_at_once_and_a_stop_loses_no_finished_candidate(isolated, monkeypatch):
    assessed, assess, propose = [], Assessor.assess_program, Mailbox.propose
    monkeypatch.setattr(Assessor, "assess_program", lambda *job: assessed.append(job[1]) or assess(*job))

    def stop_once_the_second_is_done(mailbox, request):
        while request.name == "0001-1" and not threading.Event().wait(0.05):
            if Path("run/pending/0002.candidate.jsonl").exists():
                raise KeyboardInterrupt
        return propose(mailbox, request)

    drop(("0001-1", GOOD), ("0002-1", second := GOOD.replace("-0.1", "-0.5")))
    settings = {"proposer": "folder", "search": {"iterations": 2, "finalists": 1}, "ppo__short_steps": 0}
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(Mailbox, "propose", stop_once_the_second_is_done)
        discover(**settings)
    discover(**settings)
    assert (Counter(assessed), [own["source"] for own in candidates()]) == (
        {None: 1, GOOD: 1, second: 1},
        [GOOD, second],
    )
    assert not any(Path("run/pending").iterdir())


def test_a_search_prints_its_tokens_and_asks_for_no_more_past_its_budget(isolated, capsys):
    drop(*((f"000{number}-{attempt}", "No.") for number in range(1, 10) for attempt in (1, 2)))
    result = discover(proposer={"use": "folder", "token_budget": 2500}, search__iterations=9)
    spent = [json.loads(file.read_text())["tokens"] for file in sorted(Path("run/proposals").glob("*.usage.json"))]
    assert sum(spent[:-2]) < 2500 <= sum(spent) == result["tokens"]
    assert f"spent about {sum(spent):,} tokens" in capsys.readouterr().err


def clues_of(task):
    arena, rng = Arena(task), np.random.default_rng(0)
    probe, actions = arena.probe(), arena.actions
    played = play(arena, lambda *_: actions.taken(actions.random(rng, 64)), 1, 64, 256, 0)
    return Clues(Grammar(probe).readable, probe.after, [played.endings])


def test_clues_show_what_success_needs_and_what_ends_an_episode():
    def near(state):
        return np.hypot(state.observation[8], state.observation[9]) < 0.05

    [best, *_] = clues_of(
        GymTask(env="Reacher-v5", description="x", success=near, judge_at_end=True, max_steps=9)
    ).goals
    assert (best.quantity.name, best.centre, 0.04 < best.width < 0.05) == (
        "length of observation 8, observation 9",
        0,
        True,
    )
    balancing = clues_of(GymTask(env="CartPole-v1", description="x", success=lambda state: state.step > 400))
    assert (balancing.goals, balancing.can_fall) == ([], True)
    assert "observation 2" in [clue.quantity.name for clue in balancing.hazards]


@pytest.mark.parametrize(
    "task",
    [GymTask(env="Acrobot-v1", description="x", success=lambda _: False, max_steps=64), bundled_task("grid-easy")],
)
def test_each_quantitys_source_gives_what_the_mutator_computes_for_it(task):
    probe, scope = Arena(task).probe(), {"jnp": jnp}
    exec("\n".join(HELPERS.values()), scope)
    state = StateView.widened({name: values[-1] for name, values in probe.after.items()})
    quantities = Grammar(probe).readable
    found = [float(eval(quantity.expression, scope | {"s": state})) for quantity in quantities]
    assert found == pytest.approx([quantity.read(probe.after)[-1] for quantity in quantities], abs=1e-4)
    assert any(words in quantity.name for quantity in quantities for words in ("cos of the tip", "position to grid"))
