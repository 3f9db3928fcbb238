"""Privileged fields, controllers inside a program, and the baseline."""

import json
import runpy
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from line_world import GOOD, QUICK, line
from PIL import Image
from test_discovery import attempt, candidates, discover, drop

import etude
from etude.discovery import GymTask, JaxTask
from etude.discovery.arena import Arena
from etude.discovery.controllers import are_plain, find_controller, plain_features
from etude.discovery.episodes import play
from etude.discovery.opening import assessing

pytestmark = pytest.mark.usefixtures("isolated")

SPY = """import jax.numpy as jnp

def get_observation(state):
    frames = __import__("sys")._getframe()
    while frames:
        assert "goal" not in frames.f_locals.get("names", ()), "It is in this process."
        frames = frames.f_back
    return jnp.stack([state.side])

def compute_reward(state, action, next_state):
    return jnp.abs(state.goal - state.walker.place) - jnp.abs(state.goal - next_state.walker.place)
"""
PARITY = """import jax.numpy as jnp

def get_observation(state):
    return jnp.stack([state.code % 2 == 1])

def compute_reward(state, action, next_state):
    return -1.0 * (action != state.code % 2)
"""


def with_side(**changes):
    usual = line()

    def reset(key):
        state = usual.reset(key)
        return state | {"side": state["goal"] > 10}

    return line(reset=reset, **changes)


def test_a_privileged_field_reaches_the_reward_and_not_the_observations_process():
    task = with_side(privileged=["goal"])
    assert "Only the reward may read the privileged goal" in attempt(GOOD, task)["error"]
    drop(("0001-1", SPY))
    assert discover(task=task, proposer="folder", ppo__short_steps=0)["success"] > 0.9
    assert "Only the reward may read `state.goal`" in Path("run/proposals/0001-1.prompt.md").read_text()
    assert runpy.run_path("run/interface.py")["observation_of"]({"side": True, "walker": {"place": 3}}) == 1
    assert "It is in this process" in attempt(SPY, with_side())["error"]


def test_the_mutator_and_the_raw_observation_leave_privileged_fields_out():
    from etude.discovery.programs import Program
    from etude.discovery.proposers.genes import Genes
    from etude.discovery.proposers.mutator import Mutator
    from etude.discovery.proposers.types import Request

    with assessing(QUICK | {"task.use": with_side(privileged="goal"), "search.mode": "joint"}) as assessor:
        replies = [Mutator(assessor).propose(Request(str(number), "", None)).text for number in range(20)]
        assert not any("goal" in feature for reply in replies for feature in Genes.of(reply).features)
        assert any("goal" in reply for reply in replies)
        assessor.config.search.mode = "sparse"
        assert "goal" not in assessor.whole_source(Program("", "sparse"))


@pytest.mark.parametrize(
    ("privileged", "message"), [(["gaol"], "`privileged` names 'gaol'.*'goal'"), (["goal", "walker"], "read nothing")]
)
def test_bad_privileged_fields_are_named(privileged, message):
    with pytest.raises(etude.EtudeError, match=message):
        Arena(line(privileged=privileged))


def test_a_controller_is_labelled_and_wins_only_if_allowed(capsys):
    task = JaxTask(
        description="Turn by the code's parity, four times.",
        reset=lambda key: {"code": jax.random.randint(key, (), 0, 1000), "right": 0},
        step=lambda s, action: {"code": s["code"] // 2, "right": s["right"] + (action == s["code"] % 2)},
        success=lambda state: state["right"] >= 4,
        actions=2,
        max_steps=4,
    )
    drop(("0001-1", PARITY))
    settings = {"task": task, "proposer": "folder", "ppo__short_steps": 0}
    assert discover(**settings)["winner"] == 0
    assert "Controllers (1) win only with search.controllers=allow" in capsys.readouterr().err.splitlines()[-1]
    assert "A controller:" in Path("run/report.html").read_text()
    drop(("0002-1", PARITY.replace("% 2 == 1]", "> 500]")))
    result = discover(**settings, search__iterations=2)
    first, second = (candidate["result"] for candidate in candidates())
    assert first["controller"] == {"entries": [0], "copied_success": 1.0}
    assert first["success"] > 0.9 > 0.2 > second["success"]
    assert (result["winner"], result["controllers"], result["controller"]) in ((0, [1], False), (2, [1], False))
    assert "Such a program cannot win" in Path("run/proposals/0002-1.prompt.md").read_text()
    result = discover(**settings, search__iterations=2, search__controllers="allow")
    assert (result["winner"], result["controller"]) == (1, True)


def wrapped(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


def offset(s):
    return s["goal"] - s["place"]


def bearing(s):
    return wrapped(np.arctan2(*offset(s).T[::-1]) - s["heading"])[:, None]


def near_goal(step, actions, max_steps=40, judge_at_end=False, whole=False):
    def reset(key):
        place, goal, heading = jax.random.uniform(key, (3, 2), minval=-1, maxval=1)
        place, goal = (jnp.round(4 * point) / 4 if whole else point for point in (place, goal))
        return {"place": place, "goal": goal, "heading": 3 * heading[0], "speed": jnp.zeros(2)}

    def success(s):
        return jnp.linalg.norm(s["goal"] - s["place"]) < 0.1

    settings = {"actions": actions, "max_steps": max_steps, "judge_at_end": judge_at_end}
    return JaxTask(description="Go.", reset=reset, step=step, success=success, **settings)


BOX, MOVES = ([-1, -1], [1, 1]), np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])


