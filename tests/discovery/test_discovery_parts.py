"""Discovery's mathematics, simulators and readings of programs, without a sandbox."""

from functools import cache

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xminigrid
from line_world import GOOD, line
from scipy import stats
from xminigrid.core.goals import AgentHoldGoal, TileNearGoal
from xminigrid.core.rules import AgentHoldRule, TileNearRule

from etude import EtudeError
from etude.discovery import GymTask, bundled_task, ppo
from etude.discovery.archive import Archive
from etude.discovery.arena import Arena, Probe
from etude.discovery.candidates import Candidate
from etude.discovery.describing import describe_state
from etude.discovery.episodes import play
from etude.discovery.policy import Moments, first_weights, forward
from etude.discovery.programs import Program, Rejected
from etude.discovery.proposers.grammar import HELPERS, Grammar
from etude.discovery.simulators import grids
from etude.discovery.simulators.worlds import Actions


def test_advantages_equal_their_definition():
    rng, (gamma, decay) = np.random.default_rng(0), (0.9, 0.7)
    rewards, values, ended = rng.normal(size=(9, 5)), rng.normal(size=(10, 5)), rng.random((9, 5)) < 0.3
    timed_out = ended & (rng.random((9, 5)) < 0.5)
    expected = np.zeros((9, 5))
    for start, world in np.ndindex(9, 5):
        for time in range(start, 9):
            later = values[time, world] * timed_out[time, world] if ended[time, world] else values[time + 1, world]
            surprise = rewards[time, world] + gamma * later - values[time, world]
            expected[start, world] += (gamma * decay) ** (time - start) * surprise
            if ended[time, world]:
                break
    found = ppo.advantages(*map(jnp.asarray, (rewards, values, ended, timed_out)), gamma, decay)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("actions", [Actions(3), Actions.between([0, 0], [1, 1])])
def test_log_probabilities_and_entropy_equal_scipys(actions):
    rng = np.random.default_rng(0)
    weights = {name: own + rng.normal(0, 0.2, own.shape) for name, own in first_weights(32, 8, actions, rng).items()}
    seen, chosen = rng.normal(size=(6, 32)), actions.random(rng, 6)
    output = forward(np, weights, "policy", seen)
    if actions.discrete:
        chances = np.exp(output) / np.exp(output).sum(1, keepdims=True)
        expected = np.log(chances[range(6), chosen]), stats.entropy(chances, axis=1).mean()
    else:
        normal = stats.norm(output, np.exp(weights["log_spread"]))
        expected = normal.logpdf(chosen).sum(1), normal.entropy()[0].sum()
    for found, wanted in zip(ppo.log_probability(weights, seen, chosen), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4)


def test_running_moments_equal_those_of_all_the_data():
    data, moments = np.random.default_rng(0).normal(1e4, 3, (2, 50, 4)), Moments(2, 4)
    for part in np.split(data, [1, 20], axis=1):
        moments.add(part)
    np.testing.assert_allclose([moments.mean[:, 0], moments.spread[:, 0]], [data.mean(1), data.std(1)])


def test_an_untrained_rate_is_the_exact_one():
    """Counting whichever episodes end first would give more."""
    arena, rng = Arena(line(max_steps=9)), np.random.default_rng(0)
    walks = np.cumsum(2 * (np.arange(512)[:, None] >> np.arange(9) & 1) - 1, axis=1)
    exact = np.mean([(walks == gap).any(1).mean() for gap in (-8, -7, 7, 8)])
    played = play(arena, lambda *_: rng.integers(2, size=4096, dtype=np.int32), 1, 4096, 40_000, 0)
    assert played.success.mean() == pytest.approx(exact, abs=0.0015)


def test_programs_see_no_verdict_reward_or_key():
    assert (
        describe_state(Arena(line()).probe()).splitlines()[0] == "- `state.goal`: int32, shape (), one of 2, 3, 17, 18"
    )
    assert list(Arena(line()).layout) == ["goal", "walker.place"]
    assert list(Arena(line(hidden=["walker"])).layout) == ["goal"]
    assert list(Arena(bundled_task("grid-easy")).layout) == [
        "agent.direction",
        "agent.pocket",
        "agent.position",
        "grid",
        "step",
    ]
    assert "mean_error" not in Arena(bundled_task("panda")).layout


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (line(actions=1), "Give their number"),
        (line(actions=([0], [np.inf])), "finite bounds"),
        (line(hidden=["gaol"]), "Did you mean 'goal'"),
        (line(step=lambda state, action: (state, 0.0)), "the next state alone"),
        (line(success=lambda state: state["won"]), r"KeyError: 'won' \(at .*test_discovery_parts.py"),
        (line(success=lambda state: state["reward"]), "`success` must return true or false, not float32"),
        (line(measures={"m": lambda _: jnp.zeros(2)}), "measure 'm' must return one number"),
        (line(step=lambda state, _: state | {"goal": state["goal"] / 2}), "makes 'goal' uint8, but its step"),
        (line(reset=lambda _: object()), "register_dataclass"),
        (GymTask(env="CartPole-v1", description="x", success=lambda _: None), "true or false, not None"),
        (GymTask(env=cache(lambda: gymnasium.make("CartPole-v1")), description="x", success=bool), "make a new one"),
        (line(description=""), "needs a sentence"),
        (GymTask(env="Nothing-v0", description="x", success=bool), "NameNotFound"),
        (GymTask(env="Blackjack-v1", description="x", success=bool), "max_steps"),
        ("CartPole-v1", "GymTask or JaxTask"),
    ],
)
def test_a_broken_task_is_named(task, message):
    with pytest.raises(EtudeError, match=message):
        Arena(task).probe()


