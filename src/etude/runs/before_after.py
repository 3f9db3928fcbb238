"""The same held-out problems at a run's first evaluation and at its latest, side by side."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

from etude.errors import EtudeError
from etude.runs.accuracy import evaluations
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored
from etude.runs.transcripts import prompt_text
from etude.types import Row

SHOWN = 8
# The kinds of change, in the order in which they are shown.
KINDS = ("better", "worse", "still wrong", "changed", "same")

Pair = tuple[Row, Row]
"""A problem's first attempt and its latest."""


@dataclass(frozen=True)
class BeforeAfter:
    summary: str
    headings: list[str]
    problems: Sequence[Sequence[Row | None]]
    """Each problem's attempts, one for each heading. That of the run that this one branched from may be missing."""


def inherited_attempts(start_from: str | None, attempts: Sequence[Row]) -> list[Row]:
    """For a branch, the earliest attempts at its held-out problems that the run which it began from has kept."""
    with suppress(EtudeError):  # A branch that has begun no longer needs the other run.
        if start_from:
            parent, own = Stored.at(start_from).folder, set(map(_problem, attempts))
            shared = [attempt for attempt in parent.first_held_out.rows() if _problem(attempt) in own]
            earliest = [attempt for attempt in shared if "run" in attempt] or shared
            return [{"run": parent.path.name} | attempt for attempt in earliest]
    return []


def before_after(folder: RunFolder, rows: list[Row]) -> BeforeAfter | None:
    """The section, if the run has kept attempts from two evaluations. `rows` are its metrics that stand."""
    first, latest = list(folder.first_held_out.rows()), _by_problem(folder.held_out.rows())
    own = _by_problem(attempt for attempt in first if "run" not in attempt)
    pairs = [(attempt, latest[problem]) for problem, attempt in own.items() if problem in latest]
    if not pairs or (start := pairs[0][0]["step"]) >= (end := pairs[0][1]["step"]):
        return None
    is_judged = {row["step"] for row in evaluations(rows)} >= {start, end}
    for attempt in [] if is_judged else (*first, *latest.values()):
        attempt["correct"] = None
    scores = folder.read_scores()
    summary = _summary(scores.get(start, {}), scores.get(end, {}), "accuracy" if is_judged else "reward")
    headings, shown = [f"Before (step {start})", f"After (step {end})"], _varied(pairs)
    if not (inherited := [attempt for attempt in first if "run" in attempt]):
        return BeforeAfter(summary, headings, shown)
    heading, earlier = f"Earlier run, {inherited[0]['run']} (step {inherited[0]['step']})", _by_problem(inherited)
    return BeforeAfter(summary, [heading, *headings], [(earlier.get(_problem(new)), old, new) for old, new in shown])


def _varied(pairs: list[Pair]) -> list[Pair]:
    """A few pairs, taken in turn from each kind of change in each set, and put in the order of `KINDS`."""
    alike = defaultdict[tuple[int, str], list[Pair]](list)
    for pair in pairs:
        alike[_rank(pair), pair[0].get("set") or ""].append(pair)
    in_turn = [pair for turn in zip_longest(*(alike[key] for key in sorted(alike))) for pair in turn if pair]
    return sorted(in_turn[:SHOWN], key=_rank)


def _rank(pair: Pair) -> int:
    return KINDS.index(_kind(*pair))


def _problem(attempt: Row) -> tuple[object, ...]:
    """What a problem is known by. Its place is left out, since that changes with the working folder."""
    return attempt.get("problem"), attempt.get("set"), prompt_text(attempt["prompt"]), attempt.get("answer")


def _by_problem(attempts: Iterable[Row]) -> dict[tuple[object, ...], Row]:
    return {_problem(attempt): attempt for attempt in attempts}


def _kind(before: Row, after: Row) -> str:
    key = "reward" if None in (before["correct"], after["correct"]) else "correct"
    if None not in (before[key], after[key]) and before[key] != after[key]:
        return "better" if after[key] > before[key] else "worse"
    if after["correct"] is False:
        return "still wrong"
    return "same" if before["completion"] == after["completion"] else "changed"


def _summary(before: Row, after: Row, figure: str) -> str:
    """How many of all the held-out problems changed, since those that are shown are chosen for their variety."""
    scores = zip(before.get(figure, ()), after.get(figure, ()), strict=False)
    if not (pairs := [(old, new) for old, new in scores if old is not None and new is not None]):
        return ""
    better, worse = sum(new > old for old, new in pairs), sum(new < old for old, new in pairs)
    if figure == "accuracy" and all(set(pair) <= {0, 1} for pair in pairs):
        counts = f"{better:,} went from wrong to right, and {worse:,} from right to wrong"
    else:
        counts = f"{figure} rose on {better:,} and fell on {worse:,}"
    return f"Of {len(pairs):,} held-out problems, {counts}. These few are chosen for variety."
