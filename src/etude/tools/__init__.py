"""Python functions that one agent may call."""
