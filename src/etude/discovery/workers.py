"""Where candidates are assessed: in the search's process, in others on its machine, or on a Ray cluster."""

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from functools import lru_cache
from queue import SimpleQueue
from typing import Any

import cloudpickle
import jax

from etude.config import Settings
from etude.config.discovery import IN_FLIGHT
from etude.discovery.assessment import Assessment, Assessor
from etude.discovery.opening import assessing, task_variables
from etude.discovery.simulators.worlds import blamed_on_the_task
from etude.errors import EtudeError, brief
from etude.utils.console import note
from etude.utils.cores import usable_cores
from etude.utils.workers import Worker, WorkerDied

TRIES = 3


Job = tuple[str | None, Sequence[float], bool]
"""The arguments of `Assessor.assess_program`."""


class Workers:
    """Any thread may ask for an assessment, while the main thread is in `wait_until`."""

    def __init__(self) -> None:
        self._for_main: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._closed = False

    def assess(self, *job: *Job) -> Assessment:
        """Raises CancelledError once the workers are closed."""
        raise NotImplementedError

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """The condition is asked again after each `wake`."""
        while not condition():
            self._for_main.get()()

    def wake(self, _: object) -> None:
        self._for_main.put(lambda: None)

    def close(self) -> None:
        self._closed = True


class Here(Workers):
    """Assesses candidates on the search's main thread, where Ctrl-C can stop them."""

    def __init__(self, assessor: Assessor) -> None:
        super().__init__()
        self._assessor = assessor
        self._waiting: list[tuple[Job, Future[Assessment]]] = []

    def assess(self, *job: *Job) -> Assessment:
        self._waiting.append((job, future := Future[Assessment]()))
        self._for_main.put(self._assess_one)
        if self._closed:
            future.cancel()
        return future.result()

    def _assess_one(self) -> None:
        job, future = self._waiting[0]
        future.set_result(self._assessor.assess_program(*job))
        del self._waiting[0]

    def close(self) -> None:
        super().close()
        for _, future in self._waiting:
            future.cancel()


class Elsewhere(Workers):
    """Assesses candidates in `search.workers` other processes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        try:
            self._settings: bytes = cloudpickle.dumps(settings)
        except Exception as error:  # An object may refuse with anything.
            raise EtudeError(
                f"The task cannot be sent to workers ({brief(error)}). Use task.use=FILE.py:NAME."
            ) from None
        self._places = threading.Semaphore(settings["search.workers"])

    def assess(self, *job: *Job) -> Assessment:
        with self._places:
            for _ in range(TRIES):
                try:
                    return self._run(job)
                except WorkerDied as death:
                    if self._closed:
                        raise CancelledError from None
                    note(f"A worker died ({death}). Its candidate is assessed again.")
        return Assessment(error=f"Its worker died {TRIES} times, perhaps for lack of memory.", valid=True)

    def _run(self, job: Job) -> Assessment:
        raise NotImplementedError


class Processes(Elsewhere):
    """Assesses candidates in worker processes on this machine."""

    def __init__(self, settings: Settings, variables: dict[str, str]) -> None:
        super().__init__(settings)
        self._variables = variables
        self._started: list[Worker] = []
        self._lock = threading.Lock()
        self._idle = [self._start() for _ in range(settings["search.workers"])]

    def _start(self) -> Worker:
        self._started.append(Worker(f"{__name__}:serve_search", self._settings, self._variables))
        return self._started[-1]

    def check(self) -> None:
        """Wait for the workers to open the task, and raise an EtudeError if they cannot."""
        try:
            for worker in self._idle:
                worker.receive()
        except WorkerDied as death:
            raise EtudeError(f"A worker died as it opened the task ({death}). Try search.workers=1.") from None

    def _run(self, job: Job) -> Assessment:
        with self._lock:
            if self._closed:
                raise WorkerDied
            worker = self._idle.pop() if self._idle else self._start()
        assessment: Assessment = worker.call(*job)
        self._idle.append(worker)
        return assessment

    def close(self) -> None:
        with self._lock:
            super().close()
        for worker in self._started:
            worker.kill()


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
        self._task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=0, max_calls=0)(_assess)
        self._running: set[Any] = set()

    def _run(self, job: Job) -> Assessment:
        if self._closed:
            raise WorkerDied
        self._running.add(call := self._task.remote(self._settings, *job))
        try:
            assessment: Assessment = self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, EtudeError):
                raise error.cause from None
            advice = "Each node needs Etude and the task's file."
            raise EtudeError(f"A Ray worker failed ({brief(error.cause)}). {advice}") from None
        except self._ray.exceptions.RayError as error:
            raise WorkerDied(brief(error)) from None
        finally:
            self._running.discard(call)
        return assessment

    def close(self) -> None:
        super().close()
        for call in list(self._running):
            self._ray.cancel(call, force=True)
        if self._connected:
            self._ray.shutdown()


def make_workers(assessor: Assessor, settings: Settings) -> Workers:
    config, search = assessor.config, assessor.config.search
    if isinstance(settings["task.use"], str):
        settings = settings | {"task.use": config.task.use}  # A file's path is absolute there.
    # A worker proposes nothing, and may be on another machine.
    settings = {key: value for key, value in settings.items() if not key.startswith(("proposer.", "search.programs"))}
    if search.ray:
        return Ray(settings | {"search.workers": search.workers or search.window}, search.ray, search.worker_gpus)
    usual = min(usable_cores(), IN_FLIGHT) if jax.default_backend() == "cpu" else 1
    if (count := min(search.workers or usual, search.window)) == 1:
        return Here(assessor)
    try:
        with ExitStack() as stack:
            workers = Processes(settings | {"search.workers": count}, task_variables(config))
            stack.callback(workers.close)
            _ = assessor.untrained  # This is measured while they start.
            workers.check()
            stack.pop_all()
    except EtudeError as error:
        if search.workers:
            raise
        note(f"Candidates train one at a time, since other processes cannot open the task. {error}")
        return Here(assessor)
    return workers


@lru_cache(maxsize=1)
def _opened(pickled: bytes) -> Assessor:
    settings = pickle.loads(pickled)
    with assessing(settings, settings["search.workers"]) as assessor:
        return assessor


def _assess(settings: bytes, *job: *Job) -> Assessment:
    return _opened(settings).assess_program(*job)


def serve_search(settings: bytes) -> Callable[..., Assessment]:
    with blamed_on_the_task():
        return _opened(settings).assess_program
