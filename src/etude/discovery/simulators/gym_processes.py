"""A process that steps a share of a task's Gymnasium environments."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import Any

import cloudpickle

from etude import plugins
from etude.discovery.simulators.gym_share import Environments
from etude.discovery.simulators.worlds import blamed_on_the_task
from etude.discovery.tasks import GymTask
from etude.errors import EtudeError, brief

# `multiprocessing` would run the caller's script again, or fork JAX's threads.
SERVE = "import sys; sys.path[:] = sys.argv[1:]; from etude.discovery.simulators.gym_processes import serve; serve()"


class Unavailable(Exception):
    """Another process cannot load the task."""


class Worker:
    def __init__(self, task: GymTask | str, variables: dict[str, str]) -> None:
        try:
            message = cloudpickle.dumps(task)
        except Exception as error:  # An object may refuse with anything.
            raise Unavailable(brief(error)) from None
        self.done: list[int] = []
        self._unanswered = 0
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", SERVE, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables | {"JAX_PLATFORMS": "cpu"},
            start_new_session=True,
        )
        self._write(message)

    def wait_until_ready(self) -> None:
        try:
            self.receive()
        except EtudeError as error:
            raise Unavailable(str(error).rstrip(".")) from None

    def _write(self, message: Any) -> None:
        self._unanswered += 1
        with suppress(OSError):  # `receive` tells of its death.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def send(self, method: str, number: int, argument: Any) -> None:
        while self._unanswered:  # An error elsewhere left its answer unread.
            with suppress(EtudeError):
                self.receive()
        self._write(([self.done.pop(0) for _ in range(len(self.done))], method, number, argument))

    def receive(self) -> Any:
        self._unanswered -= 1
        try:
            answer = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self._process.kill()
            raise EtudeError(
                f"A process of the task's simulator died (status {self._process.wait()}). Try task.processes=1."
            ) from None
        if isinstance(answer, EtudeError):
            raise answer
        return answer

    def close(self) -> None:
        """It closes its environments as its input ends."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)
        self._process.kill()
        self._process.wait()


def _load(message: bytes) -> Environments:
    task = pickle.loads(message)
    task = plugins.load(task, "task", {}, "task") if isinstance(task, str) else task
    return Environments(task() if callable(task) else task)


def serve() -> None:
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # For what the task prints.
    environments = None
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            message, answer = pickle.load(requests), None
            try:
                with blamed_on_the_task():
                    if environments is None:
                        environments = _load(message)
                    else:
                        done, method, *arguments = message
                        environments.done += done
                        answer = getattr(environments, method)(*arguments)
            except (EtudeError, ImportError, MemoryError) as error:
                answer = EtudeError(str(error) or brief(error))
            pickle.dump(answer, answers)
            answers.flush()
