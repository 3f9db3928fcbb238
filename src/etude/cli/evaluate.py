import json
from typing import Annotated

import typer

from etude.cli.common import data_output, split_arguments

Words = typer.Argument(
    metavar="CONFIG_OR_RUN [key=value]...", help="A run's folder, checkpoint or best/, a TOML file or a recipe."
)


def command(words: Annotated[list[str], Words]) -> None:
    """Print each reward's held-out mean as JSON and, where right is known, pass@k with 95% intervals.

    \b
    etude eval runs/quickstart                  one greedy answer a problem
    etude eval runs/quickstart eval.samples=8   pass@1, 2, 4 and 8, sampled
    """
    from etude.jobs.frozen import evaluate_job

    with data_output() as output:
        print(json.dumps(evaluate_job(*split_arguments(words))), file=output)
