"""Why a run does not learn more, going by its own metrics, and the one thing to try."""

from collections.abc import Mapping
from typing import NamedTuple

from etude.config import Settings
from etude.runs.accuracy import evaluations
from etude.runs.diagnosis import WINDOW, Finding, recent_mean
from etude.runs.events import IMITATED, WENT_BACK
from etude.runs.roles import by_role
from etude.runs.signal import MOST_CUT_OFF
from etude.runs.trend import LEAST_STEPS, Curve, Direction
from etude.types import Row

# The kinds of finding that keep a run from learning, those of a fall, and all that explain a result. Earlier ones lead.
BLOCKING = ("cut", "flat", "wrong", "unsolved")
FALLS = ("gamed", "halved")
EXPLAINING = ("gamed", "right", *BLOCKING, "entropy")
# The factor by which to raise a limit on tokens that cuts replies off.
LONGER = 4
# A smaller share of replies cut off is not worth a new run.
LEAST_CUT_OFF = 0.1
# Training problems are known by heart if their accuracy is this far above the held-out interval.
BY_HEART = 0.1
# Imitated rows are known by heart if their loss is under this share of the held-out loss.
BY_HEART_LOSS = 0.75
# Too few groups teach if the share whose rewards differ is under this.
FEW_TEACH = 0.25
# A schedule has run out when the rate is under this share of its highest.
RATE_SPENT = 0.2


class Cause(NamedTuple):
    kind: str
    seen: str
    """What the metrics show, as a sentence."""
    remedy: str
    """The one thing to try, as a sentence."""
    needs_new_run: bool = True
    """Whether the remedy changes what a resumed run must keep."""


def found_cause(findings: Mapping[str, Finding], rows: list[Row], settings: Settings) -> Cause | None:
    """The most important of the diagnosis's findings, with a single remedy."""
    if (kind := next((kind for kind in EXPLAINING if kind in findings), None)) is None:
        return None
    seen, remedy = findings[kind].seen, findings[kind].remedy
    if kind == "cut":
        shares = ", ".join(f"{share:.0%} for {role}" for role, share in by_role(rows, "truncated").items())
        seen += f" By role, the share cut off was {shares}." * bool(shares)
        remedy = _longer_replies(settings, "rollout.max_tokens")
    return Cause(kind, seen, remedy)


def likely_cause(direction: Direction, curve: Curve, rows: list[Row], settings: Settings) -> Cause:
    """Why a run has levelled off or got worse, where the diagnosis found nothing."""
    if any(IMITATED in row for row in rows[-WINDOW:]):
        return _cut_off(curve, rows, settings) or _while_imitating(direction, curve, rows, settings)
    if direction is Direction.WORSE:
        return _rate(direction, rows, settings) or _by_heart(curve, rows) or _unexplained_fall(curve, rows, settings)
    return (
        _cut_off(curve, rows, settings)
        or _by_heart(curve, rows)
        or _rate(direction, rows, settings)
        or _without_fault(rows, settings)
    )


def more_steps(rows: list[Row], settings: Settings) -> str:
    key = "token_limit" if rows[-1]["step"] < settings["steps"] and settings.get("token_limit") else "steps"
    return f"Try {key}={max(2 * settings[key], 2 * LEAST_STEPS)}, with which the same command goes on from here."


def _longer_replies(settings: Settings, key: str) -> str:
    return f"Try {key}={LONGER * settings[key]}, in place of {settings[key]}."


def _cut_off(curve: Curve, rows: list[Row], settings: Settings) -> Cause | None:
    """Held-out replies that are cut off, if they could be most of the wrong ones."""
    if not curve.is_held_out or curve.figure == "loss":
        return None
    last = evaluations(rows, name=curve.figure)[-1]
    least = max(LEAST_CUT_OFF, (1 - last["eval_accuracy"]) / 2) if curve.figure == "accuracy" else MOST_CUT_OFF
    if (share := last.get("eval_truncated") or 0) < least:
        return None
    key = "eval.max_tokens" if settings.get("eval.max_tokens") else "rollout.max_tokens"
    what = "episodes had a move" if "turns" in rows[-1] else "replies were"
    seen = f"At step {last['step']}, {share:.0%} of held-out {what} cut off."
    return Cause("cut", seen, _longer_replies(settings, key))


