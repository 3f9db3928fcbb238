"""What the sections of the settings are made of."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from etude.utils.secrets import redacted

AUTO = "auto"
"""The value of a setting whose best choice depends on the job."""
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
