"""The `code` reward: a completion's program against the row's tests, in the sandbox."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.machinery import PathFinder

from etude.errors import EtudeError
from etude.rewards.types import Attempt, Context, Reward, Score
from etude.sandbox.exams import Faults, FunctionExam
from etude.sandbox.isolation import package_folders
from etude.sandbox.process import OVERDUE, Sandbox
from etude.tasks.programs import Program, program_of
from etude.tasks.scopes import imported_packages
from etude.tasks.snippets import code_with_helpers, parse
from etude.types import Problem
from etude.utils.cores import usable_cores


def read_program(problem: Problem) -> Program:
    try:
        return program_of(problem.row)
    except ValueError as error:
        raise EtudeError(f"{problem.place} is not a programming problem: {error}.") from None


def faults_of(program: Program, code: str, sandbox: Sandbox) -> Faults:
    return program.exam.sit(sandbox, program.sources(code)) if code.strip() else ["there is no code"]


def share_passed(faults: Faults) -> float:
    return faults.count(None) / len(faults)


def _packages(program: Program) -> set[str]:
    """The packages that a program's tests import at their top level."""
    if not isinstance(exam := program.exam, FunctionExam):
        return set()
    imports = [exam.given, *(source for source, _ in exam.steps if source.startswith(("import ", "from ")))]
    runner = {"pytest" for source, _ in exam.steps if source.startswith("__run_pytest__")}
    return runner | imported_packages(parse("\n".join(imports)).body) - set(exam.modules)


@cache
def _is_installed(package: str) -> bool:
    return package in sys.stdlib_module_names or PathFinder.find_spec(package, package_folders()) is not None


class CodeReward(Reward):
    name = "code"
    verifies = True

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._threads = ThreadPoolExecutor(usable_cores())

    def check(self, problems: Sequence[Problem]) -> None:
        self._sandbox.check()
        lacking: dict[str, list[str]] = {}
        for problem in problems:
            for package in _packages(read_program(problem)):
                if not _is_installed(package):
                    lacking.setdefault(package, []).append(problem.place)
        for package, places in lacking.items():
            raise EtudeError(
                f"The tests of {len(places)} of {len(problems)} rows need '{package}', which is not installed, so no "
                f"program can pass them. The first is {places[0]}. Install it, or remove those rows."
            )

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        problems = {id(attempt.problem): attempt.problem for attempt in attempts}
        programs = {key: read_program(problem) for key, problem in problems.items()}
        cases = [(id(a.problem), code_with_helpers(a.tagged_text, programs[id(a.problem)].names)) for a in attempts]
        distinct = list(dict.fromkeys(cases))
        results = list(self._threads.map(lambda case: faults_of(programs[case[0]], case[1], self._sandbox), distinct))
        context.count("code_timeouts", sum(OVERDUE in (faults[0] or "") for faults in results))
        shares = dict(zip(distinct, map(share_passed, results), strict=True))
        return [Score(float(shares[case] == 1), {"passed": shares[case]}) for case in cases]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
