"""From settings to a finished search. The quickest checks come first."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Settings
from etude.config.hidden import require_secrets
from etude.discovery.folder import SearchFolder
from etude.discovery.opening import assessing, search_config
from etude.discovery.programs import HELPERS_HEADING, MAX_PROGRAM_CHARS, Rejected, source_in
from etude.discovery.simulators.bundled import PAPER_BUDGETS
from etude.errors import EtudeError
from etude.runs.trackers import check_installed
from etude.types import Row
from etude.utils.console import note
from etude.utils.files import read_text
from etude.utils.interrupts import interruptible

if TYPE_CHECKING:
    from etude.discovery.assessment import Assessor


def discover_job(settings: Settings) -> Row:
    """Run or resume a search, and return result.json's contents with the folder's `path`."""
    folder = SearchFolder(Path(search_config(settings).out))
    settings = folder.as_begun(settings)
    with interruptible(), assessing(settings) as assessor:
        from etude.discovery.report import conclusion, write_search_report
        from etude.discovery.search import SearchLoop
        from etude.discovery.winner import pick_winner

        config, arena = assessor.config, assessor.arena
        require_secrets(config)
        check_installed(config.tracker.use)
        shifted = arena.shifted(config.task.physics)
        code = {} if config.task.use in PAPER_BUDGETS else arena.code  # A bundled task may change with Etude.
        given = [_given_program(assessor, Path(file)) for file in config.search.programs]
        search = SearchLoop(assessor, folder, settings, given)
        with folder.claimed(config, arena.spaces(), code, given), _resumable():
            if config.search.mode != "sparse":
                search.run()
            try:
                result = pick_winner(assessor, shifted, folder, search.archive)
            finally:
                write_search_report(folder)
    if result["tokens"]:
        note(f"The proposer has spent {'about ' * (config.proposer.kind != 'openai')}{result['tokens']:,} tokens.")
    note(f"The interface is {folder.interface}.")
    note(conclusion(result))
    return result | {"path": str(folder.path)}


def try_job(settings: Settings, file: Path) -> Row:
    """One interface's full run, or why it fails. Nothing is written."""
    source = _source_in(file, search_config(settings).search.mode)
    with interruptible(), assessing(settings) as assessor:
        from etude.discovery.feedback import remarks

        assessor.config.search.own_reward = assessor.probe.own_rewards is not None  # The file is the user's choice.
        found = assessor.assess_program(source, cascade=False)
    if not found.result:
        return {"error": found.error}
    return {name: value for name, value in found.result.items() if name != "endings"} | {
        "remarks": remarks(found.result)
    }


def _source_in(file: Path, mode: str) -> str:
    """The program in a Python file, an exported interface or a reply."""
    text = read_text(file, 16 * MAX_PROGRAM_CHARS + (1 << 20))
    return text.partition(HELPERS_HEADING)[0] if file.suffix == ".py" else source_in(text, mode)


def _given_program(assessor: "Assessor", file: Path) -> str:
    """The source of one of the user's programs, which must pass validation."""
    source = _source_in(file, assessor.config.search.mode).replace("\r\n", "\n")
    try:
        with assessor.validated(assessor.program(source)):
            return source
    except Rejected as rejection:
        raise EtudeError(f"{file}, of search.programs, cannot be used: {rejection}") from None


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Stopped. The same command resumes.")
        raise
