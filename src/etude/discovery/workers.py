"""Where candidates are assessed: in the search's process, in others on its machine, or on a Ray cluster."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from queue import Queue
from typing import IO, Any

import cloudpickle

from etude.config import Settings
from etude.console import note
from etude.discovery.assessment import Assessor, Verdict
from etude.discovery.opening import assessing, task_variables
from etude.errors import EtudeError, brief

Work = tuple[str, bool, Sequence[float]]
"""The arguments of `Assessor.judge`."""

TRIES = 3
SERVE = "import sys; sys.path[:] = sys.argv[1:]; from etude.discovery.workers import serve; serve()"


class Lost(Exception):
    """A worker died."""


class Here:
    """Assesses candidates in the search's own process."""

    def __init__(self, assessor: Assessor) -> None:
        self.judge = assessor.judge

    def close(self) -> None:
        """There is no worker to stop."""


class Elsewhere:
    """Assesses candidates in workers. `judge` may be called from as many threads as there are workers."""

    def __init__(self, settings: Settings) -> None:
        try:
            self._settings: bytes = cloudpickle.dumps(settings)
        except Exception as error:  # An object may refuse with anything.
            raise EtudeError(
                f"The task cannot be sent to workers ({brief(error)}). Use task.use=FILE.py:NAME."
            ) from None
        self._closed = False

    def judge(self, source: str, cascade: bool = True, bars: Sequence[float] = ()) -> Verdict:
        for _ in range(TRIES):
            try:
                outcome = self._run((source, cascade, bars))
            except Lost as lost:
                if self._closed:
                    break
                note(f"A worker died ({lost}). Its candidate is assessed again.")
                continue
            if isinstance(outcome, EtudeError):
                raise outcome
            return outcome
        return Verdict(error=f"Its worker died {TRIES} times, perhaps for lack of memory.", valid=True)

    def _run(self, work: Work) -> Verdict | EtudeError:
        raise NotImplementedError

    def close(self) -> None:
        self._closed = True


class Processes(Elsewhere):
    """Workers on this machine. `multiprocessing` would run the caller's script again, or fork JAX's threads."""

    def __init__(self, settings: Settings, variables: dict[str, str]) -> None:
        super().__init__(settings)
        self._variables = variables
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()

    def _run(self, work: Work) -> Verdict | EtudeError:
        with self._lock:
            if self._closed:
                raise Lost
            if not self._idle:
                pipe, words = subprocess.PIPE, [sys.executable, "-c", SERVE, *sys.path]
                self._started.append(
                    subprocess.Popen(words, stdin=pipe, stdout=pipe, env=self._variables, start_new_session=True)
                )
                self._idle.append(self._started[-1])
            process = self._idle.pop()
        assert process.stdin
        assert process.stdout
        try:
            _send((self._settings, work), process.stdin)
            outcome: Verdict | EtudeError = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            process.kill()
            raise Lost(f"status {process.wait()}") from None
        self._idle.append(process)
        return outcome

    def close(self) -> None:
        with self._lock:
            super().close()
        for process in self._started:
            process.kill()
            process.wait()


class Ray(Elsewhere):
    def __init__(self, settings: Settings, address: str, gpus: float) -> None:
        super().__init__(settings)
        try:
            import ray
        except ImportError:
            raise EtudeError("search.ray needs Ray. Run `pip install 'etude-rl[ray]'`.") from None
        self._ray: Any = ray
        self._connected = not ray.is_initialized()
        if self._connected:
            try:
                ray.init(address, logging_level="ERROR", log_to_driver=False)
            except (OSError, RuntimeError, ValueError) as error:
                raise EtudeError(
                    f"No Ray cluster answers at '{address}'. Try `ray start --head`. ({brief(error)})"
                ) from None
        if gpus and not ray.cluster_resources().get("GPU"):
            note("The Ray cluster has no GPU now, so candidates wait for one (search.worker_gpus).")
        self._task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=0, max_calls=0)(_judge)
        self._running: set[Any] = set()

    def _run(self, work: Work) -> Verdict | EtudeError:
        self._running.add(job := self._task.remote(self._settings, work))
        try:
            outcome: Verdict | EtudeError = self._ray.get(job)
        except self._ray.exceptions.RayTaskError as error:
            return EtudeError(f"A Ray worker failed ({brief(error.cause)}). Each node needs Etude and the task's file.")
        except self._ray.exceptions.RayError as error:
            raise Lost(brief(error)) from None
        finally:
            self._running.discard(job)
        return outcome

    def close(self) -> None:
        super().close()
        for job in list(self._running):
            self._ray.cancel(job, force=True)
        if self._connected:
            self._ray.shutdown()


def make_workers(assessor: Assessor, settings: Settings) -> Here | Elsewhere:
    config = assessor.config
    if isinstance(settings["task.use"], str):
        settings = settings | {"task.use": config.task.use}  # A file's path is absolute there.
    # A worker proposes nothing, and may be on another machine.
    settings = {key: value for key, value in settings.items() if not key.startswith("proposer.")}
    if config.search.ray:
        return Ray(settings, config.search.ray, config.search.worker_gpus)
    return Processes(settings, task_variables(config)) if config.search.workers > 1 else Here(assessor)


@lru_cache(maxsize=1)
def _opened(settings: bytes) -> tuple[Assessor, ExitStack]:
    stack = ExitStack()
    return stack.enter_context(assessing(pickle.loads(settings))), stack


def _judge(settings: bytes, work: Work) -> Verdict | EtudeError:
    try:
        return _opened(settings)[0].judge(*work)
    except EtudeError as error:
        return error


def _send(value: Any, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def serve() -> None:
    """A worker's main loop, which ends as soon as its input does, even in the middle of a candidate."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # For what the task prints.
    jobs: Queue[tuple[bytes, Work]] = Queue()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError), open(0, "rb") as requests:
            while True:
                jobs.put(pickle.load(requests))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        _send(_judge(*jobs.get()), replies)
