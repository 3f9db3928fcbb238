"""The global random generators, lent to a library that draws from them."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_LENT = threading.Lock()


class OwnGenerators:
    """A private state of Python's and NumPy's global generators, so that episodes side by side do not mix draws."""

    def __init__(self, seed: int) -> None:
        self._state: Any = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with _LENT:
            usual = _swap(self._state)
            try:
                yield
            finally:
                self._state = _swap(usual)


def _swap(state: Any) -> Any:
    before = random.getstate(), np.random.get_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before
