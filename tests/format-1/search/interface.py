# An interface that Etude's search found. Importing this file runs it outside any sandbox, so read it first.

# Composed at random from the state's fields. No language model was used.
import jax.numpy as jnp


def same(a, b):
    return (a == jnp.array(b)).all()


def get_observation(s):
    features = [
        s.goal,
        s.walker.place,
        same(s.goal, 17),
        same(s.goal, 18),
        same(s.goal, 2),
        same(s.goal, 3),
    ]
    return jnp.concatenate([jnp.ravel(own).astype(jnp.float32) for own in features])[:512]


def compute_reward(state, action, s):
    def gain(potential):
        return 1.0 * potential(s) - potential(state)

    return {
        'goal is 2': 0.50 * gain(lambda s: same(s.goal, 2)),
        'goal is 3': 0.50 * gain(lambda s: same(s.goal, 3)),
    }


# ---- The rest applies it. It needs JAX and NumPy.

from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_pytree_node_class
class StateView:
    """A simulator's state as a program sees it: `state.agent.position`, or `state["agent"]["position"]`."""

    def __init__(self, parts: dict[str, Any]) -> None:
        vars(self).update(parts)

    def __getitem__(self, name: str | int) -> Any:
        return getattr(self, str(name))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The state has no field '{name}' here. It has: {', '.join(vars(self))}.")

    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(vars(self).values()), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: Any, parts: Any) -> "StateView":
        return cls(dict(zip(names, parts, strict=True)))

    @classmethod
    def nested(cls, fields: dict[str, Any]) -> "StateView":
        """From values by dotted name."""
        parts: dict[str, Any] = {}
        for name, value in fields.items():
            first, dot, rest = name.partition(".")
            parts[first] = parts.get(first, {}) | {rest: value} if dot else value
        return cls({name: cls.nested(part) if isinstance(part, dict) else part for name, part in parts.items()})

    @classmethod
    def widened(cls, fields: dict[str, Any]) -> "StateView":
        """With 32-bit numbers, since differences of unsigned bytes would wrap around."""
        kinds = {"b": bool, "i": jnp.int32, "u": jnp.int32}
        arrays = {name: jnp.asarray(value) for name, value in fields.items()}
        return cls.nested({name: own.astype(kinds.get(own.dtype.kind, jnp.float32)) for name, own in arrays.items()})


def fields_of_state(state: Any) -> dict[str, Any]:
    """Any pytree's leaves, by dotted name."""
    leaves = jax.tree_util.tree_leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf for path, leaf in leaves}


def total_and_terms(reward: Any) -> tuple[Any, dict[str, Any]]:
    """A reward may be a number, a dict of terms to add up, or a pair of the total and its terms."""
    if isinstance(reward, dict):
        return sum(reward.values()), reward
    return reward if isinstance(reward, tuple) and len(reward) == 2 and isinstance(reward[1], dict) else (reward, {})


VISIBLE_FIELDS = ['goal', 'walker.place']


def _program_state(state):
    fields = fields_of_state(state)
    return StateView.widened({name: fields[name] for name in VISIBLE_FIELDS})


def observation_of(state):
    return jnp.asarray(get_observation(_program_state(state)), jnp.float32)


def reward_of(state, action, next_state):
    reward = compute_reward(_program_state(state), jnp.asarray(action), _program_state(next_state))
    return jnp.asarray(total_and_terms(reward)[0], jnp.float32).reshape(())


def apply_interface(reset, step):
    """A simulator's pair, as reset(key) -> (state, observation) and step(state, action) -> (state, observation, reward)."""

    def new_reset(key):
        state = reset(key)
        return state, observation_of(state)

    def new_step(state, action, *key):
        after = step(state, action, *key)
        return after, observation_of(after), reward_of(state, action, after)

    return new_reset, new_step


def load_policy(path=None, seed=0):
    """The trained policy, as a function from an observation to an action. By default, policy.npz beside this file."""
    import pathlib

    import numpy

    weights = dict(numpy.load(path or pathlib.Path(__file__).with_name("policy.npz")))
    rng = numpy.random.default_rng(seed)

    def act(observation):
        values = ((numpy.asarray(observation) - weights["mean"]) * weights["scale"]).clip(-10.0, 10.0)
        for layer in range(3):
            values = values @ weights[f"weight{layer}"] + weights[f"bias{layer}"][0]
            values = numpy.maximum(values, 0) if layer < 2 else values
        return (values + rng.gumbel(size=values.shape)).argmax(-1)  # Drawn, as it was when it was measured.

    return act
