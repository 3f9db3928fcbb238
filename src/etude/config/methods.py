"""The settings of the objective, the curriculum and the allocator, and the built-in methods that own each."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from etude.config.section import AUTO, FROM_PYTHON, Amount, Count, Positive, Section, Share
from etude.errors import EtudeError, suggestion
from etude.utils.plugins import is_reference

CLIPPING = ("ratio", "clip_low", "clip_high", "max_ratio")
NETWORK = ("candidates", "network", "model", "lr", "epochs", "dormant_steps", "warmup_steps")
CURATOR = (*NETWORK, "floor", "clip", "entropy", "prior", "payoff", "ratio", "update", "rescore", "temperature")
THINNING = ("budget", "floor", "prefix", "warmup_steps", "length_power")


class Method(Section):
    """A section whose `use` names a built-in method, or a user's class, which is called with `args`."""

    BUILT_IN: ClassVar[dict[str, tuple[str, ...]]]
    """Each built-in method's own settings. A setting that none of them lists applies to all."""
    use: str = AUTO
    args: dict[str, Any] = {}

    @property
    def is_custom(self) -> bool:
        return self.use not in self.BUILT_IN

    @classmethod
    def foreign_to(cls, use: Any) -> set[str]:
        """The settings that only other methods have. A user's class is shown them all, so none is foreign to it."""
        if not (isinstance(use, str) and use in cls.BUILT_IN):
            return set()
        return {"args"}.union(*cls.BUILT_IN.values()) - set(cls.BUILT_IN[use])

    def refuse_foreign(self) -> None:
        section = type(self).__name__.lower()
        for name in self.model_dump(include=self.foreign_to(self.use), exclude_defaults=True):
            owners = [use for use, own in self.BUILT_IN.items() if name in own and use != AUTO]
            raise ValueError(
                f"{section}.{name} is for {', '.join(owners) or 'a class of your own'}, and {section}.use is "
                f"'{self.use}'. Change {section}.use, or clear the setting with {section}.{name}="
            )

    @field_validator("use")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if not (name in cls.BUILT_IN or is_reference(name) or name.startswith(FROM_PYTHON)):
            known = ", ".join(map(repr, cls.BUILT_IN))
            nearest = suggestion(name, cls.BUILT_IN).strip().removesuffix("?").replace("Did", "did")
            raise ValueError(
                f"it must be {known}, 'file.py:Class' or 'package.module:Class'" + (nearest and f" ({nearest}?)")
            )
        return name


class Objective(Method):
    BUILT_IN: ClassVar = {
        AUTO: CLIPPING,
        "explore": CLIPPING,
        "rloo": CLIPPING,
        "grpo": CLIPPING,
        "dr-grpo": CLIPPING,
        "dapo": CLIPPING,
        "gspo": CLIPPING,
        "cispo": ("ratio", "clip_low", "clip_high"),
        "sapo": ("ratio", "args"),
        "vespo": ("args",),
        "maxrl": CLIPPING,
        "distill": (*CLIPPING, "teacher", "reward_weight"),
    }
    scale_rewards: Literal["none", "group", "batch", "advantages"] | None = None
    ratio: Literal["token", "sequence", "geometric-mean"] | None = None
    average: Literal["sequence-sum", "sequence-mean", "token-mean", "fixed-length"] | None = None
    reward_clip: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    entropy: Amount = 0.0
    entropy_target: Amount | None = None
    entropy_step: Amount = 0.005
    entropy_range: Annotated[list[Amount], Field(min_length=2, max_length=2)] = [0.0, 1.0]
    router_loss: Amount = 0.0
    kl: Amount = 0.0
    kl_form: Literal["loss", "weighted", "reward"] = "loss"
    reference_every: Count = 0
    reference_mix: Share = 0.6
    max_ratio: Annotated[float, Field(gt=1)] | None = None
    clip_low: Annotated[float, Field(ge=0, le=1)] | None = None
    clip_high: Amount | None = None
    mask_truncated: bool = False
    teacher: str | None = None
    reward_weight: Amount = 0.0

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.reward_clip and self.reward_clip[0] >= self.reward_clip[1]:
            raise ValueError("objective.reward_clip must be the least reward and then the greatest")
        if self.entropy_range[0] > self.entropy_range[1]:
            raise ValueError("objective.entropy_range must be the least weight and then the greatest")
        if self.reference_every and not self.kl:
            raise ValueError("objective.reference_every moves the KL term's reference, so it needs objective.kl")
        if self.use == "distill" and not self.teacher:
            raise ValueError("objective.use=distill needs a model in objective.teacher")
        return self


