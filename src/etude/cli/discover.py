import json
from pathlib import Path
from typing import Annotated

import typer

from etude.cli.common import data_output, split_arguments

Words = typer.Argument(metavar="[CONFIG] [key=value]...", help="A TOML file or a recipe, and settings to override.")
Try = typer.Option("--try", metavar="PROGRAM.py", help="Assess this one interface, and print JSON.")


def command(words: Annotated[list[str] | None, Words] = None, program: Annotated[Path | None, Try] = None) -> None:
    """Search for a control task's observation and reward. The same command again resumes.

    \b
    etude discover grid-easy
    etude discover grid-hard proposer.model=NAME proposer.url=http://localhost:8080/v1
    etude discover panda --try mine.py
    """
    from etude.config.sources import override
    from etude.discovery.job import discover_job, try_job
    from etude.runs.upgrade import settings_in

    source, changes = split_arguments(words)
    settings = override(settings_in(source), changes)
    with data_output() as output:
        result = try_job(settings, program) if program else discover_job(settings)
        if program:
            print(json.dumps(result), file=output)
    if "error" in result:
        raise typer.Exit(1)
