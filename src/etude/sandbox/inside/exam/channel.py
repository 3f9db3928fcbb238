"""Calls between two processes, of which one runs while the other waits."""

import _pickle as pickle
import io
import os
from _thread import RLock
from collections.abc import Callable
from functools import cache

from . import Any
from .files import Folder
from .ledger import Ledger
from .stand_ins import StandInClass


class Gone(BaseException):
    """The other process has ended, or sends nonsense."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(name)


def member(target: Any, name: str, owner: Any) -> Any:
    """What `owner` defines, or else the target's class, bound to the target."""
    found = vars(owner or next((base for base in type(target).__mro__ if name in vars(base)), object)).get(name)
    if found is None:
        raise TypeError(f"{type(target).__name__!r} object has no {name}")
    of_class = owner and isinstance(target, type) and not issubclass(owner, type)
    bind = getattr(type(found), "__get__", None)
    return bind(found, *((None, target) if of_class else (target, type(target)))) if bind else found


@cache
def _idle_loop() -> Any:
    return __import__("asyncio").new_event_loop()


def _start(awaitable: Any) -> Callable[..., tuple[Any, ...]]:
    """A function that lets the awaitable run a little, and returns its result in a tuple once it has one."""
    import asyncio

    async def run() -> Any:
        return await awaitable

    def poll(cancel: bool = False) -> tuple[Any, ...]:
        if cancel:
            task.cancel()
        if not loop.is_running():
            loop.run_until_complete(asyncio.wait([task], timeout=0.002))
        return (task.result(),) if task.done() else ()

    loop = asyncio._get_running_loop() or _idle_loop()
    task = loop.create_task(run())
    return poll


OPERATIONS: dict[str, Callable[..., Any]] = {
    "operate": lambda target, name, owner, args, keywords: member(target, name, owner)(*args, **dict(keywords)),
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "dir": dir,
    "copy": lambda target: __import__("copy").copy(target),
    "deepcopy": lambda target: __import__("copy").deepcopy(target),
    "await": _start,
}


class Channel:
    def __init__(self, fd: int, ledger: Ledger) -> None:
        self._reader, self._writer = os.fdopen(fd, "rb"), os.fdopen(os.dup(fd), "wb")
        self._folder = Folder()
        self._lock = RLock()
        self.ledger = ledger
        self.gone = False
        StandInClass.channel = self

    def news(self) -> Any:
        """What else has happened here, to go along with a message."""
        raise NotImplementedError

    def hear(self, news: Any) -> None:
        raise NotImplementedError

    def perform(self, operation: str, *args: Any) -> Any:
        raise NotImplementedError

    def operate(self, target: Any, name: str, owner: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.ask("operate", target, name, owner, args, tuple(keywords.items()))

    def ask(self, operation: str, *args: Any) -> Any:
        with self._lock:
            self._send(operation, *args)
            while (message := self._receive())[0] not in ("return", "argument", "raise"):
                self._send(*self._reply(*message))
                del message
        if message[0] == "raise":
            raise message[1]
        return _arguments(operation, args)[message[1]] if message[0] == "argument" else message[1]

    def serve(self) -> None:
        """Answer requests until the other side is gone. Threads may call that side back while one is performed."""
        self._lock.acquire()
        while True:
            message = self._receive()
            self._lock.release()
            message = self._reply(*message)
            self._lock.acquire()
            self._send(*message)
            del message

    def _reply(self, operation: str, *args: Any) -> tuple[str, Any]:
        try:
            result = self.perform(operation, *args)
        except Gone:
            raise
        except BaseException as error:
            return "raise", error.with_traceback(None)
        # A copied value that comes straight back is the same object, as `is` would find.
        same = (place for place, given in enumerate(_arguments(operation, args)) if given is result)
        place = None if self.ledger.knows(result) else next(same, None)
        return ("return", result) if place is None else ("argument", place)

    def _send(self, *message: Any) -> None:
        try:
            data = pickle.dumps((self._folder.changes(), self.ledger.pack((self.news(), *message))), 5)
            self._writer.write(len(data).to_bytes(8) + data)
            self._writer.flush()
        except Exception as error:
            self.gone = True
            raise Gone from error

    def _receive(self) -> tuple[Any, ...]:
        try:
            data = self._reader.read(int.from_bytes(self._reader.read(8)))
            files, packed = _PlainData(io.BytesIO(data)).load()
            self._folder.update(files)
            news, kind, *rest = self.ledger.unpack(*packed)
            self.hear(news)
        except Exception as error:
            self.gone = True
            raise Gone from error
        return kind, *rest


def _arguments(operation: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*args[3], *(value for _, value in args[4])) if operation == "operate" else ()
