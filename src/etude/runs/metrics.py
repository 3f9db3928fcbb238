"""What is recorded about a batch."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Generic, ParamSpec, TypeVar

from etude.types import Group, Rollout, Row, first_groups

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def batch_metrics(groups: Sequence[Group]) -> Row:
    """Means over finished rollouts, weighted by inclusion."""
    weights = {r: group.weight * r.weight for group in groups for r in group.rollouts if r.finish and r.weight}

    def mean(value: Callable[[Rollout], Any]) -> float | None:
        pairs = [(number, weight) for r, weight in weights.items() if isinstance(number := value(r), int | float)]
        return statistics.fmean(*zip(*pairs, strict=True)) if pairs else None

    names = {name: None for r in weights for name, value in r.details.items() if isinstance(value, int | float)}
    # An episode that failed before its first token has no length.
    length = mean(lambda rollout: len(rollout.tokens) or None)
    surprise = mean(lambda rollout: -sum(rollout.logprobs) if rollout.tokens else None)
    total = sum(group.weight for group in groups)
    is_scored = any(group.weight and group.scored for group in groups)
    informative = {group for group in groups if len({r.reward for r in group.scored}) > 1}
    # With fewer than two rollouts scored, a group shows nothing either way.
    verdicts = {group: [r.correct for r in group.scored if r in weights] for group in groups}
    judged = [group for group in groups if len(verdicts[group]) > 1 and None not in verdicts[group]]

    def alike(correct: bool) -> float | None:
        flat = (group for group in judged if group not in informative and set(verdicts[group]) == {correct})
        return sum(group.weight for group in flat) / sum(group.weight for group in judged) if judged else None

    found = statistics.fmean(any(verdicts[group]) for group in judged) if judged else None
    return (
        {
            "reward": mean(lambda rollout: rollout.reward),
            "accuracy": mean(lambda rollout: None if rollout.reward is None else rollout.correct),
            "length": length,
            "truncated": mean(
                lambda rollout: rollout.finish == "length" if rollout.tokens or rollout.finish == "length" else None
            ),
            "entropy": surprise / length if length and surprise is not None else None,
            "informative": sum(g.weight for g in groups if g in informative) / total if is_scored else None,
            "all_wrong": alike(False),
            "all_right": alike(True),
        }
        | ({"found": found} if any(rollout.is_distinct for rollout in weights) else {})
        | ({"unscored": unscored} if (unscored := mean(lambda rollout: rollout.reward is None)) else {})
        | {f"reward/{name}": mean(partial(_detail, name)) for name in names}
    )


def source_metrics(groups: Sequence[Group]) -> Row:
    """Each named source's share of the batch, with its own means."""
    row: Row = {}
    for name in dict.fromkeys(group.problem.source for group in groups if group.problem.source):
        of_source = [group for group in groups if group.problem.source == name]
        means = batch_metrics(of_source) | {"share": len(first_groups(of_source)) / len(first_groups(groups))}
        row |= {f"source/{name}/{key}": means[key] for key in ("share", "reward", "accuracy")}
    return row


def _detail(name: str, rollout: Rollout) -> Any:
    return rollout.details.get(name)


def sample_rows(step: int, groups: Sequence[Group], count: int) -> list[Row]:
    rows = (
        {
            "step": step,
            "group": number,
            "prompt": rollout.opening or group.problem.prompt,
            "answer": group.problem.answer,
            "completion": rollout.text,
            "reward": rollout.reward,
            "correct": rollout.correct,
            "finish": rollout.finish,
            "details": rollout.details,
            "probability": rollout.probability,
        }
        | ({"weight": rollout.weight} if rollout.is_distinct else {})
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

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        started = time.perf_counter()
        result = self._function(*args, **kwargs)
        self.seconds += time.perf_counter() - started
        return result
