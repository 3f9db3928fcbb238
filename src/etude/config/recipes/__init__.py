"""Bundled settings files. The first line of each says what it is for."""

from importlib.resources import files

from etude.errors import EtudeError, suggestion


def names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in files(__name__).iterdir() if file.name.endswith(".toml"))


def text(name: str) -> str:
    if name not in names():
        raise EtudeError(f"There is no recipe '{name}'.{suggestion(name, names())} `etude recipes` lists them.")
    return (files(__name__) / f"{name}.toml").read_text(encoding="utf-8")


def summary(name: str) -> str:
    return text(name).partition("\n")[0].removeprefix("# ")
