"""Tuning a program's constants, which needs no proposer."""

import numpy as np

from etude.discovery.programs import Program

MOST_CHANGED = 3
# A constant is multiplied or divided by a factor in this range. A smaller change is lost in the noise of training.
FACTORS = (1.5, 5.0)


def tuned(program: Program, rng: np.random.Generator) -> str:
    """The program's source, with a few of its constants scaled at random."""
    constants, text = program.constants(), program.source.encode()
    chosen = rng.permutation(len(constants))[: rng.integers(MOST_CHANGED) + 1]
    for start, end, value in sorted((constants[index] for index in chosen), reverse=True):
        factor = np.exp(rng.choice([-1, 1]) * rng.uniform(*np.log(FACTORS)))
        text = text[:start] + repr(float(f"{value * factor:.2g}")).encode() + text[end:]
    return text.decode()