def test_gymnasium_episodes_end_and_begin_again():
    task = GymTask(
        env=lambda: gymnasium.make("CartPole-v1"),
        description="Stay up.",
        success=lambda state: state.step >= 20,
        judge_at_end=True,
        max_steps=20,
        state=lambda env: {"pole": {"length": env.unwrapped.length}},
    )
    arena = Arena(task)
    assert list(arena.layout) == ["observation", "pole.length", "step"]

    def balance(_, __, state):
        return (state["observation"][:, 2:].sum(1) > 0).astype(np.int32)

    assert play(arena, balance, 1, 4, 8, 0).success.all()
    falling = play(arena, lambda *_: np.ones(4, np.int32), 1, 4, 8, 0)
    assert not falling.success.any()
    assert falling.length.max() < 15


@pytest.mark.parametrize("name", ["grid-easy", "grid-hard"])
def test_grids_follow_xminigrids_own_step(name):
    """On a small map, where random play meets every rule."""
    level = grids.Level(**vars(grids.LEVELS[name]) | {"side": 6, "layout": "R1"})
    env, params = xminigrid.make("XLand-MiniGrid-R1-9x9", height=6, width=6)
    ruleset = params.ruleset.replace(init_tiles=grids._tiles(*level.things))
    goal = (TileNearGoal if level.transforms else AgentHoldGoal)(*grids._tiles(*level.wanted))
    if level.transforms:
        rules = AgentHoldRule(*grids._tiles((5, 3), (3, 2))), TileNearRule(*grids._tiles((3, 4), (4, 8), (12, 9)))
        ruleset = ruleset.replace(rules=jnp.stack([rule.encode() for rule in rules]))
    params = params.replace(ruleset=ruleset.replace(goal=goal.encode()))

    def episode(key, actions):
        def both(carry, action):
            ours, theirs = grids._step(level, carry[0], action), env.step(params, carry[1], action)
            same = (ours["grid"] == theirs.state.grid).all() & (ours["agent"].pocket == theirs.state.agent.pocket).all()
            return (ours, theirs), (same, ours["success"], theirs.discount == 0)

        return jax.lax.scan(both, (grids._reset(level, (), key), env.reset(params, key)), actions)[1]

    keys, actions = jax.random.split(jax.random.key(0), 128), np.random.default_rng(0).integers(6, size=(128, 200))
    same, ours, theirs = map(np.asarray, jax.jit(jax.vmap(episode))(keys, actions))
    assert same.all()
    assert ours.any(1).sum() > 10
    assert (ours.argmax(1) == theirs.argmax(1)).all()


def test_the_panda_has_its_published_reach_and_a_controller_can_track():
    import mujoco

    arena = Arena(bundled_task("panda"))
    model = arena.task.robot.model
    data, jacobian = mujoco.MjData(model), np.zeros((3, 7))
    mujoco.mj_forward(model, data)
    np.testing.assert_allclose(data.xpos[-1], [0.088, 0, 0.333 + 0.316 + 0.384 - 0.21], atol=1e-6)

    def track(_, __, state):
        data.qpos = state["joint_angles"][0]
        mujoco.mj_forward(model, data)
        mujoco.mj_jacBody(model, data, jacobian, None, model.nbody - 1)
        wanted = np.linalg.pinv(jacobian) @ (state["target_position"] - state["gripper_position"])[0]
        return ((wanted - (state["joint_targets"] - state["joint_angles"]) / 2) / 0.04).clip(-1, 1)

    tracked = play(arena, track, 1, 1, 2, 0)
    assert tracked.success.all()
    assert (tracked.length == 500).all()
    assert 0.3 < tracked.measures["share_of_steps_within_tolerance"].mean() < 1
    assert not play(arena, lambda *_: np.zeros((1, 7)), 1, 1, 1, 0).success.any()


