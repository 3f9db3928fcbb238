"""From settings to an assessor, in the search's process or in a worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from etude.config import SearchConfig, Settings, load_as
from etude.config.discovery import OPENAI_KEY
from etude.config.section import FROM_PYTHON
from etude.discovery.simulators.bundled import PAPER_BUDGETS, bundled_task
from etude.discovery.tasks import load_task
from etude.errors import EtudeError, brief, scrubbing_errors, unusable
from etude.utils import plugins
from etude.utils.cores import usable_cores
from etude.utils.files import cache_folder
from etude.utils.secrets import child_variables

if TYPE_CHECKING:
    from etude.discovery.assessment import Assessor

# Each holds its own JAX, so more must be asked for.
USUAL_PROCESSES = 8
GIVEN_TASK = f"{FROM_PYTHON}task"
EXTRA = ("cloudpickle", "flax", "gymnasium", "jax", "jaxlib", "mujoco", "optax", "PIL", "xminigrid")


def search_config(settings: Settings) -> SearchConfig:
    task = settings.get("task.use")
    if task is None:
        raise EtudeError(
            "No task is set. Name a recipe, as in `etude discover grid-easy`, or add task.use=FILE.py:NAME."
        )
    config = load_as(SearchConfig, settings | {"task.use": task if isinstance(task, str) else GIVEN_TASK})
    if config.search.budget == "paper":
        if config.task.use not in PAPER_BUDGETS:
            raise EtudeError("search.budget=paper is for the bundled tasks. Set ppo.steps and ppo.short_steps instead.")
        config.ppo.short_steps, config.ppo.steps = PAPER_BUDGETS[config.task.use]
    if task == GIVEN_TASK:
        raise EtudeError("This search's task was a Python object. Give it again, or set task.use=FILE.py:NAME.")
    return config


def task_variables(config: SearchConfig) -> dict[str, str]:
    """The environment of a process that runs the task's code: all the user's variables but the proposer's key."""
    return child_variables(*os.environ.keys() - {config.proposer.key_variable, OPENAI_KEY})


@contextmanager
def assessing(settings: Settings, workers: int = 1) -> Iterator["Assessor"]:
    """Yields the assessor of these settings, and turns the machine's faults into messages while it is in use.

    It shares the cores with so many `workers`, itself included.
    """
    try:
        with scrubbing_errors():
            yield _assessor(search_config(settings), settings["task.use"], workers)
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


def _assessor(config: SearchConfig, task: Any, workers: int) -> "Assessor":
    config.sandbox.make().check()
    if (config.search.workers or 1) > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share the GPU.
    _prepare_jax()

    from etude.discovery.arena import Arena
    from etude.discovery.assessment import Assessor

    name = str(config.task.use)
    reference = name if plugins.is_reference(name) else None
    if isinstance(task, str):
        task = reference or bundled_task(name)
    spare = 1 if config.search.ray else min(USUAL_PROCESSES, max(1, usable_cores() // workers))
    sharing = {"processes": config.task.processes or spare, "eager": bool(config.task.processes)}
    arena = Arena(
        load_task(task), config.task.physics, reference=reference, variables=task_variables(config), **sharing
    )
    config.ppo = config.ppo.for_actions(arena.actions.size, arena.actions.discrete)
    return Assessor(arena, config)


def _prepare_jax() -> None:
    import jax

    # A step is far too small to gain from a hand-over between threads.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not (jax.config.jax_compilation_cache_dir or os.environ.get("JAX_COMPILATION_CACHE_DIR")):  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
