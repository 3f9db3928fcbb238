"""A program in its sandbox. States go in, and nothing but observations and rewards comes out."""

import json
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import Enum, auto
from typing import Any, NoReturn, Protocol

import numpy as np

from etude.config import SearchConfig
from etude.discovery.arena import Arena
from etude.discovery.programs import MAX_OBSERVATION, REWARD, Program, Rejected
from etude.discovery.simulators.worlds import Array, Fields, Step
from etude.errors import EtudeError
from etude.sandbox.process import Process, script

MAX_TERMS = 32
START_SECONDS = 120
# XLA would start several threads for each core, and each one's stack counts toward the limit on memory.
VARIABLES = {"JAX_PLATFORMS": "cpu", "NPROC": "1", "PJRT_NPROC": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}


Layout = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]


class Pay(Enum):
    """Where a sandbox's rewards come from."""

    SUCCESS = auto()
    PROGRAM = auto()
    PROGRAM_WITH_OWN = auto()


def pay_of(program: Program) -> Pay:
    if REWARD not in program.parts:
        return Pay.SUCCESS
    return Pay.PROGRAM_WITH_OWN if program.takes_own_reward else Pay.PROGRAM


class Interface(Protocol):
    """What training needs of an observation and a reward."""

    @property
    def size(self) -> int: ...

    @property
    def terms(self) -> list[str]: ...

    def begin(self, first: Fields) -> Array:
        """The observations of new episodes."""

    def advance(self, actions: Array, step: Step) -> tuple[Array, Array]:
        """The current observations, and the step's rewards: the total and then each term."""

    def is_cut_short(self, step: Step) -> Array:
        """Whether each episode ended with more reward still to come."""


class Sandboxed:
    def __init__(
        self, link: socket.socket, process: Process, layout: Layout, pay: Pay, arena: Arena, config: SearchConfig
    ) -> None:
        self._layout, self._pay = layout, pay
        self._link, self._reader = link, link.makefile("rb")
        self._process = process
        self._arena = arena
        self._config = config
        self._compiled_for: set[int] = set()
        self._waited = 0.0
        self.size = 0
        self.terms: list[str] = []
        link.settimeout(START_SECONDS)
        try:
            ready = self._reader.readline(64)
        except OSError:
            ready = b""
        if not ready:
            raise EtudeError(
                f"JAX does not start in the sandbox. Is sandbox.memory_mb too low? ({process.finish(5).error!s:.300})"
            )

    def close(self) -> None:
        self._reader.close()

    def begin(self, first: Fields) -> Array:
        count, actions = len(next(iter(first.values()))), self._arena.actions
        idle = actions.taken(np.zeros(count if actions.discrete else (count, actions.size)))
        answer = self._ask([*self._arrays(first), idle, np.zeros(count, np.float32)], continues=False)
        return self._finite(answer[:, : self.size])

    def advance(self, actions: Array, step: Step) -> tuple[Array, Array]:
        begun = self._arrays(step.current) if step.ended.any() else []
        own = np.asarray(step.own_rewards if self._pay is Pay.PROGRAM_WITH_OWN else np.zeros(len(actions)), np.float32)
        answer = self._finite(self._ask([*self._arrays(step.after), actions, own, *begun], continues=True))
        rewards = step.success[:, None].astype(np.float32) if self._pay is Pay.SUCCESS else answer[:, self.size :]
        return answer[:, : self.size], rewards

    def is_cut_short(self, step: Step) -> Array:
        if self._pay is Pay.PROGRAM_WITH_OWN and step.terminated is not None:
            # Success ends an episode only for the search: the environment would have gone on paying.
            return np.asarray(step.ended & ~step.terminated)
        return step.timed_out

    def _arrays(self, fields: Fields) -> list[Array]:
        return [np.asarray(fields[name], kind) for name, (kind, _) in self._layout.items()]

    def _ask(self, arrays: list[Array], continues: bool) -> Array:
        count, search = len(arrays[0]), self._config.search
        seconds = self._config.sandbox.seconds if count in self._compiled_for else search.compile_seconds
        self._compiled_for.add(count)
        header = struct.pack("III", count, sum(array.nbytes for array in arrays), continues)
        started = time.perf_counter()
        try:
            self._link.settimeout(seconds)
            self._link.sendall(b"".join([header, *(array.tobytes() for array in arrays)]))
            if not self.size:
                self._read_form()
            wanted = 4 * count * (self.size + 1 + len(self.terms))
            data = self._reader.read(wanted)
        except TimeoutError:
            raise Rejected(f"It gave no answer within {seconds:g} seconds.") from None
        except OSError:
            self._explain_end()
        if len(data) < wanted:
            self._explain_end()
        self._waited += time.perf_counter() - started
        if self._waited > search.program_seconds:
            raise Rejected(f"It is too slow: it took over {search.program_seconds:g} seconds in all.")
        return np.frombuffer(data, np.float32).reshape(count, -1)

    def _read_form(self) -> None:
        try:
            form = json.loads(self._reader.readline(1 << 16))
            size, terms = int(form["size"]), list(map(str, form["terms"]))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            self._explain_end()
        if not 1 <= size <= MAX_OBSERVATION:
            raise Rejected(f"The observation has {size} entries, and must have 1 to {MAX_OBSERVATION}.")
        if len(terms) > MAX_TERMS:
            raise Rejected(f"The reward has {len(terms)} terms, and may have {MAX_TERMS}.")
        self.size, self.terms = size, terms

    def _explain_end(self) -> NoReturn:
        raise Rejected(self._process.finish(2).error or "It ended without an answer.") from None

    def _finite(self, answer: Array) -> Array:
        if np.isfinite(answer).all():
            return answer
        names = [*(f"Entry {index} of the observation" for index in range(self.size)), "The reward"]
        names += [f"The reward's term '{term}'" for term in self.terms]
        broken = np.flatnonzero(~np.isfinite(answer).all(0))
        column = broken[0] if broken[0] < self.size else broken[-1]
        kind = "NaN" if np.isnan(answer[:, column]).any() else "infinite"
        raise Rejected(f"{names[column]} is {kind} on a real transition.")


