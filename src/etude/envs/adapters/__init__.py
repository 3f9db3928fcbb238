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


def with_limits(config: Config, kind: type) -> Config:
    """The settings, with the run's limits among the arguments of an adapter that takes them."""
    limits = {"turns": config.environment.turns, "seconds": config.reward.timeout or CALL_SECONDS}
    taken = {name: limit for name, limit in limits.items() if name in inspect.signature(kind).parameters}
    environment = config.environment.model_copy(update={"args": taken | config.environment.args})
    return config.model_copy(update={"environment": environment})
