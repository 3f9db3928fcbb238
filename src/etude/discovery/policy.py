"""Small networks that act through NumPy, where a call costs less than one into JAX."""

from typing import Any

import numpy as np

from etude.discovery.simulators.worlds import Actions, Array

Weights = dict[str, Any]

# Observations are padded to one of these, so that the update is compiled for few shapes.
WIDTHS = (32, 64, 128, 256, 512)
MAX_STANDARD_SCORE = 10.0
FIRST_SPREAD = 0.5


def forward(xp: Any, weights: Weights, network: str, inputs: Any) -> Any:
    for layer in range(3):
        inputs = inputs @ weights[f"{network}_weight{layer}"] + weights[f"{network}_bias{layer}"]
        inputs = xp.maximum(inputs, 0) if layer < 2 else inputs
    return inputs


def first_weights(size: int, hidden: int, actions: Actions, rng: np.random.Generator) -> Weights:
    weights = {} if actions.discrete else {"log_spread": np.full(actions.size, np.log(FIRST_SPREAD))}
    for network, outputs, last_gain in (("policy", actions.size, 0.01), ("value", 1, 1.0)):
        for layer, (rows, columns, gain) in enumerate(
            [(size, hidden, 1), (hidden, hidden, 1.4), (hidden, outputs, last_gain)]
        ):
            matrix = rng.normal(0, gain / rows**0.5, (rows, columns))
            padding = next(width for width in WIDTHS if width >= size) - size if layer == 0 else 0
            weights[f"{network}_weight{layer}"] = np.pad(matrix, [(0, padding), (0, 0)])
            weights[f"{network}_bias{layer}"] = np.zeros((1, columns))
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


class Moments:
    """A running mean and variance for each seed, of arrays [seeds, samples, entries]."""

    def __init__(self, seeds: int, size: int) -> None:
        self._count = 0
        self.mean, self.variance = np.zeros((2, seeds, 1, size))

    def add(self, batch: Array) -> None:
        self._count += batch.shape[1]
        share = batch.shape[1] / self._count
        gap = batch.mean(1, np.float64, keepdims=True) - self.mean
        batch_variance = batch.var(1, np.float64, keepdims=True)
        self.mean = self.mean + share * gap
        self.variance = (1 - share) * self.variance + share * batch_variance + share * (1 - share) * gap**2

    @property
    def spread(self) -> Array:
        """The standard deviation, or 1 for an entry that has never varied."""
        return np.where(self.variance > 1e-16, np.sqrt(self.variance), 1.0)


class Policies:
    """A policy for each seed. Each acts in an equal, consecutive share of the environments."""

    def __init__(self, weights: list[Weights], size: int) -> None:
        self.moments = Moments(len(weights), size)
        self.set_weights(weights)

    def set_weights(self, weights: list[Weights]) -> None:
        wanted = [name for name in weights[0] if not name.startswith("value")]
        self._stacked = {
            name: np.stack([np.asarray(seed_weights[name]) for seed_weights in weights]) for name in wanted
        }
        self._mean, self._scale = self.moments.mean.astype(np.float32), (1 / self.moments.spread).astype(np.float32)

    @property
    def seeds(self) -> int:
        return len(self._mean)

    def inputs(self, observations: Array) -> Array:
        """The observations, standardised and padded, as [seeds, worlds, width]."""
        size = observations.shape[-1]
        scores = (observations.reshape(self.seeds, -1, size) - self._mean) * self._scale
        padded = np.zeros((*scores.shape[:2], self._stacked["policy_weight0"].shape[1]), np.float32)
        scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE, out=padded[..., :size])
        return padded

    def choose(self, inputs: Array, rng: np.random.Generator, explores: bool) -> Array:
        """The policies' choices. Discrete ones are always drawn, since taking the likeliest can loop for ever."""
        output: Array = forward(np, self._stacked, "policy", inputs)
        if "log_spread" not in self._stacked:
            return (output + rng.gumbel(size=output.shape)).argmax(-1).astype(np.int32)  # type: ignore[no-any-return]
        if explores:
            output += np.exp(self._stacked["log_spread"])[:, None] * rng.standard_normal(output.shape, np.float32)
        return output

    def arrays(self, seed: int) -> dict[str, Array]:
        """What an exported policy loads."""
        exported = {name.removeprefix("policy_"): stacked[seed] for name, stacked in self._stacked.items()}
        exported["weight0"] = exported["weight0"][: self._mean.shape[-1]]
        return exported | {"mean": self._mean[seed, 0], "scale": self._scale[seed, 0]}
