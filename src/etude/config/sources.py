"""Settings from a TOML file or recipe, the command line and Python, merged and checked."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from etude.config import recipes
from etude.config.base import BaseConfig
from etude.config.data_sources import ONE, SEVERAL, SOURCE_KEYS, source_tables
from etude.config.discovery import OPENAI_KEY, OPENAI_URL, SearchConfig
from etude.config.methods import METHODS, foreign_keys
from etude.config.other_names import IN_A_SEARCH, OTHER_NAMES, UNITS
from etude.config.schema import Config
from etude.config.section import AUTO, Section
from etude.errors import EtudeError, suggestion
from etude.utils.files import read_text
from etude.utils.secrets import HIDDEN, redacted
from etude.utils.secrets.variables import remember_variables

Settings = dict[str, Any]
"""Values by dotted key."""
Schema = TypeVar("Schema", bound=BaseConfig)

# Settings are read before their command is known, so these tables cover both commands.
SCHEMAS: tuple[type[BaseConfig], ...] = (Config, SearchConfig)
_TOP = {name: field for schema in SCHEMAS for name, field in schema.model_fields.items()}
SECTIONS = {name: type(field.default) for name, field in _TOP.items() if isinstance(field.default, Section)}
KEYS = {name: field for name, field in _TOP.items() if name not in SECTIONS} | {
    f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()
}
# What a bare value sets: `reward = "math"` is `reward.use = "math"`.
SHORTHANDS = {"data": "data.train", "eval": "data.eval", "warm_start": "warm_start.data"} | {
    name: f"{name}.use" for name in SECTIONS if f"{name}.use" in KEYS
}
PATH_KEYS = tuple(key for schema in SCHEMAS for key in schema.PATHS)
# These hold a table, whose entries may also be set one by one, as in `curriculum.args.size=3`.
TABLE_KEYS = ("data.chat_args", "data.processor_args", "tools.headers", *(key for key in KEYS if key.endswith(".args")))
INNER_PATHS = ("use", "reward")
TINY_MODEL = "tiny"
# These names are built in even where a file or folder has them.
RESERVED = ("", TINY_MODEL, "math", "exact", "chains", "chains-wide", "smallest")
MODEL_FILES = ("config.json", "adapter_config.json")
MAX_FILE_BYTES = 1 << 20
MAX_DOTS = 1000


def flatten(nested: Mapping[str, Any]) -> Settings:
    flat: Settings = {}
    for name, value in nested.items():
        # `eval={"gsm8k": rows}` names held-out sets, and `eval={"every": 5}` is the section.
        names_sets = name in ("data", "eval") and isinstance(value, Mapping) and _names_sets(name, value)
        if name in SECTIONS and isinstance(value, Mapping) and not (hasattr(value, "column_names") or names_sets):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[SHORTHANDS.get(name, name)] = value
    return flat


def _names_sets(section: str, table: Mapping[str, Any]) -> bool:
    """Whether a table names sets of data. Some set must be rows or a table, since texts may be mistyped settings."""
    has_rows = any(not isinstance(value, str) for value in table.values())
    return has_rows and not any(f"{section}.{key}" in KEYS for key in table) and bool(source_tables(table))


def read_settings(source: str | Path | None) -> Settings:
    """The settings in a TOML file, or in the recipe of this name."""
    settings: Settings = {}
    if source is not None:
        path = Path(source).expanduser()
        if path.suffix in (".yaml", ".yml"):
            raise EtudeError(
                f"TRL's YAML, as in {path}, is for `etude train` alone. Here, give TOML or a run's folder."
            )
        if path.is_file():
            settings = _anchored(_parse(read_text(path, MAX_FILE_BYTES), str(path)), path.parent)
            settings = _following_its_run(settings, path)
        elif str(source) in recipes.names():
            settings = _parse(recipes.text(str(source)), str(source))
        else:
            raise EtudeError(
                f"'{source}' is neither a settings file nor a recipe.{suggestion(str(source), recipes.names())} "
                "`etude recipes` lists the recipes."
            )
        settings.setdefault("out", f"runs/{path.stem}")
    return settings


def _following_its_run(settings: Settings, file: Path) -> Settings:
    """The settings of a run's own config.toml, with its paths following the run if that has been moved."""
    try:
        recorded = json.loads(file.with_name("manifest.json").read_bytes())["settings"]["out"]
    except (OSError, ValueError, KeyError, TypeError):
        return settings
    folder = os.path.abspath(file.parent)

    def moved(path: str, _: str) -> str:
        if not os.path.isabs(path):
            return path
        beside = os.path.normpath(os.path.join(folder, os.path.relpath(path, recorded)))
        return beside if _found(beside, Path()) else path

    # An `out` that has been edited names another run.
    return _map_paths(settings, moved) | ({"out": folder} if settings.get("out") == recorded else {})


