"""What a training run comes to: whether it learned, where it is going, why, and what to try.

The top of the report and the terminal's last lines are both this.
"""

import math
from dataclasses import dataclass, field, replace

from etude.config import Settings
from etude.runs.accuracy import evaluations, standing
from etude.runs.best import best_figure, better_than_last
from etude.runs.causes import BLOCKING, FALLS, Cause, found_cause, likely_cause, more_steps
from etude.runs.diagnosis import Diagnosis, Finding
from etude.runs.events import IMITATED
from etude.runs.folder import RunFolder
from etude.runs.one_reply import CHECK_REWARD, one_reply_finding
from etude.runs.signal import NEW_RUN
from etude.runs.trend import LEAST_STUCK_STEPS, Change, Curve, Direction, direction_of, held_out_curve, training_curve
from etude.types import Row

# Held-out problems are too few to call a task solved if its accuracy's interval reaches below this.
SURELY_SOLVED = 0.8
HEADLINES = {
    Direction.WORSE: "The model has got worse.",
    Direction.IMPROVING: "The run is still improving.",
    Direction.LEVEL: "The run has levelled off.",
    Direction.FLAT: "The run has levelled off, with no clear gain.",
    Direction.SHORT: "The run is too short to tell whether it learns.",
    Direction.UNCLEAR: "The figures are too noisy to tell whether the model has improved.",
}
AFTER_A_GAIN = {
    Direction.SHORT: "The model has improved, and the run is too short to tell whether it has levelled off.",
    Direction.UNCLEAR: "The model has improved, and may still be improving.",
}
STALLED = (Direction.WORSE, Direction.LEVEL, Direction.FLAT)
NAMES = {"teacher_kl": "KL divergence from the teacher"}
HOLD_OUT = "Give held-out problems in data.eval."


@dataclass(frozen=True)
class Conclusion:
    direction: Direction | None
    """Where the run is going, if its figures can tell."""
    headline: str
    figures: str = ""
    """The figures that the headline rests on."""
    tone: str = "plain"
    """'good', 'bad' or 'plain', for the page's colour."""
    details: list[str] = field(default_factory=list)
    """The cause, what to try, and anything else that bears on which model to use."""
    notes: dict[str, str] = field(default_factory=dict)
    """The diagnosis's other findings, by kind."""

    def lines(self) -> list[str]:
        """What the terminal shows. How the curriculum draws is no fault, and was said when it began."""
        notes = [text for kind, text in self.notes.items() if kind != "chosen"]
        return [f"{self.headline} {self.figures}".rstrip(), *notes, *self.details]


def conclude(folder: RunFolder) -> Conclusion:
    rows, settings = standing(folder.read_metrics()), folder.manifest()["settings"]
    findings, one_reply = Diagnosis(rows).findings(), one_reply_finding(rows)
    held_out = held_out_curve(rows, folder.read_scores())
    conclusion, cause = _verdict(held_out, findings, rows, settings)
    if cause and not cause.needs_new_run and (folder.status()["state"] != "finished" or rows[-1].get("stopped")):
        cause = None  # More steps are no advice to a run that has not done its own.
    if one_reply:
        if conclusion.tone != "bad":
            conclusion = replace(conclusion, headline="The figures do not show that the model has learned the task.")
        # Its remedy gives way only to one for what keeps the run from learning at all.
        cause = cause if cause and cause.kind in BLOCKING else None
        one_reply = one_reply.removesuffix(f" {CHECK_REWARD}") if cause else one_reply
    is_worse = conclusion.direction is Direction.WORSE
    told = {cause and cause.kind, *(("cut", "wrong", "unsolved", "halved") if is_worse else ())}
    notes = {kind: f"Also noticed: {_lowered(found.text)}" for kind, found in findings.items() if kind not in told}
    new_run = " To try other settings, give the run a new `out` folder." if is_worse else f" {NEW_RUN}"
    details = [cause.seen, cause.remedy + new_run * cause.needs_new_run] if cause else []
    if (faults := [kind for kind in notes if kind != "chosen"]) and not (cause and cause.needs_new_run):
        notes[faults[-1]] += new_run
    details = list(filter(None, [*details, _better_model(folder, rows, held_out), one_reply]))
    return replace(conclusion, details=details, notes=notes, tone="bad" if one_reply else conclusion.tone)


