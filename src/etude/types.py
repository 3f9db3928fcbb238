"""The nouns of the trainer: problems, rollouts, groups and samples."""

import copy
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from etude.images import Image, images_in
from etude.images.lazy import LazyImage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Messages = list[dict[str, Any]]
Row = dict[str, Any]
State = dict[str, Any]
"""What a part saves: a flat mapping whose values are tensors or JSON."""

ACTOR = "actor"
"""The name of the role, and of its policy, when there is only one."""
MARK = "ZmarkZ"
"""Stands for a reply in a made-up conversation, to find what a chat template writes after one."""


def copied(value: Any) -> Any:
    """A column's value for a user's code, which may change it. An image becomes a PIL image.

    What cannot be copied, such as a lock, is shared.
    """
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Image):
        return LazyImage(value)
    if type(value) is list:
        return list(map(copied, value))
    if type(value) is dict:
        return {key: copied(inner) for key, inner in value.items()}
    try:
        return copy.deepcopy(value)
    except Exception:  # An object's own hooks may raise anything.
        return value


@dataclass(frozen=True, slots=True)
class Problem:
    """One row of the data."""

    prompt: str | Messages
    answer: str | None
    row: Row
    """Every column, as the user's reward functions expect it."""
    place: str
    """Where it came from, for messages: 'train.jsonl, line 3'."""
    checker: str | None = None
    """For a puzzle whose prompt Etude wrote, the built-in reward that checks it."""
    source: str | None = None
    """The name of its set, where the data is several."""
    has_prompt: bool = True
    """False if it is a seed or a row for an environment, and `prompt` only describes it."""
    column_images: dict[str, list[Image]] = field(default_factory=dict)
    """The images of each column that is shown. `prompt` has a mark in the place of each."""

    @property
    def messages(self) -> Messages:
        """The prompt as a conversation: a plain string is one user turn."""
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def images(self) -> list[Image]:
        """The images that the prompt shows, in order."""
        return images_in(self.prompt)

    @property
    def row_with_images(self) -> Row:
        """The row with each shown column's images in place of their paths or bytes."""
        return self.row | self.column_images

    def __hash__(self) -> int:
        return hash(self.place)

    def copy(self) -> "Problem":
        """A copy for a user's code, which may change it."""
        return replace(self, prompt=copied(self.prompt), row=copied(self.row))

    @property
    def text(self) -> str:
        """The prompt as one text, which is all that the learned curricula read."""
        return "\n\n".join(message["content"] for message in self.messages)


class Suspect(NamedTuple):
    """A problem that seems broken."""

    problem: Problem
    reason: str
    """A sentence. The report lists together the problems that have the same one."""
    reply: str = ""
    """A reply that shows it."""


Demonstrations = list[tuple[Problem, str]]
"""Problems, each with a reply to imitate."""


@dataclass(frozen=True)
class Sampling:
    """How an engine samples replies."""

    max_tokens: int
    temperature: float = 1.0
    """Zero is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    """A reply ends with the token that completes one of these."""
    distinct: bool = field(default=False, repr=False)
    """Whether a group's replies are drawn without replacement. An engine that cannot do so draws them independently."""
    trains: bool = field(default=False, repr=False)
    """Whether an update may follow, for which an engine may keep what it computes."""


@dataclass(slots=True, eq=False)
class Rollout:
    """One attempt. An engine extends it in place, so it can be paused and taken up again."""

    prompt: list[int]
    seed: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability at the sampling temperature, before any top-p, top-k or min-p cut."""
    finish: Literal["stop", "length"] | None = None
    version: int = 0
    """How many updates the weights had had when it was sampled."""
    text: str = ""
    """Its last reply."""
    reward: float | None = None
    """None if it was abandoned, if its episode failed, or if every reward function skipped it."""
    correct: bool | None = None
    """Whether it is right, or None where nothing says. The `eval` settings bear on this only after its update."""
    details: dict[str, Any] = field(default_factory=dict)
    """Each reward function's own score, and whatever else it logged."""
    success: bool | None = None
    """What its environment said of it, if that said anything. `correct` follows from it."""
    weight: float = 1.0
    """One over the probability that it was finished, given that its group was kept; zero if it was abandoned.

    Among distinct replies it is also in proportion to how often independent draws would have given this one.
    """
    probability: float = 1.0
    """The probability that it would be finished, its group's included."""
    hidden: "NDArray[np.float32] | None" = None
    """While it is paused, the model's last hidden state: the one that chose its last token, or the prompt's."""
    limit: int | None = None
    """Its own limit on tokens, where that is below the limit of `Sampling`."""
    inserted: dict[int, list[int]] = field(default_factory=dict)
    """Tokens that were not sampled, such as a tool's result, by the number of sampled ones before them."""
    messages: Messages = field(default_factory=list)
    """The replies and observations that came before its last reply."""
    moves: "Sequence[Group]" = ()
    """If it is an episode of several prompts, a group of one for each. `tokens` then holds theirs, end to end."""
    stopped_by_text: bool = False
    """Whether a stop string ended it, and not a stop token."""
    opening: str | Messages | None = None
    """The first prompt, where an environment wrote it."""
    keeps_history: bool = False
    """Whether a next turn may follow, so that the engine should leave its keys and values in `history`."""
    history: Any = None
    """The engine's cache of the conversation's first tokens, which passes from one turn's rollout to the next."""
    in_thought: bool = False
    """Whether its prompt opened a thought that `text` never closes."""
    refusal: str | None = None
    """Why a server would not sample it. Its episode then fails."""
    stop: tuple[str, ...] = ()
    """The rollout's own stop strings, which apply beside those of `Sampling`."""
    is_distinct: bool = False
    """Whether its group was drawn without replacement."""
    problem_index: int | None = None
    """Its group's `problem_index`, by which processes keep together the rollouts that share a prompt."""

    @property
    def reply(self) -> list[int]:
        """Its last reply. A stop token is trained on, but is not text, even if the tokenizer thinks it ordinary."""
        return self.tokens[max(self.inserted, default=0) : -1 if self.ends_in_stop_token else None]

    def with_inserted(self, values: list[Any], stand_in: Callable[[int], Any] = lambda token: token) -> list[Any]:
        """A value for each of its `tokens`, with one for each inserted token put in its place."""
        values = list(values)
        for place, inserted in sorted(self.inserted.items(), reverse=True):
            values[place:place] = map(stand_in, inserted)
        return values

    @property
    def ends_in_stop_token(self) -> bool:
        return self.finish == "stop" and not self.stopped_by_text


