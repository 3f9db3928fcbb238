"""From settings to a finished search. The quickest checks come first."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from etude.config import Settings
from etude.config.hidden import require_secrets
from etude.discovery.folder import SearchFolder
from etude.discovery.opening import assessing, search_config
from etude.discovery.programs import HELPERS_HEADING, MAX_PROGRAM_CHARS, source_in
from etude.discovery.simulators.bundled import PAPER_BUDGETS
from etude.runs.trackers import check_installed
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import read_text
from etude.utils.interrupts import interruptible


def discover_job(settings: Settings) -> Row:
    """Run or resume a search, and return result.json's contents with the folder's `path`."""
    folder = SearchFolder(Path(search_config(settings).out))
    settings = folder.as_begun(settings)
    with interruptible(), assessing(settings) as assessor:
        from etude.discovery.report import conclusion, write_search_report
        from etude.discovery.search import SearchLoop
        from etude.discovery.winner import pick_winner, shifted_arena
        from etude.discovery.workers import make_workers

        config, arena = assessor.config, assessor.arena
        require_secrets(config)
        check_installed(config.tracker.use)
        shifted = shifted_arena(arena, config.task.physics)
        code = {} if config.task.use in PAPER_BUDGETS else arena.code  # A bundled task may change with Etude.
        workers = make_workers(assessor, settings)
        search = SearchLoop(assessor, folder, workers.assess_program)
        with folder.claimed(config, arena.spaces(), code), _resumable():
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


def try_job(settings: Settings, file: Path) -> Row:
    """One interface's full run, or why it fails. Nothing is written."""
    text = read_text(file, 16 * MAX_PROGRAM_CHARS + (1 << 20))
    with interruptible(), assessing(settings) as assessor:
        from etude.discovery.feedback import remarks

        mode = assessor.config.search.mode
        source = text.partition(HELPERS_HEADING)[0] if file.suffix == ".py" else source_in(text, mode)
        found = assessor.assess_program(source, cascade=False)
    return found.result | {"remarks": remarks(found.result)} if found.result else {"error": found.error}


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Stopped. The same command resumes.")
        raise