class Curriculum(Method):
    BUILT_IN: ClassVar = {
        AUTO: CURATOR,
        "curator": CURATOR,
        "uniform": (),
        "guided": (*NETWORK, "floor"),
        "pcl": NETWORK,
        "sec": ("temperature", "rate"),
        "shortest": ("candidates", "ramp_steps"),
    }
    candidates: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    network: Literal["head", "whole"] = "head"
    model: str | None = None
    lr: Annotated[float, Field(gt=0, le=1)] | None = None
    epochs: Annotated[int, Field(ge=1, le=100)] | None = None
    dormant_steps: Count = 0
    warmup_steps: Count = 5
    floor: Annotated[float, Field(ge=0.001, le=1)] = 0.1
    clip: Annotated[float, Field(gt=0)] = 0.2
    entropy: Amount = 0.03
    prior: Annotated[float, Field(ge=0, le=100)] = 8.0
    payoff: Literal["improvement", "advantage"] = "improvement"
    ratio: Literal["sequence", "geometric-mean"] = "sequence"
    update: Literal["osmd", "regression"] = "osmd"
    rescore: Share = 0.04
    temperature: Annotated[float, Field(ge=1e-6)] = 0.2
    column: str = "level"
    rate: Share = 0.5
    ramp_steps: Positive | None = None

    @property
    def needs_log_ratios(self) -> bool:
        return self.is_custom or (self.use == "curator" and self.payoff == "improvement")

    @model_validator(mode="after")
    def _has_its_model(self) -> Self:
        if self.network == "whole" and not (self.model or self.is_custom):
            raise ValueError("curriculum.network = 'whole' trains a language model. Name one in curriculum.model")
        return self


class Allocation(Method):
    BUILT_IN: ClassVar = {
        AUTO: ("floor",),
        "full": (),
        "pair": THINNING,
        "two-level": THINNING,
        "dynamic": ("max_batches",),
        "vip": ("budget", "warmup_steps"),
    }
    budget: Share | Literal["auto"] = 0.5
    floor: Annotated[float, Field(ge=0.001, le=1)] = 0.05
    prefix: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    warmup_steps: Positive = 2
    length_power: Annotated[float, Field(ge=0, le=1)] = 0.0
    max_batches: Annotated[int, Field(ge=1, le=100)] = 8

    @field_validator("budget", mode="before")
    @classmethod
    def _share_or_auto(cls, given: Any) -> Any:
        if given != "auto" and not (type(given) in (int, float) and 0 < given <= 1):
            raise ValueError('it must be a share of the tokens, above 0 and at most 1, or "auto"')
        return given

    @field_validator("prefix", mode="before")
    @classmethod
    def _counts_tokens(cls, given: Any) -> Any:
        if isinstance(given, float):
            raise ValueError("it is a whole number of tokens, not a share")
        return given

    def check_budget(self, max_tokens: int) -> None:
        """Even if every reply is as long as it may be, prefixes and the floor must leave something to choose."""
        prefix = min(1.0, (self.prefix or 0) / max_tokens)
        least = prefix + self.floor * (1 - prefix)
        if self.budget != "auto" and self.budget < least:
            causes = f"allocation.floor = {self.floor:g}"
            causes += f" with allocation.prefix = {self.prefix}" if prefix else ""
            raise EtudeError(
                f"allocation.budget = {self.budget:g} is impossible, since {causes} takes at least {least:.1%} of "
                f"the tokens. Raise the budget, or lower the floor{' or the prefix' if prefix else ''}."
            )


METHODS: dict[str, type[Method]] = {"objective": Objective, "curriculum": Curriculum, "allocation": Allocation}


def foreign_keys(settings: Mapping[str, Any]) -> list[str]:
    """Those of the dotted keys that belong to a method which the settings do not use."""
    foreign = {
        (section, name)
        for section, method in METHODS.items()
        for name in method.foreign_to(settings.get(f"{section}.use") or AUTO)
    }
    return [key for key in settings if tuple(key.split(".")[:2]) in foreign]


def without_foreign(settings: Mapping[str, Any]) -> dict[str, Any]:
    foreign = foreign_keys(settings)
    return {key: value for key, value in settings.items() if key not in foreign}
