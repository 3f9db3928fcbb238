"""What is recorded about a batch, and what is said when it teaches nothing."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from etude.console import note
from etude.credit import advantages
from etude.types import Group, Rollout, Row, State, rollouts_of

# Steps in a row without signal before the hint, and between repeats of it.
HINT_AFTER = 5
HINT_EVERY = 50


def batch_metrics(groups: Sequence[Group]) -> Row:
    """Means over finished rollouts, weighted by inclusion."""
    finished = [rollout for rollout in rollouts_of(groups) if rollout.finish]

    def mean(value: Callable[[Rollout], float | None]) -> float | None:
        pairs = [(number, rollout.weight) for rollout in finished if (number := value(rollout)) is not None]
        return statistics.fmean(*zip(*pairs, strict=True)) if pairs else None

    scores: dict[str, list[float]] = defaultdict(list)
    for rollout in finished:
        for name, value in rollout.details.items():
            if isinstance(value, int | float):
                scores[name].append(value)
    logprobs = [value for rollout in finished for value in rollout.logprobs]
    return {
        "reward": mean(lambda rollout: rollout.reward),
        "accuracy": mean(lambda rollout: rollout.correct),
        "length": mean(lambda rollout: len(rollout.tokens)),
        "truncated": mean(lambda rollout: rollout.finish == "length"),
        "entropy": -statistics.fmean(logprobs) if logprobs else None,
        "informative": statistics.fmean(any(advantages(group.rollouts)) for group in groups),
    } | {f"reward/{name}": statistics.fmean(values) for name, values in scores.items()}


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
        }
        for number, group in enumerate(groups)
        for rollout in group.rollouts
    )
    return list(islice(rows, count))


class SignalWatch:
    def __init__(self) -> None:
        self._streak = 0

    def observe(self, row: Row, mask_truncated: bool) -> None:
        all_masked = mask_truncated and row["truncated"] == 1
        self._streak = 0 if row["informative"] and not all_masked else self._streak + 1
        if self._streak == 1:
            cause = "every completion was cut off and masked" if all_masked else "no group's rewards differ"
            note(f"Step {row['step']} has no signal: {cause}.")
        elif self._streak % HINT_EVERY == HINT_AFTER:
            note(f"No signal for {self._streak} steps. {_hint(row)}")

    def state(self) -> State:
        return {"streak": self._streak}

    def restore(self, state: State) -> None:
        self._streak = state["streak"]


def _hint(row: Row) -> str:
    if row["reward"] is None:
        return "The rewards return None for every completion. Try them with `etude inspect`."
    if row["accuracy"] == 1:
        return "Every answer is right. Try harder problems, or check that the reward can fail."
    if row["truncated"] > 0.5:
        return "Most completions are cut off: raise rollout.max_tokens. Also check the reward with `etude inspect`."
    return (
        "Read samples.jsonl and check the reward with `etude inspect`. If the problems are too hard, "
        "try easier ones, a larger rollout.group, or demonstrations in warm_start.data."
    )
