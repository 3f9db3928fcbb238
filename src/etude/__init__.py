"""Etude: reinforcement learning for language models that spends compute only where it teaches something."""

from etude.api import Result, chat, discover, evaluate, export, train
from etude.errors import EtudeError
from etude.protocols import Allocator, Callback, Curriculum, Env, Objective, Step
from etude.types import Suspect

__all__ = [
    "Allocator",
    "Callback",
    "Curriculum",
    "Env",
    "EtudeError",
    "Objective",
    "Result",
    "Step",
    "Suspect",
    "chat",
    "discover",
    "evaluate",
    "export",
    "train",
]
