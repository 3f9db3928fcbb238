"""The attempts that a report shows: distinct problems, from the latest evaluation and the latest training steps."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

from etude.images.text import MARK
from etude.runs.folder import RunFolder
from etude.runs.transcripts import prompt_text
from etude.types import Row

FAILURES_SHOWN, SUCCESSES_SHOWN = 6, 3
LEAST_WEIGHT = 0.5


@dataclass(frozen=True)
class Examples:
    title: str
    attempts: list[Row]


def examples(folder: RunFolder, has_accuracy: bool = True) -> list[Examples]:
    """The report's sections of examples. Without `has_accuracy`, the stored verdicts are ignored."""
    held_out, latest = list(folder.held_out.rows()), folder.latest_samples()
    for attempt in [] if has_accuracy else held_out + latest:
        attempt["correct"] = None
    for attempt in held_out:
        attempt["columns"] = _without_shown_images(attempt)
    return [section for section in (*_held_out(held_out), *_training(folder, latest)) if section.attempts]


def _without_shown_images(attempt: Row) -> Row:
    """The attempt's columns, but for those whose images its prompt already shows."""
    shown = set(MARK.findall(prompt_text(attempt["prompt"])))
    marks = {name: set(MARK.findall(value)) for name, value in attempt.get("columns", {}).items()}
    return {name: attempt["columns"][name] for name, own in marks.items() if not (own and own <= shown)}


def _held_out(rows: list[Row]) -> Iterable[Examples]:
    sets = defaultdict[str | None, list[Row]](list)
    for attempt in rows:
        sets[attempt.get("set")].append(attempt)
    for name, attempts in sets.items():
        where = (f" in {name}" if name else "") + f" at step {attempts[0]['step']}"
        failures, successes, unjudged = (
            _distinct(attempt for attempt in attempts if attempt["correct"] is verdict)
            for verdict in (False, True, None)
        )
        yield Examples(f"Held-out failures{where}", _across_rewards(failures))
        yield Examples(f"Held-out successes{where}", successes[:SUCCESSES_SHOWN])
        yield Examples(f"Held-out replies{where}", _across_rewards(unjudged))


def _training(folder: RunFolder, samples: list[Row]) -> Iterable[Examples]:
    latest = [sample for sample in samples if sample["reward"] is not None]
    latest.reverse()  # Of equal rewards, the newest is shown.
    best = _distinct(sorted(latest, key=lambda s: (-s["reward"], -s.get("weight", 1))))[:SUCCESSES_SHOWN]
    # Most of a group's distinct replies are ones that the model would hardly ever give, and so are not its failures.
    usual = (sample for sample in latest if sample not in best and sample.get("weight", 1) >= LEAST_WEIGHT)
    rest = sorted(usual, key=lambda sample: sample["reward"])
    failures = _across_rewards(_distinct(sample for sample in rest if sample.get("correct") is False))
    worst = failures or _distinct(rest)[:FAILURES_SHOWN]
    drawn: dict[int, list[Row]] = {sample["step"]: [] for sample in worst + best}
    for choice in folder.choices.rows():
        if choice["step"] in drawn:
            drawn[choice["step"]].append(choice)
    for title, shown in (("Failures among" if failures else "Worst of", worst), ("Best of", best)):
        yield Examples(f"{title} the latest training samples", [_with_columns(s, drawn[s["step"]]) for s in shown])


def _with_columns(sample: Row, drawn: list[Row]) -> Row:
    """The sample with its problem's columns. Choices are in the groups' order, unless each turn has a group."""
    if "turn" in sample or sample.get("group", len(drawn)) >= len(drawn):
        return sample
    choice, prompt = drawn[sample["group"]], sample["prompt"]
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    columns = {
        name: str(value) for name, value in choice["columns"].items() if name != "prompt_length" and value not in texts
    }
    return sample | {"place": choice["place"], "columns": columns}


def _distinct(attempts: Iterable[Row]) -> list[Row]:
    """The first attempt at each problem. An environment's problems may differ only in their columns."""
    found: dict[tuple[str, str], Row] = {}
    for attempt in attempts:
        found.setdefault(
            (prompt_text(attempt["prompt"]), str([attempt.get("answer"), attempt.get("columns")])), attempt
        )
    return list(found.values())


def _across_rewards(failures: list[Row]) -> list[Row]:
    """Some failures from each level of reward, lowest first, so that zeros do not crowd out partial credit."""
    by_reward = defaultdict[float, list[Row]](list)
    for failure in failures:
        by_reward[_reward(failure)].append(failure)
    levels = sorted(by_reward)
    if len(levels) > FAILURES_SHOWN:
        levels = [levels[place * (len(levels) - 1) // (FAILURES_SHOWN - 1)] for place in range(FAILURES_SHOWN)]
    in_turn = [failure for turn in zip_longest(*(by_reward[level] for level in levels)) for failure in turn if failure]
    return sorted(in_turn[:FAILURES_SHOWN], key=_reward)


def _reward(attempt: Row) -> float:
    """An attempt's reward for sorting, with an unscored one last."""
    return float("inf") if attempt["reward"] is None else float(attempt["reward"])
