"""Shortest prompts first: the cheap rule that a learned curriculum has to beat."""

from dataclasses import dataclass

import numpy as np

from etude.algorithms.curricula.chooser import Chooser
from etude.algorithms.curricula.selection import Indices, smallest_first


@dataclass(eq=False, kw_only=True)
class Shortest(Chooser):
    """Draws evenly from the shortest of its candidates. Their share grows until, after `ramp_steps`, it is all."""

    ramp_steps: int

    def choose(self, texts: list[str], count: int, rng: np.random.Generator) -> Indices:
        pool = count + round((len(texts) - count) * min(1, self.steps / self.ramp_steps))
        return rng.choice(smallest_first([len(text) for text in texts], rng)[:pool], count, replace=False)
