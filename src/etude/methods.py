"""The methods that the settings name."""

from etude.allocation.dynamic import Dynamic
from etude.allocation.full import Full
from etude.allocation.pair import Pair, Plan
from etude.allocation.vip import Vip
from etude.config import Config
from etude.console import note
from etude.types import Allocator

UNBIASED_OBJECTIVES = ("rloo", "dr-grpo")


def make_plan(config: Config) -> Plan:
    settings = config.allocation
    return Plan(settings.budget, settings.floor, settings.prefix, settings.warmup_steps, settings.use == "two-level")


def make_allocator(config: Config) -> Allocator:
    settings, problems, group = config.allocation, config.rollout.problems, config.rollout.group
    if settings.use == "full":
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
