"""Random draws of candidates from a bank, and of a batch from candidates. No cost depends on the size of the bank."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

# The share of each of the curricula's running sums that is kept at each step, so that they span about ten steps.
DECAY = 0.9


def draw_candidates(size: int, wanted: int, batch: int, rng: np.random.Generator) -> Indices:
    """Indices into a bank of `size`, all equally likely. They repeat only if the bank cannot fill the batch."""
    if size < batch:
        return np.tile(np.arange(size), -(-2 * batch // size))
    return rng.choice(size, min(size, max(wanted, batch)), replace=False)


def smallest_first(values: ArrayLike, rng: np.random.Generator) -> Indices:
    """The indices that sort the values, with ties in random order."""
    return np.lexsort((rng.random(np.size(values)), np.asarray(values)))


def inclusion(chances: Floats, count: int) -> Floats:
    """Probabilities that sum to `count`, in proportion to positive `chances` except that none passes 1."""
    ordered = np.sort(chances)[::-1]
    # The scale that would hold if the k likeliest were certain, for each k.
    scales = (count - np.arange(count)) / ordered[::-1].cumsum()[::-1][:count]
    scale = float(scales[np.argmax(scales * ordered[:count] <= 1 + 1e-12)])
    return (chances * scale).clip(max=1)


def draw_exactly(probabilities: Floats, rng: np.random.Generator) -> Indices:
    """Draw each index with its own probability, and as many as those sum to, by systematic sampling."""
    order = rng.permutation(len(probabilities))
    ends = probabilities[order].cumsum()
    points = rng.random() + np.arange(np.ceil(ends[-1]))
    if abs(ends[-1] - round(ends[-1])) < 1e-9:
        ends[-1] = round(ends[-1])
    drawn: Indices = order[np.searchsorted(ends, points[points < ends[-1]], side="right")]
    return drawn
