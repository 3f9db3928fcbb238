import json
from pathlib import Path
from typing import Annotated

import typer

from etude.cli.common import AsJson
from etude.errors import EtudeError, suggestion

PERIODS = 10


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="A column of the data. By default level, or else prompt_length."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show which problems a run drew over time, as each value's share of a column."""
    from etude.runs.folder import RunFolder
    from etude.runs.tables import text_table

    folder = RunFolder(run)
    folder.manifest()
    choices = folder.read_choices(PERIODS)
    if not choices.columns():
        raise EtudeError(f"{run} has no record of its choices: choices.jsonl is missing or empty.")
    by = by or ("level" if "level" in choices.columns() else "prompt_length")
    if by not in choices.columns():
        known = ", ".join(choices.columns())
        raise EtudeError(
            f"No numbers or short texts are in '{by}'.{suggestion(by, choices.columns())} Try --by {known}."
        )
    timeline = choices.timeline(by)
    shares = dict(zip(timeline.values, timeline.shares, strict=True))
    if as_json:
        print(json.dumps({"column": by, "steps": timeline.periods, "shares": shares}))
        return
    rows = [
        {f"{by}, by steps": value}
        | {period: f"{share:.0%}" for period, share in zip(timeline.periods, value_shares, strict=True)}
        for value, value_shares in shares.items()
    ]
    print(text_table(rows))
