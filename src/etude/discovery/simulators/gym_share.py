"""The Gymnasium environments of one process, stepped one after another. Their `info` is never read."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from etude.discovery.simulators.worlds import Actions, Array, Fields, single
from etude.discovery.tasks import GymTask
from etude.errors import EtudeError
from etude.sandbox.inside.state_view import StateView

Stepped = tuple[Fields, dict[str, Array], dict[str, Array]]
"""The next states, what else a `Step` has, and the measures."""


def _flat(value: Any, name: str) -> Fields:
    parts = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple) else None
    if parts is None:
        return {name: np.array(value)}  # A copy, since an environment may reuse its array.
    return {path: array for key, part in parts for path, array in _flat(part, f"{name}.{key}".lstrip(".")).items()}


def _stacked(states: list[Fields]) -> Fields:
    return {name: np.array([state[name] for state in states]) for name in states[0]} if states else {}


def _number(reward: Any) -> float:
    """The reward as a float, or NaN. A task need not have one."""
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        return math.nan


class Environments:
    """A pool of environments, from which each numbered set of worlds borrows some."""

    def __init__(self, task: GymTask) -> None:
        self._task = task
        self._made: list[Any] = []
        weakref.finalize(self, lambda envs: [env.close() for env in envs], self._made)
        self._spare: list[Any] = []
        """Environments that no set is using. Making one can be slow."""
        self._sets: dict[int, tuple[list[Any], list[int]]] = {}
        self.done: list[int] = []
        """The sets that have been dropped."""
        if not (isinstance(task.env, str) or callable(task.env)):
            raise EtudeError(
                "The task's `env` must be an id, or a function that makes one: lambda: gymnasium.make(...)."
            )
        env, other = self._borrow(), self._borrow()
        if env.unwrapped is other.unwrapped:
            raise EtudeError("The task's `env` returns one environment every time. It must make a new one.")
        self._spare += [env, other]
        space, self.own_space = env.action_space, getattr(env, "observation_space", None)
        if isinstance(space, gymnasium.spaces.Discrete):
            self.actions = Actions(int(space.n), start=int(space.start))
        elif isinstance(space, gymnasium.spaces.MultiDiscrete):
            self.actions = Actions.combinations(space.nvec, space.start)
        elif isinstance(space, gymnasium.spaces.Box):
            self.actions = Actions.between(space.low, space.high)
        else:
            raise EtudeError(f"The environment's actions are {space}. They must be Discrete, MultiDiscrete or a Box.")
        self._action_type = space.dtype
        self.max_steps: int = task.max_steps or getattr(env.spec, "max_episode_steps", None) or 0
        if not self.max_steps:
            raise EtudeError("This environment has no limit on an episode's steps. Give the GymTask max_steps.")

    def _borrow(self) -> Any:
        while self.done:
            self._spare += self._sets.pop(self.done.pop(0), ([], []))[0]
        if self._spare:
            return self._spare.pop()
        make = self._task.env
        env = gymnasium.make(make, self._task.max_steps, disable_env_checker=True) if isinstance(make, str) else make()
        if not isinstance(env, gymnasium.Env):
            raise EtudeError(f"The task's `env` makes a {type(env).__name__}, which is not a gymnasium.Env.")
        self._made.append(env)
        return env

    def _state(self, env: Any, observation: Any, age: int) -> Fields:
        more = self._task.state(env) if self._task.state else {}
        if not isinstance(more, Mapping):
            raise EtudeError(f"The task's `state` must return a dict of named values, not a {type(more).__name__}.")
        return _flat({"observation": observation, "step": age, **more}, "")

    def begin(self, number: int, seeds: dict[int, int]) -> Fields:
        """Reset these worlds of a set. A new set begins with all of its worlds."""
        if number not in self._sets:
            self._sets[number] = [self._borrow() for _ in seeds], [0] * len(seeds)
        (envs, ages), states = self._sets[number], []
        for index, seed in seeds.items():
            ages[index] = 0
            states.append(self._state(envs[index], envs[index].reset(seed=seed)[0], 0))
        return _stacked(states)

    def step(self, number: int, actions: Array) -> Stepped:
        task, (envs, ages), after = self._task, self._sets[number], []
        ended, timed_out, success, terminated = np.zeros((4, len(envs)), bool)
        rewards, measures = np.zeros(len(envs)), {name: np.zeros(len(envs)) for name in task.measures}
        actions = actions.astype(self._action_type) if self.actions.counts else actions
        for index, action in enumerate(actions.tolist() if actions.ndim == 1 else actions):
            if len(outcome := envs[index].step(action)) != 5:
                raise EtudeError(
                    "The environment's step must return (observation, reward, terminated, truncated, info)."
                )
            observation, reward, terminated[index], truncated, _ = outcome
            ages[index] += 1
            rewards[index] = reward if isinstance(reward, float) else _number(reward)
            after.append(self._state(envs[index], observation, ages[index]))
            view = StateView.nested(after[-1])
            last = terminated[index] or truncated or ages[index] >= self.max_steps
            success[index] = (last or not task.judge_at_end) and single(np, task.success(view), "`success`", "biu")
            for name, measure in task.measures.items():
                measures[name][index] = single(np, measure(view), f"measure '{name}'", "biuf")
            if last or success[index]:
                ended[index] = True
                timed_out[index] = not terminated[index] and (task.judge_at_end or not success[index])
        outcomes = {"ended": ended, "timed_out": timed_out, "success": success}
        return _stacked(after), outcomes | {"own_rewards": rewards, "terminated": terminated}, measures