def parse_overrides(words: Iterable[str]) -> Settings:
    words = list(words)
    redacted(words)  # So that a message can quote a mistyped word, as in `--api-key KEY`, without its secret.
    return dict(map(_parse_override, words))


def override(settings: Settings, changes: Settings) -> Settings:
    # The old weights belonged to the old rewards, and a built-in method takes no other's arguments.
    outdated = ["reward.weights"] * ("reward.use" in changes)
    replaced = (key for key in changes if key.endswith(".use") and key in settings and changes[key] != settings[key])
    outdated += [key.replace(".use", ".args") for key in replaced if _is_built_in(changes[key])]
    outdated += [f"{name}.key_variable" for name in ("judge", "proposer") if _changes_host(name, settings, changes)]
    outdated += ["tools.headers"] * (changes.get("tools.mcp", settings.get("tools.mcp")) != settings.get("tools.mcp"))
    left = _left_by_replaced_methods(settings, changes)
    kept = {key: value for key, value in settings.items() if not (key.startswith(tuple(outdated)) or key in left)}
    return kept | changes


def _left_by_replaced_methods(settings: Settings, changes: Settings) -> list[str]:
    """The keys of `settings` that belong to a method which `changes` replaces, and not to the new one."""
    merged = settings | changes
    kept = [name for name in METHODS if (merged.get(f"{name}.use") or AUTO) == (settings.get(f"{name}.use") or AUTO)]
    return [key for key in foreign_keys(merged) if key.partition(".")[0] not in kept]


def _changes_host(section: str, settings: Settings, changes: Settings) -> bool:
    """Whether the section's server is no longer the one that its key was named for."""
    is_openais = section == "proposer" and settings.get("proposer.key_variable") == OPENAI_KEY
    old, new = settings.get(f"{section}.url") or (is_openais and OPENAI_URL), changes.get(f"{section}.url")
    return (
        bool(old and new) and len({re.sub(r"\w+://([^/]*?)(:\d+)?(/.*)?$", r"\1", str(url)) for url in (old, new)}) > 1
    )


def _is_built_in(use: Any) -> bool:
    return use is None or (isinstance(use, str) and ":" not in use)


def load_config(settings: Settings) -> Config:
    """Check the settings of a training run."""
    config = load_as(Config, settings)
    config.start_from = config.start_from and os.path.abspath(Path(config.start_from).expanduser())
    return config


def load_as(schema: type[Schema], settings: Settings) -> Schema:
    """Check a command's settings. Paths become absolute, so that a run's own config.toml works from anywhere."""
    nested: dict[str, Any] = {}
    remember_variables()
    redacted(settings)  # From here on, no message or log shows the secrets among them.
    for key, value in _anchored(_built_in(settings), Path()).items():
        section, _, name = key.partition(".")
        if not (key in KEYS or _is_in_table(key)):
            raise EtudeError(f"Unknown setting '{key}'.{_nearest(key)}")
        if section not in schema.model_fields:
            owner = next(other.COMMAND for other in SCHEMAS if section in other.model_fields)
            instead = f" Did you mean {IN_A_SEARCH[key]}?" if key in IN_A_SEARCH else ""
            raise EtudeError(f"{key} is a setting of `{owner}`, and not of this command.{instead}")
        if _is_in_table(key):
            values, (table, _, argument) = nested.setdefault(section, {}), name.partition(".")
            values[table] = values.get(table, {}) | {argument: value}
            if value is None:
                del values[table][argument]
        elif value is not None:
            (nested.setdefault(section, {}) if name else nested)[name or key] = value
    try:
        config = schema.model_validate(nested)
    except ValidationError as error:
        raise EtudeError(" ".join(map(_explain, error.errors()))) from None
    config.out = os.path.abspath(Path(config.out).expanduser())
    return config


def _is_in_table(key: str) -> bool:
    return key.startswith(tuple(f"{table}." for table in TABLE_KEYS))


