"""The experiments that run.py lists. Each is a function from `Options` to a `Table`, and its docstring is its help."""
