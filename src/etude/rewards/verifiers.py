"""The built-in rewards, which compare a completion with the row's answer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unicodedata import normalize

from etude.errors import EtudeError
from etude.rewards.types import Attempt, Context, Reward, Score
from etude.types import Problem
from etude.utils.cores import usable_cores
from etude.utils.secrets import child_variables
from etude.utils.workers import Worker, WorkerDied

MATH_SECONDS = 5
MAX_WORKERS = 8

Case = tuple[str, str | None, str]
"""A completion, the gold answer and the question."""


class Verifier(Reward):
    verifies = True

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if problem.answer is None:
                hint = " (for programs with tests, reward.use=code)" if {"test", "tests"} & set(problem.row) else ""
                raise EtudeError(
                    f"{problem.place} has no answer, which the reward '{self.name}' needs: it is missing, empty or a "
                    f"list. The columns are {', '.join(map(repr, problem.row)):.400}. Fill it in, name its column with "
                    f"data.answer=NAME, or choose another reward with reward.use{hint}."
                )


class Exact(Verifier):
    name = "exact"

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        texts = ((a.problem.answer, a.tagged_text) for a in attempts)
        return [Score(float(_is_exactly(text, gold))) for gold, text in texts]


def _is_exactly(text: str, gold: str | None) -> bool:
    """An accent may be saved as part of its letter or after it, and reads the same."""
    replies = (text, text.rpartition("</think>")[2])
    return gold is not None and any(normalize("NFC", reply.strip()) == normalize("NFC", gold) for reply in replies)


class NoReward(Reward):
    """A reward of zero, for an objective that needs none."""

    name = "none"
    verifies = True

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        return [Score(0.0) for _ in attempts]


class _Checker:
    """Checks answers in one worker process, which is replaced when an answer runs it past its deadline."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._worker: Worker | None = None

    def check(self, case: Case) -> bool | None:
        """Whether the completion is right, or None if the worker ended before it answered."""
        self._worker = self._worker or self._start()
        try:
            return bool(self._worker.call(*case))
        except WorkerDied:
            self.close()
            return None

    def _start(self) -> Worker:
        worker = Worker("etude.rewards.worker:serve_answers", self._seconds, child_variables(), runs_users_code=False)
        try:
            worker.receive()
        except WorkerDied:
            raise EtudeError(
                "The 'math' reward's worker did not start. `python -m etude.rewards.worker` shows why."
            ) from None
        return worker

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close(seconds=0)


class Math(Verifier):
    """Checks mathematical answers in worker processes. One that cannot be checked within the deadline is wrong."""

    name = "math"

    def __init__(self, timeout: float | None) -> None:
        count = min(MAX_WORKERS, max(1, usable_cores() // 2))
        self._checkers = [_Checker(timeout or MATH_SECONDS) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count)

    def check(self, problems: Sequence[Problem]) -> None:
        if problems[0].checker:
            raise EtudeError(
                f"{problems[0].place} is a puzzle that 'math' cannot check. Set reward.use={problems[0].checker}."
            )
        super().check(problems)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        cases = [(a.tagged_text, a.problem.answer, a.problem.messages[-1]["content"]) for a in attempts]
        verdicts: dict[Case, bool | None] = {}
        waiting = list(set(cases))

        def drain(checker: _Checker) -> None:
            with suppress(IndexError):
                while case := waiting.pop():
                    verdicts[case] = checker.check(case)

        try:
            list(self._threads.map(drain, self._checkers))
        finally:
            waiting.clear()
        if overdue := list(verdicts.values()).count(None):
            context.metrics["math_timeouts"].append(overdue)
        return [Score(float(bool(verdicts[case]))) for case in cases]

    def close(self) -> None:
        self._threads.shutdown()
        for checker in self._checkers:
            checker.close()
