"""A run that an earlier Etude stored, in today's form. No other package knows what earlier runs hold.

Reading a run changes none of its files. Once it goes on, it is stored in today's form, and the manifest's `upgraded`
entry keeps what its first command and its earlier checkpoints still need.

After a change that would make a stored run fail to open, or do otherwise than it did, raise `REVISION`, and say here
what earlier runs meant. A new setting whose default changes nothing needs neither.
"""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Settings, read_settings, recipes
from etude.config.discovery import OPENAI_KEY
from etude.config.methods import foreign_keys, without_foreign
from etude.config.sources import KEYS, flatten, override
from etude.runs.upgrade.rows import problems_as_then, row_digest, without_placeholders
from etude.types import Row
from etude.utils.files import checksum, read_record
from etude.utils.secrets import redacted

if TYPE_CHECKING:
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
    "imitation.use": False,
    "rollout.distinct": False,
    "data.placeholders": [],
    "data.context": [],
    "data.decimal": ".",
    "data.images": [],
    "optim.freeze_vision": False,
    "vision": False,
}
SEARCH_WITHOUT = {"search.halving": False, "search.finalists": 1, "search.controllers": "allow"}
# The settings, or their prefixes, whose values in a bundled recipe have changed,
IN_RECIPES = ("objective.use", "ppo.", "search.seeds", "search.episodes")
# and all those that a run's first command may have left to a default which has changed.
DEFAULTED = (*TRAINING_WITHOUT, *SEARCH_WITHOUT, *IN_RECIPES, "environment.instructions", "curriculum.payoff")
DEFAULTED += ("optim.lr", "optim.schedule", "optim.warmup_steps", "rollout.problems")


def _is_earlier(manifest: Row) -> bool:
    return bool(manifest and manifest.get("revision", 1) < REVISION)


def upgraded_manifest(stored: Row) -> Row:
    # Without `dtypes`, a model's width played no part in the choice of its type, which is what "auto" says there.
    lacking = {
        "fingerprints": {"code": {}, "weights": {}, "bases": []},
        "dtypes": ["auto"],
        "warnings": [],
        "mended": [],
    }
    if not _is_earlier(stored):
        return lacking | stored
    settings = redacted(stored["settings"])  # Secrets were stored as they were given.
    # A method's settings were ignored when it was not in use, so the run's command may give some.
    ignored = [key for key in foreign_keys(settings) if settings[key] != KEYS[key].default]
    if settings.get("data.ignore") == ["tools"] and "objective.router_loss" not in settings:
        ignored.append("objective.router_loss")  # TRL's trainers now give a mixture its own weight for that loss.
    today = {"revision": REVISION, "settings": _upgraded_settings(settings)}
    if digest := stored["data"].get("task.use"):  # It ended with a sketch of code that `fingerprints` now covers.
        today["data"] = {"task.use": digest.partition(", success by ")[0]}
    return (
        lacking | stored | today | {"upgraded": {"ignored": ignored, "has_row_digests": "fingerprints" not in stored}}
    )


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


def settings_in(source: str | Path | None, changes: Settings | None = None) -> Settings:
    """The settings of a TOML file or a recipe, with `changes`. An earlier run's config.toml is put in today's form."""
    settings, file = read_settings(source), Path(source or "").expanduser()
    is_earlier = file.name == "config.toml" and _is_earlier(read_record(file.with_name("manifest.json")))
    return override(_upgraded_settings(settings) if is_earlier else settings, changes or {})


def as_begun(manifest: Row, given: Settings) -> Settings:
    """The settings that go on with a run. An upgraded one keeps its own values of those that the command leaves out."""
    if "upgraded" not in manifest:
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


def unrecorded_status(model_step: int | None, checkpoint_steps: Sequence[int]) -> Row:
    """The status of a run that has no status.json."""
    has_final_model = model_step is not None and model_step >= max(checkpoint_steps, default=0)
    return {"state": "finished" if has_final_model else "running", "message": ""}


def model_checksums(folder: Path, record: Row) -> dict[str, str]:
    """The checksums of the files that Etude wrote for a saved model. If its record lists none, any weights count."""
    if "checksums" in record:
        return dict(record["checksums"])
    weights = folder.rglob("*.safetensors") if record else ()
    return {file.relative_to(folder).as_posix(): checksum(file) for file in weights}


def with_data(manifest: Row, data: "TrainingData", step: int) -> Row:
    """The rest of a training run's upgrade, which takes its data and the step of the checkpoint that it goes on from.

    The digest of rows that the run still has becomes today's digest of them. Any other stays, and so differs.
    """
    if "upgraded" not in manifest or "step" in (upgraded := manifest["upgraded"]):
        return manifest
    digests, has_other_bank = dict(manifest["data"]), False
    if upgraded["has_row_digests"]:
        rows = {key: problems_as_then(data.inputs, key) for key in digests}
        digests |= {key: data.fingerprints.get(key) for key in rows if row_digest(rows[key]) == digests[key]}
        has_other_bank = (
            not len(rows["data.train"]) == len(data.bank) == len(without_placeholders(data.bank, data.inputs))
        )
    upgraded = {"ignored": upgraded["ignored"], "step": step, "has_other_bank": has_other_bank}
    return manifest | {"data": digests, "upgraded": upgraded}
