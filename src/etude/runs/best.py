"""Which of two evaluations is the better."""

from etude.types import Row


def is_better(new: Row, old: Row) -> bool:
    """By `accuracy` where both have one, and then by `reward`. A figure that was not measured is None."""
    names = [name for name in ("accuracy", "reward") if new[name] is not None and old[name] is not None]
    return [new[name] for name in names] > [old[name] for name in names]
