"""Hashes of a user's code and of a model's weights, by which a run knows what it was trained on."""
