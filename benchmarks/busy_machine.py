"""A step with a busy process on each core, against a quiet one. It takes step_speed.py's options.

    python benchmarks/busy_machine.py --gsm8k PATH/train.jsonl

A fair share of the cores would make it twice as slow. Exits with 1 if it is over three times as slow.
"""

import statistics
import subprocess
import sys

from step_speed import measure

from etude.utils.cores import allowed_cores

LIMIT = 3


def step_seconds() -> float:
    return statistics.median(measure("etude", "informative")["seconds"])


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        sys.exit(__doc__)
    quiet = step_seconds()
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(allowed_cores())]
    try:
        busy = step_seconds()
    finally:
        for other in others:
            other.kill()
    print(f"A quiet step takes {quiet:.1f} s, and a busy one {busy:.1f} s: {busy / quiet:.1f}× as long.")
    sys.exit(busy > LIMIT * quiet)
