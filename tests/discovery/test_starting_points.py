"""What the user already has: the task's own observation and reward, programs of their own, and a task's conditions."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from line_world import BLIND, GOOD, QUICK, line, step
from test_discovery import candidates, discover, drop
from test_honest_interfaces import RIGHT, Corridor, corridor

import etude
from etude.discovery import bundled_task, winner
from etude.discovery.archive import Archive
from etude.discovery.arena import Arena
from etude.discovery.candidates import Candidate
from etude.discovery.opening import assessing
from etude.discovery.programs import source_in
from etude.discovery.proposers.genes import Genes
from etude.discovery.proposers.mutator import Mutator
from etude.discovery.proposers.types import Request

pytestmark = pytest.mark.usefixtures("isolated")

LEFT = RIGHT.replace("(s, a, n)", "(n, a, s)")
REVERSED_OWN = """def get_observation(s): return s.observation[None] / 16
def compute_reward(s, a, n, own_reward): return {"reversed": -own_reward}
"""


def test_the_tasks_own_interface_is_exported_if_nothing_beats_it(capsys):
    drop(("0001-1", LEFT))
    result = discover(task=corridor(1), proposer="folder")
    assert (result["winner"], result["success"] > 0.9, result["by_seed"]) == (0, True, result["baseline"]["by_seed"])
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("No candidate beat the environment's own observation and reward, so that is what was exp")
    exported = runpy.run_path("run/interface.py")
    env, act = exported["apply_interface"](Corridor(3), corridor(1).state), exported["load_policy"]()
    observation, _ = env.reset()
    assert (observation.tolist(), env.step(act(observation))[1]) == (np.eye(17)[8].tolist(), 3)
    assert "the task&#39;s own" in Path("run/report.html").read_text()
    assert discover(task=corridor(1), proposer="folder") == result
    assert "Training" not in capsys.readouterr().err


def test_a_leader_that_does_no_better_on_fresh_seeds_is_not_exported(monkeypatch, capsys):
    monkeypatch.setattr(winner, "after_run_off", lambda *_: ([1, 0], {}))
    drop(("0001-1", LEFT))
    result = discover(task=corridor(1), proposer="folder")
    assert (result["winner"], result["challenger"]["winner"], result["challenger"]["success"] < 0.1) == (0, 1, True)
    assert "The best of 1, candidate 1, had 0.0%" in capsys.readouterr().err.splitlines()[-1]


def test_a_program_builds_on_the_tasks_own_reward_only_where_that_is_allowed():
    with assessing(QUICK | {"task.use": corridor(-1)}) as assessor:
        assert "only with search.own_reward=true" in assessor.assess_program(REVERSED_OWN).error
    drop(("0001-1", REVERSED_OWN))
    result = discover(task=corridor(-1), proposer="folder", search__own_reward=True, ppo__short_steps=0)
    assert (result["winner"], result["success"] > 0.9) == (1, True)
    assert "a fourth parameter, `own_reward`" in Path("run/proposals/0001-1.prompt.md").read_text()
    assert runpy.run_path("run/interface.py")["apply_interface"](Corridor(-2), corridor(1).state).step(1)[1] == 2


@pytest.mark.parametrize("task", [line(), corridor(None)], ids=["success is its reward", "it pays nothing"])
def test_a_task_without_a_reward_has_none_to_build_on(task):
    with assessing(QUICK | {"task.use": task}) as assessor:
        assert assessor.own.parts == ()
    with pytest.raises(etude.EtudeError, match=r"search.own_reward is for a GymTask"):
        discover(task=task, search__own_reward=True)


def test_the_users_programs_come_first_and_may_not_change():
    Path("blind.py").write_text(BLIND)
    Path("good.py").write_bytes(GOOD.replace("\n", "\r\n").encode("utf-8-sig"))
    given = {"search__programs": ["blind.py", "good.py"], "search__iterations": 0}
    assert discover(**given)["winner"] == 2
    assert [(own["way"], own["source"], own["result"]["stage"]) for own in candidates()] == [
        ("given", source, "full") for source in (BLIND, GOOD)
    ]
    Path("good.py").write_text(GOOD.replace("-0.1", "-0.2"))
    with pytest.raises(etude.EtudeError, match=r"a program of search.programs has changed"):
        discover(**given)


@pytest.mark.parametrize(
    ("source", "message"), [(None, "mine.py"), (GOOD.replace("goal", "gaol"), r"mine.py.* cannot be used: line 4")]
)
def test_a_program_of_the_users_that_cannot_run_is_named_before_anything_is_written(source, message):
    if source:
        Path("mine.py").write_text(source)
    with pytest.raises(etude.EtudeError, match=message):
        discover(search__programs="mine.py")
    assert not Path("run").exists()


def test_the_mutator_builds_on_a_program_that_it_did_not_write():
    source = "from __future__ import annotations\n" + GOOD.replace("gap", "distance")
    with assessing(QUICK | {"task.use": line()}) as assessor:
        parent = Candidate(1, None, source, assessor.assess_program(source).result, way="given")
        replies = [Mutator(assessor).propose(Request(str(n), "", parent, Archive([parent]))) for n in range(9)]
        children = [source_in(reply.text, "joint") for reply in replies]
        assert all(Genes.of(child).source(("get_observation", "compute_reward")) == child for child in children)
        found = assessor.assess_program(next(child for child in children if "'inherited'" in child), cascade=False)
    assert found.result["terms"]["inherited"]["range"][1] > 0


def test_each_policy_meets_every_condition_and_the_task_is_also_reported_alone():
    mirrored = line(step=lambda state, action: step(state, 1 - action))
    arena = Arena(task := line(conditions=[mirrored]))
    for where, places in ((arena, [11, 9, 11, 9, 11]), (arena.alone(), [11] * 5)):
        (worlds := where.open(5, 0)).reset()
        assert worlds.step(np.ones(5, np.int32)).after["walker.place"].tolist() == places
    drop(("0001-1", GOOD.replace("jnp.stack([", "jnp.stack([1.0 * ")))
    result = discover(task=task, proposer="folder", ppo__short_steps=0)
    assert result["conditions"]["success"] < 0.7
    assert "this task and 1 variants" in Path("run/proposals/0001-1.prompt.md").read_text()
    with pytest.raises(etude.EtudeError, match="code has changed"):
        discover(task=line(conditions=[line(success=lambda _: False)]), proposer="folder", ppo__short_steps=0)


@pytest.mark.parametrize(
    ("conditions", "message"),
    [([line(actions=3)], "same fields and actions"), ([line(max_steps=5)], "max_steps"), (line(), "a list of tasks")],
)
def test_conditions_that_do_not_fit_the_task_are_refused(conditions, message):
    with pytest.raises(etude.EtudeError, match=message):
        Arena(replace(line(), conditions=conditions))


def test_go1s_search_never_meets_its_shift():
    task = bundled_task("go1")
    assert 1 < max(each.robot.severity for each in task.conditions) < task.shifted.robot.severity