class Divided:
    """A program in two sandboxes, so that the observation's process never holds a privileged field."""

    def __init__(self, observer: Sandboxed, payer: Sandboxed) -> None:
        self._observer, self._payer = observer, payer

    @property
    def size(self) -> int:
        return self._observer.size

    @property
    def terms(self) -> list[str]:
        return self._payer.terms

    def begin(self, first: Fields) -> Array:
        self._payer.begin(first)
        return self._observer.begin(first)

    def advance(self, actions: Array, step: Step) -> tuple[Array, Array]:
        return self._observer.advance(actions, step)[0], self._payer.advance(actions, step)[1]

    def is_cut_short(self, step: Step) -> Array:
        return self._payer.is_cut_short(step)


@contextmanager
def running(source: str, pay: Pay, arena: Arena, config: SearchConfig) -> Iterator[Interface]:
    """Runs a program in its sandbox."""
    is_divided = pay is not Pay.SUCCESS and bool(arena.privileged)
    with _started(source, True, Pay.SUCCESS if is_divided else pay, arena, config) as observer:
        if not is_divided:
            yield observer
            return
        with _started(source, False, pay, arena, config) as payer:
            yield Divided(observer, payer)


@contextmanager
def _started(source: str, observes: bool, pay: Pay, arena: Arena, config: SearchConfig) -> Iterator[Sandboxed]:
    fields = arena.observable if observes else arena.layout
    layout = [*fields.values(), arena.actions.form, (np.dtype(np.float32), ())]
    files = {"main.py": script("interface_server.py"), "state_view.py": script("state_view.py"), "program.py": source}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        job = {
            "fd": theirs.fileno(),
            "names": list(fields),
            "withheld": arena.privileged if observes else [],
            "layout": [(kind.str, shape) for kind, shape in layout],
            "step_bytes": sum(kind.itemsize * int(np.prod(shape)) for kind, shape in layout),
            "observes": observes,
            "rewards": pay is not Pay.SUCCESS,
            "takes_own_reward": pay is Pay.PROGRAM_WITH_OWN,
        }
        with config.sandbox.make().start(files, json.dumps(job), [theirs.fileno()], VARIABLES, lasting=True) as process:
            theirs.close()
            with closing(Sandboxed(ours, process, fields, pay, arena, config)) as interface:
                yield interface
