"""Files, hub sets and Python objects to problems."""

from etude.data.problems import load_demonstrations, load_problems

__all__ = ["load_demonstrations", "load_problems"]
