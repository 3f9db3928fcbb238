"""What is recorded about a batch, and what is said when it teaches nothing."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Generic, ParamSpec, TypeVar

from etude.console import note
from etude.credit import advantages
from etude.types import Group, Rollout, Row, State

# Steps in a row without signal before the hint, and between repeats of it.
HINT_AFTER = 5
HINT_EVERY = 50
FEW_FINISHED = 0.25

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def batch_metrics(groups: Sequence[Group]) -> Row:
    """Means over finished rollouts, weighted by inclusion."""
    weights = {r: group.weight * r.weight for group in groups for r in group.rollouts if r.finish and r.weight}

    def mean(value: Callable[[Rollout], Any]) -> float | None:
        pairs = [(number, weight) for r, weight in weights.items() if isinstance(number := value(r), int | float)]
        return statistics.fmean(*zip(*pairs, strict=True)) if pairs else None

    names = {name: None for r in weights for name, value in r.details.items() if isinstance(value, int | float)}
    length, surprise = mean(lambda rollout: len(rollout.tokens)), mean(lambda rollout: -sum(rollout.logprobs))
    total = sum(group.weight for group in groups) or 1
    informative = {group for group in groups if any(advantages(group.rollouts))}
    # With fewer than two rollouts finished, a group shows nothing either way.
    verdicts = {group: [r.correct for r in group.rollouts if r in weights] for group in groups}
    judged = [group for group in groups if len(verdicts[group]) > 1]

    def alike(correct: bool) -> float:
        flat = (group for group in judged if group not in informative and set(verdicts[group]) == {correct})
        return sum(group.weight for group in flat) / (sum(group.weight for group in judged) or 1)

    return {
        "reward": mean(lambda rollout: rollout.reward),
        "accuracy": mean(lambda rollout: rollout.correct),
        "length": length,
        "truncated": mean(lambda rollout: rollout.finish == "length"),
        "entropy": surprise / length if length and surprise is not None else None,
        "informative": sum(group.weight for group in groups if group in informative) / total,
        "all_wrong": alike(False),
        "all_right": alike(True),
    } | {f"reward/{name}": mean(partial(_detail, name)) for name in names}


def _detail(name: str, rollout: Rollout) -> Any:
    return rollout.details.get(name)


def sample_rows(step: int, groups: Sequence[Group], count: int) -> list[Row]:
    rows = (
        {
            "step": step,
            "group": number,
            "prompt": group.problem.prompt,
            "answer": group.problem.answer,
            "completion": rollout.text,
            "reward": rollout.reward,
            "correct": rollout.correct,
            "finish": rollout.finish,
            "details": rollout.details,
            "probability": rollout.probability,
        }
        | group.labels
        | ({"messages": rollout.messages} if rollout.messages else {})
        for number, group in enumerate(groups)
        for rollout in group.rollouts
        if rollout.weight
    )
    return list(islice(rows, count))


class Timed(Generic[Parameters, Result]):
    """A function that adds up the time spent in it."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        self._function = function
        self.seconds = 0.0
        self.failed = False

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        started, self.failed = time.perf_counter(), True
        result = self._function(*args, **kwargs)
        self.failed = False
        self.seconds += time.perf_counter() - started
        return result


class SignalWatch:
    def __init__(self) -> None:
        self._streak = 0

    def observe(self, row: Row, mask_truncated: bool) -> None:
        all_masked = mask_truncated and row["truncated"] == 1
        self._streak = 0 if row["informative"] and not all_masked else self._streak + 1
        if self._streak == 1:
            cause = "every completion was cut off and masked" if all_masked else "no group's rewards differ"
            if _thinned(row) and not all_masked:
                cause += f" among the {row['allocation/finished']:.0%} of rollouts that allocation.budget let finish"
            note(f"Step {row['step']} has no signal: {cause}.")
        elif self._streak % HINT_EVERY == HINT_AFTER:
            note(f"No signal for {self._streak} steps. {_hint(row)}")

    def state(self) -> State:
        return {"streak": self._streak}

    def restore(self, state: State) -> None:
        self._streak = state["streak"]


def _thinned(row: Row) -> bool:
    return bool(row.get("allocation/finished", 1) < FEW_FINISHED)


def _hint(row: Row) -> str:
    if _thinned(row):
        return "Few rollouts are finished. Raise allocation.budget or rollout.problems."
    if row["reward"] is None:
        return "The rewards return None for every completion. Try them with `etude inspect`."
    if row["accuracy"] != 1 and "turns" in row:
        return "Read `etude transcript RUN`. If replies are cut off, raise rollout.max_tokens, or try a warm start."
    if row["accuracy"] == 1:
        return "Every answer is right. Try harder problems, or check that the reward can fail."
    if row["truncated"] > 0.5:
        return "Most completions are cut off: raise rollout.max_tokens. Also check the reward with `etude inspect`."
    return (
        "Read samples.jsonl and check the reward with `etude inspect`. If the problems are too hard, "
        "try easier ones, a larger rollout.group, or demonstrations in warm_start.data."
    )
