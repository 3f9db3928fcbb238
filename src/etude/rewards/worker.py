"""A process that checks answers, a JSON line in and a line out. It ends itself when one takes too long.

It also ends when its input closes, so it never outlives the trainer.
"""

import faulthandler
import json
import logging
import signal
import sys

from etude.rewards.answers import is_right

MEMORY_BYTES = 2 << 30


def main() -> None:
    seconds = float(sys.argv[1])
    logging.disable()
    is_right(r"\boxed{x+1}", "1+x")  # Imports and first parses are slow, and not part of any deadline.
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        _end_after(seconds)
        try:
            verdict = is_right(*json.loads(line))
        except Exception:  # sympy raises many kinds on nonsense, and nonsense is a wrong answer.
            verdict = False
        _end_after(0)
        print(int(verdict), flush=True)


def _end_after(seconds: float) -> None:
    """Ends this process then, even inside one endless multiplication. Zero cancels that."""
    if sys.platform != "win32":
        # Only time on a processor counts, so a busy machine makes no right answer late.
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
