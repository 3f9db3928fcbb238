"""Adapters from other styles of environment, and from other libraries' environments, to the runner's `Env`."""
