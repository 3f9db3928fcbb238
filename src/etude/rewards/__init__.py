"""Scoring completions: users' functions, built-in verifiers and reward models."""
