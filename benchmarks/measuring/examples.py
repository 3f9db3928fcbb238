"""The settings of the examples in examples/, which the experiments on a pretrained model share."""

import importlib
import sys
from types import ModuleType

from etude.config.sources import flatten
from measuring.options import Options
from measuring.results import ROOT

TINY_ROWS = 16


def example(script: str) -> ModuleType:
    """A script such as `word_problems.team`, imported by a name under which a run's own process finds its reward."""
    # The team's script imports the one agent's as `train`.
    sys.path += [
        folder for folder in (str(ROOT / "examples"), str(ROOT / "examples/word_problems")) if folder not in sys.path
    ]
    return importlib.import_module(script)


def example_task(options: Options, script: str, **variant: object) -> dict:
    """The script's settings by dotted key, with the data folder's rows, for independent draws and no imitation."""
    task = flatten(example(script).settings(options.data, **variant)) | {
        "imitation.use": False,
        "rollout.distinct": False,
    }
    return task | {key: rows[:TINY_ROWS] for key, rows in task.items() if options.tiny and isinstance(rows, list)}
