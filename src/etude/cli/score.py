import json
from pathlib import Path
from typing import Annotated

import typer

from etude.cli.common import data_output


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run that trained a curator.")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, a hub data set or a built-in task.")],
    words: Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="Such as data.prompt.")] = None,
) -> None:
    """Print a JSON line for each problem, with how much the run's curator would want it now.

    `score` is the curator's logit for choosing it, and `success` the predicted share of right replies. While the
    curator chooses, `weight` is how many times likelier than the file's average the problem is to be chosen.
    """
    from etude.config.sources import parse_overrides
    from etude.jobs.inspection import score_rows

    with data_output() as output:
        for row in score_rows(run, parse_overrides(words or []) | {"data.train": file}):
            print(json.dumps(row, default=str), file=output)
