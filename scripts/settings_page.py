"""Writes docs/settings.md from the commands, the settings' schemas, and the template beside this file.

A setting's meaning is the docstring under its field. It is read from the source here, so that no command waits for it.
"""

import ast
import inspect
import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from jinja2 import Template

from etude.cli import app
from etude.config.methods import METHODS
from etude.config.section import AUTO, AutoSize, Section
from etude.config.sources import KEYS, SCHEMAS, SECTIONS

PAGE = Path(__file__).parents[1] / "docs/settings.md"
TEMPLATE = Path(__file__).with_suffix(".md.jinja")


@cache
def docstrings(section: type) -> dict[str, str]:
    """The docstring under each field of a class, and of its bases."""
    found = {}
    for owner in (owner for owner in reversed(section.__mro__) if issubclass(owner, Section)):
        for field, below in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[field.target.id] = " ".join(below.value.value.split())
    return found


def kinds(annotation: Any) -> list[str]:
    """The choices and types that an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return [f"`{choice}`" for choice in arguments]
    if origin in (Union, UnionType, Annotated):
        alternatives = arguments[:1] if origin is Annotated else arguments
        return [kind for alternative in alternatives if alternative is not NoneType for kind in kinds(alternative)]
    return [(origin or annotation).__name__]


def shown(default: Any) -> str:
    """A default as the command line takes it."""
    default = AUTO if isinstance(default, AutoSize) else default
    text = default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))
    return text.replace("e-0", "e-")


def entry(key: str) -> str:
    section, _, name = key.rpartition(".")
    schema = next(schema for schema in SCHEMAS if (section or name) in schema.model_fields)
    if not (meaning := docstrings(SECTIONS.get(section, schema)).get(name)):
        raise SystemExit(f"{key} has no meaning. Write it as a docstring under its field, in src/etude/config/.")
    field, is_method = KEYS[key], section in METHODS and name == "use"
    values = kinds(Literal[*METHODS[section].BUILT_IN] if is_method else field.annotation)
    if field.default not in (None, [], {}):
        default = f"`{shown(field.default)}`"
        values = [*(value for value in values if value != default), f"**{default}**"]
    return f"- `{key}`{'†' * schema.may_change(key)} ({', '.join(values)}): {meaning}"


def owners(section: str) -> str:
    """A paragraph that says which built-in methods have which of a section's settings."""
    method, by_owners = METHODS[section], defaultdict(list)
    uses = list(method.BUILT_IN)
    for name in (name for name in method.model_fields if name != "args"):
        by_owners[tuple(use for use in uses if name not in method.foreign_to(use))].append(name)
    sentences = []
    for having, names in by_owners.items():
        lacking = [use for use in uses if use not in having]
        whose = f"all but {listed(lacking)}" if len(lacking) < len(having) else listed(having)
        sentences += [f"{listed(names)} {'is' if len(names) == 1 else 'are'} for {whose}."] * bool(lacking)
    return " ".join(sentences)


def listed(names: Iterable[str]) -> str:
    return " and ".join(", ".join(f"`{name}`" for name in names).rsplit(", ", 1))


def commands() -> list[tuple[str, str]]:
    """Each command with its arguments, and the first sentence of its help."""
    found = []
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [own.metavar for own in command.params if own.param_type_name == "argument"]
        usage = " ".join([name, *arguments]).replace(" [key=value]...", "")
        found.append((usage, command.help.partition("\n")[0]))
    return found


def page() -> str:
    left_out = dict.fromkeys(KEYS)

    def settings(*sections: str) -> str:
        keys = [key for section in sections for key in KEYS if key.rpartition(".")[0] == section]
        for key in keys:
            del left_out[key]
        return "\n".join(map(entry, keys))

    template = Template(TEMPLATE.read_text(encoding="utf-8"), trim_blocks=True, keep_trailing_newline=True)
    text = template.render(commands=commands(), settings=settings, owners=owners)
    if left_out:
        raise SystemExit(f"{next(iter(left_out))} is in a new section. Give that a place in scripts/{TEMPLATE.name}.")
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
