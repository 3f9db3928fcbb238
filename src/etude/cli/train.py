from typing import Annotated

import typer

from etude.cli.common import split_arguments

Words = typer.Argument(metavar="[CONFIG] [key=value]...", help="A TOML file or a recipe, and settings to override.")


def command(words: Annotated[list[str] | None, Words] = None) -> None:
    """Train a model. The same command again resumes.

    \b
    etude train quickstart
    etude train model=NAME data.train=train.jsonl data.eval=test.jsonl reward.use=math
    """
    from etude.config.sources import override, read_settings
    from etude.jobs.training import train_job

    source, changes = split_arguments(words)
    train_job(override(read_settings(source), changes))
