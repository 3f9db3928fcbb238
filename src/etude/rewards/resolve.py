"""From a name in `reward.use` to a reward."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.config import Config
from etude.errors import EtudeError, brief, suggestion
from etude.rewards.functions import adapt
from etude.rewards.puzzles import Arc, Countdown, Zebra
from etude.rewards.types import Reward
from etude.rewards.verifiers import Exact, Math

PUZZLES = {"arc": Arc, "countdown": Countdown, "zebra": Zebra}
BUILT_IN = ("exact", "math", *PUZZLES)
# What verl calls, when only a file is named.
DEFAULT_FUNCTION = "compute_score"


def resolve(entry: Any, config: Config, modules: dict[str, ModuleType]) -> Reward:
    """`modules` holds the files already run, so that two rewards from one file share its state."""
    timeout = config.reward.timeout
    if not isinstance(entry, str):
        if hasattr(entry, "save_pretrained"):
            raise EtudeError("Give a reward model by its name or folder, or call it from a reward function.")
        return adapt(entry, timeout)
    if entry in PUZZLES:
        return PUZZLES[entry]()
    if entry in BUILT_IN:
        return Math(timeout) if entry == "math" else Exact()
    source, colon, name = (
        f"{entry}:{DEFAULT_FUNCTION}".rpartition(":") if entry.endswith(".py") else entry.rpartition(":")
    )
    if colon and name.isidentifier():
        if source not in modules:
            modules[source] = _import(source)
        module = modules[source]
        if not callable(function := getattr(module, name, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise EtudeError(f"{source} has no function '{name}'. It has: {', '.join(own) or 'none'}.")
        return adapt(function, timeout)
    if "/" in entry or os.path.isdir(entry):
        from etude.rewards.model import RewardModel

        return RewardModel(entry, config.device, config.trust_remote_code)
    raise EtudeError(
        f"Unknown reward '{entry}'.{suggestion(entry, BUILT_IN)} Use {', '.join(map(repr, BUILT_IN))}, "
        "'file.py:function', 'package.module:function', or a reward model's hub name or folder."
    )


def _import(source: str) -> ModuleType:
    path = Path(source)
    if source.endswith(".py") and not path.is_file():
        raise EtudeError(f"There is no reward file {source}.")
    # The file may import its neighbours.
    folder = str(path.parent if source.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec
        assert spec.loader
        module = importlib.util.module_from_spec(spec)
        # Dataclasses and pickle look a module up by name; but it must not hide a library's.
        if path.stem in sys.modules or path.stem in sys.stdlib_module_names:
            module.__name__ = spec.name = spec.loader.name = f"etude_reward_{path.stem}"  # type: ignore[attr-defined]
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise EtudeError(f"Cannot import the rewards in {source}: {brief(error)}.") from error
    return module
