"""Figures on held-out problems: each reward's mean and, where right is known, pass@1 and pass@k with intervals."""

import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice

from etude.images import Image
from etude.images.text import CUT_MARK
from etude.runs.before_after import inherited_attempts
from etude.runs.folder import RunFolder
from etude.runs.one_reply import Usual, one_reply, usual_reply
from etude.runs.progress import heartbeat
from etude.runs.thumbnails import digests_in
from etude.types import Group, Problem, Rollout, Row, rollouts_of

Z_95 = statistics.NormalDist().inv_cdf(0.975)
# This many rollouts are played at a time, so that memory does not grow with the data.
CHUNK = 1024
# A CPU is no faster with more, and would show no progress for minutes.
CPU_CHUNK = 128
# Of each set's attempts with each verdict, so many are kept for the report.
ATTEMPTS_KEPT = 100
COLUMNS_KEPT, COLUMN_CHARS = 20, 1000

Play = Callable[[Sequence[Problem], int], list[Group]]
"""Maps problems and a count to a group of that many finished, scored rollouts for each."""
SetVerdicts = Callable[[Sequence[Group]], None]
"""Sets each scored rollout's `correct`."""


def subset(problems: list[Problem], count: int | None) -> list[Problem]:
    """Up to `count` problems of each set. They are random, since files are often sorted, and alike in every run."""
    sets = [list(same) for _, same in groupby(problems, lambda problem: problem.source)]
    return [
        p for one in sets for p in (one if count is None or count >= len(one) else random.Random(0).sample(one, count))
    ]


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def interval(rates: Sequence[float], samples: int) -> list[float]:
    """Wilson's 95% interval for the mean of per-problem rates.

    Samples of one problem are alike, so they count as only as many coin flips as their spread shows.
    """
    mean, spread = statistics.fmean(rates), statistics.pvariance(rates)
    flips = len(rates) * (min(samples, mean * (1 - mean) / spread) if spread else 1)
    shrink = 1 + Z_95**2 / flips
    centre = (mean + Z_95**2 / (2 * flips)) / shrink
    half = Z_95 * math.sqrt(mean * (1 - mean) / flips + (Z_95 / (2 * flips)) ** 2) / shrink
    return [max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))]


@dataclass
class Attempts:
    """A held-out set's attempts, reduced to what its figures need."""

    groups: list[Group] = field(default_factory=list)
    """The groups, whose rollouts hold only scores and verdicts."""
    lengths: list[int] = field(default_factory=list)
    truncated: int = 0
    usual_replies: list[Usual] = field(default_factory=list)

    def add(self, group: Group, bare: Group) -> None:
        self.groups.append(bare)
        self.usual_replies += filter(None, [usual_reply(group)])
        sampled = [rollout for rollout in group.rollouts if rollout.tokens or not _has_failed(rollout)]
        self.lengths += [len(rollout.tokens) for rollout in sampled]
        self.truncated += sum(rollout.finish == "length" for rollout in sampled)

    def figures(self, samples: int) -> Row:
        rollouts, scores = rollouts_of(self.groups), defaultdict[str, list[float]](list)
        for rollout in rollouts:
            parts = {f"reward/{name}": value for name, value in rollout.details.items()}
            for name, value in ({"reward": rollout.reward} | parts).items():
                scores[name] += [value] if isinstance(value, int | float) else []
        means = {name: statistics.fmean(values) for name, values in scores.items() if values}
        failed = statistics.fmean(map(_has_failed, rollouts))
        unscored = statistics.fmean(rollout.reward is None and not _has_failed(rollout) for rollout in rollouts)
        count = len(self.lengths)
        return (
            one_reply(self.usual_replies)
            | {"problems": len(self.groups), "samples": samples}
            | self._accuracy(samples)
            | {"reward": None}
            | means
            | {name: share for name, share in (("failed", failed), ("unscored", unscored)) if share}
            | {"length": sum(self.lengths) / count if count else None}
            | {"truncated": self.truncated / count if count else None}
        )

    def _accuracy(self, samples: int) -> Row:
        """Accuracy and pass@k, over the replies that have a verdict and the failed episodes, which count as wrong."""
        if all(rollout.correct is None for group in self.groups for rollout in group.scored):
            return {"accuracy": None}
        counts = [(sum(each), len(each)) for each in map(_verdicts, self.groups) if each]
        result: Row = {"accuracy": statistics.fmean(right / total for right, total in counts)}
        for k in sorted({samples, *(1 << power for power in range(samples.bit_length()))}):
            rates = [pass_at(min(k, total), right, total) for right, total in counts]
            result |= {f"pass@{k}": statistics.fmean(rates), f"pass@{k}_interval": interval(rates, samples)}
        share = sum(total for _, total in counts) / (len(self.groups) * samples)
        return result | ({"judged": share} if share < 1 else {})


