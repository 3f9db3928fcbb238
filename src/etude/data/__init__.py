"""Loads problems from files, hub data sets and Python objects."""

from etude.data.problems import load_demonstrations, load_problems

__all__ = ["load_demonstrations", "load_problems"]
