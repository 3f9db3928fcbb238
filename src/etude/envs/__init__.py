"""Environments. `opening.py` picks the adapter for what a user gives, and an `EnvSpec` describes the result."""
