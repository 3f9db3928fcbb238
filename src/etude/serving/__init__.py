"""Talking to a trained model: `etude chat`, and `etude serve` with OpenAI's chat API."""
