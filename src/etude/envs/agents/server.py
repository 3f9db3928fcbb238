"""The policy as a chat server on the loopback interface, for a run's agents."""

import asyncio
import gc
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

from etude.envs.agents.api import ChatApi
from etude.envs.agents.http import LOOPBACK, answering, base_url, listen
from etude.envs.agents.in_process import served_in_process
from etude.envs.agents.session import Session
from etude.rewards.calling import event_loop
from etude.utils.open_files import raise_file_limit

# Both ends of a connection, the three files of an event loop, and one to spare.
FILES_AN_EPISODE = 6


class ChatServer:
    """The server starts with the first episode, so that only the main process has one."""

    def __init__(self, roles: Sequence[str]) -> None:
        self._api, self._max_files = ChatApi(roles), raise_file_limit()
        self.max_episodes = max(1, self._max_files // 2 // FILES_AN_EPISODE)
        """How many episodes may run at once, in half of the files that this process may open."""
        self._running, self._url, self._admitted = ExitStack(), "", 0

    def admit(self, key: str, session: Session) -> str:
        """Send the requests with this key to the session, and return the base URL."""
        if not self._url:
            self._start()
        # A client that an earlier episode never closed holds its files until the garbage is collected.
        if self._admitted % self.max_episodes == 0 and psutil.Process().num_fds() > self._max_files // 4:
            gc.collect()
        self._admitted += 1
        self._api.sessions[key] = session
        return self._url

    def dismiss(self, key: str) -> None:
        self._api.sessions.pop(key, None)

    def _start(self) -> None:
        listener = listen(LOOPBACK, 0)
        self._url, port = base_url(listener), listener.getsockname()[1]
        self._running.enter_context(answering(listener, lambda *sent: asyncio.wrap_future(self._api.respond(*sent))))
        self._running.enter_context(served_in_process(LOOPBACK, port, self._api))
        # Async agents that wait for replies in `asyncio.to_thread` need a thread each, to be sampled in one batch.
        event_loop().set_default_executor(ThreadPoolExecutor(self.max_episodes))

    def close(self) -> None:
        self._running.close()
        self._url = ""
