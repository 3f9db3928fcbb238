"""What the sections of the settings are made of."""

import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from etude.errors import suggestion
from etude.plugins import is_reference
from etude.secrets import redacted

FROM_PYTHON = "<python> "
"""Begins a setting's stored value, where that was an object."""

Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]


def _names_only(names: list[str]) -> list[str]:
    if not all(re.fullmatch(r"[A-Za-z_*][\w*]*", name) and redacted(name) == name for name in names):
        raise ValueError("it takes the names of environment variables, such as GITHUB_TOKEN, and not their values")
    return names


Variables = Annotated[
    list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given), AfterValidator(_names_only)
]
"""The environment variables that a command gets, besides those that any program needs."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


class Replaceable(Section):
    """A section whose `use` names a built-in method or a user's class, which is called with `args`."""

    BUILT_IN: ClassVar[tuple[str, ...]] = ()
    WITH_ARGUMENTS: ClassVar[tuple[str, ...]] = ()
    use: str
    args: dict[str, Any] = {}

    @property
    def is_custom(self) -> bool:
        return self.use not in self.BUILT_IN

    @field_validator("use")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if not (name in cls.BUILT_IN or is_reference(name) or name.startswith(FROM_PYTHON)):
            known = ", ".join(map(repr, cls.BUILT_IN))
            nearest = suggestion(name, cls.BUILT_IN).strip().removesuffix("?").replace("Did", "did")
            raise ValueError(
                f"it must be {known}, 'file.py:Class' or 'package.module:Class'" + (nearest and f" ({nearest}?)")
            )
        return name

    @model_validator(mode="after")
    def _has_a_class(self) -> Self:
        if self.args and not (self.is_custom or self.use in self.WITH_ARGUMENTS):
            section = type(self).__name__.lower()
            raise ValueError(
                f"{section}.args are for a class of your own, and '{self.use}' has its settings in {section}"
            )
        return self
