import json
from typing import Annotated

import typer

from etude.cli.common import data_output


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, a hub data set or a built-in task.")],
    words: Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="Settings, as for train.")] = None,
) -> None:
    """Print each row as Etude reads it, and its reward if it has a `completion`.

    With model=NAME, also print the text that the model would see, and its length in tokens.
    """
    from etude.config.sources import parse_overrides
    from etude.jobs.inspection import inspect_rows

    with data_output() as output:
        for row in inspect_rows(parse_overrides(words or []) | {"data.train": file}):
            print(json.dumps(row, default=str), file=output)