def _while_imitating(direction: Direction, curve: Curve, rows: list[Row], settings: Settings) -> Cause:
    if settings.get("reward.use") != ["none"]:
        seen = "The run has spent its steps imitating the rows' replies, and has yet to learn from its own."
        return Cause("imitates", seen, more_steps(rows, settings), needs_new_run=False)
    loss = recent_mean(rows, "loss")
    if curve.is_held_out and loss is not None and loss < BY_HEART_LOSS * curve.points[-1].low:
        seen = f"The loss on the training rows is only {loss:.3g}, so the model is learning those by heart."
        lowest = curve.from_best().start.step if direction is Direction.WORSE else 0
        remedy = (
            f"Try steps={lowest}, where the held-out loss was lowest." if lowest else "Try more rows in data.train."
        )
        return Cause("imitates", seen, remedy)
    if direction is not Direction.LEVEL:
        return Cause("imitates", "The rate of imitation may not suit these rows.", "Try another imitation.lr.")
    seen = "The model has taken what it can from these rows' replies."
    return Cause("imitates", seen, "Try a reward in reward.use, so that it also learns from its own.")


def _by_heart(curve: Curve, rows: list[Row]) -> Cause | None:
    # A team trains on the best of several candidates, so its training accuracy is always the higher.
    if not (curve.is_held_out and curve.figure == "accuracy") or "turns" in rows[-1]:
        return None
    if (trained := recent_mean(rows, "accuracy") or 0) < curve.points[-1].high + BY_HEART:
        return None
    seen = f"The model gets {trained:.0%} of the latest training problems right, and that does not carry over."
    return Cause("heart", seen, "Try more problems in data.train, of the same kind as the held-out ones.")


def _rate(direction: Direction, rows: list[Row], settings: Settings) -> Cause | None:
    rate, undone = settings.get("optim.lr"), sum(WENT_BACK in row for row in rows)
    if rate != "auto" and (undone or direction is not Direction.LEVEL):
        fault = "high" if undone or direction is Direction.WORSE else "low"
        seen = f"The learning rate is fixed at {rate:.2g}, which may be too {fault}."
        return Cause("rate", seen, "Try optim.lr=auto.")
    if settings.get("optim.schedule", "constant") != "constant":
        rates = [row["lr"] for row in rows if row.get("lr") and IMITATED not in row]
        if rates and rates[-1] < RATE_SPENT * max(rates) and direction is Direction.LEVEL:
            seen = f"The schedule has lowered the learning rate from {max(rates):.2g} to {rates[-1]:.2g}."
            return Cause("rate", seen, "Try optim.schedule=constant.")
    return None


def _unexplained_fall(curve: Curve, rows: list[Row], settings: Settings) -> Cause:
    seen = "The reward may pay for something other than right replies, since the metrics show no other fault."
    remedy = "Read the latest samples in report.html, and check what the reward pays for."
    return _cut_off(curve, rows, settings) or Cause("none", seen, remedy)


def _without_fault(rows: list[Row], settings: Settings) -> Cause:
    if (distance := recent_mean(rows, "teacher_kl")) is not None:
        seen = f"The model is {distance:.2g} nats a token from its teacher, and learns only what that one knows."
        return Cause("teacher", seen, "Try a stronger teacher.")
    teach, span = recent_mean(rows, "informative"), f"In the last {WINDOW} steps"
    if teach is not None and teach < FEW_TEACH:
        seen = f"{span}, only {teach:.0%} of groups had rewards that differ, and the others teach nothing."
        return Cause("few", seen, f"Try rollout.group={2 * settings['rollout.group']}, so that more groups differ.")
    shown = "" if teach is None else f" {span}, {teach:.0%} of groups had rewards that differ."
    seen = f"The updates may be too noisy, or the model too small, since the metrics show no fault.{shown}"
    return Cause("none", seen, f"Try rollout.problems={2 * settings['rollout.problems']}, for steadier updates.")
