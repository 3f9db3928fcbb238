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
        """A view of values that are given by dotted name."""
        parts: dict[str, Any] = {}
        for name, value in fields.items():
            first, dot, rest = name.partition(".")
            parts[first] = parts.get(first, {}) | {rest: value} if dot else value
        return cls({name: cls.nested(part) if isinstance(part, dict) else part for name, part in parts.items()})

    @classmethod
    def widened(cls, fields: dict[str, Any]) -> "StateView":
        """A view whose numbers have 32 bits, since differences of unsigned bytes would wrap around."""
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
