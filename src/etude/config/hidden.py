"""A stored run has a placeholder where each secret was, which must never be used in its stead."""

from collections.abc import Iterator
from typing import Any

from etude.config.base import BaseConfig
from etude.config.sources import TABLE_KEYS, flatten
from etude.errors import EtudeError
from etude.utils.secrets import HIDDEN

# What else is used together with a setting, besides the section that a `use` heads.
USED_WITH = {"reward.use": ("judge.",), "model": ("data.chat_args.", "data.system")}


def require_secrets(config: BaseConfig, key: str = "") -> None:
    """Refuse to use what the setting `key` points at, or by default any setting, while it lacks a secret."""
    used = (key.removesuffix("use"), *USED_WITH.get(key, ()))
    if lacking := [name for name, value in _entries(config) if name.startswith(used) and HIDDEN in repr(value)]:
        raise EtudeError(
            f"A run does not store keys, tokens or passwords, and has {HIDDEN} for one in {' and '.join(lacking)}. "
            f"Give {'it' if len(lacking) == 1 else 'them'} again, as in {lacking[0]}=..."
        )


def _entries(config: BaseConfig) -> Iterator[tuple[str, Any]]:
    """Each value under the longest name that a command line can set it by."""
    for key, value in flatten(config.recorded()).items():
        yield from ((f"{key}.{name}", inner) for name, inner in value.items()) if key in TABLE_KEYS else [(key, value)]
