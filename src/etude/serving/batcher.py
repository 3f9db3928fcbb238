"""The queue between a server's requests and its engines."""

import threading
from collections import deque
from collections.abc import Callable

from etude.engines.live import LiveRollout
from etude.engines.local import LocalEngine
from etude.envs.agents.chat import Refusal
from etude.errors import brief, is_out_of_memory
from etude.serving.generation import Generation
from etude.utils.console import note

OUT_OF_MEMORY = "The server ran out of memory. Send less at once, or start it with a lower rollout.batch_tokens."


class Batcher:
    """Any thread may submit a generation. One thread runs them in batches, in the order in which they came."""

    def __init__(self) -> None:
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._changed = threading.Condition()
        self._is_stopped = False

    def submit(self, generation: Generation) -> None:
        with self._changed:
            if self._is_stopped:
                return generation.fail(_stopping())
            self._waiting.append(generation)
            self._changed.notify()

    def run(self) -> None:
        """Sample until `stop` is called, or the thread is interrupted."""
        try:
            while first := self._next():
                self._sample(first)
        finally:
            self.stop()

    def stop(self) -> None:
        """Refuse all that has not been answered, and have `run` return."""
        with self._changed:
            self._is_stopped = True
            for generation in (*self._running, *self._waiting):
                generation.fail(_stopping())
            self._changed.notify()

    def _next(self) -> Generation | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_stopped)
            return None if self._is_stopped else self._waiting[0]

    def _take(self, fits: Callable[[Generation], bool]) -> list[Generation]:
        """The waiting generations up to the first that does not fit, which no later one may pass."""
        taken = []
        with self._changed:
            while self._waiting and fits(self._waiting[0]):
                if not (generation := self._waiting.popleft()).request.answer.done():
                    taken.append(generation)
            self._running = [each for each in (*self._running, *taken) if not each.request.answer.done()]
        return taken

    def _sample(self, first: Generation) -> None:
        """Run a batch that begins with this generation, until none that has joined it is left."""
        engine, sampling = first.player.engine, first.sampling
        batch = self._take(lambda other: other.player.engine is engine and other.sampling == sampling)

        def arrivals(fits: Callable[[LiveRollout], bool]) -> list[Generation]:
            return self._take(lambda other: other.player.engine is engine and fits(other))

        try:
            if isinstance(engine, LocalEngine):
                engine.generate(batch, sampling, arrivals=arrivals)
            else:
                engine.generate(batch, sampling)
        except Exception as error:  # The batch fails, and the server goes on.
            message = OUT_OF_MEMORY if is_out_of_memory(error) else f"The model could not answer ({brief(error)})."
            note(message)
            for generation in self._running:
                generation.fail(Refusal(message, 500, "server_error"))


def _stopping() -> Refusal:
    return Refusal("The server is stopping.", 503, "server_error")
