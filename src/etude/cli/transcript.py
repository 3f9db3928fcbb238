from pathlib import Path
from typing import Annotated

import typer

from etude.errors import EtudeError
from etude.utils.console import printable

Run = typer.Argument(metavar="RUN", help="The folder of a team's run.")
Step = typer.Option(min=1, help="The step to show. [default: the last]")


def command(run: Annotated[Path, Run], step: Annotated[int | None, Step] = None) -> None:
    """Show a team's episode: each role's prompt, its candidates, and the one that was chosen."""
    from etude.runs.folder import RunFolder
    from etude.runs.transcripts import at_step, transcript_text

    folder = RunFolder(run)
    folder.manifest()
    episodes = at_step(folder.transcripts.rows(), step)
    if not episodes:
        which = f" of step {step}" if step else ""
        raise EtudeError(f"{run} has no transcript{which}. Teams write them, unless team.transcripts is 0.")
    print(printable("\n\n".join(map(transcript_text, episodes))))
