"""The base of the curricula that choose each batch from a random sample of the bank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from etude.algorithms.curricula.control import Control
from etude.algorithms.curricula.selection import Floats, Indices, draw_candidates
from etude.algorithms.curricula.success import SuccessModel, reward_variance
from etude.protocols import Curriculum
from etude.types import Group, Problem, State, Stateful, Update, state_under
from etude.utils.seeds import derive_seed

# When the model of success has less skill than this, the allocator is told that all problems' variances are equal.
POOR_SKILL = 0.1


@dataclass(eq=False, kw_only=True)
class Chooser(Curriculum):
    """Draws candidates, asks `choose` for some of them, and trains the model of success on the outcomes."""

    bank: Sequence[Problem]
    candidates: int
    seed: int
    dormant_steps: int = 0
    """Steps in which it neither chooses nor learns."""
    warmup_steps: int = 0
    """Further steps in which it learns but does not choose."""
    success: SuccessModel | None = None
    control: Control | None = None
    """It says how much of a batch to choose, and needs `success`. Without it, the whole batch is chosen."""

    def __post_init__(self) -> None:
        self.steps = 0
        self._draws = 0
        """The calls of `draw` in this step."""
        if self.control:
            self.reward_variances = self._reward_variances

    def choose(self, texts: list[str], count: int, rng: np.random.Generator) -> Indices:
        """The indices of `count` of the candidates, which have these texts."""
        raise NotImplementedError

    def values(self, texts: Sequence[str]) -> Floats:
        """Each problem's predicted value, which is its reward's variance as a share of the most that it can be."""
        assert self.success
        return reward_variance(self.success.chances(texts))

    def soundness(self, texts: Sequence[str]) -> Floats:
        """For each problem, 1 if its rewards seem to mean something, and near 0 if they seem to be noise."""
        return np.ones(len(texts))

    def learn(self, groups: Sequence[Group], rates: Floats) -> Floats:
        """Take in scored groups with their success rates, and return their values, less what is noise."""
        return reward_variance(rates)

    @property
    def is_warm(self) -> bool:
        return self.steps >= self.dormant_steps + self.warmup_steps

    def draw(self, count: int) -> list[Problem]:
        rng = np.random.default_rng(derive_seed(self.seed, type(self).__name__.lower(), self.steps, self._draws))
        self._draws += 1
        wanted = self.control.how_many_to_choose(count, rng) if self.control else count
        self.metrics = {"curriculum/chosen": wanted / count} if self.control else {}
        chosen = []
        if wanted:
            candidates = [self.bank[index] for index in draw_candidates(len(self.bank), self.candidates, wanted, rng)]
            chosen = [candidates[index] for index in self.choose([each.text for each in candidates], wanted, rng)]
        return self.control.fill(chosen, count, self.soundness, rng) if self.control else chosen

    def observe(self, groups: Sequence[Group], update: Update) -> None:
        self.steps += 1
        self._draws = 0
        if not self.success or self.steps <= self.dormant_steps:
            return
        scored = [group for group in groups if group.scored]
        if scored and self.control:
            texts = [group.problem.text for group in scored]
            predicted = self.values(texts) * self.soundness(texts)
            self.control.record(scored, predicted, self.learn(scored, self.success.observe(scored)))
        elif scored:
            self.success.observe(scored)
        if self.control:
            self.metrics |= self.control.decide(groups, self.steps, self.is_warm)

    def _reward_variances(self, problems: Sequence[Problem]) -> Floats:
        """Each problem's predicted reward variance, in any unit. All are equal until the model has shown skill."""
        if (
            not (self.success and self.control and self.control.is_choosing)
            or (skill := self.control.skill()) < POOR_SKILL
        ):
            return np.ones(len(problems))
        predicted = self.values([problem.text for problem in problems])
        # Unless it is shrunk to the mean, a lucky success in a group that was written off gets a very large weight.
        return skill * predicted + (1 - skill) * float(predicted.mean()) + 1e-8

    def _parts(self) -> dict[str, Stateful | None]:
        return {"prior": self.success, "control": self.control}

    def state(self) -> State:
        states = {name: part.state() for name, part in self._parts().items() if part is not None}
        return {"steps": self.steps} | {f"{name}/{k}": v for name, state in states.items() for k, v in state.items()}

    def restore(self, state: State) -> None:
        self.steps = state["steps"]
        for name, part in self._parts().items():
            if part is not None:
                part.restore(state_under(state, name))
