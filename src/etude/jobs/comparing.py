"""`etude compare`: a run for each arm and seed, in a folder of its own."""

import json
import math
import re
import shlex
from collections.abc import Sequence
from contextlib import closing
from itertools import product
from pathlib import Path

from etude.config import Settings
from etude.config.methods import METHODS, foreign_keys
from etude.config.section import AUTO
from etude.config.sources import override, parse_overrides
from etude.errors import EtudeError, explained
from etude.jobs.identity import users_code
from etude.jobs.parallel import train_all
from etude.jobs.preflight import model_sources
from etude.jobs.resuming import Continuation
from etude.jobs.training import job_inputs
from etude.jobs.training_data import TrainingData, read_training_data
from etude.runs.changes import Changed
from etude.runs.comparison import summarise
from etude.runs.folder import RunFolder
from etude.runs.report import write_comparison
from etude.runs.upgrade import settings_in
from etude.types import Row
from etude.utils import plugins
from etude.utils.console import note
from etude.utils.files import write_text
from etude.utils.secrets import HIDDEN, redacted, scrubbed

MAX_RUNS = 10_000


def make_arms(named: Sequence[str], varied: Sequence[str]) -> dict[str, Settings]:
    """Each `--arm`, with each combination of `--vary`'s values."""
    axes = [[_named_arm(text) for text in named]] if named else []
    for text in varied:
        key, equals, values = text.partition("=")
        if not equals:
            raise EtudeError(f"--vary needs a setting and its values, as in allocation.use=full,pair, not '{text}'.")
        words = [f"{key.strip()}={value.strip()}" for value in values.split(",")]
        axes.append([(word, parse_overrides([word])) for word in words])
    if math.prod(map(len, axes)) > MAX_RUNS:
        raise EtudeError(f"That is more than {MAX_RUNS} arms, which is the limit.")
    arms: dict[str, Settings] = {}
    folders: dict[str, str] = {}
    for combination in product(*axes):
        redacted([settings for _, settings in combination])  # So that `scrubbed` knows the arm's secrets.
        name = scrubbed(" ".join(redacted(name) for name, _ in combination)) or "base"
        name += f" ({len(arms) + 1})" * (HIDDEN in name)  # Arms may differ in nothing else.
        keys = [key for _, settings in combination for key in settings]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise EtudeError(f"The arm '{name}' sets {repeated[0]} twice.")
        if {"seed", "out"} & set(keys):
            raise EtudeError(f"The arm '{name}' sets seed or out. Use --seeds, and one `out` for the whole comparison.")
        if (folder := _folder_name(name).lower()) in folders:
            raise EtudeError(f"The arms '{folders[folder]}' and '{name}' would share a folder. Name them with --arm.")
        folders[folder] = name
        arms[name] = {key: value for _, settings in combination for key, value in settings.items()}
    return arms


def _named_arm(text: str) -> tuple[str, Settings]:
    name, colon, rest = text.partition(":")
    if not colon or "=" in name:
        name, rest = text, text if "=" in text else ""
    try:
        return " ".join(name.split()) or "base", parse_overrides(shlex.split(rest))
    except ValueError as error:
        raise EtudeError(f"Cannot read --arm '{redacted(text)}': {str(error).lower()}.") from None


def _folder_name(arm: str) -> str:
    return re.sub(r"[^\w.=+]+", "-", arm)[-120:].strip("-.") or "arm"


def compare_job(
    source: str | None, changes: Settings, arms: dict[str, Settings], seeds: list[int], processes: int | None
) -> Row:
    if "seed" in changes:
        raise EtudeError("Give a comparison's seeds with --seeds, as in --seeds 0,1,2.")
    if len(arms) * len(seeds) > MAX_RUNS:
        raise EtudeError(f"That is {len(arms) * len(seeds)} runs, and the limit is {MAX_RUNS}.")
    base = settings_in(source, changes)
    out = Path(changes.get("out") or f"{base.get('out') or 'runs/etude'}-compare").expanduser().absolute()
    whole = arm_settings(base, changes, arms)
    # Seed by seed, so that a comparison that is stopped early has every arm.
    runs: dict[tuple[str, int], Settings] = {
        (name, seed): arm | {"seed": seed, "out": str(out / _folder_name(name) / f"seed-{seed}")}
        for seed in seeds
        for name, arm in whole.items()
    }
    with explained(), plugins.loading_once():
        data: dict[str, TrainingData] = {}
        waiting = {
            f"{name}, seed {seed}": settings
            for (name, seed), settings in runs.items()
            if not _is_finished(name, settings, data)
        }
        note(f"{len(waiting)} of {len(runs)} runs to train, in {out}.")
        train_all(waiting, processes)
        curves = {name: [RunFolder(Path(runs[name, seed]["out"])).read_metrics() for seed in seeds] for name in arms}
        result = summarise(curves, seeds)
        write_text(out / "comparison.json", json.dumps(result, indent=2) + "\n")
        write_comparison(out / "report.html", result, curves)
    note(f"The plots are in {out / 'report.html'}.")
    return result


def arm_settings(base: Settings, changes: Settings, arms: dict[str, Settings]) -> dict[str, Settings]:
    """Each arm's whole settings. A method's own go to the arms that use it, and are refused if no arm does."""
    # Imitation and distinct replies would hide the methods' differences, and `auto` would give them to only some arms.
    varied = {key.partition(".")[0] for arm in arms.values() for key in arm}
    if varied & METHODS.keys() or any("team.method" in arm for arm in arms.values()):
        base = base | {key: False for key in ("imitation.use", "rollout.distinct") if base.get(key, AUTO) == AUTO}
    whole = {name: override(base, arm) for name, arm in arms.items()}
    used = {key for settings in whole.values() for key in settings.keys() - foreign_keys(settings)}
    for name, settings in whole.items():
        given = changes | arms[name]
        for key in foreign_keys(settings | given):
            if key in used:
                settings.pop(key, None)
            elif key in given:
                settings[key] = given[key]
    return whole


def _is_finished(name: str, settings: Settings, data: dict[str, TrainingData]) -> bool:
    """Whether the run needs no more training. `data` is a cache.

    The run is checked too, so that a fault in the last arm does not wait for the first.
    """
    try:
        folder, inputs = RunFolder(Path(settings["out"])), job_inputs(settings)
        config = inputs.config
        if config.data.eval is None and not (config.has_seeds and config.environment.eval_seeds):
            raise EtudeError("No held-out data is set, so there is nothing to compare. Add data.eval=FILE.")
        inputs.settle_reward()
        if (key := repr((config.data, config.warm_start, config.reward.use))) not in data:
            data[key] = read_training_data(inputs)
        run = Continuation(folder, inputs, data[key], users_code(inputs))
        run.check()
        if folder.has_begun():
            with closing(inputs.world):
                run.check_models(list(dict.fromkeys(model_sources(inputs).values())))
    except Changed as error:
        raise EtudeError(f"In the arm '{name}': {error.finding} To compare afresh, choose another `out`.") from error
    except EtudeError as error:
        raise EtudeError(f"In the arm '{name}': {error}") from error
    rows = folder.read_metrics() if folder.model_is_current() and folder.report.exists() else []
    if not (rows and "eval_accuracy" in rows[-1]):
        return False
    return "stopped" in rows[-1] or config.is_over(rows[-1]["step"], rows[-1]["tokens"])
