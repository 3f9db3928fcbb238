"""TRL's parser and model settings, which here also take what scripts for its earlier versions give them."""

import json
from argparse import SUPPRESS
from collections.abc import Iterable
from dataclasses import InitVar, dataclass
from typing import Any

import trl
import yaml

from etude.trl.config import Portable
from etude.trl.older import OLDER, as_today


@dataclass
class ModelConfig(trl.ModelConfig):  # type: ignore[misc]
    torch_dtype: str | None = None
    trust_remote_code: InitVar[bool] = False
    """This is no field, since the trainer's config has one of that name. The parser copies it from there."""

    def __post_init__(self, trust_remote_code: bool) -> None:
        super().__post_init__()
        self.dtype: str | None = self.torch_dtype or self.dtype
        self.torch_dtype, self.trust_remote_code = self.dtype, trust_remote_code


def _portable(kind: Any) -> Any:
    """A config that extends TRL's own, as a project's module of settings may define it, made to take what ours do."""
    if not issubclass(kind, trl.GRPOConfig | trl.RLOOConfig):
        return kind
    return dataclass(type(kind.__name__, (Portable, kind), {"__module__": kind.__module__}))


class TrlParser(trl.TrlParser):  # type: ignore[misc]
    def __init__(self, dataclass_types: Any = None, **options: Any) -> None:
        kinds = dataclass_types if isinstance(dataclass_types, Iterable) else filter(None, [dataclass_types])
        super().__init__(list(map(_portable, kinds)), **options)
        has_config = any(issubclass(kind, Portable) for kind in self.dataclass_types)
        self._older_names = OLDER - {action.dest for action in self._actions} if has_config else frozenset()
        self._older: dict[str, Any] = {}
        for name in self._older_names:
            self.add_argument(f"--{name}", type=_value, nargs="?", const=True, default=SUPPRESS, help=SUPPRESS)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, others = super().parse_known_args(args, namespace)
        values = vars(parsed)
        self._older = {name: values.pop(name) for name in self._older_names if name in values}
        if self._older:
            ours = json.loads(values["etude"]) if isinstance(values["etude"], str) else values["etude"]
            values |= as_today(self._older | {"etude": ours, "warmup_steps": values["warmup_steps"]}, values, self.prog)
        return parsed, others

    def parse_args_into_dataclasses(self, *args: Any, **options: Any) -> Any:
        parts = super().parse_args_into_dataclasses(*args, **options)
        trusts = any(getattr(part, "trust_remote_code", False) for part in parts)
        for part in parts:
            if isinstance(part, Portable):
                vars(part).update(self._older)
            elif isinstance(part, ModelConfig):
                part.trust_remote_code = trusts
        return parts


def _value(text: str) -> Any:
    """A command line's value. JSON is tried first, since YAML reads 1e-3 as text."""
    try:
        return json.loads(text)
    except ValueError:
        return yaml.safe_load(text)
