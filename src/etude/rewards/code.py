"""The `code` reward: a completion's program against the row's tests, in the sandbox."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from etude.errors import EtudeError
from etude.rewards.types import Attempt, Context, Reward, Score
from etude.sandbox.exams import Faults
from etude.sandbox.process import OVERDUE, Sandbox, cores
from etude.tasks.programs import Program, program_of
from etude.tasks.snippets import code_of
from etude.types import Problem


def read_program(problem: Problem) -> Program:
    try:
        return program_of(problem.row)
    except ValueError as error:
        raise EtudeError(f"{problem.place} is not a programming problem: {error}.") from None


def faults_of(program: Program, code: str, sandbox: Sandbox) -> Faults:
    return program.exam.sit(sandbox, program.sources(code)) if code.strip() else ["there is no code"]


def share_passed(faults: Faults) -> float:
    return faults.count(None) / len(faults)


class Code(Reward):
    name = "code"
    verifies = True

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._threads = ThreadPoolExecutor(cores())

    def check(self, problems: Sequence[Problem]) -> None:
        self._sandbox.check()
        for problem in problems:
            read_program(problem)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        programs = {id(attempt.problem): attempt.problem for attempt in attempts}
        read = {key: read_program(problem) for key, problem in programs.items()}
        cases = [(id(a.problem), code_of(a.text, read[id(a.problem)].names)) for a in attempts]
        distinct = list(dict.fromkeys(cases))
        results = list(self._threads.map(lambda case: faults_of(read[case[0]], case[1], self._sandbox), distinct))
        if overdue := sum(OVERDUE in (faults[0] or "") for faults in results):
            context.metrics["code_timeouts"].append(overdue)
        shares = dict(zip(distinct, map(share_passed, results), strict=True))
        return [Score(float(shares[case] == 1), {"passed": shares[case]}) for case in cases]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
