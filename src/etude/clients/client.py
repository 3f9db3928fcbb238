"""Many requests to one server, of which a refused one costs only itself."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from threading import Event, Lock, Semaphore
from typing import Any, TypeVar

from etude.clients.connections import Connections
from etude.clients.retries import Outage, Refusal, retrying
from etude.errors import EtudeError
from etude.utils.open_files import raise_file_limit
from etude.utils.threads import in_thread

Item = TypeVar("Item")
Result = TypeVar("Result")

# These statuses, and redirects, are about the key, the account or the address, and never about one request.
GENERAL = (401, 402, 404, 405, 407)
# A run stops only after several batches in a row were refused whole, so that resuming always gets past one.
REFUSED_BATCHES = 3
TELL_EVERY_SECONDS = 300


class Client:
    """A client that retries, and explains failures. A subclass names the server, and gives advice for a failure."""

    name: str
    section: str
    """The section of the settings that holds its `url`, `timeout` and `retries`."""
    wanted = "answer"
    refused_requests = 16
    """The fewest refusals in a row that stop a run."""

    def __init__(
        self,
        url: str,
        timeout: float,
        retries: int,
        key: str,
        in_flight: int,
        tell: Callable[[str], None] = warnings.warn,
        socket: str | None = None,
        is_openais: bool = False,
    ) -> None:
        self.url, self.timeout, self.retries = url, timeout, retries
        self.connections = Connections(url, self.section, key, socket, is_openais)
        self.retried = 0
        """The number of times that a request has been tried again."""
        self._tell, self._told_at = tell, -math.inf
        # An agent's episodes may take half of the open files.
        self._slots, self._lock = Semaphore(min(in_flight, raise_file_limit() // 4)), Lock()
        self._refused: list[int] = []
        """The sizes of the latest batches, since any request was answered."""

    def advice(self, failure: Refusal | Outage) -> str:
        raise NotImplementedError

    def request(self, path: str, body: dict[str, Any] | None) -> bytes:
        """Try a request once, and raise an `Outage` or a `Refusal` if it fails."""
        return self.connections.request(path, body, self.timeout)

    def send(self, path: str, body: dict[str, Any] | None) -> bytes:
        """Send a request that the run cannot do without. It is retried, and a failure stops the run."""
        try:
            return self._retried(lambda: self.request(path, body))
        except (Outage, Refusal) as failure:
            raise self._explained(failure, path) from None

    def each(
        self, ask: Callable[[Item], Result], items: Sequence[Item], probe: Callable[[], Any]
    ) -> list[Result | Refusal]:
        """Ask about the items side by side. `ask` makes one try, and an item that the server fails gives a `Refusal`.

        `probe` is the simplest request of the kind. If it fails too, the fault is not the item's, and the run stops.
        """
        stopped = Event()

        def work(item: Item) -> Any:
            try:
                return self._outcome(lambda: None if stopped.is_set() else ask(item), probe)
            except BaseException:
                stopped.set()
                raise
            finally:
                self._slots.release()

        futures = []
        try:
            for item in items:
                self._slots.acquire()
                futures.append(in_thread(work, item))
                if stopped.is_set():
                    break
            for future in as_completed(futures):
                future.result()
        finally:
            stopped.set()
        self._watch(outcomes := [future.result() for future in futures])
        return outcomes

    def close(self) -> None:
        self.connections.close()

    def _outcome(self, ask: Callable[[], Result], probe: Callable[[], Any]) -> Result | Refusal:
        try:
            try:
                return self._retried(ask)
            except Refusal as refusal:
                if refusal.status in GENERAL or 300 <= refusal.status < 400:
                    raise
                self._retried(probe)
                return refusal
            except Outage as outage:
                if outage.status == 429 or outage.wait or not _is_answered(probe):
                    raise
                return Refusal(str(outage), outage.status)
        except (Outage, Refusal) as failure:
            raise self._explained(failure, "every request") from None

    def _retried(self, ask: Callable[[], Result]) -> Result:
        return retrying(self.retries, self._note_retry)(ask)

    def _note_retry(self, outage: Outage) -> None:
        with self._lock:
            self.retried += 1
            if time.monotonic() - self._told_at > TELL_EVERY_SECONDS:
                self._told_at = time.monotonic()
                again = f"It is tried up to {self.retries} times more ({self.section}.retries)."
                self._tell(f"A request to {self.name} failed ({outage}). {again}")

    def _watch(self, outcomes: Sequence[Any]) -> None:
        if not all(isinstance(outcome, Refusal) for outcome in outcomes):
            self._refused = []
        elif outcomes:
            sizes = self._refused = [*self._refused, len(outcomes)]
            if len(sizes) >= REFUSED_BATCHES and sum(sizes) >= self.refused_requests:
                raise self._explained(outcomes[-1], f"the last {sum(sizes)} requests")

    def _explained(self, failure: Refusal | Outage, what: str) -> EtudeError:
        if isinstance(failure, Refusal):
            text = f"At {self.url}, {self.name} refused {what} ({failure})."
        else:
            tries = f"{failure.tries} tries" if failure.tries > 1 else "1 try"
            text = f"No {self.wanted} from {self.name} at {self.url} in {tries} ({failure})."
        text += f" {self.advice(failure)}"
        return Refusal(text, failure.status) if failure.status else EtudeError(text)


def _is_answered(probe: Callable[[], Any]) -> bool:
    try:
        probe()
    except (Outage, Refusal):
        return False
    return True
