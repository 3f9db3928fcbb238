"""The state in words, from the state itself."""

import numpy as np

from etude.discovery.arena import Arena, Probe
from etude.discovery.programs import accessor
from etude.discovery.simulators.worlds import Array

MAX_LISTED = 12
MAX_CELL_KINDS = 40
MAX_FIELDS = 200


def is_grid(samples: Array) -> bool:
    """Whether a field is a grid: whole numbers in rows and columns, perhaps with a few channels."""
    shape = samples.shape[1:]
    return (
        samples.dtype.kind in "biu" and len(shape) in (2, 3) and min(shape[:2]) >= 3 and max(shape[2:], default=1) <= 4
    )


def cells(samples: Array) -> Array:
    """A grid's samples, reshaped to [samples, cells, channels]."""
    return samples.reshape(len(samples), samples.shape[1] * samples.shape[2], -1).astype(np.int64)


def _shown(values: Array) -> str:
    if values.ndim:
        return f"[{', '.join(map(_shown, values))}]"
    return f"{values:.3g}" if values.dtype.kind == "f" else str(int(values))


def _values(samples: Array) -> str:
    flat = samples.reshape(len(samples), -1)
    small = flat.shape[1] <= 2 * MAX_LISTED
    if is_grid(samples):
        kinds, counts = np.unique(
            cells(samples[:: len(samples) // 128 + 1]).reshape(-1, cells(samples[:1]).shape[2]),
            axis=0,
            return_counts=True,
        )
        if len(kinds) <= MAX_CELL_KINDS:
            means = counts / counts.sum() * samples.shape[1] * samples.shape[2]
            listed = ", ".join(
                f"{_shown(kind.squeeze())} × {mean:.2g}" for kind, mean in zip(kinds, means, strict=True)
            )
            return f"a grid, whose cells and their mean counts are {listed}"
    if small and (flat == flat[0]).all():
        return f"always {_shown(samples[0])}"
    if small and samples.dtype.kind != "f" and len(kinds := np.unique(samples, axis=0)) <= MAX_LISTED:
        return f"one of {', '.join(map(_shown, kinds))}"
    low, high = (samples.min(0), samples.max(0)) if small else (flat.min(), flat.max())
    return f"from {_shown(np.asarray(low))} to {_shown(np.asarray(high))}"


def describe_state(probe: Probe) -> str:
    lines = []
    for name, before in list(probe.before.items())[:MAX_FIELDS]:
        kind = {"b": "bool", "f": "float32"}.get(before.dtype.kind, "int32")
        samples = np.concatenate([before, probe.after[name]])
        lines.append(f"- `{accessor(name)}`: {kind}, shape {before.shape[1:]}, {_values(samples)}")
    return "\n".join(lines)


def describe_episodes(arena: Arena) -> str:
    actions = arena.actions
    if actions.low is not None and actions.high is not None:
        action = f"a float32 vector of {actions.size}, from {_shown(actions.low)} to {_shown(actions.high)}"
    else:
        first, last = actions.taken(np.array([0, actions.size - 1])).tolist()
        action = f"an int32 {'vector' if actions.counts else 'scalar'} from {first} to {last}"
    judged = "Success is judged at its end." if arena.task.judge_at_end else "It ends as soon as it succeeds."
    text = f"An action is {action}. An episode has at most {arena.max_steps} steps. {judged}"
    if conditions := arena.task.conditions:
        others = dict.fromkeys(
            each.description.strip() for each in conditions if each.description != arena.task.description
        )
        text += " ".join([f"\nEpisodes come equally from this task and {len(conditions)} variants of it.", *others])
    return text
