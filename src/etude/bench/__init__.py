"""Loaded policies with their engines and learners: what training, warm start and evaluation all work on."""
