"""What is said when steps teach nothing, and when that stops the run."""

from collections.abc import Sequence

from etude.errors import EtudeError
from etude.images import readable
from etude.runs.metrics import batch_metrics
from etude.types import Group, Row, State
from etude.utils.console import note

# Steps in a row without signal before the hint, and between repeats of it.
HINT_AFTER = 5
HINT_EVERY = 50
FEW_FINISHED = 0.25
MOST_CUT_OFF = 0.5
READ_EPISODES = (
    "Read the episodes in report.html, and check what is paid and what counts as `success`. If the task is too hard, "
    "try worked examples in the prompt, or a larger rollout.group."
)
# Most settings cannot change when a run resumes.
NEW_RUN = "To try other settings, give the run a new `out` folder; start_from=RUN keeps its weights."


class SignalWatch:
    def __init__(self, dead_after: int) -> None:
        self._dead_after = dead_after
        self._streak = self._unsolved = 0
        """The steps in a row without signal, and the problems in those of them that were not all solved."""

    def check(self, groups: Sequence[Group]) -> None:
        """Raise if the run is dead, and the coming batch has no signal either."""
        if not (self._dead_after and self._unsolved >= self._dead_after and self._streak >= HINT_AFTER):
            return
        scored = [group for group in groups if group.scored and not any(r.correct for r in group.scored)]
        if scored and not (row := batch_metrics(groups))["informative"]:
            raise EtudeError(
                f"The run has stopped, since none of the last {self._unsolved} problems gave it anything to learn: "
                f"each one's replies all got the same reward.\n{_example(scored[0])}\n{_hint(row, False)} {NEW_RUN} "
                "safeguards.dead_after=0 goes on regardless."
            )

    def observe(self, groups: Sequence[Group], row: Row, mask_truncated: bool) -> None:
        all_masked = mask_truncated and row["truncated"] == 1
        self._streak = 0 if row["informative"] and not all_masked else self._streak + 1
        # Where nothing says what is right, equal rewards may be the best ones, unless they were so from the start.
        is_wrong = self._streak == row["step"] if row["accuracy"] is None else row["accuracy"] == 0
        is_unsolved = is_wrong and not (row["informative"] or row["grad_norm"])
        self._unsolved = self._unsolved + len(groups) if is_unsolved else 0
        if self._streak == 1:
            cause = "every completion was cut off and masked" if all_masked else "no group's rewards differ"
            if _thinned(row) and not all_masked:
                cause += f" among the {row['allocation/finished']:.0%} of rollouts that allocation.budget let finish"
            elif row["reward"] is None:
                cause = "no reply was scored"
            elif (row["truncated"] or 0) > MOST_CUT_OFF and not all_masked:
                cause += f", and rollout.max_tokens cut {row['truncated']:.0%} of the completions off"
            note(f"Step {row['step']} has no signal: {cause}.")
        elif self._streak % HINT_EVERY == HINT_AFTER:
            note(f"No signal for {self._streak} steps. {_hint(row, all_masked)} {NEW_RUN}")

    def state(self) -> State:
        return {"streak": self._streak, "unsolved": self._unsolved}

    def restore(self, state: State) -> None:
        self._streak, self._unsolved = state["streak"], state["unsolved"]


def _example(group: Group) -> str:
    """A problem, what the model replied to it, and what was wanted."""
    rollout, problem = group.scored[0], group.problem
    wanted = f"\n  Wanted:  {problem.answer!r:.200}" if problem.answer else ""
    return (
        f"  Problem: {readable(problem.messages[-1]['content'])!r:.200} ({problem.place})\n"
        f"  Reply:   {readable(rollout.text)!r:.200} (reward {rollout.reward:.3g}){wanted}"
    )


def flat_payment(row: Row) -> str | None:
    """A warning if replies that all score alike are paid, and do not count as right."""
    paid = row.get(f"reward/{row['judge']}") if row.get("judge") else row.get("reward")
    if (
        paid is None
        or (paid <= 0 and row.get("accuracy") == 0)
        or row.get("accuracy")
        or "turns" in row
        or "replies" in row
    ):
        return None
    return (
        f"A problem's replies all get the same score, {paid:.3g} on average. Check with `etude inspect` that the "
        "reward pays a right reply more than a wrong one."
    ) + " If that score means right, set eval.threshold." * (row.get("accuracy") == 0)


def _thinned(row: Row) -> bool:
    return bool(row.get("allocation/finished", 1) < FEW_FINISHED)


def _hint(row: Row, all_masked: bool) -> str:
    if all_masked:
        return "Every completion is cut off, and so masked: raise rollout.max_tokens."
    if _thinned(row):
        return "Few rollouts are finished. Raise allocation.budget or rollout.problems."
    if row["reward"] is None:
        return "No reply is scored. Try the rewards with `etude inspect`."
    if row["accuracy"] == 1:
        passed = f"Every reply passes '{row['judge']}'" if row.get("judge") else "Every answer is right"
        return f"{passed}. Try harder problems, or check that the reward can fail."
    if "turns" in row:
        return "Read `etude transcript RUN`. If replies are cut off, raise rollout.max_tokens, or try a warm start."
    if "replies" in row:
        return READ_EPISODES
    if (row["truncated"] or 0) > MOST_CUT_OFF:
        return "Most completions are cut off: raise rollout.max_tokens. Also check the reward with `etude inspect`."
    if paid := flat_payment(row):
        return paid
    if row["accuracy"]:
        return "Each problem is always right or always wrong. Try a larger rollout.group or rollout.temperature."
    return (
        "Read samples.jsonl and check the reward with `etude inspect`. If the problems are too hard, "
        "try easier ones, a larger rollout.group, or demonstrations in warm_start.data."
    )
