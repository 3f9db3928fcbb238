import json
from typing import Annotated

import typer

from etude.cli.common import data_output


def command(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A data file, a hub data set, a built-in task, or settings in TOML.")
    ],
    words: Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="Settings, as for train.")] = None,
) -> None:
    """Print each row as Etude reads it, and its reward if it has a `completion`.

    With model=NAME, also print the text that the model would see, and its length in tokens.
    """
    from etude.config.sources import override, parse_overrides
    from etude.jobs.inspection import inspect_rows
    from etude.runs.upgrade import settings_in

    given = parse_overrides(words or [])
    settings = override(settings_in(file), given) if file.endswith(".toml") else given | {"data.train": file}
    with data_output() as output:
        for row in inspect_rows(settings):
            print(json.dumps(row, default=str), file=output)
