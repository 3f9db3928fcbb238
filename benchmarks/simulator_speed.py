"""Steps a second of a Gymnasium MuJoCo task, in one process and in several. The sides take turns.

    python benchmarks/simulator_speed.py [--env Pusher-v5] [--processes 2]

Exits with 1 if two or more processes are under 1.7 times as fast.
"""

import argparse
import statistics
import sys
import time

import numpy as np

from etude.discovery import GymTask
from etude.discovery.arena import Arena

# The defaults' three seeds of 64.
WORLDS, STEPS, ROUNDS, TARGET = 192, 100, 3, 1.7


def rate(arena: Arena) -> float:
    worlds, rng = arena.open(WORLDS, 0), np.random.default_rng(0)
    worlds.reset()
    started = time.perf_counter()
    for _ in range(STEPS):
        worlds.step(arena.actions.taken(arena.actions.random(rng, WORLDS)))
    return WORLDS * STEPS / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="Pusher-v5")
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    task = GymTask(env=args.env, description="Random play.", success=lambda _: False)
    arenas = [Arena(task, processes=count, eager=True) for count in (1, args.processes)]
    one, several = map(statistics.median, zip(*([rate(arena) for arena in arenas] for _ in range(ROUNDS)), strict=True))
    print(f"{one:,.0f} steps a second in one process, and {several:,.0f} in {args.processes}: {several / one:.2f}×.")
    sys.exit(several < TARGET * one)
