"""Environments for teams: the protocol, and the built-in ones."""
