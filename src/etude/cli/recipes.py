from typing import Annotated

import typer

from etude.config import recipes


def command(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The recipe to print.")] = None) -> None:
    """List the bundled configurations, or print one to start your own from."""
    if name is not None:
        print(recipes.text(name), end="")
        return
    width = max(map(len, recipes.names()))
    for known in recipes.names():
        print(f"{known:<{width}}  {recipes.summary(known)}")
