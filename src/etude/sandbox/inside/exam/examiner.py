"""Runs tests against a solution in another sandbox. Its output is the evidence that they ended."""

import _pickle as pickle
import os
import sys
import types
import warnings
from _json import encode_basestring_ascii
from contextlib import suppress

from . import Any, runners
from .channel import Gone
from .guards import GuardedChannel
from .ledger import TESTS, Ledger
from .patches import Patches, share_seeds

RUNNERS = {f"__{run.__name__}__": run for run in (runners.run_call, runners.run_unittest, runners.run_pytest)}


class Examiner(GuardedChannel):
    def __init__(self, job: dict[str, Any]) -> None:
        module = sys.modules[TESTS] = types.ModuleType(TESTS)
        module.__file__ = os.path.join(os.path.dirname(os.path.dirname(__file__)), f"{TESTS}.py")
        self._job, self._scope = job, vars(module)
        super().__init__(job["fd"], Ledger(True, self._scope, job["twins"]))
        self._patches = Patches(job["patched"], job["modules"])
        self._warned: list[tuple[Any, str]] = []
        share_seeds(job["seeded"], self.ask)

    def news(self) -> Any:
        return self._patches.changes()

    def hear(self, news: Any) -> None:
        output, errors, warned, rebound = news
        for stream, text in ((sys.stdout, output), (sys.stderr, errors)):
            if text and stream is not sys.__stderr__:
                stream.write(text)
        self._warned += warned
        self._scope |= {name: value for name, value in rebound if name in self._job["names"]}

    def ask(self, operation: str, *args: Any) -> Any:
        try:
            return super().ask(operation, *args)
        finally:
            # Warnings are not raised as they arrive, since a filter may turn one into an error.
            warned, self._warned = self._warned, []
            for category, message in warned:
                warnings.warn(message, category, stacklevel=1)

    def examine(self) -> list[str | None]:
        """For each test, what went wrong. An error between tests counts against the next one, or else the last."""
        steps, names = self._job["steps"], self._job["names"]
        self._scope |= RUNNERS
        if fault := self._attempt(self._job["given"]) or self._attempt(self._load):
            return [fault for _, counts in steps if counts]
        self.classes = [self._scope[n] for n in names if n[0].isupper() and isinstance(self._scope[n], type)]
        faults: list[str | None] = []
        for source, counts in steps:
            step_fault = self._attempt(source)
            fault = fault or step_fault
            if counts:
                faults.append(fault)
                fault = None
        return [*faults[:-1], faults[-1] or fault] if faults else []

    def _load(self) -> None:
        module, *exported = self.ask("load")
        sys.modules.update(dict.fromkeys(self._job["modules"], module))
        self._scope |= {name: dict(exported)[name] for name in self._job["names"]}

    def _attempt(self, step: Any) -> str | None:
        self.last_result = None
        try:
            step() if callable(step) else exec(step, self._scope)
        except (Gone, SystemExit):
            raise
        except BaseException as error:
            with suppress(Exception):
                if isinstance(error, AssertionError):
                    return f"returned {self.last_result!r:.200}"
                return f"raised {type(error).__name__}: {error!s:.200}"
            return "failed"
        return None


def main() -> None:
    sys.set_int_max_str_digits(0)
    examiner = Examiner(pickle.loads(sys.stdin.buffer.read()))
    # Nothing that is printed can pass for the verdict.
    verdict = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with suppress(Gone, SystemExit):
        faults = examiner.examine()
        if not examiner.gone:
            entries = ("null" if fault is None else encode_basestring_ascii(fault) for fault in faults)
            os.write(verdict, f"[{','.join(entries)}]".encode())
            os._exit(0)
    os.write(2, b"It ended before its tests did.")
    os._exit(1)