def _verdict(
    held_out: Curve | None, findings: dict[str, Finding], rows: list[Row], settings: Settings
) -> tuple[Conclusion, Cause | None]:
    """The headline with its figures, and the cause, worded to follow that headline."""
    if not (rows and rows[-1]["step"]):
        return Conclusion(None, "The model has not been trained yet.", _latest(held_out)), None
    cause, batches = found_cause(findings, rows, settings), _batches(rows, settings)
    if (curve := held_out if held_out and _is_comparable(held_out, rows) else batches) is None:
        return _unmeasured(held_out, rows, settings), cause
    whole = curve.change(curve.points[0])
    # With too few evaluations, only the training batches can show the latest steps.
    late_curve = batches if batches and whole.is_gain and not curve.lately() else curve
    direction = direction_of(curve, late_curve.lately(), is_stuck=bool(cause and cause.kind in BLOCKING))
    if findings.keys() & set(FALLS) and curve.is_held_out and direction is not Direction.SOLVED:
        direction = Direction.WORSE
    figures = _figures(direction, curve, late_curve)
    if settings.get("warm_start.data") and whole.start.step == 0:
        figures += " Step 0 is after the warm start."
    if curve.since and any(IMITATED in row for row in rows):
        figures += f" What imitation gained, up to step {curve.since}, is not in these figures."
    if direction is Direction.SOLVED:
        headline, cause = _solved(curve, findings)
        return Conclusion(direction, headline, figures, tone="good"), cause
    if direction is Direction.WORSE and cause and cause.kind not in ("gamed", "flat"):
        cause = None  # A damaged model's replies are wrong, or cut off, whatever damaged it.
    if direction in STALLED:
        cause = cause or likely_cause(direction, curve, rows, settings)
        cause = cause._replace(seen=f"The likely cause: {_lowered(cause.seen)}")
        return Conclusion(direction, HEADLINES[direction], figures, tone="bad"), cause
    if cause and (cause.kind in BLOCKING or direction is not Direction.IMPROVING):
        cause = cause._replace(seen=f"What holds it back: {_lowered(cause.seen)}")
    elif direction is Direction.UNCLEAR and whole.is_nil:
        cause = Cause("noise", "", "Give more held-out problems in data.eval." if curve.is_held_out else HOLD_OUT)
    else:
        cause = Cause("steps", "", more_steps(rows, settings), needs_new_run=False)
    headline = (AFTER_A_GAIN.get(direction) if whole.is_gain else None) or HEADLINES[direction]
    return Conclusion(direction, headline, figures, tone="good" if whole.is_gain else "plain"), cause


def _batches(rows: list[Row], settings: Settings) -> Curve | None:
    """The training batches' main figure, unless a curriculum chose their problems, which hides any progress."""
    if IMITATED in rows[-1]:
        return training_curve(rows, "loss")
    if _chooses(rows, settings):
        return None
    if any(row["accuracy"] for row in evaluations(rows, "")):
        return training_curve(rows, "accuracy")
    return training_curve(rows, "teacher_kl" if "teacher_kl" in rows[-1] else "reward")


def _chooses(rows: list[Row], settings: Settings) -> bool:
    sampled = (row for row in rows if row["step"] and IMITATED not in row)
    return settings["curriculum.use"] != "uniform" and any(row.get("curriculum/chosen", 1) for row in sampled)


