"""A share of a task's Gymnasium environments, stepped in a worker process."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle

from etude.discovery.simulators.gym_share import Environments
from etude.discovery.simulators.worlds import blamed_on_the_task
from etude.discovery.tasks import GymTask, load_task
from etude.errors import EtudeError, brief
from etude.utils.workers import Worker, WorkerDied


class RemoteEnvironments:
    def __init__(self, task: GymTask | str, variables: dict[str, str]) -> None:
        try:
            pickled = cloudpickle.dumps(task)
        except Exception as error:  # An object may refuse with anything.
            raise EtudeError(brief(error)) from None
        self.done: list[int] = []
        """The sets of worlds that have been dropped since the last call."""
        self._worker = Worker(f"{__name__}:serve_task", pickled, variables | {"JAX_PLATFORMS": "cpu"})

    def send(self, method: str, number: int, argument: Any) -> None:
        done = [self.done.pop(0) for _ in range(len(self.done))]  # A finaliser may append meanwhile.
        self._worker.send(done, method, number, argument)

    def receive(self) -> Any:
        try:
            return self._worker.receive()
        except WorkerDied as death:
            raise EtudeError(f"A process of the task's simulator died ({death}). Try task.processes=1.") from None

    def close(self) -> None:
        self._worker.close()


def serve_task(pickled: bytes) -> Callable[..., Any]:
    """Load the task in a worker, and return the function that calls its environments' methods."""
    with _as_etude_errors():
        environments = Environments(load_task(pickle.loads(pickled)))

    @_as_etude_errors()
    def call(done: list[int], method: str, *arguments: Any) -> Any:
        environments.done += done
        return getattr(environments, method)(*arguments)

    return call


@contextmanager
def _as_etude_errors() -> Iterator[None]:
    try:
        with blamed_on_the_task():
            yield
    except (ImportError, MemoryError) as error:
        raise EtudeError(str(error) or brief(error)) from None
