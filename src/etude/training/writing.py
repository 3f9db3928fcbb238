"""Writing weights to the disk while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, wait

from torch import Tensor

from etude.models.policy import Policy
from etude.types import State
from etude.utils.threads import in_thread


class BackgroundWriter:
    """Makes writes in order, in another thread. A failure drops those behind it, and a wait raises its error.

    From a GPU, they write a copy on the host, and so may last for several steps. On a CPU they write the tensors
    themselves, which costs no memory, and so must end before the next update.
    """

    def __init__(self, policy: Policy) -> None:
        self._is_gpu, self._is_gathered = policy.device.type == "cuda", policy.is_sharded
        # Elsewhere a copy takes the memory that training goes on in.
        self._overlaps = self._is_gpu or (policy.device.type == "cpu" and not policy.is_sharded)
        self._last: Future[None] | None = None

    def on_host(self, state: State) -> State:
        """The state with its tensors on the host, for a write. Call `wait` first, or the host may hold two copies."""
        copies = self._is_gpu and not self._is_gathered  # Paged moments claim to be on the CPU already.
        return {key: v.detach().to("cpu", copy=copies) if isinstance(v, Tensor) else v for key, v in state.items()}

    def submit(self, write: Callable[[], None]) -> None:
        def in_turn(previous: Future[None] | None) -> None:
            if previous:
                previous.result()
            write()

        self._last = in_thread(in_turn, self._last)
        if not self._overlaps:
            self.wait()

    def before_update(self) -> None:
        """Wait for the writes that read the weights in place, and raise the error of any that has failed."""
        if self._last and (self._last.done() or not self._is_gpu):
            self.wait()

    def wait(self) -> None:
        """Wait for every write. Ctrl-C takes effect after that, since no write may outlive the folder's lock."""
        is_interrupted = False
        while self._last and not self._last.done():
            try:
                wait([self._last])
            except KeyboardInterrupt:
                is_interrupted = True
        last, self._last = self._last, None
        if last:
            last.result()
        if is_interrupted:
            raise KeyboardInterrupt
