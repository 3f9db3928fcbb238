"""PAIR and the two-level design: start every rollout, finish some, and weight them so that nothing is biased."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from etude.allocation.design import Design, Floats, Forecast, most_efficient, within_budget
from etude.allocation.ledger import Ledger, full_tokens
from etude.allocation.predictor import Predictor
from etude.errors import EtudeError
from etude.seeds import derive_seed
from etude.types import Engine, Environment, Group, Problem, State, rollouts_of

# Under this skill, a budget of "auto" finishes everything.
POOR_SKILL = 0.1
# When no prefix is set, prefixes take about this share of the tokens that the design is free to place.
PREFIX_SHARE = 1 / 6
FIRST_PREFIX = 4


@dataclass(frozen=True)
class Plan:
    budget: float | Literal["auto"] = 0.5
    floor: float = 0.05
    prefix: int | None = None
    warmup_steps: int = 2
    two_level: bool = False
    anchored: bool = False
    """Each group's first rollout is finished even if the group is not kept, as a team needs one to go on with."""

    def design(self, forecast: Forecast, skill: float, allowance: Callable[[float], float]) -> Design:
        """`allowance` turns a fair share of tokens into those that this step may take."""
        spent = float(forecast.prefixes.sum())
        if self.budget == 1 or (self.budget == "auto" and skill < POOR_SKILL):
            return Design.full(*forecast.cost.shape)
        if self.budget == "auto":
            return most_efficient(forecast, spent, self.floor, self.two_level)
        tokens = allowance(self.budget * float(forecast.length.sum())) - spent
        return within_budget(forecast, tokens, self.floor, self.two_level)


class Pair:
    def __init__(self, problems: int, group: int, plan: Plan, seed: int) -> None:
        self._problems = problems
        self._group = group
        self._plan = plan
        self._seed = seed
        self._ledger = Ledger()
        self._steps = self._rollouts = 0
        self._prefix = FIRST_PREFIX if plan.prefix is None else plan.prefix
        self.predictor = Predictor(seed)
        self.forecast: Forecast | None = None
        """For the last batch."""
        self.metrics: dict[str, float] = {}

    def collect(self, draw: Callable[[int], list[Problem]], environment: Environment, engine: Engine) -> list[Group]:
        plan, sampling = self._plan, environment.sampling
        groups = environment.open(draw(self._problems), self._group)
        engine.generate(rollouts_of(groups), sampling, pause_at=self._prefix)

        started = time.perf_counter()
        prediction = self.predictor.predict(groups)
        forecast = prediction.forecast
        if plan.anchored:
            # Its tokens count as spent, and the design finishes whatever costs nothing more.
            forecast = replace(forecast, cost=forecast.cost * (np.arange(self._group) > 0))
        self.forecast = forecast
        steered = self.predictor.ready and self._steps >= plan.warmup_steps
        design = Design.full(*forecast.cost.shape)
        if steered:
            design = plan.design(forecast, self.predictor.skill, self._ledger.allowance)
        weights = self._choose(groups, design, forecast.cost)
        seconds = time.perf_counter() - started

        anchors = {group.rollouts[0] for group in groups if plan.anchored}
        engine.generate([rollout for rollout in rollouts_of(groups) if rollout.weight or rollout in anchors], sampling)
        environment.score([group for group in groups if group.weight or plan.anchored])

        started = time.perf_counter()
        lengths = np.array([[len(rollout.tokens) for rollout in group.rollouts] for group in groups])
        full = full_tokens(forecast.length, lengths, weights)
        prefixes = float(forecast.prefixes.sum())
        if self._steps == 0:
            self._check_budget(prefixes, full)
        share = plan.budget if steered and plan.budget != "auto" else None
        self.metrics = (
            {
                "allocation/planned": (prefixes + design.spend(forecast.cost)) / max(1, float(forecast.length.sum())),
                "allocation/finished": float((weights > 0).mean()),
                "allocation/prefix": self._prefix,
            }
            | self._ledger.record(float(lengths.sum()), full, share)
            | self.predictor.learn(prediction, groups)
        )
        self._steps += 1
        self._rollouts += lengths.size
        self._fit_prefix(self._ledger.full / self._rollouts / 2 + full / lengths.size / 2)
        self.metrics["allocation/seconds"] = seconds + time.perf_counter() - started
        return groups

    def _choose(self, groups: list[Group], design: Design, cost: Floats) -> Floats:
        """Draw, and write the probabilities down before any reward is known. Returns each rollout's whole weight."""
        rng = np.random.default_rng(derive_seed(self._seed, "allocation", self._steps))
        [kept], [finished] = design.draw(cost, rng, times=1)
        chances = design.keep * design.finish
        for row, group in enumerate(groups):
            group.weight = float(kept[row, 0] / design.keep[row, 0])
            for column, rollout in enumerate(group.rollouts):
                rollout.weight = float(finished[row, column] / design.finish[row, column])
                rollout.probability = float(chances[row, column])
        return np.where(finished, 1 / chances, 0.0)

    def _check_budget(self, prefixes: float, full: float) -> None:
        plan = self._plan
        least = (prefixes + plan.floor * (full - prefixes)) / max(full, 1)
        if plan.prefix and plan.budget != "auto" and least > plan.budget:
            raise EtudeError(
                f"allocation.budget = {plan.budget:g} is impossible here. Replies average "
                f"{full / self._problems / self._group:.3g} tokens, so allocation.prefix = {plan.prefix} and "
                f"allocation.floor = {plan.floor:g} alone take {least:.0%} of them. Lower those, or raise the budget."
            )

    def _fit_prefix(self, reply_length: float) -> None:
        plan = self._plan
        wanted = reply_length * PREFIX_SHARE * (0.5 if plan.budget == "auto" else plan.budget - plan.floor)
        # Each change unsettles the predictor, so small ones are not made.
        if plan.prefix is None and not 0.6 * self._prefix <= wanted <= 2 * self._prefix + 1:
            self._prefix = int(wanted)

    def state(self) -> State:
        own = {"steps": self._steps, "prefix": self._prefix, "rollouts": self._rollouts}
        return self.predictor.state() | self._ledger.state() | own

    def restore(self, state: State) -> None:
        self.predictor.restore(state)
        self._ledger.restore(state)
        self._steps, self._prefix = state["steps"], state["prefix"]
        self._rollouts = state.get("rollouts", self._steps * self._problems * self._group)
