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
# The settings of the network that the paper's curator trains on its payoffs.
OSMD = {"network", "lr", "epochs", "clip", "entropy", "ratio", "update", "rescore"}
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
    use: str = AUTO
    """A built-in objective, or `file.py:Class`. `auto` is `explore`, or `rloo` for a team without distinct replies."""
    args: dict[str, Any] = {}
    """Arguments for your class, or for `sapo` or `vespo`, whose constructors list them."""
    scale_rewards: Literal["none", "group", "batch", "advantages"] | None = None
    """Divide advantages by the spread of the `group`'s or `batch`'s rewards, or of the batch's `advantages`."""
    ratio: Literal["token", "sequence", "geometric-mean"] | None = None
    """Whether the importance ratio is each token's, the sequence's, or the geometric mean of its tokens'."""
    average: Literal["sequence-sum", "sequence-mean", "token-mean", "fixed-length"] | None = None
    """What the sum of the tokens' losses is divided by. By default, the objective chooses."""
    reward_clip: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The least and the greatest reward that advantages see."""
    entropy: Amount = 0.0
    """The weight of a bonus for the tokens' mean entropy. It costs two more passes of the output layer."""
    entropy_target: Amount | None = None
    """Pay that bonus only after an update whose entropy was at most this, and adapt its weight, as Skywork-OR1 does."""
    entropy_step: Amount = 0.005
    """By how much the bonus's weight rises after such an update, and falls after any other."""
    entropy_range: Annotated[list[Amount], Field(min_length=2, max_length=2)] = [0.0, 1.0]
    """The least and the greatest that the bonus's adapted weight becomes."""
    router_loss: Amount = 0.0
    """The weight of the loss that balances a mixture of experts. It costs a second pass of the model."""
    kl: Amount = 0.0
    """The weight of the KL term, against the model as it was at step 0."""
    kl_form: Literal["loss", "weighted", "reward"] = "loss"
    """Add the KL to the `loss`, or `weighted` by each token's ratio as in TRL's GRPO, or take it off the `reward`."""
    reference_every: Count = 0
    """Updates between moves of the KL's reference model toward the policy. 0 never moves it."""
    reference_mix: Share = 0.6
    """The share of the way to the policy that the reference moves."""
    max_ratio: Annotated[float, Field(gt=1)] | None = None
    """An upper bound on the ratio that holds for negative advantages too."""
    clip_low: Annotated[float, Field(ge=0, le=1)] | None = None
    """The ratio is clipped below at 1 minus this. By default, the objective chooses."""
    clip_high: Amount | None = None
    """The ratio is clipped above at 1 plus this. By default, the objective chooses."""
    mask_truncated: bool = False
    """Do not train on rollouts that were cut off."""
    teacher: str | None = None
    """The model to distil."""
    reward_weight: Amount = 0.0
    """The weight of the reward's advantage beside the teacher's."""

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
    use: str = AUTO
    """A built-in curriculum, or `file.py:Class`. `auto` is `curator`, or `uniform` for a team or seeds."""
    args: dict[str, Any] = {}
    """Arguments for your class."""
    candidates: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """Problems to choose from. By default 8 batches' worth, 4 for `pcl`, and 32 for the default curator."""
    network: Literal["head", "whole"] = "head"
    """Train a small `head` on a problem's embedding, or the `whole` of `curriculum.model`."""
    model: str | None = None
    """The model that embeds the problems: a hub name, a folder or `tiny`. By default, hashed counts of the text."""
    lr: Annotated[float, Field(gt=0, le=1)] | None = None
    """The network's learning rate. By default 0.01, or 1e-5 for `whole`."""
    epochs: Annotated[int, Field(ge=1, le=100)] | None = None
    """The network's updates on each batch. By default 4, or 1 for `whole`."""
    dormant_steps: Count = 0
    """First steps in which the draw is uniform and the network does not learn."""
    warmup_steps: Count = 5
    """Further steps in which the network learns, but does not choose."""
    floor: Annotated[float, Field(ge=0.001, le=1)] = 0.1
    """The least share of a batch that is drawn evenly."""
    clip: Annotated[float, Field(gt=0)] = 0.2
    """How far one batch may move a problem's probability, as a share of it."""
    entropy: Amount = 0.03
    """The weight of the curator's KL to its prior or, without one, of its bonus for a broad draw."""
    prior: Annotated[float, Field(ge=0, le=100)] = 8.0
    """How strongly the curator favours problems that are solved half the time. 0 is the paper's form."""
    payoff: Literal["auto", "agreement", "improvement", "advantage", "none"] = "auto"
    """What a drawn problem earns: Etude's `agreement`, the paper's `improvement`, its mean absolute `advantage`, or
    `none`. `auto` is `agreement`, or `improvement` with `prior=0` or a setting of the paper's network."""
    ratio: Literal["sequence", "geometric-mean"] = "sequence"
    """Measure improvement by the `sequence`'s ratio, or its tokens' `geometric-mean`, which favours short replies."""
    update: Literal["osmd", "regression"] = "osmd"
    """Train the curator by clipped mirror descent (`osmd`), or by `regression` on the payoffs."""
    rescore: Share = 0.04
    """The share of a step's work that measuring improvement may add. 1 measures every group."""
    temperature: Annotated[float, Field(ge=1e-6)] = 0.2
    """The temperature of the softmax for `regression`, and for `sec`, where it is in units of reward."""
    column: str = "level"
    """The column that holds `sec`'s categories, and those of the report's first heat map."""
    rate: Share = 0.5
    """How far each batch moves `sec`'s value of a category."""
    ramp_steps: Positive | None = None
    """Steps until `shortest` draws from all lengths. By default, `steps`."""

    @property
    def needs_log_ratios(self) -> bool:
        return self.is_custom or (self.use == "curator" and self.payoff == "improvement")

    def choose_payoff(self) -> None:
        """Settle the curator's `auto`, and refuse the settings of a network that its payoff does not train."""
        given = self.model_dump(include=OSMD, exclude_defaults=True)
        if self.payoff == AUTO:
            self.payoff = "improvement" if given or not self.prior else "agreement"
        elif given and self.payoff in ("agreement", "none"):
            raise ValueError(
                f"curriculum.{min(given)} is for the network that learns from `improvement` or `advantage`, and "
                f"curriculum.payoff is '{self.payoff}'. Change that, or clear the setting with curriculum.{min(given)}="
            )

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
    use: str = AUTO
    """A built-in allocator, or `file.py:Class`. `auto` skips groups that the curriculum expects to be flat."""
    args: dict[str, Any] = {}
    """Arguments for your class."""
    budget: Share | Literal["auto"] = 0.5
    """The share of `full`'s tokens to generate, or `auto` to choose it at each step. `vip` takes only a share."""
    floor: Annotated[float, Field(ge=0.001, le=1)] = 0.05
    """The least probability of finishing a rollout."""
    prefix: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    """Tokens of each rollout to sample before choosing. By default about 7% of a reply, and 0 reads only the prompt."""
    warmup_steps: Positive = 2
    """First steps that finish everything, for the predictor to learn from."""
    length_power: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A reply's length to this power counts as its gradient's noise. At 0, cheap rollouts are preferred."""
    max_batches: Annotated[int, Field(ge=1, le=100)] = 8
    """The most that `dynamic` draws in a step, in multiples of `rollout.problems`."""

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

    def check_distinct(self, is_team: bool) -> None:
        """A group's distinct replies are searched for together, so it is kept or skipped whole, by its prompt."""
        if is_team or self.use not in ("pair", "two-level"):
            raise ValueError(f"rollout.distinct needs whole groups, so allocation.use cannot be {self.use}")
        if self.prefix:
            raise ValueError("with rollout.distinct a group is chosen by its prompt, so allocation.prefix must be 0")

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