@pytest.mark.slow
def test_go1_stands_until_it_is_pushed_and_mjx_agrees_with_native():
    task = bundled_task("go1")
    assert task.robot.model.body_mass.sum() == pytest.approx(12.74, abs=0.01)
    native, ends = Arena(task, "native").open(2, 0), []
    native.reset()
    steps = [native.step(np.zeros((2, 12), np.float32)).after for _ in range(80)]
    speeds = np.linalg.norm([step["velocity"][:, :2] for step in steps], axis=2)
    assert speeds[60:75].max() < 0.05 < 0.5 < speeds[79].min()
    assert steps[74]["position"][:, 2].min() > 0.2
    state, step = task.reset(jax.random.key(0)), jax.jit(task.step)
    for _ in range(10):
        ends.append(state := step(jax.tree.map(np.asarray, state), np.zeros(12, np.float32)))
    np.testing.assert_allclose(ends[-1]["foot_positions"], steps[9]["foot_positions"][0], atol=1e-4)


def test_near_duplicates_differ_only_in_names_comments_and_small_changes():
    def resembles(source, mode="joint"):
        return Program(source, mode).outline().resembles(Program(GOOD, mode).outline())

    renamed = (
        GOOD.replace("gap", "far").replace("next_state", "n").replace("nearer", "closer").replace("-0.1", "-0.105")
    )
    assert resembles(renamed.replace("):\n", '):\n    """Why."""  # So.\n') + "\ndef unused():\n    pass\n")
    for old, new in [
        ("-0.1", "-0.2"),
        ("-0.1", "0.1"),
        ("jnp.abs", "jnp.square"),
        ("gap(state) -", "gap(next_state) -"),
    ]:
        assert not resembles(GOOD.replace(old, new))
    assert resembles(GOOD.replace("jnp.abs", "jnp.square"), "observation")


def test_a_rewards_size_counts_its_helpers_and_not_the_observation():
    def nodes(source):
        return Program(source, "joint").reward_nodes()

    assert nodes(GOOD.replace("jnp.abs(", "1 + jnp.abs(")) == nodes(GOOD) + 3
    assert nodes(GOOD.replace("jnp.stack(", "1 + jnp.stack(")) == nodes(GOOD)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def get_observation(s): return (", "SyntaxError"),
        ("def get_observation(s): pass", "does not define compute_reward"),
        (GOOD + "from os import path", "imports os"),
        (GOOD + "#" * 64_000, "may have 64,000"),
        ("x = " + "-" * 50_000 + "1", "cannot be parsed"),
        ("x = '\ud800'", "cannot be parsed"),
    ],
    ids=range(6),
)
def test_what_is_refused_unrun(source, message):
    with pytest.raises(Rejected, match=message):
        Program(source, "joint")


def test_the_archive_keeps_each_cells_fittest():
    archive = Archive()
    entries = [(50, 40, 0.5), (1, 63, 0.6), (51, 40, 0.2), (512, 10**6, 0.1), (9, 64, 0.3), (9, 0, 0.9), (2, 33, 0.55)]
    for number, (size, nodes, success) in enumerate(entries, 1):
        result = {"observation_size": size, "reward_nodes": nodes, "success": success, "curve": [0], "measures": {}}
        archive.add(
            Candidate(number, None, "", result | {"barred": False, "stage": "short" if number == 6 else "full"})
        )
    archive.add(Candidate(8, None, "", error="It failed."))
    assert [own.number for own in archive.elites()] == [2, 5, 3, 4, 6]


def test_the_grammar_finds_a_grids_structure_whatever_the_names():
    probe = Arena(bundled_task("grid-easy")).probe()
    names = {name: f"f{index}" for index, name in enumerate(probe.before)}
    before, after = ({names[name]: own for name, own in side.items()} for side in (probe.before, probe.after))
    grammar = Grammar(Probe(before, probe.actions, after))
    assert grammar.quarters == "1 * s.f0"
    assert {pair.name for pair in grammar.pairs} == {"f2 to f3 (5, 3)", "f2 to f3 (7, 1)", "f3 (5, 3) to f3 (7, 1)"}
    assert "f1 is [5, 3]" in grammar.conditions


def test_the_grammars_frames_are_right():
    from scipy.spatial.transform import Rotation

    scope = {"jnp": jnp}
    exec("\n".join(HELPERS.values()), scope)
    turn, vector = Rotation.random(rng=0), np.array([1.0, 2, 3])
    found = scope["into_frame"](turn.as_quat(scalar_first=True), vector)
    np.testing.assert_allclose(found, turn.inv().apply(vector), atol=1e-5)
    # What is ahead of the agent looks the same, whichever way it faces.
    views = set()
    for direction, ahead in enumerate(np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])):
        mask = jnp.zeros((3, 3), bool).at[tuple(1 + ahead)].set(True)
        views.add(str((scope["turned"](ahead, direction), scope["around"](mask, jnp.array([1, 1]), direction))))
    assert len(views) == 1
