"""A worker process that answers calls over pipes, and ends when its parent does.

`multiprocessing` would run the user's script again in each worker, or fork JAX's threads, and would give the worker
all of the parent's environment variables.
"""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from queue import SimpleQueue
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import IO, Any

from etude.errors import EtudeError

SERVE = "import sys; sys.path[:] = sys.argv[1:] or sys.path; from etude.utils.workers import serve; serve()"
EXIT_SECONDS = 5
PIPE_CLOSED = (EOFError, OSError, pickle.UnpicklingError)


class WorkerDied(Exception):
    """A worker ended before it answered."""


class Worker:
    def __init__(self, setup: str, argument: Any, variables: dict[str, str], runs_users_code: bool = True) -> None:
        """In the worker, `setup(argument)` returns the function that answers calls. `setup` is a 'module:name'.

        A worker that runs the user's code shares this process's import path and standard error.
        """
        self._process: Any = Popen(
            [sys.executable, "-P", "-c", SERVE, *(sys.path if runs_users_code else [])],
            stdin=PIPE,
            stdout=PIPE,
            stderr=None if runs_users_code else DEVNULL,
            env=variables,
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
        self._unanswered = 0
        self.send(setup, argument)

    def call(self, *arguments: Any) -> Any:
        self.send(*arguments)
        return self.receive()

    def send(self, *arguments: Any) -> None:
        self._unanswered += 1
        with suppress(OSError):  # `receive` reports a dead worker.
            _write(arguments, self._process.stdin)

    def receive(self) -> Any:
        """Return the answer to the last call, or raise its EtudeError. Before any call, wait for the setup."""
        try:
            while self._unanswered:
                answer = pickle.load(self._process.stdout)
                self._unanswered -= 1
        except PIPE_CLOSED:
            raise WorkerDied(f"status {self.kill()}") from None
        if isinstance(answer, EtudeError):
            raise answer
        return answer

    def close(self, seconds: float = EXIT_SECONDS) -> None:
        """Give the worker some time to run its exit handlers, and then kill it."""
        with suppress(OSError, TimeoutExpired):
            self._process.communicate(timeout=seconds)
        with suppress(OSError), self._process:  # This closes the pipes.
            self.kill()

    def kill(self) -> int:
        """End the worker at once, and return its exit status. Another thread may be waiting in `receive`."""
        self._process.kill()
        return int(self._process.wait())


def serve() -> None:
    """The worker's main loop. Its first request names the setup, and the others are calls."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the user's code prints must stay out of the answers.
    requests: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    function: Callable[..., Any] | None = None
    for arguments in iter(requests.get, None):
        try:
            if function:
                answer = function(*arguments)
            else:
                setup, argument = arguments
                function, answer = resolve_name(setup)(argument), None
        except EtudeError as error:
            answer = error
        with suppress(OSError):
            _write(answer, answers)


def _listen(requests: SimpleQueue[tuple[Any, ...] | None]) -> None:
    """Queue the requests. The pipe closes even if the parent is killed, and the worker then ends, busy or not."""
    with suppress(*PIPE_CLOSED), open(0, "rb") as pipe:
        while True:
            requests.put(pickle.load(pipe))
    requests.put(None)
    time.sleep(EXIT_SECONDS)
    os._exit(0)


def _write(value: Any, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()