def measure(
    problems: Sequence[Problem],
    samples: int,
    play: Play,
    set_verdicts: SetVerdicts,
    chunk: int = CHUNK,
    attempts: list[Row] | None = None,
) -> Row:
    """Play the problems and return their figures, with each named set's own under `sets`.

    `attempts`, if given, gains a row for each problem, with its mean `scores`. For some problems of each set, the row
    also holds the prompt and one reply, which is a wrong one if any is.
    """
    whole, sets = Attempts(), defaultdict[str | None, Attempts](Attempts)
    size, kept = max(1, chunk // samples), Counter[tuple[str | None, bool | None]]()
    shown: dict[int, tuple[Row, Rollout]] = {}
    with heartbeat(lambda: f"evaluating: {len(whole.groups)}/{len(problems)} problems"):
        for start in range(0, len(problems), size):
            set_verdicts(groups := play(problems[start : start + size], samples))
            for group in groups:
                bare = replace(group, rollouts=list(map(_scores_only, group.rollouts)))
                whole.add(group, bare)
                sets[group.problem.source].add(group, bare)
                place = min(range(samples), key=lambda place: bool(group.rollouts[place].correct))
                kept[kind := (group.problem.source, group.rollouts[place].correct)] += 1
                if attempts is not None and kept[kind] <= ATTEMPTS_KEPT:
                    shown[len(whole.groups) - 1] = (
                        attempt_row(group.problem, group.rollouts[place]),
                        bare.rollouts[place],
                    )
    set_verdicts(whole.groups)  # Later scores may have shown that earlier ones were no verdicts.
    if attempts is not None:
        replies = {number: row | {"correct": rollout.correct} for number, (row, rollout) in shown.items()}
        attempts += [
            {"problem": number, "scores": _mean_scores(group)} | replies.get(number, {})
            for number, group in enumerate(whole.groups)
        ]
    named = {name: of_set.figures(samples) for name, of_set in sets.items() if name}
    return whole.figures(samples) | ({"sets": named} if named else {})


def _verdicts(group: Group) -> list[bool]:
    return [bool(r.correct) for r in group.rollouts if r.correct is not None or _has_failed(r)]


def _mean_scores(group: Group) -> Row:
    verdicts, rewards = _verdicts(group), [r.reward for r in group.rollouts if r.reward is not None]
    return {"accuracy": _mean(verdicts), "reward": _mean(rewards)}


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _has_failed(rollout: Rollout) -> bool:
    return rollout.reward is None and "failure" in rollout.details


def _scores_only(rollout: Rollout) -> Rollout:
    details = {k: v for k, v in rollout.details.items() if isinstance(v, int | float) or k == "failure"}
    return Rollout([], 0, reward=rollout.reward, correct=rollout.correct, details=details, success=rollout.success)


def attempt_row(problem: Problem, rollout: Rollout) -> Row:
    columns = ((str(name), value) for name, value in problem.row.items() if value is not problem.prompt)
    row = {
        "set": problem.source,
        "place": problem.place,
        "prompt": rollout.opening or problem.prompt,
        "answer": problem.answer,
        "columns": {name: CUT_MARK.sub("", str(value)[:COLUMN_CHARS]) for name, value in islice(columns, COLUMNS_KEPT)},
        "completion": rollout.text,
        "reward": rollout.reward,
        "correct": rollout.correct,
        "finish": rollout.finish,
        "messages": rollout.messages,
        "failure": rollout.details.get("failure"),
    }
    # The row holds its images, since the episode that made them is gone before their thumbnails are written.
    images = list(filter(None, map(Image.find, digests_in([row]))))
    return row | ({"images": images} if images else {})


def store_evaluation(folder: RunFolder, step: int, attempts: Sequence[Row], start_from: str | None) -> None:
    """Write what `measure` gave as `attempts` to the run's folder. `start_from` is the run that it branched from."""
    scores = {name: [attempt["scores"][name] for attempt in attempts] for name in ("accuracy", "reward")}
    folder.scores.append([{"step": step} | {name: each for name, each in scores.items() if set(each) != {None}}])
    replies = [
        {"step": step} | {name: value for name, value in attempt.items() if name != "scores"}
        for attempt in attempts
        if "completion" in attempt
    ]
    folder.write_held_out(replies)
    if not any("eval_accuracy" in row for row in folder.metrics.rows()):
        folder.write_held_out([*replies, *inherited_attempts(start_from, replies)], folder.first_held_out)
