"""A running average of a policy's weights over its latest steps, which is the model that a run evaluates and saves.

Large steps on small batches learn fast, but leave the weights noisy. Averaging removes that noise as a rate that falls
to zero would, and does so at every step, without knowing when the run will end.
"""

import torch
from torch import Tensor

from etude.models.hardware import unused_memory
from etude.models.policy import Policy
from etude.types import State, state_under

# A step's share of the average grows with its number to this power (Shamir and Zhang 2013), so the average is about a
# sixth of its steps behind.
RECENCY = 4
# The average stays on a GPU that has this many times its size to spare, and otherwise goes to the host.
SPARE = 4


class WeightAverage:
    """Every process averages its own masters. The main process calls the public methods, and all take part."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._processes = policy, policy.processes
        self._weights: dict[str, Tensor] = {}
        self.steps = 0
        """How many steps it has averaged."""
        self._processes.register(self)

    def add_step(self) -> None:
        self._processes.run_on_all(self._add_step)

    @torch.no_grad()
    def _add_step(self) -> None:
        masters, self.steps = self._policy.masters, self.steps + 1
        if not self._weights:
            place = self._place()
            self._weights = {name: master.detach().to(place, copy=True) for name, master in masters.items()}
        for name, average in self._weights.items():
            average.lerp_(masters[name].to(average.device), (RECENCY + 1) / (self.steps + RECENCY))

    def _place(self) -> torch.device:
        size = sum(master.nbytes for master in self._policy.masters.values())
        return self._policy.device if SPARE * size < unused_memory(self._policy.device) else torch.device("cpu")

    def swap(self) -> None:
        """Exchange the policy's weights and their average."""
        self._processes.run_on_all(self._swap)

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self._weights.items():
            latest = self._policy.masters[name].clone()
            self._policy.load({name: average})
            average.copy_(latest)

    def adopt(self) -> None:
        """Give the policy the averaged weights, for good."""
        self._processes.run_on_all(self._adopt)

    def _adopt(self) -> None:
        self._policy.load(self._weights)

    def clear(self) -> None:
        """Forget this process's average."""
        self._weights, self.steps = {}, 0

    def state(self) -> State:
        weights = {f"average/{name}": average for name, average in self._weights.items()}
        return weights | ({"averaged_steps": self.steps} if self.steps else {})

    def restore(self, state: State) -> None:
        """Take up all or some of the weights of a `state()`."""
        self.steps = state.get("averaged_steps", 0)
        for name, average in state_under(state, "average").items():
            place = next(iter(self._weights.values())).device if self._weights else self._place()
            self._weights[name] = average.to(place, copy=True)
