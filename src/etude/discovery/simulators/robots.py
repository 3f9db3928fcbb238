"""A robot's task is written once, for NumPy and for JAX, and runs on native MuJoCo or on MJX."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco.batch import Batch
from PIL import Image, ImageDraw

from etude.discovery.simulators.jax_worlds import actions_of
from etude.discovery.simulators.worlds import Array, Fields, Step, endings
from etude.discovery.tasks import JaxTask

CONTROL_SECONDS = 0.02
MAX_STEPS = 500
PICTURE_SIDE = 240
WORLDS_PER_THREAD = 16


class Robot:
    """A robot's task. `xp` is numpy or jax.numpy, `luck` an episode's uniform draws, and arrays may be batched."""

    description: str
    xml: str
    home: tuple[float, ...]
    draws: int
    tolerance: float
    """The mean error, in metres, under which an episode succeeds."""
    window: tuple[float, float, float]
    """The picture's left edge, lower edge and side, in metres."""

    def __init__(self, severity: float) -> None:
        self.severity = severity
        self.model = mujoco.MjModel.from_xml_string(self.xml)
        self.substeps = round(CONTROL_SECONDS / self.model.opt.timestep)
        self.rest = np.array(self.home[-self.model.nu :])

    def drive(self, xp: Any, data: Any, luck: Any, step: Any, action: Any) -> tuple[Any, Any]:
        """The joints' targets, and the force on the first body."""
        raise NotImplementedError

    def view(self, xp: Any, data: Any, luck: Any, step: Any) -> dict[str, Any]:
        raise NotImplementedError

    def error(self, xp: Any, view: dict[str, Any]) -> tuple[Any, Any]:
        """The error in metres, and whether the episode has failed."""
        raise NotImplementedError

    def state(self, xp: Any, data: Any, luck: Any, step: Any, mean_error: Any) -> dict[str, Any]:
        view = self.view(xp, data, luck, step)
        error, failed = self.error(xp, view)
        mean_error = xp.where(step > 0, mean_error + (error - mean_error) / xp.maximum(step, 1), 0.0)
        return view | {"step": step, "mean_error": mean_error, "failed": failed, "skeleton": data.xpos}

    def draw(self, state: Any) -> Any:
        """The robot from the side, as a stick figure."""
        image = Image.new("RGB", (PICTURE_SIDE, PICTURE_SIDE), "white")
        pen, (left, bottom, side) = ImageDraw.Draw(image), self.window

        def pixel(point: Any) -> tuple[float, float]:
            return (point[0] - left) / side * PICTURE_SIDE, (1 - (point[2] - bottom) / side) * PICTURE_SIDE

        pen.line([pixel((left, 0, 0)), pixel((left + side, 0, 0))], "grey", 2)
        for body, parent in enumerate(self.model.body_parentid):
            if parent or self.model.nq == self.model.nu:
                pen.line([pixel(state.skeleton[parent]), pixel(state.skeleton[body])], "navy", 4)
        pen.circle(pixel(vars(state).get("target_position", (0, 0, 0))), 5, outline="red", width=2)
        return np.asarray(image)


@dataclass(frozen=True, kw_only=True, eq=False)
class RobotTask(JaxTask):
    robot: Robot


