"""What tests of several packages use."""

import re
import subprocess
import sys
from pathlib import Path

from etude.algorithms.objectives import OBJECTIVES
from etude.algorithms.registry import Registry
from etude.protocols import Run
from etude.teams import Environment, Outcome

TESTS = Path(__file__).parent
ROOT = TESTS.parent
RLOO, GRPO, DR_GRPO = (OBJECTIVES[name]() for name in ("rloo", "grpo", "dr-grpo"))


def etude(*words, python=()):
    return subprocess.run([sys.executable, *python, "-m", "etude", *words], capture_output=True, text=True)


def make_curriculum(config, bank):
    return Registry().curriculum(config.curriculum.use, Run(config, bank))


class Digits(Environment):
    """`high` is paid for high digits and `low` for low ones, on one prompt. A reply that starts with 9 ends it."""

    roles = ("high", "low")

    def start(self, problem):
        return [problem.prompt]

    def prompt(self, state, role):
        return state[0]

    def step(self, state, role, reply):
        state.append(reply)
        value = int(reply[0]) / 9 if reply[:1].isdigit() else 0.5
        ends = reply[:1] == "9" and role == "low"
        return Outcome(state, team=value if role == "high" else 1 - value, local=0.25, done=ends, success=ends)


def write_manuals_classes():
    """mine.py, with the classes of docs/extending.md and without its runs."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    Path("mine.py").write_text("\n\n".join(example.rpartition("\n\n\n")[0] for example in examples))
