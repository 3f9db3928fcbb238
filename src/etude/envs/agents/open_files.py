"""How many episodes of an agent may run at once, under the process's limit on open files."""

import gc

import psutil

from etude.utils.open_files import raise_file_limit

# Both ends of a connection, the three files of an event loop, and one to spare.
FILES_AN_EPISODE = 6


class FileBudget:
    """Raises the soft limit towards the hard one, and gives the episodes half of it."""

    def __init__(self) -> None:
        self._limit = raise_file_limit()
        self.episodes = max(1, self._limit // 2 // FILES_AN_EPISODE)
        self._admitted = 0

    def admit(self) -> None:
        """A client that an earlier episode never closed holds its files until the garbage is collected."""
        if self._admitted % self.episodes == 0 and psutil.Process().num_fds() > self._limit // 4:
            gc.collect()
        self._admitted += 1
