"""The recipes' tasks by name. Each imports only its own simulator."""

from dataclasses import replace

from etude.discovery.tasks import JaxTask
from etude.errors import EtudeError, suggestion

# The PPO steps of the paper's short and full runs. The robots' runs were on thousands of simulations at once.
PAPER_BUDGETS = {
    "grid-easy": (500_000, 1_000_000),
    "grid-medium": (1_000_000, 2_000_000),
    "grid-hard": (3_000_000, 5_000_000),
    "panda": (0, 15_000_000),
    "go1": (6_000_000, 30_000_000),
}
# How much faster or stronger the shift is, and Go1's other conditions, which stop short of it.
SHIFT, HARDER = 1.5, (1.2, 1.4)


def bundled_task(name: str) -> JaxTask:
    """One of the recipes' tasks. The robots' `reset` and `step` use MJX."""
    if name not in PAPER_BUDGETS:
        raise EtudeError(
            f"Unknown task '{name}'.{suggestion(name, PAPER_BUDGETS)} Use {', '.join(map(repr, PAPER_BUDGETS))}, "
            "or 'file.py:name' for a JaxTask or GymTask of your own."
        )
    if name.startswith("grid-"):
        from etude.discovery.simulators.grids import grid_task

        return grid_task(name)

    from etude.discovery.simulators.go1 import Go1
    from etude.discovery.simulators.panda import Panda
    from etude.discovery.simulators.robots import robot_task

    if name == "panda":
        return replace(robot_task(Panda(1.0)), shifted=robot_task(Panda(SHIFT)))
    harder = [
        replace(robot_task(Go1(times)), description=f"In one, pushes are {times}× as strong.") for times in HARDER
    ]
    return replace(robot_task(Go1(1.0)), conditions=harder, shifted=robot_task(Go1(SHIFT)))
