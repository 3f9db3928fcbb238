"""Turning samples into an update."""