class _Mjx:
    def __init__(self, robot: Robot) -> None:
        self._robot = robot

    @cached_property
    def _parts(self) -> tuple[Any, Any, Any]:
        from mujoco import mjx

        robot, data = self._robot, mujoco.MjData(self._robot.model)
        data.qpos, data.ctrl = robot.home, robot.rest
        mujoco.mj_forward(robot.model, data)
        with jax.ensure_compile_time_eval():
            return mjx, mjx.put_model(robot.model), mjx.put_data(robot.model, data)

    def _state(self, data: Any, luck: Any, step: Any, mean_error: Any) -> dict[str, Any]:
        physics = {name: getattr(data, name) for name in ("qpos", "qvel", "ctrl", "qacc_warmstart")}
        return self._robot.state(jnp, data, luck, step, mean_error) | {"physics": physics, "luck": luck}

    def reset(self, key: Any) -> dict[str, Any]:
        return self._state(self._parts[2], jax.random.uniform(key, (self._robot.draws,)), jnp.int32(0), 0.0)

    def step(self, state: dict[str, Any], action: Any) -> dict[str, Any]:
        mjx, model, data = self._parts
        data = data.replace(**state["physics"])
        targets, force = self._robot.drive(jnp, data, state["luck"], state["step"], action)
        data = data.replace(ctrl=targets, xfrc_applied=data.xfrc_applied.at[1, :3].set(force))
        data = jax.lax.fori_loop(0, self._robot.substeps, lambda _, current: mjx.step(model, current), data)
        return self._state(data, state["luck"], state["step"] + 1, state["mean_error"])


def robot_task(robot: Robot) -> RobotTask:
    def within(state: Any) -> Any:
        return (state["mean_error"] < robot.tolerance) & ~state["failed"]

    physics, ones = _Mjx(robot), np.ones(robot.model.nu)
    return RobotTask(
        robot=robot,
        description=robot.description,
        reset=physics.reset,
        step=physics.step,
        actions=(-ones, ones),
        max_steps=MAX_STEPS,
        success=within,
        judge_at_end=True,
        failure=lambda state: state["failed"],
        hidden=("mean_error", "failed", "skeleton", "physics", "luck"),
        measures={"share_of_steps_within_tolerance": within},
        draw=robot.draw,
    )


class NativeSimulator:
    def __init__(self, task: RobotTask, threads: int = 1) -> None:
        self.task, self.actions, self.max_steps = task, actions_of(task), task.max_steps
        self._threads = threads

    def open(self, count: int, seed: int) -> "NativeWorlds":
        return NativeWorlds(self.task, count, seed, self._threads)


class NativeWorlds:
    def __init__(self, task: RobotTask, count: int, seed: int, threads: int = 1) -> None:
        self._task, self._robot = task, task.robot
        self._rng = np.random.default_rng(seed)
        self._batch = Batch(task.robot.model, count, nthread=max(1, min(threads, count // WORLDS_PER_THREAD)))
        self._batch.bind("xpos")
        self._luck, self._mean_error = np.zeros((count, task.robot.draws)), np.zeros(count)
        self._steps = np.zeros(count, np.int32)

    def _fields(self) -> Fields:
        state = self._robot.state(np, self._batch, self._luck, self._steps, self._mean_error)
        return {
            name: values.astype(np.float32 if values.dtype.kind == "f" else values.dtype)
            for name, values in state.items()
        }

    def _begin(self, worlds: Array) -> Fields:
        batch = self._batch
        batch.reset(worlds)
        batch.qpos[worlds], batch.ctrl[worlds] = self._robot.home, self._robot.rest
        batch.forward(worlds)
        self._luck[worlds], self._steps[worlds] = self._rng.random((len(worlds), self._robot.draws)), 0
        return self._fields()

    def reset(self) -> Fields:
        return self._begin(np.arange(len(self._steps)))

    def step(self, actions: Array) -> Step:
        task, batch = self._task, self._batch
        batch.ctrl[:], batch.xfrc_applied[:, 1, :3] = self._robot.drive(np, batch, self._luck, self._steps, actions)
        batch.step(nstep=self._robot.substeps)
        self._steps += 1
        after = current = self._fields()
        ended, timed_out, success = endings(task.success(after), after["failed"], self._steps >= MAX_STEPS, True)
        if ended.any():
            current = self._begin(ended.nonzero()[0])
        self._mean_error = after["mean_error"]
        measures = {name: measure(after) for name, measure in task.measures.items()}
        return Step(after, current, ended, timed_out, success, measures)
