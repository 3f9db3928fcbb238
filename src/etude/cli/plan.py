import json
import sys
from typing import Annotated

import typer

from etude.cli.common import AsJson, data_output, split_arguments

Words = typer.Argument(metavar="[CONFIG] [key=value]...", help="A TOML file or a recipe, and settings, as for train.")
Card = typer.Option(min=1, max=1000, metavar="GB", help="Plan for a GPU of this size, and not for this machine.")


def command(
    words: Annotated[list[str] | None, Words] = None,
    card: Annotated[float | None, Card] = None,
    as_json: AsJson = False,
) -> None:
    """Print the memory that training would take, by part, without loading weights.

    If it would not fit, say the smallest change that would, and exit with 1.
    """
    from etude.config.sources import override
    from etude.jobs.planning import plan_job, plan_text
    from etude.runs.upgrade import settings_in

    source, changes = split_arguments(words)
    with data_output() as output:
        result = plan_job(override(settings_in(source), changes), card)
        print(json.dumps(result) if as_json else plan_text(result), file=output)
    if not result["fits"]:
        sys.exit(1)
