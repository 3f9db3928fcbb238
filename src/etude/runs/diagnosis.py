"""What is going wrong in a run, in plain words, with the setting to try."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from etude.runs.accuracy import judged_by, standing
from etude.runs.events import IMITATED
from etude.runs.signal import HINT_AFTER, MOST_CUT_OFF, NEW_RUN, READ_EPISODES, flat_payment
from etude.types import Row

# Steps that a finding rests on.
WINDOW = 10
MOST = 0.8
# Entropy has collapsed once it is this share of what it was, while answers are still often wrong.
COLLAPSED = 0.2
SOLVED = 0.9
# Near 100% an interval is so narrow that one more wrong answer would count as a fall.
LEAST_FALL = 0.03
TOO_FEW_TOKENS = "A right reply may not be within reach in so few tokens."
WATCHED = ("all_wrong", "all_right", "truncated", "entropy", "accuracy", "reward")


class Finding(NamedTuple):
    seen: str
    """What the metrics show."""
    remedy: str
    """The first thing to try."""
    others: str = ""
    """What else might help."""

    @property
    def text(self) -> str:
        return " ".join(filter(None, self))


def recent_mean(rows: Sequence[Row], name: str) -> float | None:
    """A metric's mean over the latest steps that a finding rests on."""
    values = [row[name] for row in rows[-WINDOW:] if row.get(name) is not None]
    return statistics.fmean(values) if values else None


