"""Other libraries' environments, by name. Each needs its package, which is an extra."""

import importlib
import inspect
from typing import Any

from etude.config import Config
from etude.config.agents import ADAPTERS
from etude.errors import EtudeError, brief
from etude.rewards.calling import CALL_SECONDS


def adapter(entry: Any) -> type | None:
    """The class for an adapter's name."""
    if not (isinstance(entry, str) and entry in ADAPTERS):
        return None
    try:
        kind: type = importlib.import_module(f"{__name__}.{entry.replace('-', '_')}").Adapter
    except ImportError as error:
        raise EtudeError(
            f"environment.use={entry} needs its package: pip install 'etude-rl[{entry}]' ({brief(error)})"
        ) from error
    return kind


def with_run_settings(config: Config, kind: type) -> Config:
    """The settings, with some of the run's own among the arguments of an adapter that takes them."""
    offered = config.environment.model_dump(include={"turns", "instructions"})
    offered["seconds"] = config.reward.timeout or CALL_SECONDS
    taken = {name: value for name, value in offered.items() if name in inspect.signature(kind).parameters}
    environment = config.environment.model_copy(update={"args": taken | config.environment.args})
    return config.model_copy(update={"environment": environment})
