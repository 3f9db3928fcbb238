"""Halving, the run-off, intervals, feedback, and simulators in several processes."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from helpers import TESTS
from line_world import GOOD, QUICK, line, task
from scipy import stats
from test_discovery import candidates, discover, drop, edit_the_latest

import etude
from etude.config.discovery import Ppo, Search
from etude.discovery import GymTask, bundled_task, run_off
from etude.discovery.arena import Arena
from etude.discovery.assessment import Assessor
from etude.discovery.candidates import Candidate
from etude.discovery.episodes import Episodes, play
from etude.discovery.feedback import remarks
from etude.discovery.folder import SearchFolder
from etude.discovery.halving import bars, rungs
from etude.discovery.opening import assessing
from etude.discovery.rates import compared, rate_interval

FAILED = {"episodes": 50, "successes": 50, "ended_early": 0, "early_step": None, "idle": 0, "at_bounds": 0}
FAILED |= {"reward": 0, "success_reward": 1}
TERM = {"curve": [0, 0, 0, 0, 0], "range": [-1, 1], "share": 0.5}


def result(curve=(0.5,) * 5, episodes=1000, terms=None, failures=None, **changes):
    usual = {"success": curve[-1], "by_seed": [curve[-1]] * 2, "stage": "full", "measures": {}, "constant_entries": []}
    usual |= {"curve": list(curve), "curve_episodes": [episodes] * 5, "failures": FAILED | (failures or {})}
    usual |= {"controller": None, "barred": False, "rungs": []}
    terms = {"(total)": {}, "a": {}, "b": {}} | (terms or {})
    return usual | {"terms": {name: TERM | term for name, term in terms.items()}} | changes


RISEN = {"(total)": {"curve": [0, 0.1, 0.2, 0.3, 0.4]}}


@pytest.mark.parametrize(
    ("words", "true", "false"),
    [
        ("No episode ever", result([0] * 5), result([0.01, 0, 0, 0, 0])),
        ("still rising", result([0, 0, 0.1, 0.2, 0.3]), result([0, 0, 0.1, 0.2, 0.3], episodes=20)),
        ("Success fell", result([0.2, 0.6, 0.5, 0.4, 0.3]), result([0.2, 0.6, 0.5, 0.4, 0.3], episodes=10)),
        ("levelled off", result([0, 0.3, 0.5, 0.51, 0.5]), result([0, 0.2, 0.44, 0.47, 0.5])),
        ("reward rose and success did not", result([0.1] * 5, terms=RISEN), result([0.1, *[0.3] * 4], terms=RISEN)),
        ("reward rose", result([0.1] * 5, terms=RISEN), result([0.1] * 5, terms={"(total)": {"curve": [0, 1e-4]}})),
        ("seeds disagree", result(by_seed=[0.2, 0.8]), result(by_seed=[0.45, 0.55])),
        ("'a' was always zero", result(terms={"a": {"range": [0, 0]}}), result(terms={"a": {"range": [0, 1]}})),
        ("'a' is 95%", result(terms={"a": {"share": 0.95}}), result()),
        ("never changed", result(constant_entries=[3]), result()),
        ("ended early", result(failures={"ended_early": 0.4, "early_step": 7}), result()),
        ("used all their steps", result(), result(failures={"ended_early": 1, "early_step": 7})),
        ("changed nothing", result(failures={"idle": 0.8}), result(failures={"idle": 0.2})),
        ("at a bound", result(failures={"at_bounds": 0.8}), result(failures={"at_bounds": 0.2})),
        ("paid more", result(failures={"reward": 2}), result(failures={"reward": 2, "successes": 1})),
        ("solves the task itself", result(controller={"entries": [0], "copied_success": 1}), result(controller=None)),
    ],
    ids=range(16),
)
def test_a_remark_is_made_where_it_is_true_and_not_where_it_is_not(words, true, false):
    assert [words in " ".join(remarks(case)) for case in (true, false)] == [True, False]


@pytest.mark.parametrize("falls", [False, True])
def test_failures_are_measured_from_the_episodes(falls):
    """Always left: it reaches a goal of 2 or 3, or else the wall, at its tenth step, where it stands or falls."""
    arena = Arena(line(max_steps=20, failure=(lambda state: state["walker"]["place"] == 0) if falls else None))
    actor = SimpleNamespace(observations=np.zeros((64, 1)), rewards=np.ones((64, 1)), chosen=np.zeros(64, np.int32))
    episodes = Episodes(arena, actor)
    played, found = play(arena, lambda *_: actor.chosen, 1, 64, 128, 0, episodes), episodes.failures()
    assert (found["successes"], found["episodes"]) == (played.success.sum(), 128 - played.success.sum())
    expected = (1, 10, 0, 10) if falls else (0, None, 0.5, 20)
    assert tuple(found[name] for name in ("ended_early", "early_step", "idle", "reward")) == expected
    assert (7 < found["success_reward"] < 8, found["fields"]["state.walker.place"]) == (True, [[10], [0]])


def test_an_interval_is_wilsons_for_one_seed_and_covers_the_mean_of_uneven_seeds():
    wilson = stats.binomtest(20, 64).proportion_ci(method="wilson")
    assert rate_interval([20 / 64], 64) == pytest.approx([wilson.low, wilson.high])
    rng = np.random.default_rng(0)
    for shape in ((40, 10), (2, 2), (2, 0.5)):
        found = np.array([rate_interval(rng.binomial(64, rng.beta(*shape, 5)) / 64, 64) for _ in range(300)])
        assert 0 <= found.min() < found.max() <= 1
        assert ((found[:, 0] <= shape[0] / sum(shape)) & (shape[0] / sum(shape) <= found[:, 1])).mean() > 0.87
    assert 0.2 < rate_interval([1, 1, 1, 1, 0], 64)[0] < 0.8 < rate_interval([1, 1, 1, 1, 0], 64)[1] < 1
    verdicts = [compared(ours, [0.5, 0.52, 0.48], 256) for ours in ([0.8, 0.82, 0.84], [0.1, 0.9, 1], [0, 0, 0])]
    assert verdicts == ["better", "unclear", "worse"]
    assert compared([1, 1], [0.86, 0.97], 256) == compared([0.86, 0.97], [1, 1], 256) == "unclear"
    assert compared([0.52, 0.52], [0.5, 0.5], 256) == "unclear"


def test_rungs_double_and_a_bar_is_the_median_of_those_that_reached_it():
    assert rungs(Ppo(steps=1000, short_steps=125)) == [125, 250, 500]
    assert rungs(Ppo(steps=1000, short_steps=0)) == rungs(Ppo(steps=1000, short_steps=1000)) == []
    results = [{"rungs": [0.1]}, {"rungs": [0.3, 0.4]}, {"rungs": [0.2, 0.8, 0.9]}, {"rungs": [1] * 3, "barred": True}]
    ended = [result(success=own["rungs"][-1], **own) for own in results]
    assert bars([Candidate(1, None, "", own) for own in (*ended, None, {})]) == pytest.approx([0.2, 0.6])


def test_rivals_that_peaked_early_and_fell_do_not_stop_a_program_that_beats_how_they_ended():
    fell = [{"rungs": [0.99, 0.2], "success": 0.1}, {"rungs": [0.98, 0.9], "success": 0.65}]
    assert bars([Candidate(1, None, "", result(**own)) for own in fell]) == pytest.approx([0.7, 0.55])


@pytest.mark.parametrize(
    ("curves", "halving", "steps"),
    [
        ([[0.1] * 5] * 3, True, 512),
        ([[0, 0, 0.05, 0.1, 0.15], [0.2, 0.3, 0.4, 0.5, 0.6], [0.7] * 5], True, 4096),
        ([[0.5] * 5] * 3, True, 1024),
        ([[0.01] * 5], False, 512),
        ([[0.1] * 5], False, 4096),
    ],
    ids=["weak", "slow learner", "overtaken", "under the mark", "over it"],
)
def test_a_weak_program_stops_at_the_first_rung_and_a_slow_learner_goes_on(curves, halving, steps):
    assessor = Assessor.__new__(Assessor)
    assessor.config = SimpleNamespace(ppo=Ppo(steps=4096, short_steps=512), search=Search(halving=halving))
    assessor.arena, assessor.baselines = None, {"random": {"success": 0}}

    def evaluated(curve, steps):
        return result(curve, steps=steps), SimpleNamespace(moves=tuple)

    assessor._short_runs = lambda _, pauses: map(evaluated, curves, pauses)
    assessor.full_run = lambda *_: evaluated([1] * 5, 4096)
    assert assessor.assess(None, bars=[0.4, 0.7] if halving else [])[0]["steps"] == steps


def test_a_run_that_pauses_at_rungs_trains_as_an_unbroken_one(isolated):
    from etude.discovery.programs import Program
    from etude.discovery.training import training

    with assessing(QUICK | {"task.use": task}) as assessor, assessor.validated(Program(GOOD, "joint")) as interface:
        ends = []
        for pauses in ([2048], [100, 200, 1024, 2048]):
            for policies, _ in training(assessor.arena, interface, assessor.config.ppo, 4096, 1, 0, pauses):
                interface.begin(assessor.arena.open(16, 5).reset())
                ends.append(policies.arrays(0)["weight2"].copy())
    assert len(ends) == 5
    assert (ends[0] == ends[4]).all()
    assert (ends[0] != ends[3]).any()


@pytest.mark.slow
def test_the_run_off_decides_among_those_that_are_close_and_is_not_run_twice(isolated, monkeypatch):
    edit_the_latest(monkeypatch)
    ran, train_again = [], run_off._run_off

    def second_wins(assessor, candidate):
        ran.append(candidate.number)
        return train_again(assessor, candidate) | {"merit": candidate.number}

    monkeypatch.setattr(run_off, "_run_off", second_wins)
    away = GOOD.replace("gap(state) - gap(next_state)", "gap(next_state) - gap(state)")
    drop(("0001-1", GOOD), ("0002-1", GOOD.replace("-0.1", "-0.5")), ("0003-1", away))
    for _ in range(2):
        found = discover(proposer="folder", search__iterations=3, search__in_flight=1, ppo__short_steps=0)
        assert (sorted(ran), found["winner"], sorted(found["run_off"])) == ([1, 2], 2, ["1", "2"])
    assert found["run_off"]["2"]["success"] > 0.9
    assert (
        "<ins>+    return {&#34;nearer&#34;: gap(state) - gap(next_state), &#34;time&#34;: -0.5}"
        in Path("run/report.html").read_text()
    )


def test_a_stored_search_goes_on_under_the_rules_that_it_began_with(isolated, scratch):
    shutil.copytree(TESTS / "format-1", ".", dirs_exist_ok=True)
    before = candidates("search")
    found = etude.discover("search.toml", out="search", search={"iterations": 4})
    assert (candidates("search")[:3], found["run_off"]) == (before, {})
    settings = json.loads(Path("search/manifest.json").read_text())["settings"]
    assert [settings[f"search.{key}"] for key in ("halving", "finalists", "controllers")] == [False, 1, "allow"]
    assert "cannot win" not in Path("search/proposals/0004-1.prompt.md").read_text()
    with pytest.raises(etude.EtudeError, match="halving was False"):
        etude.discover("search.toml", out="search", search={"halving": True})
    from_recipe = SearchFolder(Path("search")).as_begun(etude.config.read_settings("grid-hard") | {"ppo.lr": 0.5})
    assert [from_recipe[f"ppo.{key}"] for key in ("steps", "hidden", "lr")] == [4096, 16, 0.5]


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        ("CartPole-v1", {}, (131_072, 24_576, 4, 4, 3e-3)),
        ("Pendulum-v1", {"steps": "auto", "epochs": "auto", "lr": "auto"}, (131_072, 24_576, 8, 8, 1e-3)),
        ("Pusher-v5", {}, (786_432, 147_456, 8, 8, 1e-3)),
        ("Pusher-v5", {"steps": 999, "lr": 3e-3, "envs": 3, "horizon": 4}, (999, 147_456, 8, 4, 3e-3)),
    ],
)
def test_continuous_actions_have_their_own_defaults_and_given_settings_stand(isolated, env, given, expected):
    settings = {"task.use": GymTask(env=env, description="x", success=lambda _: False)}
    with assessing(settings | {f"ppo.{key}": value for key, value in given.items()}) as assessor:
        ppo = assessor.config.ppo
    assert (ppo.steps, ppo.short_steps, ppo.epochs, ppo.minibatches, ppo.lr) == expected


def test_a_robot_moves_alike_on_any_number_of_threads():
    ends = []
    for processes in (1, 2):
        arena, rng = Arena(bundled_task("go1"), "native", processes=processes), np.random.default_rng(0)
        worlds = arena.open(32, 0)
        worlds.reset()
        ends.append([worlds.step(arena.actions.taken(arena.actions.random(rng, 32))).after for _ in range(5)][-1])
    np.testing.assert_equal(*ends)


def test_processes_step_a_gymnasium_task_as_one_does_and_name_its_faults():
    def success(state):
        assert state.step < 40 or state.process == parent, "Too late."
        return abs(state.observation[2]) > 0.15

    parent, runs = os.getpid(), []
    cart = GymTask(env="CartPole-v1", description="x", success=success, state=lambda _: {"process": os.getpid()})
    for processes in (1, 2):
        worlds, rng = Arena(cart, processes=processes, eager=True).open(17, 0), np.random.default_rng(0)
        assert len(set(worlds.reset()["process"])) == processes
        steps = [worlds.step(rng.integers(2, size=17)) for _ in range(30)]
        runs.append([(s.after["observation"], s.current["observation"], s.success, s.own_rewards) for s in steps])
    assert sum(step.ended.sum() for step in steps) > 10
    np.testing.assert_equal(*runs)

    def balance():
        state = worlds.reset()
        for _ in range(41):
            state = worlds.step((state["observation"][:, 2:].sum(1) > 0).astype(int)).current

    with pytest.raises(etude.EtudeError, match=r"AssertionError: Too late"):
        balance()


def test_a_task_that_no_other_process_can_load_steps_in_this_one(capsys):
    gymnasium.register("OnlyHere-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=9)
    arena = Arena(GymTask(env="OnlyHere-v0", description="x", success=lambda _: False), processes=2, eager=True)
    assert len(arena.open(16, 0).reset()["step"]) == 16
    assert capsys.readouterr().err.count("steps in one process") == 1