def _built_in(value: Any) -> Any:
    """NumPy's and torch's numbers as Python's own, and tuples as lists."""
    if isinstance(value, dict):
        return {key: _built_in(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_built_in, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _nearest(key: str) -> str:
    parts = key.lstrip("+").rsplit(".", 3)
    for start in range(len(parts)):
        if ours := OTHER_NAMES.get(".".join(parts[start:])):
            unit = f" It counts {UNITS[ours]}." if ours in UNITS else ""
            return f" Did you mean '{ours}'?{unit} docs/moving.md has verl's names, and the drop-in for TRL's."
    if f"{(section := key.partition('.')[0])}.args" in KEYS and not get_close_matches(key, KEYS, cutoff=0.88):
        return f" If it is an argument of your own class, write {section}.args.{key.partition('.')[2]}."
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return suggestion(key, same_name) or (f" Did you mean '{same_name[0]}'?" if same_name else suggestion(key, KEYS))


def _explain(fault: Any) -> str:
    key = ".".join(str(part) for part in fault["loc"] if part not in (ONE, SEVERAL))
    reason = fault["msg"].removeprefix("Value error, ")
    if key in SECTIONS or not key:
        return f"Bad settings: {reason}."
    if fault["type"] in ("float_type", "int_type") and isinstance(fault["input"], str) and fault["input"][:1].isdigit():
        reason += ", without quotes"
    # A value of the wrong type may be a key in the wrong place, as in `judge.args=KEY`.
    shown = HIDDEN if key in TABLE_KEYS or key.endswith("key_variable") else f"{redacted(fault['input'], key)!r:.80}"
    return f"Bad setting {key} = {shown}: {reason[0].lower()}{reason[1:]}."


def _parse(text: str, place: str) -> Settings:
    lines = text.split("\n")
    # The time to read a dotted key grows as the square of its parts.
    if long := next((number for number, line in enumerate(lines, 1) if line.count(".") > MAX_DOTS), None):
        raise EtudeError(f"{place}, line {long} has over {MAX_DOTS} dots, which is the limit. Break it up.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " Put a path with backslashes in 'single quotes'." if re.search(r'"\w:\\', text) else ""
        raise EtudeError(f"{place} is not valid TOML, which settings are written in: {error}.{hint}") from None
    settings: Settings = {}
    for name, value in table.items():
        for typed, inner in flatten({name.lower(): value}).items():
            key = typed if _is_in_table(typed) else typed.lower()
            if key in settings:
                raise EtudeError(f"{place}{_line_of(key, lines)} sets '{key}' a second time.")
            if key not in KEYS and not _is_in_table(key):
                raise EtudeError(f"Unknown setting '{key}' in {place}{_line_of(key, lines)}.{_nearest(key)}")
            settings[key] = inner
    return settings


def _line_of(key: str, lines: list[str]) -> str:
    """The last line that sets it, as ', line N'. A key in an inline table has none."""
    section, found = "", ""
    for number, line in enumerate(lines, 1):
        name = re.sub(r"""[\s"']""", "", line.partition("#")[0].partition("=")[0]).lower()
        if name.startswith("["):
            section = name.strip("[]") + "."
        if key in (section + name, name.startswith("[") and section[:-1]):
            found = f", line {number}"
    return found


def _parse_override(text: str) -> tuple[str, Any]:
    """A value is TOML if it reads as TOML, and otherwise text. An empty one restores the default."""
    key, equals, raw = text.partition("=")
    key = key.removeprefix("--")
    if not equals:
        raise EtudeError(f"Expected key=value, such as steps=100, but got '{redacted(text)}'.")
    key = SHORTHANDS.get(key, key)
    if not raw:
        return key, None
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except (ValueError, RecursionError):
        value = {"True": True, "False": False}.get(raw, raw.replace("\\n", "\n") if key == "rollout.stop" else raw)
        is_list = key in KEYS and key != "rollout.stop" and KEYS[key].annotation == list[str]
        if (is_list or key == "callbacks" or (key in SOURCE_KEYS and raw.startswith("["))) and not os.path.exists(raw):
            value = [name.strip() for name in raw.strip("[]").split(",")]  # Names need no quotes.
    is_text = key in KEYS and KEYS[key].annotation in (str, str | None)
    is_text |= key in (*SOURCE_KEYS, "rollout.stop") and not isinstance(value, list | dict)
    return key, raw if is_text and not isinstance(value, str) else value


def _found(value: str, folder: Path) -> str | None:
    """The value with its path made absolute, if that exists. A function's name, a subset or a split may follow it."""
    for path in (value, value.rpartition(":")[0], value.rpartition("@")[0]):
        if path and os.path.exists(whole := folder / os.path.expanduser(path)):
            return os.path.abspath(whole) + value[len(path) :]
    return None


def _anchored(settings: Settings, folder: Path) -> Settings:
    """Make absolute each path that names something in `folder`. Built-in names are not paths."""

    def anchor(value: str, key: str) -> str:
        # In a setting that names code, a bare word is built in, unless it is the folder of a reward model.
        is_word = key.endswith(".use") and re.fullmatch(r"[\w-]+", value)
        is_model = key == "reward.use" and any(os.path.exists(folder / value / name) for name in MODEL_FILES)
        return value if value in RESERVED or (is_word and not is_model) else _found(value, folder) or value

    sources = {key: tables for key in SOURCE_KEYS if (tables := source_tables(settings.get(key)))}
    return _map_paths(settings | sources, anchor)


def _map_paths(settings: Settings, change: Callable[[str, str], str]) -> Settings:
    """The settings with `change(text, key)` in place of each text that may be a path, in lists and tables too."""

    def changed(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [changed(entry, key) for entry in value]
        if isinstance(value, dict):
            keys = {"use": key, "reward": "reward.use"}
            return value | {name: changed(value[name], keys[name]) for name in INNER_PATHS if name in value}
        return change(value, key) if isinstance(value, str) else value

    return settings | {key: changed(settings[key], key) for key in PATH_KEYS if key in settings}
