"""The sessions of one OpenEnv server, which may allow fewer at once than a batch has episodes."""

import asyncio
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from openenv.core.generic_client import GenericEnvClient

from etude.types import Row

FULL = re.compile(r"\d+/(\d+) sessions.*CAPACITY_REACHED", re.DOTALL)
RETRY_SECONDS = 0.05


@dataclass(eq=False)
class Session:
    client: Any
    opening: Any
    """The result of its reset."""
    is_open: bool = True


@dataclass
class Sessions:
    """All of a batch is reset before any of it is played. So a session gives way, until its episode's first move."""

    url: str
    headers: Mapping[str, str]
    limit: int
    """It falls to the server's own, once that has refused a session."""
    seconds: float
    _open: int = 0
    _unplayed: list[Session] = field(default_factory=list)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def open(self, arguments: Row, to_play: bool) -> Session:
        """A session that has been reset with these arguments."""
        refused_since = None
        while True:
            await self._make_room()
            self._open += 1
            client = GenericEnvClient(self.url, message_timeout_s=self.seconds, headers=dict(self.headers))
            session = Session(client, None)
            try:
                session.opening = await client.reset(**arguments)
            except BaseException as error:
                await self.close(session)
                refused_since = refused_since or time.monotonic()
                # The server may still be ending a session of ours, or others may be using it.
                if not (full := FULL.search(str(error))) or self._is_shut_out(refused_since):
                    raise
                self.limit = min(self.limit, int(full[1]))
                await asyncio.sleep(RETRY_SECONDS)
                if self._unplayed:
                    await self.close(self._unplayed[-1])
                continue
            if not to_play:
                self._unplayed.append(session)
                self._changed.set()
            return session

    def _is_shut_out(self, since: float) -> bool:
        return time.monotonic() - since > self.seconds and not self._open

    async def _make_room(self) -> None:
        while self._open >= self.limit:
            if self._unplayed:
                await self.close(self._unplayed[-1])
            else:
                self._changed.clear()
                await self._changed.wait()

    def keep(self, session: Session) -> None:
        if session in self._unplayed:
            self._unplayed.remove(session)

    async def close(self, session: Session) -> None:
        if not session.is_open:
            return
        session.is_open = False
        self.keep(session)
        try:
            await session.client.close()
        finally:
            self._open -= 1
            self._changed.set()
