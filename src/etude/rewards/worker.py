"""The `math` reward's worker process, which ends itself when an answer takes too long to check."""

import faulthandler
import logging
import signal
import sys
from collections.abc import Callable
from functools import partial

from etude.rewards.answers import is_right

MEMORY_BYTES = 2 << 30


def serve_answers(seconds: float) -> Callable[..., bool]:
    logging.disable()
    is_right(r"\boxed{x+1}", "1+x")  # Imports and first parses are slow, and not part of any deadline.
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    return partial(_check, seconds)


def _check(seconds: float, *case: str) -> bool:
    _end_after(seconds)
    try:
        return is_right(*case)
    except Exception:  # sympy raises many kinds on nonsense, and nonsense is a wrong answer.
        return False
    finally:
        _end_after(0)


def _end_after(seconds: float) -> None:
    """End this process after so many seconds, even inside one endless multiplication. Zero cancels that."""
    if sys.platform != "win32":
        # Only time on a processor counts, so a busy machine makes no right answer late.
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()
