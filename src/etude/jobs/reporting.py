"""`etude report`, `choices` and `transcript`: the jobs that only read what a run has stored."""

import os
from collections.abc import Sequence
from pathlib import Path

from etude.discovery.folder import SearchFolder
from etude.discovery.report import write_search_report
from etude.errors import EtudeError, suggestion, unusable
from etude.runs.base_folder import read_manifest, schema_of
from etude.runs.folder import RunFolder
from etude.runs.overlay import write_overlay
from etude.runs.report import write_report
from etude.runs.tables import text_table
from etude.runs.transcripts import at_step, transcript_text
from etude.types import Row

MAX_RUNS = 200
PERIODS = 10
REPORT = "report.html"
OURS = '<meta name="generator" content="Etude">'


def report_job(paths: Sequence[Path], out: Path | None) -> Path:
    # A comparison's folder stands for its runs.
    found = [
        run
        for path in paths
        for run in sorted(manifest.parent for manifest in path.glob("*/seed-*/manifest.json")) or [path]
    ]
    if len(found := list(dict.fromkeys(path.resolve() for path in found))) > MAX_RUNS:
        raise EtudeError(f"That is {len(found)} runs, and one page takes {MAX_RUNS}.")
    folders = list(map(_open, found))
    if len(set(map(type, folders))) > 1:
        raise EtudeError("Training runs and searches measure different things. Report each kind on its own.")
    report = folders[0].report if len(folders) == 1 else None
    page = (out or report or Path("overlay.html" if _is_reserved(Path(REPORT)) else REPORT)).absolute()
    try:
        is_its_report = report is not None and os.path.realpath(page) == os.path.realpath(report)
        if not is_its_report and _is_reserved(page):
            raise EtudeError(f"{page} is the report of the folder that it is in. Choose another file with --out.")
        if page.is_dir() or (page.exists() and not is_its_report and not _is_ours(page)):
            raise EtudeError(f"{page} exists, and is not a report of Etude's. Choose another file with --out.")
        page.parent.mkdir(parents=True, exist_ok=True)
        if len(folders) > 1:
            root = os.path.commonpath([folder.path.parent for folder in folders])
            write_overlay(page, {os.path.relpath(folder.path, root): folder for folder in folders})
        elif isinstance(folders[0], SearchFolder):
            write_search_report(folders[0], page)
        else:
            write_report(folders[0], page)
    except OSError as error:
        raise unusable(error) from error
    return page


def _open(path: Path) -> RunFolder | SearchFolder:
    return RunFolder(path) if schema_of(read_manifest(path)) is RunFolder.SCHEMA else SearchFolder(path)


def _is_reserved(page: Path) -> bool:
    """Whether it is where a run, a search or a comparison keeps its report."""
    page = Path(os.path.realpath(page))
    marks = (page.parent / name for name in ("metrics.jsonl", "config.toml"))
    is_run = os.path.exists(page.parent / "manifest.json") and any(map(os.path.exists, marks))
    return page.name == REPORT and (is_run or os.path.exists(page.parent / "comparison.json"))


def _is_ours(page: Path) -> bool:
    with page.open("rb") as file:
        return OURS.encode() in file.read(1024)


def choices_job(run: Path, column: str | None) -> Row:
    """For each value of a column, its share of the problems that each period of the run drew."""
    folder = RunFolder.existing(run)
    choices = folder.read_choices(PERIODS)
    if not (known := choices.columns()):
        raise EtudeError(f"{run} has no record of its choices: choices.jsonl is missing or empty.")
    column = column or ("level" if "level" in known else "prompt_length")
    if column not in known:
        raise EtudeError(
            f"No numbers or short texts are in '{column}'.{suggestion(column, known)} Try --by {', '.join(known)}."
        )
    timeline = choices.timeline(column)
    return {
        "column": column,
        "steps": timeline.periods,
        "shares": dict(zip(timeline.values, timeline.shares, strict=True)),
    }


def choices_text(result: Row) -> str:
    rows = [
        {f"{result['column']}, by steps": value}
        | {period: f"{share:.0%}" for period, share in zip(result["steps"], shares, strict=True)}
        for value, shares in result["shares"].items()
    ]
    return text_table(rows)


def transcript_job(run: Path, step: int | None) -> str:
    folder = RunFolder.existing(run)
    if not (episodes := at_step(folder.transcripts.rows(), step)):
        which = f" of step {step}" if step else ""
        raise EtudeError(f"{run} has no transcript{which}. Teams write them, unless team.transcripts is 0.")
    return "\n\n".join(map(transcript_text, episodes))
