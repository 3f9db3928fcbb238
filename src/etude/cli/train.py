from typing import Annotated

import typer

from etude.cli.common import split_arguments

Words = typer.Argument(metavar="[CONFIG] [key=value]...", help="A TOML file or a recipe, and settings to override.")


def command(words: Annotated[list[str] | None, Words] = None) -> None:
    """Train a model. The same command again resumes.

    \b
    etude train quickstart
    etude train model=NAME data.train=train.jsonl data.eval=test.jsonl reward.use=math
    etude train grpo.yaml     as `trl grpo --config` takes it
    """
    from etude.config.sources import override
    from etude.jobs.training import train_job
    from etude.runs.upgrade import settings_in

    words = words or []
    if words and (words[0] == "--config" or words[0].lower().endswith((".yaml", ".yml"))):
        from etude.trl.script import train_from_yaml

        train_from_yaml(words[words[0] == "--config" :])
    else:
        source, changes = split_arguments(words)
        train_job(override(settings_in(source), changes))