def _is_comparable(held_out: Curve, rows: list[Row]) -> bool:
    """Whether the curve has a change whose noise is known, or else shows by itself that the task is solved."""
    first, last = held_out.points[0], held_out.points[-1]
    if first is last:
        return bool(last.step) and held_out.is_solved
    is_unpaid = "teacher_kl" in rows[-1] and held_out.figure == "reward" and not any(p.value for p in held_out.points)
    return math.isfinite(held_out.change(first).margin) and not is_unpaid


def _unmeasured(held_out: Curve | None, rows: list[Row], settings: Settings) -> Conclusion:
    if rows[-1]["step"] < LEAST_STUCK_STEPS:
        return Conclusion(Direction.SHORT, HEADLINES[Direction.SHORT], _latest(held_out))
    why = "The curriculum chose the training problems, so their figures measure no progress." * _chooses(rows, settings)
    figures = f"{_latest(held_out)} {why}" if held_out else f"{why} {HOLD_OUT}"
    return Conclusion(None, "The run's figures cannot tell whether the model has improved.", figures.strip())


def _latest(curve: Curve | None) -> str:
    return f"{_name(curve)} was {curve.text(curve.points[-1])}." if curve else ""


def _solved(curve: Curve, findings: dict[str, Finding]) -> tuple[str, Cause | None]:
    first, last = curve.points[0], curve.points[-1]
    headline = f"The {'held-out' if curve.is_held_out else 'training'} problems are solved"
    if curve.is_held_out and first is not last and replace(curve, points=[first]).is_solved:
        headline += f", and already were {first.when}"
    if curve.is_held_out and curve.figure == "accuracy" and last.low < SURELY_SOLVED:
        headline += f", but they are so few that they vouch for only {last.low:.0%}"
    if right := findings.get("right"):
        return f"{headline}.", Cause("right", "", f"{right.seen} To go further, try harder problems in data.train.")
    return f"{headline}.", None if curve.is_held_out else Cause("noise", "", HOLD_OUT)


def _figures(direction: Direction, curve: Curve, late_curve: Curve) -> str:
    first, last = curve.points[0], curve.points[-1]
    if first is last:
        return _latest(curve)
    change = curve.from_best() if direction is Direction.WORSE else curve.change(first)
    text = f"{_name(curve)} went from {curve.text(change.start)} to {curve.text(last)} ({_size(curve, change)})."
    if direction is Direction.WORSE and change.start is not first:
        text += f" It was {curve.text(first)}."
    if (lately := late_curve.lately()) and direction in (Direction.IMPROVING, Direction.LEVEL, Direction.UNCLEAR):
        subject = "it" if late_curve is curve else _lowered(_name(late_curve))
        text += f" Since step {lately.start.step}, {subject} has changed by {_size(late_curve, lately)}."
    return text


def _size(curve: Curve, change: Change) -> str:
    """A change with its margin, as in '+4.0 ± 2.5 points'."""
    moved = change.end.value - change.start.value
    if math.isinf(change.margin):
        return f"{100 * moved:+.1f} points" if curve.figure == "accuracy" else f"{moved:+.2g}"
    if curve.figure == "accuracy":
        return f"{100 * moved:+.1f} ± {100 * change.margin:.1f} points"
    return f"{moved:+.2g}" + f" ± {change.margin:.2g}" * (curve.figure != "loss" or not curve.is_held_out)


def _name(curve: Curve) -> str:
    return f"{'Held-out' if curve.is_held_out else 'Training'} {NAMES.get(curve.figure, curve.figure)}"


def _better_model(folder: RunFolder, rows: list[Row], curve: Curve | None) -> str | None:
    best = folder.best_record()
    if not (text := better_than_last(best, rows, folder.best)) or curve is None:
        return text
    is_same_figure = best_figure(best, rows)[0] == curve.figure
    changes = [curve.change(point) for point in curve.points if point.step == best["step"] and is_same_figure]
    return text + " Its lead is within noise." * any(-change.gain <= change.margin < math.inf for change in changes)


def _lowered(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
