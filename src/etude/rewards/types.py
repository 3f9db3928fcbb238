"""What every kind of reward is given, and what it gives back."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from etude.types import Messages, Problem, Row

# Gradients are squared in fp32, which a larger reward would overflow.
MAX_REWARD = 1e15
RETRIES, REWARD_MODEL_CUT = "reward_retries", "reward_model_cut"
# These logged values are summed over a step. The others are averaged.
COUNTS = {RETRIES, REWARD_MODEL_CUT, "math_timeouts", "code_timeouts"}
COUNTS |= {"judge_input_tokens", "judge_output_tokens", "judge_skipped", "judge_refused"}


@dataclass(frozen=True, slots=True)
class Attempt:
    """A reply to a problem, as a reward sees it."""

    problem: Problem
    text: str
    token_ids: list[int]
    earlier: Sequence[Row] = ()
    """The tool calls and results that came before `text`."""
    in_thought: bool = False
    """Whether the prompt opened a thought that `text` never closes."""
    message: Row | None = None
    """The reply as a message with its thought set apart, if the tokenizer says how."""
    opening: str | Messages | None = None
    """The first prompt, where an environment or an agent wrote it."""

    @property
    def tagged_text(self) -> str:
        """The text, with '<think>' first if it is `in_thought`, so that no built-in reward takes it for an answer."""
        return "<think>" * self.in_thought + self.text


@dataclass(slots=True)
class Score:
    value: float | None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Context:
    """The state of the run, and a place for what rewards want logged."""

    step: int = 0
    steps: int = 0
    epoch: float = 0.0
    is_trial: bool = False
    """Whether the replies are made up, so that a reward's failure on them is not worth another try."""
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def count(self, name: str, number: int) -> None:
        """Log how often something rare happened, unless it never did. `name` is one of `COUNTS`."""
        if number:
            self.metrics[name].append(number)


class Reward:
    name: str
    verifies = False
    """Whether the reward's score is known to mean right or wrong."""
    columns: Collection[str] = ()
    """The columns of the data that the reward asks for by name."""

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise if some problem lacks what this reward needs."""

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        raise NotImplementedError

    def close(self) -> None:
        """End the threads, processes and connections that the reward started."""
