"""Plumbing that knows nothing of reinforcement learning: files, processes, secrets and users' code."""
