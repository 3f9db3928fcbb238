"""Draw more of the problems whose groups are likely to teach, for as long as that beats even draws."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from etude.algorithms.curricula.contrast import Contrasts, outcomes
from etude.algorithms.curricula.control import Control
from etude.algorithms.curricula.networks import Network
from etude.algorithms.curricula.selection import Floats, draw_candidates, draw_exactly, inclusion
from etude.protocols import Curriculum
from etude.types import Group, Problem, State, Update
from etude.utils.seeds import derive_seed

# A group's value is its contrast's rank to this power, so that the many with a trace of contrast count for little.
RANK_POWER = 3
# A candidate's chance is its predicted value to this power.
GREED = 3
# No value under this share of the best candidate's earns the top chance.
GOOD_ENOUGH = 0.3


class Guided(Curriculum):
    def __init__(
        self, bank: Sequence[Problem], network: Network, candidates: int, epochs: int, seed: int, control: Control
    ) -> None:
        self._bank = bank
        self._network = network
        self._candidates = candidates
        self._epochs = epochs
        self._seed = seed
        self._control = control
        self._contrasts = Contrasts()
        self._steps = self._draws = 0

    def draw(self, count: int) -> list[Problem]:
        rng = np.random.default_rng(derive_seed(self._seed, "guided", self._draws))
        self._draws += 1
        chosen: list[Problem] = []
        if wanted := self._control.to_choose(count, rng):
            places = draw_candidates(len(self._bank), self._candidates, wanted, rng)
            values = self._predict([self._bank[place].text for place in places])
            # All that are likely to teach share the top chance, so that no one kind takes over.
            enough = max(np.quantile(values, 1 - self._control.teaching_share()), GOOD_ENOUGH * values.max())
            chances = values.clip(max=enough) ** GREED + 1e-12
            chosen = [self._bank[place] for place in places[draw_exactly(inclusion(chances, wanted), rng)]]
        self.metrics = {"curriculum/chosen": len(chosen) / count}
        return self._control.fill(chosen, count)

    def variances(self, texts: Sequence[str]) -> Floats:
        """Each problem's predicted reward variance, in any unit. All are equal until the network has shown skill."""
        return self._predict(texts) + 1e-8 if self._control.trusts_predictions else np.ones(len(texts))

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        self._steps += 1
        if scored := [outcome for outcome in outcomes(groups) if len(outcome.rewards) > 1]:
            texts, contrasts = [outcome.group.problem.text for outcome in scored], self._contrasts.add(scored)
            values = self._contrasts.ranks(contrasts) ** RANK_POWER
            self._control.record(scored, values, self._contrasts.teach(contrasts), self._predict(texts))
            targets = torch.as_tensor(values, dtype=torch.float32)
            self._network.train(
                texts, [lambda scores: binary_cross_entropy_with_logits(scores, targets)] * self._epochs
            )
        self.metrics |= self._control.decide(groups, self._steps)

    def _predict(self, texts: Sequence[str]) -> Floats:
        return self._network.scores(texts).double().sigmoid().numpy()

    def state(self) -> State:
        progress = {"steps": self._steps, "draws": self._draws}
        return self._network.state() | self._control.state() | self._contrasts.state() | progress

    def restore(self, state: State) -> None:
        self._control.restore(state)
        self._steps, self._draws = state["steps"], state["draws"]
        self._network.restore(state)
        self._contrasts.restore(state)
