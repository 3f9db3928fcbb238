"""From settings to a finished search. The quickest checks come first."""

import dis
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Settings
from etude.config.hidden import require_secrets
from etude.discovery.folder import SearchFolder
from etude.discovery.opening import as_begun, assessing
from etude.discovery.programs import HELPERS_HEADING, MAX_PROGRAM_CHARS, source_in
from etude.discovery.simulators.bundled import PAPER_BUDGETS
from etude.runs.trackers import check_installed
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import read_text
from etude.utils.interrupts import interruptible

if TYPE_CHECKING:
    from etude.discovery.arena import Arena


def discover_job(settings: Settings) -> Row:
    """Returns result.json's contents, and the folder's `path`."""
    with interruptible(), assessing(settings := as_begun(settings)) as assessor:
        from etude.discovery.report import conclusion, write_search_report
        from etude.discovery.search import Search
        from etude.discovery.winner import pick_winner, shifted_arena
        from etude.discovery.workers import make_workers

        config, arena = assessor.config, assessor.arena
        require_secrets(config)
        folder, shifted = SearchFolder(Path(config.out)), shifted_arena(arena, config.task.physics)
        digests = {"task.use": _fingerprint(arena, config.task.use in PAPER_BUDGETS)}
        code = {} if config.task.use in PAPER_BUDGETS else arena.code
        folder.check_can_continue(config, digests, code)
        check_installed(config.tracker.use)
        workers = make_workers(assessor, settings)
        search = Search(assessor, folder, workers.judge)
        with folder.claimed(config, digests, code), _resumable():
            with closing(workers):
                if config.search.mode != "sparse":
                    search.run()
            try:
                result = pick_winner(assessor, shifted, folder, search.archive.history)
            finally:
                write_search_report(folder)
    note(f"The interface is {folder.interface}.")
    note(conclusion(result))
    return result | {"path": str(folder.path)}


def _fingerprint(arena: "Arena", is_bundled: bool) -> str:
    """The task's spaces and test of success."""
    fields = {name: shape for name, (_, shape) in arena.layout.items()}
    fingerprint = f"{arena.actions.size} actions, {arena.max_steps} steps, {fields}"
    if arena.actions.start:
        fingerprint += f", actions from {arena.actions.start} {arena.actions.counts}"
    if privileged := sorted(arena.layout.keys() - arena.observable.keys()):
        fingerprint += f", {privileged} privileged"
    code = None if is_bundled else getattr(arena.task.success, "__code__", None)
    if code is None:
        return fingerprint
    constants = [
        constant
        for constant in code.co_consts
        if isinstance(constant, int | float | str) and constant != arena.task.success.__doc__
    ]
    operators = [
        instruction.argrepr
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("COMPARE_OP", "BINARY_OP")
    ]
    return f"{fingerprint}, success by {code.co_names} {constants} {operators}"


def try_job(settings: Settings, file: Path) -> Row:
    """One interface's full run, or why it fails. Nothing is written."""
    text = read_text(file, 16 * MAX_PROGRAM_CHARS + (1 << 20))
    with interruptible(), assessing(settings) as assessor:
        from etude.discovery.feedback import remarks

        mode = assessor.config.search.mode
        source = text.partition(HELPERS_HEADING)[0] if file.suffix == ".py" else source_in(text, mode)
        verdict = assessor.judge(source, cascade=False)
    return verdict.result | {"remarks": remarks(verdict.result)} if verdict.result else {"error": verdict.error}


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Stopped. The same command resumes.")
        raise
