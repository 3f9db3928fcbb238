"""The built-in curricula and allocators, by the names that the settings take."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from etude.algorithms.allocation.design import Draws
from etude.algorithms.allocation.dynamic import Dynamic
from etude.algorithms.allocation.pair import Pair, Plan
from etude.algorithms.allocation.skipping import Skipping
from etude.algorithms.allocation.vip import Vip
from etude.algorithms.curricula.control import Control
from etude.algorithms.curricula.curator import AgreementCurator, Curator
from etude.algorithms.curricula.guided import Guided
from etude.algorithms.curricula.networks import EmbeddingHead, Network, TextEncoder, WholeModel, hashed_counts
from etude.algorithms.curricula.osmd import OsmdCurator
from etude.algorithms.curricula.payoff import Improvement
from etude.algorithms.curricula.pcl import Pcl
from etude.algorithms.curricula.sec import Sec
from etude.algorithms.curricula.shortest import Shortest
from etude.algorithms.curricula.success import SuccessModel
from etude.algorithms.curricula.uniform import Uniform
from etude.config import Config
from etude.config.sources import TINY_MODEL
from etude.errors import EtudeError
from etude.models import loading, tiny
from etude.models.hardware import choose_device
from etude.protocols import Allocator, Curriculum, Objective, Run
from etude.runs.choices import labels
from etude.types import Problem
from etude.utils.console import note
from etude.utils.seeds import derive_seed

# Candidates for each problem of the batch, as in each method's paper.
CANDIDATES = {"guided": 8, "curator": 8, "shortest": 8, "pcl": 4}
# A curator with a prior can pick a few problems out of many, and without a model a candidate costs next to nothing.
PRIOR_CANDIDATES = 32
# Unless `curriculum.candidates` is set, a bank is drawn evenly if a batch is this share of it, and `guided` looks at no
# more of it in a step, so that a few problems cannot take over a run.
MOST_CANDIDATES = 0.25
# Beside a control, which draws `curriculum.floor` evenly, a floor only has to keep every chance above zero.
CHOSEN_FLOOR = 0.001
# Each network's default learning rate, and its updates on each batch.
TRAINING = {"head": (1e-2, 4), "whole": (1e-5, 1)}
# With more epochs, the prior learns a few rare successes by heart.
PRIOR_RATE, PRIOR_EPOCHS = 1e-2, 2


def make_plan(config: Config) -> Plan:
    settings = config.allocation
    given = settings.model_dump(include={"budget", "floor", "prefix", "warmup_steps", "length_power"})
    draws = Draws.BOTH if settings.use == "two-level" else Draws.ROLLOUTS
    return Plan(**given, draws=draws, anchored=config.team.use is not None)


def _auto(run: Run) -> Allocator:
    """Skip the groups that the curriculum expects to be flat, if it makes such predictions and that adds no bias."""
    config, variances = run.config, run.curriculum.reward_variances
    # A team's moves have other prompts than the problem's text, and each role's policy has its own successes.
    is_alone = not config.team.use and config.team.policies == "shared"
    if variances and run.objective.unbiased and is_alone:
        return Skipping(variances, config.allocation.floor)
    return Allocator()


def _pair(run: Run) -> Allocator:
    plan = make_plan(run.config)
    return Pair(replace(plan, prefix=0, draws=Draws.GROUPS) if run.config.rollout.distinct else plan, run.seed)


def _vip(run: Run) -> Allocator:
    settings = run.config.allocation
    return Vip(run.config.rollout.group, float(settings.budget), settings.warmup_steps, run.seed)


def _guided(run: Run) -> Curriculum:
    config, bank = run.config, run.problems
    success = SuccessModel(_make_network(config), _epochs(config))
    return Guided(**_chooser_settings(config, bank), success=success, control=_control(config, bank))


def _pcl(run: Run) -> Curriculum:
    config = run.config
    return Pcl(**_chooser_settings(config, run.problems), success=SuccessModel(_make_network(config), _epochs(config)))


def _sec(run: Run) -> Curriculum:
    settings = run.config.curriculum
    return Sec(run.problems, partial(_label, settings.column), settings.temperature, settings.rate, run.seed)


def _shortest(run: Run) -> Curriculum:
    config = run.config
    return Shortest(**_chooser_settings(config, run.problems), ramp_steps=config.curriculum.ramp_steps or config.steps)


ALLOCATORS: dict[str, Callable[[Run], Allocator]] = {
    "auto": _auto,
    "full": lambda run: Allocator(),
    "dynamic": lambda run: Dynamic(run.config.rollout.problems, run.config.allocation.max_batches),
    "vip": _vip,
    "pair": _pair,
    "two-level": _pair,
}
CURRICULA: dict[str, Callable[[Run], Curriculum]] = {
    "uniform": lambda run: Uniform(run.problems, run.seed),
    "guided": _guided,
    "curator": lambda run: make_curator(run.config, run.problems),
    "pcl": _pcl,
    "sec": _sec,
    "shortest": _shortest,
}


def point_out_odd_settings(config: Config, objective: Objective) -> None:
    """Note the settings that leave a method nothing to do, or that bias the gradient."""
    settings, allocation = config.curriculum, config.allocation
    waits = settings.dormant_steps + settings.warmup_steps
    waits_were_set = waits > type(settings)().warmup_steps
    if waits_were_set and 0 < config.steps <= waits:
        note(f"The first {waits} steps are drawn uniformly (curriculum.dormant_steps, warmup_steps): all of this run.")
    if settings.use in CANDIDATES and settings.candidates == config.rollout.problems:
        note("curriculum.candidates equals rollout.problems, so there is nothing to choose.")
    is_biased = not objective.unbiased or config.objective.use == "explore" or config.safeguards.explore
    if allocation.use in ("pair", "two-level") and is_biased:
        note(
            f"With objective.use={config.objective.use}, {allocation.use}'s gradient is biased: that objective's "
            "advantages depend on which rewards happened to be seen. rloo and dr-grpo are unbiased."
        )
    if allocation.is_custom and is_biased:
        note(
            f"With objective.use={config.objective.use}, an allocator that finishes only some of a group's rollouts "
            "biases the gradient. rloo and dr-grpo are unbiased."
        )


def make_curator(config: Config, bank: Sequence[Problem]) -> Curator:
    settings, network = config.curriculum, _make_network(config)
    shared: dict[str, Any] = _chooser_settings(config, bank) | {"prior": settings.prior, "floor": settings.floor}
    if settings.prior or settings.payoff == "agreement":
        # The model of success is always a head, since a second whole model would double the curator's cost.
        success = SuccessModel(network.new_head(PRIOR_RATE, derive_seed(config.seed, "prior")), PRIOR_EPOCHS)
        shared |= {"success": success, "control": _control(config, bank), "floor": CHOSEN_FLOOR}
    if settings.payoff == "none":
        return Curator(**shared)
    if settings.payoff == "agreement":
        assert isinstance(network, EmbeddingHead)
        return AgreementCurator(**shared, features=network.features)
    is_per_token = settings.ratio == "geometric-mean"
    return OsmdCurator(
        **shared,
        **settings.model_dump(include={"clip", "entropy"}),
        network=network,
        improvement=Improvement(is_per_token, settings.rescore) if settings.needs_log_ratios else None,
        epochs=_epochs(config),
        regression_temperature=settings.temperature if settings.update == "regression" else None,
    )


def _chooser_settings(config: Config, bank: Sequence[Problem]) -> dict[str, Any]:
    candidates = config.curriculum.candidates or _usual_candidates(config, bank)
    waits = config.curriculum.model_dump(include={"dormant_steps", "warmup_steps"})
    return {"bank": bank, "candidates": candidates, "seed": config.seed} | waits


def _control(config: Config, bank: Sequence[Problem]) -> Control:
    settings = config.curriculum
    has_choice = (settings.candidates or int(MOST_CANDIDATES * len(bank))) > config.rollout.problems
    return Control(bank, settings.floor if has_choice else 1.0, config.seed, eager=settings.use == "curator")


def _usual_candidates(config: Config, bank: Sequence[Problem]) -> int:
    settings = config.curriculum
    is_cheap_prior = settings.use == "curator" and settings.prior and not settings.model
    count = (PRIOR_CANDIDATES if is_cheap_prior else CANDIDATES[settings.use]) * config.rollout.problems
    return min(count, int(MOST_CANDIDATES * len(bank))) if settings.use == "guided" else count


def _epochs(config: Config) -> int:
    return config.curriculum.epochs or TRAINING[config.curriculum.network][1]


def _label(column: str, problem: Problem) -> str:
    known = labels(problem)
    if column not in known:
        raise EtudeError(
            f"sec draws by category, but {problem.place} has no number or short text in '{column}'. It has: "
            f"{', '.join(known):.400}. Name one with curriculum.column=NAME, or use the curator, which needs none."
        )
    return str(known[column])


def _make_network(config: Config) -> Network:
    settings, seed = config.curriculum, derive_seed(config.seed, "curriculum")
    rate = settings.lr or TRAINING[settings.network][0]
    if not settings.model:
        return EmbeddingHead(hashed_counts, rate, seed)
    name, trust, device = settings.model, config.trust_remote_code, choose_device(config.device)
    torch.manual_seed(seed)  # For any weight that the model's files lack.
    if name == TINY_MODEL:
        body, tokenizer = tiny.tiny_model(seed).base_model.to(device), tiny.tiny_tokenizer()
    elif loading.load_model_config(name, trust, "curriculum.model").is_encoder_decoder:
        raise EtudeError(f"curriculum.model is '{name}', an encoder-decoder. Name an encoder or a causal model.")
    else:
        body, tokenizer = loading.load_body(name, device, trust), loading.load_tokenizer(name, trust)
    encoder = TextEncoder(body, tokenizer, loading.context_length(body.config))
    return WholeModel(encoder, rate) if settings.network == "whole" else EmbeddingHead(encoder.embed, rate, seed)
