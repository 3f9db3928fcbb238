"""Sampling through vLLM's HTTP server. Written against the source of vLLM 0.36.0."""
