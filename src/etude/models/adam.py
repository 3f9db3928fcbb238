"""AdamW's moments as part of a checkpoint, keyed by the weights' names."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim import AdamW

from etude.types import State

KINDS = ("step", "exp_avg", "exp_avg_sq")


def moments(adam: AdamW, weights: Mapping[str, Tensor], prefix: str = "") -> State:
    return {
        f"{prefix}{kind}/{name}": tensor
        for name, weight in weights.items()
        for kind, tensor in adam.state.get(weight, {}).items()
    }


def restore_moments(adam: AdamW, weights: Mapping[str, Tensor], state: State, prefix: str = "") -> None:
    for name, weight in weights.items():
        if f"{prefix}step/{name}" in state:
            adam.state[weight] = {kind: state[f"{prefix}{kind}/{name}"].to(weight.device, copy=True) for kind in KINDS}
