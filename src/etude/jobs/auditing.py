"""`etude audit`: sample batches from a frozen model, take their real gradients, and see what allocation would do."""

from dataclasses import replace

import numpy as np

from etude.allocation.audit import Frozen, audit
from etude.allocation.pair import Pair
from etude.bench.workbench import Workbench
from etude.config import Config
from etude.credit import credit
from etude.curricula.uniform import Uniform
from etude.errors import EtudeError
from etude.learner.scoring import Scorer
from etude.learner.sketch import Sketcher
from etude.methods import make_plan
from etude.runs.progress import Progress
from etude.seeds import derive_seed
from etude.types import Group, Problem, Row

# A design pays if it is at least this much more efficient, and more than 1 by two standard errors.
WORTHWHILE = 1.1


def run_audit(bench: Workbench, bank: list[Problem], practice: int, batches: int, replays: int) -> Row:
    """The predictor trains on `practice` batches first, and then on each audited batch once it has been forecast."""
    config = bench.config
    plan = make_plan(config)
    plan = replace(plan, budget=0.5 if plan.budget == "auto" else plan.budget, warmup_steps=practice + batches)
    allocator = Pair(config.rollout.problems, config.rollout.group, plan, config.seed)
    curriculum, player = Uniform(bank, config.seed), bench.player
    environment = bench.environment(bench.sampling, derive_seed(config.seed, "audit"))
    sketcher = Sketcher(player.policy, Scorer(player.policy, bench.sampling.temperature, player.micro_batch_tokens))
    frozen = []
    with Progress("batch", 0, practice + batches) as progress:
        for done in range(1, practice + batches + 1):
            skill = allocator.predictor.skill
            groups = allocator.collect(curriculum.draw, environment, player.engine)
            if done > practice:
                frozen.append(_freeze(groups, allocator, skill, sketcher, config))
            progress.show(done, {"predictor's skill": allocator.predictor.skill})
    if not any(batch.gram.any() for batch in frozen):
        raise EtudeError(
            f"In {batches} batches no group's rewards differed, so there is no gradient to audit. Check the reward "
            "with `etude inspect`, or try more --batches, or problems that the model sometimes gets right."
        )
    result = {
        "groups": batches * config.rollout.problems,
        "informative_groups": sum(len(batch.informative) for batch in frozen),
        "replays": replays,
        "budget": plan.budget,
        "predictor_skill": allocator.predictor.skill,
        "designs": audit(frozen, plan, replays, config.seed),
    }
    return result | _verdict(result, plan.budget)


def _freeze(groups: list[Group], allocator: Pair, skill: float, sketcher: Sketcher, config: Config) -> Frozen:
    assert allocator.forecast is not None
    rewards = np.array([_rewards(group) for group in groups])
    informative = np.flatnonzero(np.ptp(rewards, axis=1)).tolist()
    samples = credit([groups[index] for index in informative], "leave-one-out", config.objective.mask_truncated)
    sketches = sketcher(samples).double()
    lengths = np.array([[len(rollout.tokens) for rollout in group.rollouts] for group in groups], dtype=float)
    return Frozen(allocator.forecast, skill, rewards, lengths, informative, sketches @ sketches.T)


def _rewards(group: Group) -> list[float]:
    """An unscored rollout is given its group's mean, and so no advantage."""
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
