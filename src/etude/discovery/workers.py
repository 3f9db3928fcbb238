"""Where candidates are assessed: in the search's process, in others on its machine, or on a Ray cluster."""

import pickle
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import cloudpickle

from etude.config import Settings
from etude.discovery.assessment import Assessment, Assessor
from etude.discovery.opening import assessing, task_variables
from etude.errors import EtudeError, brief
from etude.utils.console import note
from etude.utils.workers import Worker, WorkerDied

TRIES = 3


class Here:
    """Assesses candidates in the search's own process."""

    def __init__(self, assessor: Assessor) -> None:
        self.assess_program = assessor.assess_program

    def close(self) -> None:
        """There is no worker to stop."""


class Elsewhere:
    """Assesses candidates in workers. It may be called from as many threads as there are workers."""

    def __init__(self, settings: Settings) -> None:
        try:
            self._settings: bytes = cloudpickle.dumps(settings)
        except Exception as error:  # An object may refuse with anything.
            raise EtudeError(
                f"The task cannot be sent to workers ({brief(error)}). Use task.use=FILE.py:NAME."
            ) from None
        self._closed = False

    def assess_program(self, source: str, bars: Sequence[float]) -> Assessment:
        for _ in range(TRIES):
            try:
                return self._run(source, bars)
            except WorkerDied as death:
                if self._closed:
                    break
                note(f"A worker died ({death}). Its candidate is assessed again.")
        return Assessment(error=f"Its worker died {TRIES} times, perhaps for lack of memory.", valid=True)

    def _run(self, source: str, bars: Sequence[float]) -> Assessment:
        raise NotImplementedError

    def close(self) -> None:
        self._closed = True


class Processes(Elsewhere):
    """Assesses candidates in worker processes on this machine, which start as they are needed."""

    def __init__(self, settings: Settings, variables: dict[str, str]) -> None:
        super().__init__(settings)
        self._variables = variables
        self._started: list[Worker] = []
        self._idle: list[Worker] = []
        self._lock = threading.Lock()

    def _run(self, source: str, bars: Sequence[float]) -> Assessment:
        with self._lock:
            if self._closed:
                raise WorkerDied
            if not self._idle:
                self._started.append(Worker(f"{__name__}:serve_search", self._settings, self._variables))
                self._idle.append(self._started[-1])
            worker = self._idle.pop()
        assessment: Assessment = worker.call(source, bars)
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

    def _run(self, source: str, bars: Sequence[float]) -> Assessment:
        self._running.add(job := self._task.remote(self._settings, source, bars))
        try:
            assessment: Assessment = self._ray.get(job)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, EtudeError):
                raise error.cause from None
            advice = "Each node needs Etude and the task's file."
            raise EtudeError(f"A Ray worker failed ({brief(error.cause)}). {advice}") from None
        except self._ray.exceptions.RayError as error:
            raise WorkerDied(brief(error)) from None
        finally:
            self._running.discard(job)
        return assessment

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
def _opened(settings: bytes) -> Assessor:
    with assessing(pickle.loads(settings)) as assessor:
        return assessor


def _assess(settings: bytes, source: str, bars: Sequence[float]) -> Assessment:
    return _opened(settings).assess_program(source, bars)


def serve_search(settings: bytes) -> Callable[..., Assessment]:
    return partial(_assess, settings)