def past_a_wall(s, action):
    """It stands between x = 0 and 0.25, up to y = 1."""
    place = s["place"] + jnp.array(MOVES)[action] / 4
    return s | {"place": jnp.where(((place[0] > 0) != (s["place"][0] > 0)) & (place[1] < 1), s["place"], place)}


WORLDS = {
    "maze": near_goal(past_a_wall, 4, 28, whole=True),
    "point": near_goal(lambda s, a: s | {"place": s["place"] + 0.1 * a}, BOX),
    "mass": near_goal(
        lambda s, a: s | {"place": s["place"] + 0.2 * s["speed"], "speed": s["speed"] + 0.2 * a}, BOX, 60, True
    ),
    "car": near_goal(
        lambda s, a: (
            s
            | {
                "heading": (turned := s["heading"] + a[0]),
                "place": s["place"] + 0.07 * jnp.cos(turned - jnp.array([0, np.pi / 2])),
            }
        ),
        ([-1], [1]),
    ),
    "grid": near_goal(lambda s, a: s | {"place": s["place"] + jnp.array(MOVES)[a] / 4}, 4, 20, whole=True),
}


def brakes(s):
    return (offset(s) - 1.5 * s["speed"]).clip(-1, 1)


def moves(s):
    return (offset(s) @ MOVES.T).argmax(1)


def route(s):
    (x, y), is_right = s["place"].T, s["goal"][:, 0] > 0
    sideways = np.where(s["goal"][:, 0] == x, moves(s), 2 * (s["goal"][:, 0] < x))
    return np.where(((x > 0) != is_right) & (y < 1), 1, sideways)


class Shown:
    """An interface that runs in this process."""

    def __init__(self, observe):
        self.begin = lambda state: np.asarray(observe(state), np.float32)
        self.advance = lambda _, step: (self.begin(step.current), None)


@pytest.mark.parametrize(
    ("world", "act", "observe", "entries"),
    [
        ("point", lambda s: 3 * offset(s), offset, None),
        ("point", lambda s: 3 * offset(s), lambda s: offset(s) / np.hypot(*offset(s).T)[:, None], None),
        ("car", bearing, bearing, None),
        ("car", bearing, lambda s: np.hstack([np.sin(bearing(s)), np.cos(bearing(s))]), None),
        ("mass", brakes, lambda s: np.hstack([offset(s), s["speed"]]), None),
        ("mass", brakes, brakes, [0, 1]),
        ("mass", brakes, lambda s: np.hstack([offset(s), s["speed"], 7 - 100 * brakes(s)[:, ::-1]]), [5, 4]),
        ("grid", moves, lambda s: np.hstack([offset(s), np.sign(offset(s))]), None),
        ("grid", moves, lambda s: np.hstack([offset(s), -offset(s)]), None),
        ("grid", moves, lambda s: np.eye(4)[moves(s)], None),
        ("maze", route, lambda s: np.hstack([offset(s), s["place"], np.sign(offset(s))]), None),
        ("maze", route, lambda s: np.hstack([offset(s), 3 - route(s)[:, None] ** 2]), [2]),
        ("maze", route, lambda s: np.hstack([offset(s), np.eye(4)[route(s)]]), [2, 3, 4, 5]),
        ("maze", route, lambda s: np.eye(5)[route(s)][:, [2, 4, 0, 3, 1]], [2, 4, 0, 3]),
    ],
    ids=range(14),
)
def test_an_action_to_copy_is_found_in_any_disguise_and_features_of_a_goal_are_not(world, act, observe, entries):
    arena, shown, rng, kept = Arena(WORLDS[world]), Shown(observe), np.random.default_rng(0), []
    arena.probe()

    def agent(_, __, state):
        chosen = act(state) if arena.actions.discrete else act(state) + rng.normal(0, 0.05, act(state).shape)
        kept.append((shown.begin(state), arena.small_entries(state), chosen))
        return arena.actions.taken(chosen)

    success = play(arena, agent, 1, 64, 64, 1).success.mean()
    assert success > 0.9
    found = find_controller(arena, shown, tuple(map(np.concatenate, zip(*kept, strict=True))), (0.1, success), 64)
    assert (found and found["entries"]) == entries


