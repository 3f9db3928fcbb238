"""The recipes' tasks by name. Each imports only its own simulator."""

from etude.discovery.tasks import JaxTask


def make(name: str) -> JaxTask:
    if name.startswith("grid-"):
        from etude.discovery.simulators.grids import grid_task

        return grid_task(name)

    from etude.discovery.simulators.go1 import Go1
    from etude.discovery.simulators.panda import Panda
    from etude.discovery.simulators.robots import robot_task

    robot = Panda if name == "panda" else Go1
    return robot_task(robot(1.0), shifted=robot_task(robot(1.5)))
