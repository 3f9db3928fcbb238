import json
import re
from typing import Annotated

import typer

from etude.cli.common import AsJson, data_output, split_arguments
from etude.errors import EtudeError

Words = typer.Argument(metavar="[CONFIG] [key=value]...", help="A TOML file or a recipe, and settings for every arm.")
Vary = typer.Option(metavar="KEY=A,B", help="An arm for each value. Given again, an arm for each combination.")
Arm = typer.Option(metavar="'NAME: key=value ...'", help="An arm with its own settings. Give it once for each.")
Seeds = typer.Option(metavar="0,1,2", help="The seeds that each arm runs with. 0-9 is a range.")
Processes = typer.Option(min=1, max=1024, help="Runs at a time. [default: one for each GPU, or for each core up to 4]")


def command(
    words: Annotated[list[str] | None, Words] = None,
    vary: Annotated[list[str] | None, Vary] = None,
    arm: Annotated[list[str] | None, Arm] = None,
    seeds: Annotated[str, Seeds] = "0-4",
    processes: Annotated[int | None, Processes] = None,
    as_json: AsJson = False,
) -> None:
    """Train arms × seeds, and compare each arm with the first. The same command again resumes.

    \b
    etude compare chains-wide --vary allocation.use=full,two-level --seeds 0,1,2
    etude compare chains-wide --arm 'full:' --arm 'half: rollout.problems=8 optim.lr=1e-4'
    """
    from etude.jobs.comparing import compare_job, make_arms
    from etude.runs.comparison import comparison_text

    if any(word.isdecimal() for word in words or []):
        raise EtudeError("Put commas between the seeds, and no spaces: --seeds 0,1,2.")
    with data_output() as output:
        result = compare_job(*split_arguments(words), make_arms(arm or [], vary or []), _seeds(seeds), processes)
        print(json.dumps(result) if as_json else comparison_text(result), file=output)


def _seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.strip(" ,").split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= 1000:
            raise EtudeError(f"--seeds has '{part}'. Write whole numbers, as in 0,1,2, or a range of up to 1000: 0-9.")
        seeds += span
    return list(dict.fromkeys(seeds))
