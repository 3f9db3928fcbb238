"""The processes of one job. The main process runs the loop and writes the run. The others do what it hands them."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from etude.errors import EtudeError
from etude.utils.interrupts import handled_by, uninterrupted

Item = TypeVar("Item")

# A process that dies is noticed at once. One that waits for a slow reward or a large checkpoint must not give up.
PATIENCE = timedelta(days=1)
BUCKET_NUMBERS = 1 << 26


class ProcessLost(EtudeError):
    def __init__(self) -> None:
        super().__init__(
            "Another process of this job has stopped. If it left no message, it was killed, perhaps for lack of "
            "memory. The same command resumes, with any number of processes."
        )


class ProcessGroup:
    """Lets the main process call a method in all processes. Each registers the same objects in the same order."""

    def __init__(self, group: Any = None) -> None:
        """`group` is the `torch.distributed` group that carries Python objects, or None for a single process."""
        self._group = group
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)
        self._registered: list[Any] = []
        self._in_step = True
        """False while the processes may be waiting for each other at different places."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def register(self, worker: Item) -> Item:
        self._registered.append(worker)
        return worker

    def run_on_all(self, method: Callable[..., Item], *arguments: Any) -> Item:
        """Make the call in every process. They may talk to each other in it, so if one fails, the job ends."""
        if self.size == 1:
            return method(*arguments)
        with uninterrupted():
            self._send_call(method, arguments, None)
            result = method(*arguments)
            self._in_step = True
        return result

    def scatter(self, method: Callable[..., Item], shares: Sequence[Any], *arguments: Any) -> list[Item]:
        """Make the call in each process, with its share as the first argument, and return all their results."""
        if self.size == 1:
            return [method(shares[0], *arguments)]
        with uninterrupted():
            self._send_call(method, arguments, shares)
            outcomes = self.gather(_attempt(method, shares[0], *arguments))
            self._in_step = True
        for _, error in outcomes:
            if error:
                raise error
        return [result for result, _ in outcomes]

    def serve(self) -> None:
        """Run the main process's calls until it is done. Signals are left to it, so it can end its step and save."""
        with handled_by(signal.SIG_IGN):
            while call := self._broadcast(None):
                place, name, arguments, shares = call
                method = getattr(self._registered[place], name)
                if shares is None:
                    method(*arguments)
                else:
                    self.gather(_attempt(method, shares[self.rank], *arguments))
                del call, arguments, shares
            self.gather(None)

    def shut_down(self) -> None:
        """Tell the other processes to stop serving. Raises `ProcessLost` if one of them has died."""
        if self.size > 1 and self._in_step:
            self._broadcast(None)
            self.gather(None)

    def gather(self, value: Item) -> list[Item]:
        """Every process's value, by rank. All processes must call this."""
        values = [value] * self.size
        if self.size > 1:
            with explaining_lost_peers():
                dist.all_gather_object(values, value, self._group)
        return values

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor with its sum over the processes. All processes must call this."""
        waiting = list(tensors) if self.size > 1 else []
        while waiting:
            bucket = [waiting.pop()]
            room = BUCKET_NUMBERS - bucket[0].numel()
            while waiting and (room := room - waiting[-1].numel()) >= 0:
                bucket.append(waiting.pop())
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            with explaining_lost_peers():
                dist.all_reduce(flat)
            for tensor, total in zip(bucket, flat.split([member.numel() for member in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def shard(self, costs: Sequence[float], homes: Sequence[int | None] | None = None) -> list[int]:
        """A rank for each piece of work, so that the loads are about equal. On a tie, it is the one in `homes`."""
        loads, ranks = [0.0] * self.size, [0] * len(costs)
        for piece in sorted(range(len(costs)), key=lambda piece: -costs[piece]):
            home = homes[piece] if homes else None
            ranks[piece] = home if home is not None and loads[home] == min(loads) else loads.index(min(loads))
            loads[ranks[piece]] += costs[piece]
        return ranks

    def _send_call(self, method: Any, arguments: Any, shares: Sequence[Any] | None) -> None:
        if not self._in_step:
            raise ProcessLost
        self._in_step = False
        place = next(place for place, worker in enumerate(self._registered) if worker is method.__self__)
        self._broadcast((place, method.__name__, arguments, shares))

    def _broadcast(self, call: Any) -> Any:
        box = [call]
        with explaining_lost_peers():
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]


def _attempt(method: Callable[..., Item], *arguments: Any) -> tuple[Any, Exception | None]:
    try:
        return method(*arguments), None
    except (EtudeError, MemoryError, OSError, RuntimeError) as error:
        return None, error


@contextmanager
def explaining_lost_peers() -> Iterator[None]:
    """Turns the error of a broken connection into `ProcessLost`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise ProcessLost from error
        raise


@contextmanager
def joined_process_group(device: str) -> Iterator[ProcessGroup]:
    """Join the processes that `torchrun` or `accelerate launch` started."""
    on_gpus = device != "cpu" and torch.cuda.is_available()
    if device not in ("auto", "cpu", "cuda"):
        raise EtudeError(f"device is '{device}', but each process of this job needs its own. Use device=auto.")
    if on_gpus:
        if (index := int(os.environ["LOCAL_RANK"])) >= (count := torch.cuda.device_count()):
            raise EtudeError(f"This machine has {count} GPUs, and each process needs one. Start fewer.")
        torch.cuda.set_device(index)
    with explaining_lost_peers():
        if not dist.is_initialized():
            dist.init_process_group("nccl" if on_gpus else "gloo", timeout=PATIENCE)
        group = dist.new_group(backend="gloo", timeout=PATIENCE)
    try:
        with explaining_lost_peers():
            yield ProcessGroup(group)
    finally:
        dist.destroy_process_group(group)
