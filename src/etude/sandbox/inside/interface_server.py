"""Answers batches of states with a program's observations and rewards. The simulator and its verdicts are outside."""

import json
import math
import os
import struct
import sys
import traceback
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from state_view import StateView, total_and_terms

Layout = list[tuple[str, list[int]]]
# XLA's older code generator takes half the time, which is most of what a weak candidate costs.
QUICK_TO_COMPILE = {"xla_cpu_use_fusion_emitters": False}


def _numbers(value: Any, what: str, rank: int) -> Any:
    wanted = "a vector" if rank else "a scalar"
    if value is None or isinstance(value, dict | str | StateView):
        raise TypeError(f"{what} must be {wanted}, not {type(value).__name__}.")
    array = jnp.asarray(value, jnp.float32)
    if array.ndim != rank and (rank or array.size != 1):
        raise TypeError(f"{what} must be {wanted}, but has shape {array.shape}.")
    return array if rank else array.reshape(1)


def _unpacked(data: bytes, layout: Layout, count: int) -> list[Any]:
    arrays, start = [], 0
    for kind, shape in layout:
        arrays.append(np.frombuffer(data, kind, count * math.prod(shape), start).reshape(count, *shape))
        start += arrays[-1].nbytes
    return arrays


def serve(job: dict[str, Any], reader: Any, writer: Any) -> None:
    program = sys.modules["program"] = type(sys)("program")
    path = os.path.join(os.path.dirname(sys.modules["state_view"].__file__ or ""), "program.py")
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(program))
    names, width = job["names"], len(job["names"])
    described: dict[str, Any] = {}

    def answer(before: list[Any], action: Any, own_reward: Any, after: list[Any], current: list[Any]) -> Any:
        views = [StateView.widened(dict(zip(names, arrays, strict=True))) for arrays in (before, after, current)]
        seen = program.get_observation(views[2]) if job["observes"] else [0.0]
        observation = _numbers(seen, "get_observation's result", 1)
        given = {"own_reward": own_reward} if job["takes_own_reward"] else {}
        reward = program.compute_reward(views[0], action, views[1], **given) if job["rewards"] else 0.0
        total, terms = total_and_terms(reward)
        rewards = [_numbers(term, f"The reward's term '{name}'", 0) for name, term in terms.items()]
        described.update(size=len(observation), terms=[str(name)[:80] for name in terms])
        return jnp.concatenate([observation, _numbers(total, "compute_reward's result", 0), *rewards])

    compiled, before = jax.jit(jax.vmap(answer), compiler_options=QUICK_TO_COMPILE), None
    while header := reader.read(12):
        count, size, continues = struct.unpack("III", header)
        # The state after the step, the action, the task's own reward and, if an episode has begun, the current state.
        layout = job["layout"] + (job["layout"][:width] if size > count * job["step_bytes"] else [])
        arrays = _unpacked(reader.read(size), layout, count)
        after, current = arrays[:width], arrays[width + 2 :] or arrays[:width]
        arguments = before if continues else after, *arrays[width : width + 2], after, current
        if not described:
            compiled.eval_shape(*arguments)
            writer.write(json.dumps(described).encode() + b"\n")
            writer.flush()
        writer.write(np.asarray(compiled(*arguments)).tobytes())
        writer.flush()
        before = current


def main() -> None:
    job = json.load(sys.stdin)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.devices()
    reader, writer = os.fdopen(job["fd"], "rb"), os.fdopen(os.dup(job["fd"]), "wb")
    writer.write(b"ready\n")
    writer.flush()
    try:
        serve(job, reader, writer)
    except BaseException as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith("/program.py")
        ]
        lines = [f"line {frame.lineno}, in {frame.name}: {frame.line:.200}" for frame in frames[-4:]]
        reason = "It ran out of memory." if isinstance(error, MemoryError) or "EXHAUSTED" in str(error) else error
        if isinstance(error, AttributeError) and job["withheld"]:
            reason = f"{reason} Only the reward may read the privileged {', '.join(job['withheld'])}."
        print(*lines, f"{type(error).__name__}: {reason!s:.700}", sep="\n", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    main()
