"""`guided` draws more of the problems whose rewards are predicted to vary, for as long as that beats even draws."""

from dataclasses import dataclass

import numpy as np

from etude.algorithms.curricula.chooser import Chooser
from etude.algorithms.curricula.selection import Indices, draw_exactly, inclusion
from etude.algorithms.curricula.success import SuccessModel, reward_variance

# A candidate's chance is its predicted variance to this power. The curator's prior is the same with a far higher one.
POWER = 2


@dataclass(eq=False, kw_only=True)
class Guided(Chooser):
    success: SuccessModel

    def choose(self, texts: list[str], count: int, rng: np.random.Generator) -> Indices:
        variances = reward_variance(self.success.chances(texts))
        return draw_exactly(inclusion(variances**POWER + 1e-12, count), rng)
