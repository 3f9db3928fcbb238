"""The batches that are being sampled ahead of the learner."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

from etude.rollout.batches import Batch
from etude.rollout.driver import Waiting, Work, wait_for_any
from etude.rollout.resets import global_state, set_global_state


@dataclass
class _Slot:
    step: int
    work: Work[Batch]
    waiting: Waiting | None = None
    outcome: Batch | Exception | None = None
    generators: Any = None
    """The global random generators' states, so that each batch's rewards draw from a stream of their own."""


class BatchQueue:
    """Holds the present step's batch and up to `depth` later ones. A batch's fault is raised when its step comes."""

    def __init__(self, collect: Callable[[], Work[Batch]], enter: Callable[[int, bool], None], depth: int) -> None:
        """`enter` is called before any work on a step's batch, with the step and whether that is the first work."""
        self._collect, self._enter, self._depth = collect, enter, depth
        self._slots: deque[_Slot] = deque()

    def __len__(self) -> int:
        return len(self._slots)

    def take(self, step: int) -> Batch:
        if not self._slots:
            self._begin(step)
        self._finish_first()
        outcome = self._slots.popleft().outcome
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome
        return outcome

    def sample_ahead(self, step: int, last: int) -> None:
        """Begin the batches after `step`'s, up to step `last`, and take each as far as it goes without waiting."""
        self._advance_all()
        for later in range(step + 1 + len(self._slots), min(step + self._depth, last) + 1):
            if not any(isinstance(slot.outcome, Exception) for slot in self._slots):
                self._begin(later)

    def drain_server(self) -> None:
        """Before a server's weights change: finish the next batch, and let every request that is out come back."""
        self._finish_first()
        wait([future for slot in self._slots if slot.waiting for future in slot.waiting.samples])

    def close(self) -> None:
        while self._slots:
            self._slots.pop().work.close()

    def _begin(self, step: int) -> None:
        self._slots.append(slot := _Slot(step, self._collect()))
        self._advance(slot)

    def _finish_first(self) -> None:
        while self._slots and self._slots[0].waiting:
            wait_for_any([slot.waiting for slot in self._slots if slot.waiting])
            self._advance_all()

    def _advance_all(self) -> None:
        for slot in self._slots:
            if slot.waiting:
                self._advance(slot)

    def _advance(self, slot: _Slot) -> None:
        self._enter(slot.step, slot.waiting is None)
        if slot.generators:
            set_global_state(slot.generators)
        try:
            slot.waiting = next(slot.work)
        except StopIteration as end:
            slot.waiting, slot.outcome = None, end.value
        except Exception as error:
            slot.waiting, slot.outcome = None, error
        if slot.waiting and self._depth:
            slot.generators = global_state()
