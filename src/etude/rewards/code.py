"""The `code` reward: a completion's program against the row's tests, in the sandbox."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from etude.errors import EtudeError
from etude.rewards.types import Attempt, Context, Reward, Score
from etude.sandbox.process import Sandbox, cores
from etude.tasks.programs import Program, code_of, program_of
from etude.types import Problem


def read_program(problem: Problem) -> Program:
    try:
        return program_of(problem.row)
    except ValueError as error:
        raise EtudeError(f"{problem.place} is not a programming problem: {error}.") from None


def share_passed(program: Program, code: str, sandbox: Sandbox) -> float:
    if not code.strip():
        return 0.0
    return program.exam.sit(sandbox, program.sources(code)).count(None) / len(program.exam)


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
        results = self._threads.map(lambda case: share_passed(read[case[0]], case[1], self._sandbox), distinct)
        shares = dict(zip(distinct, results, strict=True))
        return [Score(float(shares[case] == 1), {"passed": shares[case]}) for case in cases]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
