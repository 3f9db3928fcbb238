"""From settings to an assessor, in the search's process or in a worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config import Config, Settings, load_config
from etude.config.discovery import OPENAI_KEY
from etude.config.schema import COMMON, DISCOVERY, KEYS
from etude.discovery.folder import SearchFolder
from etude.discovery.simulators.bundled import PAPER_BUDGETS, bundled_task
from etude.errors import EtudeError, brief, scrubbing_errors, unusable
from etude.utils import plugins
from etude.utils.cores import usable_cores
from etude.utils.files import cache_folder
from etude.utils.secrets import child_variables

if TYPE_CHECKING:
    from etude.discovery.assessment import Assessor

# Each holds its own JAX, so more must be asked for.
USUAL_PROCESSES = 8
FROM_PYTHON = "<python> task"
EXTRA = ("cloudpickle", "flax", "gymnasium", "jax", "jaxlib", "mujoco", "optax", "PIL", "ribs", "xminigrid")


def as_begun(settings: Settings) -> Settings:
    """What the settings mean to the search in their `out`, if one has begun."""
    return SearchFolder(Path(_config(settings)[0].out)).as_begun(settings)


def _config(settings: Settings) -> tuple[Config, Any]:
    task = settings.get("task.use")
    if task is None:
        raise EtudeError(
            "No task is set. Name a recipe, as in `etude discover grid-easy`, or add task.use=FILE.py:NAME."
        )
    if foreign := [key for key in settings if key in KEYS and key.partition(".")[0] not in DISCOVERY | COMMON]:
        instead = {"steps": "search.iterations or ppo.steps", "model": "proposer.model"}.get(foreign[0])
        raise EtudeError(f"{foreign[0]} is a setting of `etude train`.{f' Did you mean {instead}?' if instead else ''}")
    config = load_config(settings | {"task.use": task if isinstance(task, str) else FROM_PYTHON})
    if config.search.budget == "paper":
        if config.task.use not in PAPER_BUDGETS:
            raise EtudeError("search.budget=paper is for the bundled tasks. Set ppo.steps and ppo.short_steps instead.")
        config.ppo.short_steps, config.ppo.steps = PAPER_BUDGETS[config.task.use]
    if task == FROM_PYTHON:
        raise EtudeError("This search's task was a Python object. Give it again, or set task.use=FILE.py:NAME.")
    return config, config.task.use if isinstance(task, str) else task


def task_variables(config: Config) -> dict[str, str]:
    """For a process that runs the task's code, which may read any of the user's variables but the proposer's key."""
    return child_variables(*os.environ.keys() - {config.proposer.key_variable, OPENAI_KEY})


@contextmanager
def assessing(settings: Settings) -> Iterator["Assessor"]:
    with scrubbing_errors(), _assessing(*_config(settings)) as assessor:
        yield assessor


@contextmanager
def _assessing(config: Config, task: Any) -> Iterator["Assessor"]:
    config.sandbox.make().check()
    if config.search.workers > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share the GPU.
    try:
        _prepare_jax()

        from etude.discovery.arena import Arena
        from etude.discovery.assessment import Assessor

        reference = task if isinstance(task, str) and plugins.is_reference(task) else None
        if isinstance(task, str):
            task = plugins.load(task, "task", {}, "task") if reference else bundled_task(task)
        spare = 1 if config.search.ray else min(USUAL_PROCESSES, max(1, usable_cores() // config.search.workers))
        sharing = {"processes": config.task.processes or spare, "eager": bool(config.task.processes)}
        arena = Arena(
            task() if callable(task) else task,
            config.task.physics,
            reference=reference,
            variables=task_variables(config),
            **sharing,
        )
        config.ppo = config.ppo.for_actions(arena.actions.size, arena.actions.discrete)
        yield Assessor(arena, config)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in EXTRA:
            raise EtudeError(f"The task needs a package that is not installed ({brief(error)}).") from error
        raise EtudeError(
            f"Discovery needs {error.name}. Run `pip install 'etude-rl[discovery]'`, or `make setup` in a checkout."
        ) from error
    except OSError as error:
        raise unusable(error) from error
    except MemoryError as error:
        raise EtudeError("Out of memory. Lower ppo.envs, ppo.horizon or search.seeds.") from error


def _prepare_jax() -> None:
    import jax

    # A step is far too small to gain from a hand-over between threads.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not (jax.config.jax_compilation_cache_dir or os.environ.get("JAX_COMPILATION_CACHE_DIR")):  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
