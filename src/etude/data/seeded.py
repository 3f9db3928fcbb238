"""Seeds as problems, for an environment that needs no data."""

from etude.types import Problem, Row
from etude.utils.seeds import derive_seed

FIRST_HELD_OUT = 1_000_000_000


def seed_problems(count: int, held_out: bool) -> list[Problem]:
    seeds = range(first := FIRST_HELD_OUT * held_out, first + count)
    return [Problem(f"seed {seed}", None, {"seed": seed}, f"seed {seed}", has_prompt=False) for seed in seeds]


def seed_of(problem: Problem) -> int:
    """The row's own `seed`, or else a seed that is derived from the row's content."""
    seed = problem.row.get("seed")
    return seed if type(seed) is int else derive_seed(repr(problem.row)) % 2**31


def options_of(problem: Problem) -> Row | None:
    """The problem's row, or None if the problem is only a seed."""
    return None if problem.place == f"seed {problem.row.get('seed')}" else problem.row
