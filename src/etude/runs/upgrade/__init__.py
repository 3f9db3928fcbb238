"""A run that an earlier Etude stored, in today's form. No other package knows what earlier runs hold.

Reading a run changes none of its files. Once it goes on, it is stored in today's form, and the manifest's `upgraded`
entry keeps what its first command and its earlier checkpoints still need.

After a change to what a run stores, or to a default, raise `REVISION`, and say here what earlier runs meant.
"""

import hashlib
import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Settings, read_settings, recipes
from etude.config.discovery import OPENAI_KEY
from etude.config.methods import foreign_keys, without_foreign
from etude.config.schema import KEYS
from etude.config.sources import flatten, override
from etude.errors import EtudeError
from etude.types import Problem, Row
from etude.utils.console import hushed
from etude.utils.files import read_record
from etude.utils.secrets import redacted

if TYPE_CHECKING:
    from etude.jobs.inputs import Inputs
    from etude.jobs.training_data import TrainingData

# A manifest without a revision is of the first.
REVISION = 2
# What a training run, or a search, did before these settings existed.
TRAINING_WITHOUT = {
    "curriculum.use": "uniform",
    "curriculum.prior": 0.0,
    "allocation.use": "full",
    "allocation.length_power": 1.0,
    "objective.router_loss": 0.0,
    "safeguards.recover": False,
    "data.placeholders": [],
    "data.context": [],
    "data.decimal": ".",
    "optim.freeze_vision": False,
}
SEARCH_WITHOUT = {"search.halving": False, "search.finalists": 1, "search.controllers": "allow"}
# The settings, or their prefixes, whose values in a bundled recipe have changed,
IN_RECIPES = ("objective.use", "ppo.", "search.seeds", "search.episodes")
# and all those that a run's first command may have left to a default which has changed.
DEFAULTED = (*TRAINING_WITHOUT, *SEARCH_WITHOUT, *IN_RECIPES, "environment.instructions", "curriculum.payoff")
DEFAULTED += ("optim.lr", "optim.schedule", "optim.warmup_steps", "rollout.problems")
PLACEHOLDERS = ("proof", "notfound", "not found", "n/a", "tbd", "todo")


def _is_earlier(stored: Row) -> bool:
    return bool("settings" in stored and stored.get("revision", 1) < REVISION)


def upgraded_manifest(stored: Row) -> Row:
    if not _is_earlier(stored):
        return stored
    settings = redacted(stored["settings"])  # Secrets were stored as they were given.
    # A method's settings were ignored when it was not in use, so the run's command may give some.
    ignored = [key for key in foreign_keys(settings) if settings[key] != KEYS[key].default]
    today = {"revision": REVISION, "settings": _upgraded_settings(settings)}
    return stored | today | {"upgraded": {"ignored": ignored, "has_row_digests": "fingerprints" not in stored}}


def _upgraded_settings(stored: Settings) -> Settings:
    if "task.use" in stored:
        settings = SEARCH_WITHOUT | stored
        if "proposer.variables" not in stored and stored.get("proposer.key_variable") == OPENAI_KEY:
            del settings["proposer.key_variable"]  # That default was stored whatever the server.
        return settings
    settings = without_foreign(TRAINING_WITHOUT | stored)
    if settings.get("objective.use") == "rloo" and settings.pop("safeguards.explore", False):
        settings["objective.use"] = "explore"
    instructions = settings.pop("environment.instructions", False)
    return settings | ({"environment.instructions": instructions} if "environment.use" in settings else {})


def settings_in(source: str | Path | None) -> Settings:
    """The settings of a TOML file or a recipe, in today's form even if the file is an earlier run's config.toml."""
    settings, file = read_settings(source), Path(source or "").expanduser()
    is_earlier = file.name == "config.toml" and _is_earlier(read_record(file.with_name("manifest.json")))
    return _upgraded_settings(settings) if is_earlier else settings


def as_begun(manifest: Row, given: Settings) -> Settings:
    """The settings that go on with a run. An upgraded one keeps its own values of those that the command leaves out."""
    if "upgraded" not in manifest or ("task.use" in given) != ("task.use" in manifest["settings"]):
        return given
    recipe = _recipe_of(given)
    own = {key: value for key, value in manifest["settings"].items() if key.startswith(DEFAULTED)}
    left_out = [key for key in own if given.get(key) in (None, recipe.get(key))]
    named = {key: value for key, value in given.items() if key not in (*left_out, *manifest["upgraded"]["ignored"])}
    return override(own, named)


def _recipe_of(given: Settings) -> Settings:
    """The changed values in the bundled recipe that has this task's or this data's name, if there is one."""
    name = given.get("task.use") or given.get("data.train")
    recipe = flatten(tomllib.loads(recipes.text(name))) if isinstance(name, str) and name in recipes.names() else {}
    return {key: value for key, value in recipe.items() if key.startswith(IN_RECIPES)}


def unrecorded_status(has_final_model: bool) -> Row:
    """The status of a run that has no status.json."""
    return {"state": "finished" if has_final_model else "running", "message": ""}


def with_data(manifest: Row, data: "TrainingData", step: int) -> Row:
    """The rest of a training run's upgrade, which takes its data and the step of the checkpoint that it goes on from.

    The digest of rows that the run still has becomes today's digest of them. Any other stays, and so differs.
    """
    if "upgraded" not in manifest or "step" in (upgraded := manifest["upgraded"]):
        return manifest
    digests, has_other_bank = dict(manifest["data"]), False
    if upgraded["has_row_digests"]:
        rows = {key: _rows_as_then(data.inputs, key) for key in digests}
        digests |= {key: data.fingerprints.get(key) for key in rows if _row_digest(rows[key]) == digests[key]}
        has_other_bank = _places(rows["data.train"]) != _places(data.bank)
    upgraded = {"ignored": upgraded["ignored"], "step": step, "has_other_bank": has_other_bank}
    return manifest | {"data": digests, "upgraded": upgraded}


def _rows_as_then(inputs: "Inputs", key: str) -> list[Problem]:
    """A setting's rows verbatim, less those with any placeholder, whatever the reward."""
    try:
        with hushed(True):
            problems = inputs.read_again_verbatim(key)
    except EtudeError:  # A generator gives its rows once, and is never tidied.
        problems = inputs.as_read(key)
    listed = {text.casefold() for text in inputs.config.data.placeholders}
    skipped = set() if key == "warm_start.data" else {*listed, *PLACEHOLDERS} if "auto" in listed else listed
    return [problem for problem in problems if (problem.answer or "").casefold() not in skipped]


def _row_digest(problems: Sequence[Problem]) -> str:
    total, encoder = hashlib.sha256(), json.JSONEncoder(default=lambda value: type(value).__name__)
    for problem in problems:
        total.update(encoder.encode(problem.row).encode())
    return total.hexdigest()


def _places(problems: Sequence[Problem]) -> set[tuple[str | None, str]]:
    return {(problem.source, problem.place) for problem in problems}
