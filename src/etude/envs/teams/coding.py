"""A coder and a tester, who go on until the code passes the tester's tests."""

import ast
import re
from dataclasses import dataclass, replace

from etude.envs.teams.excerpts import FORMAT_PENALTY, excerpt
from etude.envs.teams.protocol import Environment, Outcome
from etude.rewards.code import faults_of, read_program, share_passed
from etude.sandbox.exams import FunctionExam, StdioExam
from etude.tasks.programs import Program
from etude.tasks.snippets import code_with_helpers, defines, defines_method, is_python, parse
from etude.types import Problem

CODER, TESTER = "coder", "tester"
MAX_TESTS = 8
MAX_TEST_CHARS = 2000
CASE = re.compile(r"```input[^\n]*\n((?:(?!```).)*)```[^`]*```output[^\n]*\n((?:(?!```).)*)```", re.DOTALL)


@dataclass(frozen=True)
class Draft:
    task: str
    program: Program
    code: str = ""
    passed: float = 0.0
    """The share of the gold tests that the code passed. Rewards use it, and no prompt shows it."""
    history: tuple[str, ...] = ()


class Coding(Environment):
    roles = (CODER, TESTER)
    solo = CODER
    runs_code = True

    def start(self, problem: Problem) -> Draft:
        program = read_program(problem)
        if not (program.gold or self.alone):
            raise ValueError("the tester is paid by a gold solution, and this row has none in 'solution' or 'code'")
        defined = any(found(program.gold or "", program.names) for found in (defines, defines_method))
        if program.names and not (self.alone or program.stub or defined):
            raise ValueError(f"its tests call {', '.join(program.names)}, which its gold solution does not define")
        task = "\n\n".join(message["content"] for message in problem.messages)
        return Draft(f"Complete this function.\n```python\n{task.strip()}\n```" if program.stub else task, program)

    def copy(self, state: Draft) -> Draft:
        return state

    def prompt(self, state: Draft, role: str) -> str:
        names = state.program.names
        if role == CODER:
            request = "Write the solution in a ```python block."
            request += f" Define {', '.join(names)}." if names else " It must read standard input and print the answer."
        elif names:
            request = (
                f"Do not solve this. Write up to {MAX_TESTS} tests that a right solution passes, each on a line of "
                f"its own, in the form `assert {names[0]}(arguments) == value`, with literal arguments and values."
            )
        else:
            request = (
                f"Do not solve this. Write up to {MAX_TESTS} tests that a right solution passes. Give each as an "
                "```input block with the standard input, and then an ```output block with what must be printed."
            )
        advice = ["Either the code or the tests may have been wrong."] if state.history else []
        return "\n\n".join([state.task, *state.history, *advice, request])

    def step(self, state: Draft, role: str, reply: str) -> Outcome:
        program = state.program
        if role == CODER:
            code = code_with_helpers(reply, program.names)
            passed = share_passed(faults_of(program, code, self.sandbox))
            local = 0.0 if code.strip() and is_python(program.sources(code)[-1]) else FORMAT_PENALTY
            return Outcome(replace(state, code=code, passed=passed), passed, local, self.alone, passed == 1)

        tests, exam = _tests_in(reply, program)
        report, local, agreed = ["The tester wrote no test that could be read."], FORMAT_PENALTY, False
        if tests:
            local = exam.sit(self.sandbox, program.sources(program.gold or "")).count(None) / len(tests)
            faults = exam.sit(self.sandbox, program.sources(state.code))
            report = [
                f"On the test {test:.300}, it {fault}" for test, fault in zip(tests, faults, strict=True) if fault
            ]
            agreed = not report
        attempt = f"In turn {len(state.history) + 1} the coder wrote:\n```python\n{excerpt(state.code)}\n```"
        after = replace(state, history=(*state.history, "\n".join([attempt, *report[:3]])))
        return Outcome(after, state.passed, local, agreed, state.passed == 1)

    def demonstrate(self, state: Draft, role: str) -> str | None:
        """The gold solution, or those of the gold tests that have the form which the tester is asked for."""
        program = state.program
        if role == CODER:
            return program.gold and f"```python\n{program.gold.strip()}\n```"
        if isinstance(program.exam, StdioExam):
            cases = [[text.rstrip("\n") for text in case] for case in program.exam.cases[:MAX_TESTS]]
            return "\n".join(f"```input\n{given}\n```\n```output\n{wanted}\n```" for given, wanted in cases) or None
        return "\n".join(_tests_in("\n".join(test for test, _ in program.exam.steps), program)[0]) or None


def _tests_in(reply: str, program: Program) -> tuple[list[str], FunctionExam | StdioExam]:
    """Each distinct test as it is shown, and all of them as an exam."""
    reply = reply.rpartition("</think>")[2]
    if isinstance(program.exam, StdioExam):
        cases = list(dict.fromkeys(CASE.findall(reply)))[:MAX_TESTS]
        return [f"with input {given!r} and output {wanted!r}" for given, wanted in cases], StdioExam(tuple(cases))
    lines = (line.strip(" \t`") for line in reply.splitlines() if len(line) <= MAX_TEST_CHARS)
    tests = list(dict.fromkeys(filter(None, (_assertion(line, program.names) for line in lines))))[:MAX_TESTS]
    return tests, FunctionExam(program.names, tuple((test, True) for test in tests), methods=program.exam.methods)


def _assertion(line: str, names: tuple[str, ...]) -> str | None:
    """The line as a test, if it compares a call on literals with a literal. `f(1) == f(1)` would pass on anything."""
    try:
        match parse(line).body:
            case [ast.Assert(ast.Compare(ast.Call(ast.Name(name)) as call, [ast.Eq() | ast.Is()], [value]))]:
                for part in [*call.args, *(keyword.value for keyword in call.keywords), value]:
                    ast.literal_eval(part)
                return f"assert {ast.unparse(call)} == {ast.unparse(value)}" if name in names else None
    except (ValueError, TypeError, RecursionError, OverflowError):
        pass
    return None
