"""Testing a program, in such a way that it cannot write its own verdict."""

import json
import math
import pickle
import re
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from etude.sandbox.process import Sandbox, bytecode

Faults = list[str | None]
"""For each test, what went wrong, or None if it passed."""
DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
PATCH_TARGETS = (
    r"\b(?:patch|setattr)\('([\w.]+)\.(\w+)'",
    r"\b(?:patch\.object|setattr)\(([\w.]+), '(\w+)'",
    r"\b(builtins|sys|os|time|random)\.(\w+) = ",
)


@cache
def _scripts() -> dict[str, bytes]:
    names = (file.name for file in resources.files("etude.sandbox.inside.exam").iterdir())
    return {f"_exam/{name}c": bytecode(f"exam/{name}") for name in names if name.endswith(".py")}


@dataclass(frozen=True)
class FunctionExam:
    """Tests that call a solution's functions and classes."""

    names: tuple[str, ...]
    """The names that the tests take from the solution."""
    steps: tuple[tuple[str, bool], ...]
    """Statements to run in order, each with whether it is a test."""
    given: str = ""
    """Code that the tests rely on, and that the solution may not replace."""
    methods: tuple[str, ...] = ()
    """The `names` that may be methods of a class `Solution`."""
    twins: tuple[str, ...] = ()
    """Classes that the solution and the tests both define, and whose instances are therefore copied."""
    modules: tuple[str, ...] = ("solution",)
    """The names under which tests import the solution."""

    def __len__(self) -> int:
        return sum(counts for _, counts in self.steps)

    def _shared_state(self) -> dict[str, object]:
        """The attributes that the tests may patch, and the modules that they may seed."""
        tests = "\n".join([self.given, *(source for source, _ in self.steps if not source.startswith("__run_"))])
        generators = ["random", "numpy.random"] if "numpy" in tests else ["random"]
        patched = [found for pattern in PATCH_TARGETS for found in re.findall(pattern, tests)]
        return {"patched": patched, "seeded": generators if "seed(" in tests else []}

    def sit(self, sandbox: Sandbox, sources: Sequence[str]) -> Faults:
        """Run the tests on a solution. The two each get a sandbox, and pass only values between them."""
        with ExitStack() as stack:
            processes = []
            told = {"sources": sources, "names": self.names, "methods": self.methods, "twins": self.twins}
            jobs: dict[str, dict[str, Any]] = {"solution": told, "examiner": vars(self) | self._shared_state()}
            for (name, job), end in zip(jobs.items(), map(stack.enter_context, socket.socketpair()), strict=True):
                # pytest wants a file for the module that it collects.
                files: dict[str, str | bytes] = {"main.py": f"from _exam.{name} import main\nmain()", "tests.py": ""}
                files |= _scripts()
                with end:
                    given = pickle.dumps(job | {"fd": end.fileno()})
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
    """Tests that give a program an input and compare what it prints."""

    cases: tuple[tuple[str, str], ...]
    """Pairs of standard input and the output that is expected."""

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
                faults.append(None if _same_output(ran.output, expected) else f"printed {ran.output!r:.200}")
        return faults


def _same_output(printed: str, expected: str) -> bool:
    ours, theirs = ("\n".join(_lines(text)) for text in (printed, expected))
    if ours == theirs:
        return True
    words, wanted = (re.split(r"(\s)", text) for text in (ours, theirs))
    return len(words) == len(wanted) and all(map(_same_word, words, wanted))


def _same_word(word: str, wanted: str) -> bool:
    """Whether two words of output agree. Only a number with a decimal point may differ, in its far digits."""
    if "." in wanted and DECIMAL.fullmatch(wanted) and DECIMAL.fullmatch(word) and math.isfinite(float(wanted)):
        return math.isclose(float(word), float(wanted), rel_tol=1e-12, abs_tol=1e-6)
    return word == wanted


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
