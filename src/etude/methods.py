"""The methods that the settings name."""

from collections.abc import Sequence
from functools import partial

import torch

from etude.allocation.dynamic import Dynamic
from etude.allocation.full import Full
from etude.allocation.pair import Pair, Plan
from etude.allocation.skipping import Skipping
from etude.allocation.vip import Vip
from etude.config import Config
from etude.config.schema import Allocation
from etude.config.sources import TINY_MODEL
from etude.console import note
from etude.curricula.curator import Curator, Rules
from etude.curricula.guided import Guided
from etude.curricula.networks import EmbeddingHead, Network, Reader, WholeModel, hashed_counts
from etude.curricula.payoff import Improvement
from etude.curricula.pcl import Pcl
from etude.curricula.sec import Sec
from etude.curricula.shortest import Shortest
from etude.curricula.uniform import Uniform
from etude.errors import EtudeError
from etude.models import loading, tiny
from etude.models.hardware import choose_device
from etude.runs.choices import labels
from etude.seeds import derive_seed
from etude.types import Allocator, Curriculum, Problem

UNBIASED_OBJECTIVES = ("rloo", "dr-grpo")
# Candidates for each problem of the batch, as in each method's paper.
CANDIDATES = {"guided": 8, "curator": 8, "shortest": 8, "pcl": 4}
# Unless told otherwise, `guided` looks at no more of the bank in a step, so that a few problems cannot take over a run.
MOST_CANDIDATES = 0.25
# The learning rate and the steps on each batch, for each network.
TRAINING = {"head": (1e-2, 4), "whole": (1e-5, 1)}


def make_plan(config: Config) -> Plan:
    settings = config.allocation
    two_level, anchored = settings.use == "two-level", config.team.use is not None
    return Plan(settings.budget, settings.floor, settings.prefix, settings.warmup_steps, two_level, anchored)


def make_allocator(config: Config, curriculum: Curriculum) -> Allocator:
    settings, problems, group = config.allocation, config.rollout.problems, config.rollout.group
    if settings.use in ("auto", "full", "dynamic") and settings.budget != Allocation().budget:
        note(f"allocation.budget has no effect with allocation.use={settings.use}. Try allocation.use=two-level.")
    # A team's moves have other prompts than the problem's text.
    may_skip = settings.use == "auto" and config.objective.use in UNBIASED_OBJECTIVES and not config.team.use
    if may_skip and isinstance(curriculum, Guided):
        return Skipping(problems, group, curriculum.variances, settings.floor, config.seed)
    if settings.use in ("auto", "full"):
        return Full(problems, group)
    if settings.use == "dynamic":
        return Dynamic(problems, group, settings.max_batches)
    if settings.use == "vip":
        return Vip(problems, group, float(settings.budget), settings.warmup_steps, config.seed)
    if config.objective.use not in UNBIASED_OBJECTIVES:
        note(
            f"With objective.use={config.objective.use}, {settings.use}'s gradient is biased: that objective divides "
            "by the spread of the rewards that happened to be seen. rloo, the default, and dr-grpo are unbiased."
        )
    return Pair(problems, group, make_plan(config), config.seed)


def make_curriculum(config: Config, bank: Sequence[Problem]) -> Curriculum:
    settings, seed = config.curriculum, config.seed
    _say_if_idle(config)
    if settings.use == "uniform":
        return Uniform(bank, seed)
    if settings.use == "sec":
        return Sec(bank, partial(_label, settings.column), settings.temperature, settings.rate, seed)
    if settings.use == "shortest":
        return Shortest(bank, _candidates(config), settings.ramp_steps or config.steps, seed)
    if settings.use == "curator":
        return make_curator(config, bank)
    network, waits = _make_network(config), settings.dormant_steps + settings.warmup_steps
    if settings.use == "pcl":
        return Pcl(bank, network, _candidates(config), waits, _epochs(config), seed)
    candidates = settings.candidates or min(_candidates(config), int(MOST_CANDIDATES * len(bank)))
    return Guided(bank, network, candidates, waits, _epochs(config), seed, settings.floor)


def _say_if_idle(config: Config) -> None:
    settings = config.curriculum
    waits = settings.dormant_steps + settings.warmup_steps
    if settings.model and not settings.has_network:
        note(f"curriculum.model has no effect with curriculum.use={settings.use}. Try curriculum.use=curator.")
    if settings.use in ("curator", "pcl") and 0 < config.steps <= waits:
        note(f"The first {waits} steps are drawn uniformly (curriculum.dormant_steps, warmup_steps): all of this run.")
    if settings.use in CANDIDATES and settings.candidates == config.rollout.problems:
        note("curriculum.candidates equals rollout.problems, so there is nothing to choose.")


def make_curator(config: Config, bank: Sequence[Problem]) -> Curator:
    settings = config.curriculum
    rules = Rules(
        _candidates(config),
        **settings.model_dump(include={"dormant_steps", "warmup_steps", "floor", "clip", "entropy"}),
        epochs=_epochs(config),
        regression_temperature=settings.temperature if settings.update == "regression" else None,
    )
    improvement = (
        Improvement(settings.ratio == "geometric-mean", settings.rescore) if settings.needs_log_ratios else None
    )
    return Curator(bank, _make_network(config), rules, improvement, config.seed)


def _candidates(config: Config) -> int:
    return config.curriculum.candidates or CANDIDATES[config.curriculum.use] * config.rollout.problems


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
    reader = Reader(body, tokenizer, loading.context_length(body.config))
    return WholeModel(reader, rate) if settings.network == "whole" else EmbeddingHead(reader.embed, rate, seed)
