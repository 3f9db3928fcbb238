"""Etude: reinforcement learning for language models that spends compute only where it teaches something."""

from etude.api import Result, discover, evaluate, train
from etude.errors import EtudeError

__all__ = ["EtudeError", "Result", "discover", "evaluate", "train"]