@dataclass(slots=True, eq=False)
class Group:
    """The attempts that are compared with each other."""

    problem: Problem
    rollouts: list[Rollout]
    policy: str = ACTOR
    """The name of the policy that its rollouts train."""
    weight: float = 1.0
    """A factor on all its rollouts: about one over the probability that it was kept, or zero if it was skipped."""
    dropped: bool = False
    """Whether the allocator took it out of the update. It was sampled, so it is still in the metrics."""
    problem_index: int | None = None
    """The id of its draw: how many problems the run had drawn before. A team's moves on one draw share it."""
    labels: Row = field(default_factory=dict)
    """For a team's move: its turn, role and prompt."""

    @property
    def scored(self) -> list[Rollout]:
        """The rollouts that were finished and have a reward."""
        return [rollout for rollout in self.rollouts if rollout.reward is not None and rollout.weight]

    @property
    def rewards(self) -> list[float]:
        """The rewards of the rollouts in `scored`."""
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None and rollout.weight]

    @property
    def mean_reward(self) -> float | None:
        """The mean of `rewards`, by their rollouts' weights, or None if there are none."""
        return (
            statistics.fmean(self.rewards, [rollout.weight for rollout in scored]) if (scored := self.scored) else None
        )


@dataclass(slots=True, eq=False)
class Sample:
    """What the learner trains on. It may hold a whole episode, with some tokens masked."""

    tokens: list[int]
    mask: list[bool]
    """Which tokens are trained on. The first never is."""
    advantage: float
    logprobs: list[float] = field(default_factory=list)
    """The log-probability that the engine gave each trained token."""
    policy: str = ACTOR
    version: int = 0
    weight: float = 1.0
    """Its inclusion weight, for the KL term. The advantage holds it already."""
    rollout: Rollout | None = None
    """The rollout that it came from."""
    odds: float = 1.0
    """The steered rate divides the advantage by this. It is large for a near-certain reply, whose gradient is small."""
    token_advantages: list[float] | None = None
    """An advantage for each trained token, if they differ. `advantage` is then their root mean square."""


@dataclass(frozen=True)
class Update:
    """What a step's update did. Its `metrics` are the learner's, such as `loss` and `grad_norm`."""

    metrics: dict[str, float]
    log_ratios: Callable[[Sequence[Rollout]], list[float]]
    """Gives each rollout's log(π after the update / π before it), or 0 if it was not trained on, for a forward pass."""


class Stateful(Protocol):
    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


class Engine(Protocol):
    """What samples from a policy."""

    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        """Extend each unfinished rollout until it finishes or holds `pause_at` tokens.

        The next call can take up the paused ones without running their tokens again.
        """

    def sync(self, version: int) -> None:
        """Sample from this version of the policy's weights from now on."""


def state_under(state: State, name: str) -> State:
    """The entries that were saved as `name/key`, by their keys."""
    return {key.removeprefix(f"{name}/"): value for key, value in state.items() if key.startswith(f"{name}/")}


def first_groups(groups: Sequence[Group]) -> list[int]:
    """The place of each drawn problem's first group."""
    indices = [group.problem_index for group in groups]
    return [place for place, index in enumerate(indices) if not place or index is None or index != indices[place - 1]]


def rollouts_of(groups: Sequence[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]
