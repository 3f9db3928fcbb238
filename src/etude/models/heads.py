"""The small network that methods train on a model's hidden states. It lives on the CPU."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import silu

from etude.models.adam import moments, restore_moments
from etude.types import State

WIDTH = 32
WEIGHT_DECAY = 0.1
# Inputs are cut off at this many standard deviations.
OUTLIER = 5.0


class Head:
    """A linear map plus one hidden layer, whose output starts at zero. It takes its shape from the first inputs.

    The first `scalars` inputs each count in full. The rest, however many, together count as much as four of them.
    """

    def __init__(self, outputs: int, scalars: int, rate: float, seed: int) -> None:
        self._outputs = outputs
        self._scalars = scalars
        self._rate = rate
        self._seed = seed
        self._weights: dict[str, Tensor] = {}
        self._centre = self._spread = torch.empty(0)

    @property
    def built(self) -> bool:
        return bool(self._weights)

    def standardise(self, inputs_nd: Tensor) -> None:
        """From now on, standardise inputs by these ones' mean and spread. It must be called before any other use."""
        self._centre = inputs_nd.mean(0)
        self._spread = (inputs_nd - self._centre).square_().mean(0).sqrt() + 1e-3  # Several times quicker than `std`.
        if not self.built:
            self._build(inputs_nd.shape[1])

    def __call__(self, inputs_nd: Tensor) -> Tensor:
        inputs = ((inputs_nd - self._centre) / self._spread).clamp(-OUTLIER, OUTLIER) * self._emphasis
        weights = self._weights
        hidden = silu(torch.addmm(weights["inner_bias"], inputs, weights["inner"]))
        return torch.addmm(weights["bias"], torch.cat([inputs, hidden], 1), weights["outer"])

    def descend(self, loss: Tensor) -> None:
        loss.backward()
        self._adam.step()
        self._adam.zero_grad()

    def _build(self, width: int) -> None:
        generator = torch.Generator().manual_seed(self._seed)
        self._emphasis = torch.ones(width)
        self._emphasis[self._scalars :] = 2 / math.sqrt(max(4, width - self._scalars))
        self._weights = {
            "inner": torch.randn(width, WIDTH, generator=generator) * 0.1,
            "inner_bias": torch.randn(WIDTH, generator=generator) * 0.1,
            "outer": torch.zeros(width + WIDTH, self._outputs),
            "bias": torch.zeros(self._outputs),
        }
        trained = [weight.requires_grad_() for weight in self._weights.values()]
        self._adam = torch.optim.AdamW(trained, self._rate, weight_decay=WEIGHT_DECAY, fused=True)

    def state(self) -> State:
        """Copies of the head's tensors, since it may train again before they are saved."""
        state = {"head/centre": self._centre, "head/spread": self._spread}
        state |= adam_state(self._adam, self._weights, "head") if self.built else {}
        return {key: tensor.clone() for key, tensor in state.items()}

    def restore(self, state: State) -> None:
        self._centre, self._spread = state["head/centre"].clone(), state["head/spread"].clone()
        if len(self._centre):
            self._build(len(self._centre))
            restore_adam(self._adam, self._weights, "head", state)


def adam_state(adam: torch.optim.AdamW, weights: Mapping[str, Tensor], prefix: str) -> State:
    """The weights and Adam's moments for them, under keys that begin with `prefix`."""
    values = {f"{prefix}/weight/{name}": weight.detach() for name, weight in weights.items()}
    return values | moments(adam, weights, f"{prefix}/")


@torch.no_grad()
def restore_adam(adam: torch.optim.AdamW, weights: Mapping[str, Tensor], prefix: str, state: State) -> None:
    for name, weight in weights.items():
        weight.copy_(state[f"{prefix}/weight/{name}"])
    restore_moments(adam, weights, state, f"{prefix}/")
