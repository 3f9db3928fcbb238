"""The built-in rewards, which compare a completion with the row's answer."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unicodedata import normalize

from etude.errors import EtudeError
from etude.images import readable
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
    """A reward of 1 for a right reply, and of 0 for any other."""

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

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        return [Score(float(self.is_right(attempt.tagged_text, attempt.problem))) for attempt in attempts]

    def is_right(self, reply: str, problem: Problem) -> bool:
        raise NotImplementedError


class Exact(Verifier):
    name = "exact"

    def is_right(self, reply: str, problem: Problem) -> bool:
        # An accent may be saved as part of its letter or after it, and reads the same.
        given = [normalize("NFC", text.strip()) for text in (reply, reply.rpartition("</think>")[2])]
        return problem.answer is not None and normalize("NFC", problem.answer) in given


class NoReward(Reward):
    """A reward of zero, for an objective that needs none."""

    name = "none"

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        return [Score(0.0) for _ in attempts]


class Math(Verifier):
    """Checks mathematical answers in worker processes. One that cannot be checked within the deadline is wrong."""

    name = "math"

    def __init__(self, timeout: float | None) -> None:
        self._seconds = timeout or MATH_SECONDS
        self._threads = ThreadPoolExecutor(min(MAX_WORKERS, max(1, usable_cores() // 2)))
        self._idle: list[Worker] = []

    def check(self, problems: Sequence[Problem]) -> None:
        if problems[0].checker:
            raise EtudeError(
                f"{problems[0].place} is a puzzle that 'math' cannot check. Set reward.use={problems[0].checker}."
            )
        super().check(problems)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        cases = [(a.tagged_text, a.problem.answer, readable(a.problem.messages[-1]["content"])) for a in attempts]
        distinct = list(dict.fromkeys(cases))
        verdicts = dict(zip(distinct, self._threads.map(self._verdict, distinct), strict=True))
        context.count("math_timeouts", list(verdicts.values()).count(None))
        return [Score(float(bool(verdicts[case]))) for case in cases]

    def _verdict(self, case: Case) -> bool | None:
        """Whether the completion is right, or None if checking it ran a worker past its deadline and so ended it."""
        worker = self._take_worker()
        try:
            verdict = bool(worker.call(*case))
        except WorkerDied:
            worker.close(seconds=0)
            return None
        self._idle.append(worker)
        return verdict

    def _take_worker(self) -> Worker:
        with suppress(IndexError):
            return self._idle.pop()
        worker = Worker("etude.rewards.worker:serve_answers", self._seconds, child_variables(), runs_users_code=False)
        try:
            worker.receive()
        except WorkerDied:
            raise EtudeError(
                "The 'math' reward's worker did not start. `python -m etude.rewards.worker` shows why."
            ) from None
        return worker

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().close(seconds=0)
