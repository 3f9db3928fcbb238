"""A reset and step pair, compiled once for all candidates."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from etude.discovery.simulators.worlds import Actions, Array, Fields, Step, endings, single
from etude.discovery.tasks import JaxTask
from etude.errors import EtudeError
from etude.sandbox.inside.state_view import fields_of_state

# A reset can cost far more than a step, so starts are drawn ahead, a batch every so many steps.
STEPS_A_DRAW = 16


def actions_of(task: JaxTask) -> Actions:
    if isinstance(task.actions, int) and task.actions > 1:
        return Actions(task.actions)
    if isinstance(task.actions, tuple | list) and len(task.actions) == 2:
        return Actions.between(*task.actions)
    raise EtudeError(f"The task's actions are {task.actions!r:.60}. Give their number, from 2, or (low, high).")


def _numeric(state: Any) -> dict[str, Any]:
    fields = fields_of_state(state).items()
    return {name: leaf for name, leaf in fields if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)}


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(jnp.asarray(value).dtype, jnp.floating))


class JaxSimulator:
    def __init__(self, task: JaxTask) -> None:
        self.actions, self.max_steps = actions_of(task), task.max_steps
        required = [p for p in inspect.signature(task.step).parameters.values() if p.default is p.empty]

        def flag(name: str, state: Any) -> Any:
            test = getattr(task, name)
            return single(jnp, test(state) if test else False, f"`{name}`", "biu").astype(bool)

        def advance(state: Any, age: Any, start: Any, action: Any, key: Any) -> Any:
            after = task.step(state, action, key) if len(required) > 2 else task.step(state, action)
            if list(fields_of_state(after)) != list(fields_of_state(state)):
                raise EtudeError("The task's step must return the next state alone, in the form that reset gives it.")
            for (name, new), old in zip(fields_of_state(after).items(), jax.tree.leaves(state), strict=True):
                if _is_float(new) and not _is_float(old):
                    raise EtudeError(f"The task's reset makes '{name}' {old.dtype}, but its step gives it fractions.")
            after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state)
            passes, fails = flag("success", after), flag("failure", after)
            ended, timed_out, success = endings(passes, fails, age + 1 >= task.max_steps, task.judge_at_end)
            current = jax.tree.map(lambda first, leaf: jax.lax.select(ended, first, leaf), start, after)
            measures = {
                name: jnp.float32(single(jnp, measure(after), f"measure '{name}'", "biuf"))
                for name, measure in task.measures.items()
            }
            shown = _numeric(after), _numeric(current), ended, timed_out, success, measures
            return current, jnp.where(ended, 0, age + 1), shown

        def reset(key: Any) -> Any:
            state = task.reset(key)
            if odd := [
                leaf for leaf in jax.tree.leaves(state) if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float))
            ]:
                raise EtudeError(
                    f"The task's state holds a {type(odd[0]).__name__}, and must be a pytree of arrays. Use a dict or "
                    "a NamedTuple, or for a dataclass, @jax.tree_util.register_dataclass."
                )
            return state

        def keys(seed: Any, count: int) -> Any:
            return jax.random.split(jax.random.wrap_key_data(seed), count)

        def starts(seed: Any, count: int) -> Any:
            states = jax.vmap(reset)(keys(seed, count))
            return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, states)

        self.starts = jax.jit(starts, static_argnums=1)

        def advance_all(states: Any, ages: Any, starts: Any, actions: Any, seed: Any) -> Any:
            return jax.vmap(advance)(states, ages, starts, actions, keys(seed, len(ages)))

        self.advance = jax.jit(advance_all)

    def open(self, count: int, seed: int) -> "JaxWorlds":
        return JaxWorlds(self, count, seed)


class JaxWorlds:
    def __init__(self, simulator: JaxSimulator, count: int, seed: int) -> None:
        self._simulator = simulator
        self._count = count
        self._rng = np.random.default_rng(seed)
        self._steps = 0

    def _seed(self) -> Array:
        return self._rng.integers(1 << 32, size=2, dtype=np.uint32)

    def reset(self) -> Fields:
        self._state = self._simulator.starts(self._seed(), self._count)
        self._ages = jnp.asarray(np.zeros(self._count, np.int32))
        return {name: np.asarray(leaf) for name, leaf in sorted(_numeric(self._state).items())}

    def step(self, actions: Array) -> Step:
        simulator = self._simulator
        if self._steps % min(STEPS_A_DRAW, simulator.max_steps) == 0:
            self._starts = simulator.starts(self._seed(), self._count)
        self._steps += 1
        self._state, self._ages, shown = simulator.advance(self._state, self._ages, self._starts, actions, self._seed())
        return Step(*jax.tree.map(np.asarray, shown))
