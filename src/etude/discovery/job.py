"""From settings to a finished search. The quickest checks come first."""

import dis
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude import plugins
from etude.config import Config, Settings, load_config
from etude.config.schema import COMMON, DISCOVERY, KEYS
from etude.console import note
from etude.discovery.programs import HELPERS_HEADING, MAX_PROGRAM_CHARS, Program, Rejected, source_in
from etude.discovery.tasks import PAPER_BUDGETS, bundled_task
from etude.errors import EtudeError, brief, unusable
from etude.files import cache_folder, read_text
from etude.interrupts import interruptible
from etude.types import Row

if TYPE_CHECKING:
    from etude.discovery.arena import Arena
    from etude.discovery.assessment import Assessor

FROM_PYTHON = "<python> task"
EXTRA = ("flax", "gymnasium", "jax", "jaxlib", "mujoco", "openai", "optax", "PIL", "ribs", "xminigrid")


def discover_job(settings: Settings) -> Row:
    """Returns result.json's contents, and the folder's `path`."""
    with assessing(settings) as assessor:
        from etude.discovery.folder import SearchFolder
        from etude.discovery.report import write_search_report
        from etude.discovery.search import Search
        from etude.discovery.winner import crown, shifted_arena

        config, arena = assessor.config, assessor.arena
        folder, shifted = SearchFolder(Path(config.out)), shifted_arena(arena, config.task.physics)
        form = {"task.use": _form(arena, config.task.use in PAPER_BUDGETS)}
        folder.check_can_continue(config, form)
        search = Search(assessor, folder)
        with folder.claimed(config, form), _resumable():
            if config.search.mode != "sparse":
                search.run()
            result = crown(assessor, shifted, folder, search.archive.history)
            write_search_report(folder, search.archive.history, search.archive.elites(), result)
    rates = result["by_seed"]
    margin = f" (from {min(rates):.1%} to {max(rates):.1%} over {len(rates)} seeds)" if len(rates) > 1 else ""
    shift = f"; under shift, {result['shifted']['success']:.1%}" if result["shifted"] else ""
    note(f"Success on fresh seeds is {result['success']:.1%}{margin}{shift}. The interface is {folder.interface}.")
    return result | {"path": str(folder.path)}


def _form(arena: "Arena", is_bundled: bool) -> str:
    """What must not change during a search, as far as it can be seen."""
    fields = {name: shape for name, (_, shape) in arena.layout.items()}
    form = f"{arena.actions.size} actions, {arena.max_steps} steps, {fields}"
    code = None if is_bundled else getattr(arena.task.success, "__code__", None)
    if code is None:
        return form
    constants = [
        own for own in code.co_consts if isinstance(own, int | float | str) and own != arena.task.success.__doc__
    ]
    operators = [own.argrepr for own in dis.get_instructions(code) if own.opname in ("COMPARE_OP", "BINARY_OP")]
    return f"{form}, success by {code.co_names} {constants} {operators}"


def try_job(settings: Settings, file: Path) -> Row:
    """One interface's full run, or why it fails. Nothing is written."""
    text = read_text(file, 16 * MAX_PROGRAM_CHARS + (1 << 20))
    with assessing(settings) as assessor:
        from etude.discovery.prompts import remarks

        mode = assessor.config.search.mode
        try:
            program = Program(
                text.partition(HELPERS_HEADING)[0] if file.suffix == ".py" else source_in(text, mode), mode
            )
            with assessor.validated(program) as interface:
                result = assessor.assess(interface, cascade=False)
        except Rejected as rejection:
            return {"error": str(rejection)}
    return result | {"reward_nodes": program.reward_nodes(), "remarks": remarks(result)}


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Stopped. The same command resumes.")
        raise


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


@contextmanager
def assessing(settings: Settings) -> Iterator["Assessor"]:
    config, task = _config(settings)
    config.sandbox.make().check()
    try:
        with interruptible():
            _prepare_jax()

            from etude.discovery.arena import Arena
            from etude.discovery.assessment import Assessor

            if isinstance(task, str):
                task = plugins.load(task, "task", {}, "task") if plugins.is_reference(task) else bundled_task(task)
            yield Assessor(Arena(task() if callable(task) else task, config.task.physics), config)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in EXTRA:
            raise EtudeError(f"The task needs a package that is not installed ({brief(error)}).") from error
        raise EtudeError(
            f"Discovery needs {error.name}. In Etude's folder, run `pip install '.[discovery]'` or `make setup`."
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
