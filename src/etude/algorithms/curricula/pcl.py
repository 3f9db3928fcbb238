"""PCL (arXiv 2510.01135) takes the candidates whose predicted success is nearest a half."""

from dataclasses import dataclass

import numpy as np

from etude.algorithms.curricula.chooser import Chooser
from etude.algorithms.curricula.selection import Indices, smallest_first
from etude.algorithms.curricula.success import SuccessModel


@dataclass(eq=False, kw_only=True)
class Pcl(Chooser):
    success: SuccessModel

    def choose(self, texts: list[str], count: int, rng: np.random.Generator) -> Indices:
        distances = self.success.logits(texts).abs().numpy() if self.is_warm else np.zeros(len(texts))
        return smallest_first(distances, rng)[:count]
