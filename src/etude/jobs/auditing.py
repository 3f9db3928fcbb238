"""`etude audit`: sample batches from a frozen model, take their real gradients, and see what allocation would do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from etude.algorithms.allocation.audit import Frozen, audit, audit_design
from etude.algorithms.allocation.design import Design
from etude.algorithms.allocation.pair import Pair
from etude.algorithms.built_in import make_plan
from etude.algorithms.credit import credit
from etude.algorithms.curricula.uniform import Uniform
from etude.algorithms.objectives import OBJECTIVES
from etude.algorithms.registry import Registry
from etude.config import Config
from etude.errors import EtudeError
from etude.learner.scoring import Scorer
from etude.learner.sketch import Sketcher
from etude.protocols import Allocator, Run
from etude.rollout.driver import finish
from etude.rollout.inclusion import InclusionSampler, design_of
from etude.runs.progress import Progress
from etude.training.policies import Policies
from etude.types import ACTOR, Group, Problem, Row
from etude.utils import plugins
from etude.utils.seeds import derive_seed

# A design pays if it is at least this much more efficient, and more than 1 by two standard errors.
WORTHWHILE = 1.1


class Rehearsal(Allocator):
    """Finishes everything, while PAIR's predictor forecasts it, and notes what a user's allocator would have done."""

    def __init__(self, pair: Pair, users: Allocator | None) -> None:
        self._pair, self._users = pair, users
        self.design: Design | None = None
        self.prefix = (users.prefix or 0) if users else pair.prefix

    def probabilities(self, groups: Sequence[Group]) -> Design:
        if self._users:
            self.design = design_of(self._users, groups) or Design.full(len(groups), len(groups[0].rollouts))
        return self._pair.probabilities(groups)

    def observe(self, groups: Sequence[Group]) -> None:
        self._pair.observe(groups)
        if self._users:
            self._users.observe(groups)
        self.prefix = (self._users.prefix or 0) if self._users else self._pair.prefix


def run_audit(
    policies: Policies, source: Callable[[str], Any], bank: list[Problem], practice: int, batches: int, replays: int
) -> Row:
    """The predictor trains on `practice` batches first, and then on each audited batch once it has been forecast.

    `source` gives what a setting points at.
    """
    config, sampling, worker = policies.config, policies.sampling, policies.workers[ACTOR]
    plan = make_plan(config)
    plan = replace(plan, budget=0.5 if plan.budget == "auto" else plan.budget, warmup_steps=practice + batches)
    pair, curriculum, users = Pair(plan, config.seed), Uniform(bank, config.seed), None
    if config.allocation.is_custom:
        run = Run(config, bank, curriculum=curriculum, objective=OBJECTIVES["rloo"]())
        users = Registry().allocator(source("allocation.use"), run)
    inclusions = {ACTOR: InclusionSampler(rehearsal := Rehearsal(pair, users), config.seed)}
    runner = policies.runner(sampling, (derive_seed(config.seed, "audit"),))
    sketcher = Sketcher(worker.policy, Scorer(worker.policy, sampling.temperature, worker.micro_batch_tokens))
    frozen, designs = [], []
    with Progress("batch", 0, practice + batches) as progress:
        for done in range(1, practice + batches + 1):
            skill, problems = pair.predictor.skill, curriculum.draw(config.rollout.problems)
            groups = finish(runner.run(problems, config.rollout.group, inclusions)).groups
            if done > practice:
                frozen.append(_freeze(groups, pair, skill, sketcher, config))
                designs += [rehearsal.design] if rehearsal.design else []
            progress.show(done, {"predictor's skill": pair.predictor.skill})
    if not any(batch.gram.any() for batch in frozen):
        raise EtudeError(
            f"In {batches} batches no group's rewards differed, so there is no gradient to audit. Check the reward "
            "with `etude inspect`, or try more --batches, or problems that the model sometimes gets right."
        )
    result: Row = {
        "groups": batches * config.rollout.problems,
        "informative_groups": sum(len(batch.informative) for batch in frozen),
        "replays": replays,
        "budget": plan.budget,
        "predictor_skill": pair.predictor.skill,
        "designs": audit(frozen, plan, replays, config.seed),
    }
    result |= _verdict(result, plan.budget)
    if users:
        row = audit_design(frozen, plugins.name_of(users), designs, users.prefix is None, replays, config.seed)
        gain = f"{row['efficiency']:.2f} ± {2 * row['efficiency_standard_error']:.2f}"
        finding = "biases the gradient" if row["biased"] else f"makes a token worth {gain} times as much"
        result |= {"designs": [*result["designs"], row], "verdict": f"{result['verdict']} {row['design']} {finding}."}
    return result


def _freeze(groups: list[Group], allocator: Pair, skill: float, sketcher: Sketcher, config: Config) -> Frozen:
    assert allocator.forecast is not None
    rewards = np.array([_rewards(group) for group in groups])
    informative = np.flatnonzero(np.ptp(rewards, axis=1)).tolist()
    samples = credit([groups[index] for index in informative], OBJECTIVES["rloo"](), config.objective.mask_truncated)
    sketches = sketcher(samples).double()
    lengths = np.array([[len(rollout.tokens) for rollout in group.rollouts] for group in groups], dtype=float)
    return Frozen(allocator.forecast, skill, rewards, lengths, informative, sketches @ sketches.T)


def _rewards(group: Group) -> list[float]:
    """A group's rewards. An unscored rollout is given the group's mean, and so no advantage."""
    known = [rollout.reward for rollout in group.rollouts if rollout.reward is not None] or [0.0]
    usual = known[0] + float(np.mean(np.subtract(known, known[0])))
    return [usual if rollout.reward is None else rollout.reward for rollout in group.rollouts]


def _verdict(result: Row, budget: float | str) -> Row:
    fixed, auto = result["designs"][-2:]
    lowest = {row["design"]: row["efficiency"] - 2 * row["efficiency_standard_error"] for row in (fixed, auto)}
    best = max(auto, fixed, key=lambda row: lowest[row["design"]])
    pays = best["efficiency"] >= WORTHWHILE and lowest[best["design"]] > 1
    gain = f"{best['efficiency']:.2f} ± {2 * best['efficiency_standard_error']:.2f} times"
    if pays:
        verdict = (
            f"Allocation should pay here: a token is worth {gain} as much with "
            f"allocation.use=two-level allocation.budget={'auto' if best is auto else budget}."
        )
    elif max(row["efficiency"] + 2 * row["efficiency_standard_error"] for row in (fixed, auto)) < WORTHWHILE:
        verdict = f"Allocation would not pay here: at best a token is worth {gain} as much. Keep allocation.use=full."
    else:
        verdict = f"It is unclear whether allocation would pay: a token is worth {gain} as much. Try more --batches."
    return {"pays": pays, "verdict": verdict}
