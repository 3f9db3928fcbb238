"""Testing a program, in such a way that it cannot write its own verdict."""

import json
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from etude.sandbox.process import Sandbox, script

Faults = list[str | None]
"""For each test, what went wrong, or None if it passed."""


@dataclass(frozen=True)
class FunctionExam:
    names: tuple[str, ...]
    """What the tests take from the solution."""
    steps: tuple[tuple[str, bool], ...]
    """Statements to run in order, each with whether it is a test."""
    given: str = ""
    """Code that the tests rely on, and that the solution may not replace."""

    def __len__(self) -> int:
        return sum(counts for _, counts in self.steps)

    def sit(self, sandbox: Sandbox, sources: Sequence[str]) -> Faults:
        """The solution and the tests each get a sandbox, and pass only values between them."""
        with ExitStack() as stack:
            processes = []
            jobs = {"solution.py": {"sources": sources}, "examiner.py": vars(self)}
            for (name, job), end in zip(jobs.items(), map(stack.enter_context, socket.socketpair()), strict=True):
                files = {"main.py": script(name), "remote.py": script("remote.py")}
                with end:
                    given = json.dumps(job | {"fd": end.fileno()})
                    processes.append(stack.enter_context(sandbox.start(files, given, [end.fileno()])))
            solution, examiner = processes
            verdict = examiner.finish(sandbox.seconds)
            ran = verdict if verdict.stopped else solution.finish(sandbox.seconds)
        try:
            faults: Faults = json.loads(verdict.output.splitlines()[-1])
            if not (verdict.error or ran.stopped) and len(faults) == len(self):
                return faults
        except (IndexError, ValueError, TypeError):
            pass
        reason = (ran if ran.stopped else verdict).error or "The tests did not reach their end."
        return [f"failed: {reason}"] * len(self)


@dataclass(frozen=True)
class StdioExam:
    cases: tuple[tuple[str, str], ...]
    """Each an input, and the output that is expected."""

    def __len__(self) -> int:
        return len(self.cases)

    def sit(self, sandbox: Sandbox, sources: Sequence[str]) -> Faults:
        faults: Faults = []
        for given, expected in self.cases:
            ran = sandbox.run("\n".join(sources), given)
            if ran.stopped:
                return [f"failed: {ran.error}"] * len(self)
            if ran.error:
                faults.append(f"failed: {ran.error.splitlines()[-1]:.200}")
            else:
                faults.append(None if _lines(ran.output) == _lines(expected) else f"printed {ran.output!r:.200}")
        return faults


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