class Diagnosis:
    """Finds what is going wrong in a run, from the rows of metrics.jsonl in order."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._recent: deque[Row] = deque(maxlen=WINDOW)
        self._first: Row = {}
        self._best: Row | None = None
        self._held_out: float | None = None
        self._falls: dict[str, Finding] = {}
        self._reported: set[str] = set()
        for row in standing(list(rows)):
            self.news(row)
        self._reported.clear()

    def news(self, row: Row) -> list[str]:
        """The findings that have not been given yet."""
        if self._recent and row.get("graded") != self._recent[-1].get("graded"):
            self._recent = deque(standing([*self._recent, row])[:-1], WINDOW)
            self._best, self._falls, self._held_out = None, {}, None
        if row["step"] and IMITATED not in row:
            self._recent.append(row)
        if len(self._recent) == WINDOW and not self._first:
            self._first = {name: self._mean(name) for name in WATCHED}
        if row.get("eval_accuracy") is not None:
            self._compare(row)
        fresh = {kind: finding for kind, finding in self.findings().items() if kind not in self._reported}
        self._reported |= fresh.keys()
        return [f"{' '.join(finding.text for finding in fresh.values())} {NEW_RUN}"] if fresh else []

    def findings(self) -> dict[str, Finding]:
        """The findings that hold now, by kind."""
        found = self._unsolved() | self._troubles()
        # With a teacher, the model learns whatever the rewards are, so these findings do not apply.
        untrue = ("unsolved", "flat", "wrong", "right", "entropy") if self._mean("teacher_kl") is not None else ()
        found = {kind: finding for kind, finding in found.items() if kind not in untrue}
        # Replies that are cut off are seldom right, so these follow from that, and need no remedy of their own.
        for kind in ("wrong", "unsolved") if "cut" in found else ():
            if effect := found.pop(kind, None):
                seen = f"{found['cut'].seen} In those steps,{effect.seen.partition(',')[2]}"
                found["cut"] = found["cut"]._replace(seen=seen + f" {TOO_FEW_TOKENS}" * (kind == "wrong"))
        return found

    def _unsolved(self) -> dict[str, Finding]:
        """A finding if rewards differ, so that the model is being taught, but not by right answers."""
        rows = self._recent
        if len(rows) < HINT_AFTER or not self._mean("informative") or "turns" in rows[-1]:
            return {}
        span, means = f"In steps {rows[0]['step']} to {rows[-1]['step']}", self._means()
        if means["accuracy"] != 0:
            return {}
        if "replies" in means:
            seen = f"{span}, no episode succeeded, so the model learns from part rewards."
            return {"unsolved": Finding(seen, READ_EPISODES)}
        seen = (
            f"{span}, no answer was right{judged_by(means)}, so the model learns only what else the rewards pay for, "
            "such as length or format."
        )
        remedy, others = "Check the reward with `etude inspect`.", "Or try demonstrations in warm_start.data."
        return {"unsolved": Finding(seen, remedy, others)}

    def _troubles(self) -> dict[str, Finding]:
        found = dict(self._falls)
        if self._mean("curriculum/chosen") and not self._mean("curriculum/gave_up"):
            found["chosen"] = Finding(
                "Many problems are nearly always or never solved, so the curriculum now chooses those in between.",
                "Their reward is no measure of progress: judge by held-out problems (data.eval).",
                "curriculum=uniform would draw evenly.",
            )
        if len(self._recent) < WINDOW:
            return found
        # A figure that was not measured is NaN, which passes no comparison.
        last, now = (
            self._recent[-1],
            {name: math.nan if (mean := self._mean(name)) is None else mean for name in WATCHED},
        )
        span = f"In steps {last['step'] - WINDOW + 1} to {last['step']}"
        chooses = "curriculum/breadth" in last or "curriculum/chosen" in last
        choose = "more curriculum.candidates" if chooses else "curriculum=curator"
        if now["truncated"] > MOST_CUT_OFF:
            seen = f"{span}, {now['truncated']:.0%} of completions were cut off."
            found["cut"] = Finding(seen, "Before anything else, raise rollout.max_tokens.")
        if self._mean("informative") == 0 and (paid := flat_payment(self._means())):
            found["flat"] = Finding(f"{span}, no group's rewards differed.", paid)
        elif now["all_wrong"] > MOST:
            seen = f"{span}, {now['all_wrong']:.0%} of groups were all wrong, and those teach nothing."
            # No curriculum can find problems within reach if the model solves none.
            found["wrong"] = (
                Finding(seen, f"Try {choose} to find problems within reach.", "Or try a larger rollout.group.")
                if now["accuracy"]
                else Finding(seen, "Try demonstrations in warm_start.data, to bring the problems within reach.")
            )
        if now["all_right"] > MOST:
            found["right"] = Finding(
                f"{span}, {now['all_right']:.0%} of groups were all right{judged_by(last)}, and those teach nothing.",
                "Try more or harder problems in data.train.",
                f"Or try {choose} to find the hard ones, or fewer steps.",
            )
        explores = any("safeguard/rarity" in row for row in self._recent)
        # A curriculum keeps the batches' accuracy middling, however good the model is.
        solved = now["accuracy"] >= SOLVED or (self._held_out or 0) >= SOLVED
        right = "" if math.isnan(now["accuracy"]) else f", with {now['accuracy']:.0%} of answers right"
        searches = "found" in last  # Distinct replies explore whatever the entropy is.
        if now["entropy"] < COLLAPSED * (self._first["entropy"] or 0) and not (solved or searches):
            found["entropy"] = Finding(
                f"{span}, entropy had collapsed from {self._first['entropy']:.2g} to {now['entropy']:.2g}"
                f"{right}: the model has nearly stopped exploring.",
                f"Try {'a larger rollout.group' if explores else 'safeguards.explore=true'}.",
                f"Or try {'' if self._mean('moved') else 'a lower optim.lr, or '}objective.kl=0.01.",
            )
        return found

    def _compare(self, row: Row) -> None:
        """Note a fall in held-out accuracy. It counts once the best so far is above this evaluation's interval."""
        reward, best = self._mean("reward"), self._best
        self._held_out, self._falls = row["eval_accuracy"], {}
        if best is None or row["eval_accuracy"] >= best["accuracy"]:
            self._best = {"step": row["step"], "accuracy": row["eval_accuracy"], "reward": reward}
            return
        before = self._first.get("reward") if best["reward"] is None else best["reward"]
        fell = max(row["eval_pass@1_interval"][1], row["eval_accuracy"] + LEAST_FALL) < best["accuracy"]
        if fell and reward is not None and before is not None and reward > before:
            self._falls["gamed"] = Finding(
                f"From step {best['step']} to {row['step']}, reward rose from {before:.3g} to {reward:.3g} while "
                f"held-out accuracy fell from {best['accuracy']:.1%} to {row['eval_accuracy']:.1%}{judged_by(row)}. "
                "The model may be gaming the reward or learning the problems by heart.",
                "Read the best samples in report.html, and mend the reward if it pays for wrong ones.",
                "Or try objective.kl=0.01, or more problems in data.train.",
            )
        elif fell and row["eval_accuracy"] < best["accuracy"] / 2:
            self._falls["halved"] = Finding(
                f"Held-out accuracy fell from {best['accuracy']:.1%} at step {best['step']} to "
                f"{row['eval_accuracy']:.1%} at step {row['step']}{judged_by(row)}.",
                "Read the latest samples in report.html, and check that the reward still pays for right answers.",
            )

    def _means(self) -> Row:
        """The latest row, with the window's mean accuracy and rewards."""
        last = self._recent[-1]
        return last | {
            name: self._mean(name) for name in ("accuracy", *last) if name.startswith(("reward", "accuracy"))
        }

    def _mean(self, name: str) -> float | None:
        return recent_mean(list(self._recent), name)