class Corridor(gymnasium.Env):
    """Its own reward is `sign` for each step to the right."""

    action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(17)

    def __init__(self, sign=1):
        self.sign = sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 8
        return self.place, {}

    def step(self, action):
        self.place = min(16, max(0, self.place + 2 * int(action) - 1))
        return self.place, self.sign and self.sign * (2.0 * action - 1), False, False, {}


def corridor(sign):
    usual = {"description": "Go right.", "success": lambda state: state.observation >= 15, "max_steps": 10}
    return GymTask(env=lambda: Corridor(sign), **usual, state=lambda env: {"end": 15}, privileged=["end"])


RIGHT = """def get_observation(s): return s.observation[None] / 16
def compute_reward(s, a, n): return abs(s.end - s.observation) - abs(s.end - n.observation)
"""


def test_a_task_with_no_reward_of_its_own_is_set_against_success_alone(capsys):
    drop(("0001-1", GOOD))
    result = discover(proposer="folder")
    assert "which is success alone, at" in capsys.readouterr().err.splitlines()[-1]
    assert (result["baseline"]["is_sparse"], len(result["baseline"]["by_seed"])) == (True, len(result["by_seed"]))


@pytest.mark.slow
def test_a_candidate_that_beats_the_environments_own_reward_is_exported(capsys):
    drop(("0001-1", RIGHT))
    result = discover(task=corridor(-1), proposer="folder", ppo__short_steps=0)
    baseline = json.loads(Path("run/result.json").read_text())["baseline"]
    assert (result["success"] > 0.9, baseline["success"] < 0.1, len(baseline["by_seed"])) == (True, True, 2)
    assert result["against_baseline"] == "better"
    assert "It beats the" in capsys.readouterr().err.splitlines()[-1]
    assert "The baseline" in Path("run/report.html").read_text()
    assert Image.open("run/episode.gif").n_frames > 5
    apply_interface, state = runpy.run_path("run/interface.py")["apply_interface"], corridor(-1).state
    check_env(apply_interface(Corridor(), state=state), skip_render_check=True)
    with pytest.raises(ValueError, match="lacks"):
        apply_interface(Corridor())
    assert apply_interface(Corridor(-1), own_reward=True).step(1)[1] == -1

    ppo = pytest.importorskip("stable_baselines3").PPO
    env = apply_interface(Corridor(-1), state=state)
    model = ppo("MlpPolicy", env, n_steps=128, n_epochs=4, learning_rate=3e-3, seed=0, device="cpu").learn(512)
    assert model.predict(env.reset()[0], deterministic=True)[0] == 1


def test_success_does_not_cost_the_tasks_own_reward_its_later_steps():
    with assessing(QUICK | {"task.use": corridor(1)}) as assessor, assessor.validated(assessor.own) as own:
        worlds = assessor.arena.open(1, 0)
        assert own.begin(worlds.reset()).tolist() == [np.eye(17)[8].tolist()]
        *_, last = (worlds.step(np.ones(1, np.int32)) for _ in range(7))
        assert (last.success, last.timed_out, own.is_cut_short(last)) == (True, False, True)
        assert own.advance(np.ones(1, np.int32), last)[1].tolist() == [[1, 1]]


def test_a_squashed_offset_is_a_plain_feature_and_a_control_law_is_not():
    state = np.random.default_rng(0).normal(size=(500, 3))
    offset, plain = state[:, :1] - state[:, 1:2], plain_features(state)
    for honest in (offset, np.tanh(3 * offset), np.sign(offset), -np.exp(2 * offset), 0 * offset):
        assert are_plain(honest, plain)
    assert not are_plain(np.tanh(offset - 1.5 * state[:, 2:] * np.sign(state[:, :1])), plain)
