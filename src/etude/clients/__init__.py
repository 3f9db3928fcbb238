"""Requests to model servers. Only `retries` may be imported at start-up, since `openai` is slow to import."""
