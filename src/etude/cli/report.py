from pathlib import Path
from typing import Annotated

import typer

from etude.utils.console import note

Runs = typer.Argument(metavar="RUN...", help="Folders of runs, searches or comparisons. They may still be running.")
Out = typer.Option(
    metavar="FILE",
    help="The page. [default: one run's report.html; for several ./report.html, or ./overlay.html in a run's folder]",
)


def command(runs: Annotated[list[Path], Runs], out: Annotated[Path | None, Out] = None) -> None:
    """Write a run's report again, or lay several runs over each other in one page."""
    from etude.jobs.reporting import report_job

    note(f"The report is {report_job(runs, out)}.")
