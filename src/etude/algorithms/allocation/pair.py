"""PAIR and the two-level design: start every rollout, finish some, and weight them so that nothing is biased."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from etude.algorithms.allocation.design import Design, Draws, Forecast, most_efficient, within_budget
from etude.algorithms.allocation.ledger import Ledger, full_tokens
from etude.algorithms.allocation.predictor import Prediction, Predictor
from etude.algorithms.allocation.sharing import Sharing
from etude.errors import EtudeError
from etude.protocols import Allocator
from etude.types import Group, State

# When the predictor's skill is under this, a budget of "auto" finishes everything.
POOR_SKILL = 0.1
# When no prefix is set, prefixes take about this share of the tokens that the design is free to place.
PREFIX_SHARE = 1 / 6
FIRST_PREFIX = 4


@dataclass(frozen=True)
class Plan:
    """The allocator's settings, from which it makes a design for each batch."""

    budget: float | Literal["auto"] = 0.5
    floor: float = 0.05
    prefix: int | None = None
    warmup_steps: int = 2
    draws: Draws = Draws.ROLLOUTS
    anchored: bool = False
    """Each group's first rollout is finished even if the group is not kept, as a team needs one to go on with."""
    length_power: float = 0.0
    """At 1 the gradient is nearest to `full`'s, but most tokens go to long replies, which teach no more."""

    def design(self, forecast: Forecast, skill: float, allowance: Callable[[float], float]) -> Design:
        """The design for a batch. `allowance` turns its share of the budget into the tokens that it may take."""
        spent, forecast = float(forecast.prefixes.sum()), replace(forecast, length_power=self.length_power)
        if self.budget == 1 or (self.budget == "auto" and skill < POOR_SKILL):
            return Design.full(*forecast.cost.shape)
        if self.budget == "auto":
            return most_efficient(forecast, spent, self.floor, self.draws)
        tokens = allowance(self.budget * float(forecast.length.sum())) - spent
        return within_budget(forecast, tokens, self.floor, self.draws)


class Pair(Allocator):
    prefix: int

    def __init__(self, plan: Plan, seed: int) -> None:
        self._plan = plan
        self._ledger, self._sharing = Ledger(), Sharing()
        self._steps = self._rollouts = 0
        self.prefix = FIRST_PREFIX if plan.prefix is None else plan.prefix
        self.predictor = Predictor(seed)
        self.forecast: Forecast | None = None
        """The forecast for the latest batch."""
        self._open: dict[int, tuple[Prediction, Forecast, bool, dict[str, float]]] = {}
        """For each batch that is being sampled: its prediction, the forecast as planned on, whether that steered it,
        and its metrics so far."""

    def probabilities(self, groups: Sequence[Group]) -> Design:
        started, plan = time.perf_counter(), self._plan
        prediction = self.predictor.predict(groups)
        forecast = prediction.forecast
        if plan.anchored:
            # The first rollout's tokens count as spent, and the design finishes whatever costs nothing more.
            forecast = replace(forecast, cost=forecast.cost * (np.arange(forecast.cost.shape[1]) > 0))
        self.forecast = forecast = self._sharing.applied(forecast, groups)
        steered = self.predictor.ready and self._steps >= plan.warmup_steps
        design = Design.full(*forecast.cost.shape)
        if steered:
            design = plan.design(forecast, self.predictor.skill, self._ledger.allowance)
        planned = float(forecast.prefixes.sum()) + design.spend(forecast.cost)
        metrics = {
            "allocation/planned": planned / max(1, float(forecast.length.sum())),
            "allocation/prefix": self.prefix,
            "allocation/seconds": time.perf_counter() - started,
        }
        self._open[id(groups)] = prediction, forecast, steered, metrics
        return replace(design, cost=forecast.cost)

    def observe(self, groups: Sequence[Group]) -> None:
        started, plan = time.perf_counter(), self._plan
        prediction, forecast, steered, metrics = self._open.pop(id(groups))
        lengths = np.array([[len(rollout.tokens) for rollout in group.rollouts] for group in groups])
        weights = np.array([[1 / r.probability if r.weight else 0.0 for r in group.rollouts] for group in groups])
        full = full_tokens(forecast.length, lengths, weights)
        if self._steps == 0:
            self._check_budget(float(forecast.prefixes.sum()), full, lengths.size)
        share = plan.budget if steered and plan.budget != "auto" else None
        self.metrics = (
            metrics
            | {"allocation/finished": float((weights > 0).mean())}
            | self._ledger.record(float(lengths.sum()), full, share)
            | self.predictor.learn(prediction, groups)
        )
        self._sharing.observe(groups, int(metrics["allocation/prefix"]))
        self._steps += 1
        self._rollouts += lengths.size
        self._fit_prefix(self._ledger.full / self._rollouts / 2 + full / lengths.size / 2)
        self.metrics["allocation/seconds"] += time.perf_counter() - started

    def _check_budget(self, prefixes: float, full: float, rollouts: int) -> None:
        plan = self._plan
        least = (prefixes + plan.floor * (full - prefixes)) / max(full, 1)
        if plan.prefix and plan.budget != "auto" and least > plan.budget:
            raise EtudeError(
                f"allocation.budget = {plan.budget:g} is impossible here. Replies average "
                f"{full / rollouts:.3g} tokens, so allocation.prefix = {plan.prefix} and "
                f"allocation.floor = {plan.floor:g} alone take {least:.0%} of them. Lower those, or raise the budget."
            )

    def _fit_prefix(self, reply_length: float) -> None:
        """Unless the settings fix the prefix, make its length follow the replies'."""
        plan = self._plan
        wanted = reply_length * PREFIX_SHARE * (0.5 if plan.budget == "auto" else plan.budget - plan.floor)
        # Each change unsettles the predictor, so small ones are not made.
        if plan.prefix is None and not 0.6 * self.prefix <= wanted <= 2 * self.prefix + 1:
            self.prefix = int(wanted)

    def state(self) -> State:
        progress = {"steps": self._steps, "prefix": self.prefix, "rollouts": self._rollouts}
        return self.predictor.state() | self._ledger.state() | self._sharing.state() | progress

    def restore(self, state: State) -> None:
        self.predictor.restore(state)
        self._ledger.restore(state)
        self._sharing.restore(state)
        self._steps, self.prefix = state["steps"], state["prefix"]
        self._rollouts = state["rollouts"]
