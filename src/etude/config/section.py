"""What the sections of the settings are made of."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator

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


class AutoSize(int):
    """A count that is left to `auto`. It has its usual value until the job settles it."""


def or_auto(usual: int) -> WrapValidator:
    """Lets a count be `auto`, which stands for `AutoSize(usual)`."""

    def validated(given: Any, as_count: Callable[[Any], int]) -> int:
        return AutoSize(usual) if isinstance(given, AutoSize) or given == AUTO else as_count(given)

    return WrapValidator(validated)


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _names_only(names: list[str]) -> list[str]:
    if not all(re.fullmatch(r"[A-Za-z_*][\w*]*", name) and redacted(name) == name for name in names):
        raise ValueError("it takes the names of environment variables, such as GITHUB_TOKEN, and not their values")
    return names


def _switch(given: Any) -> Any:
    if not (isinstance(given, bool) or given == AUTO):
        raise ValueError('it must be true, false or "auto"')
    return given


Switch = Annotated[bool | Literal["auto"], BeforeValidator(_switch)]
Texts = Annotated[list[str], BeforeValidator(as_list)]
"""A list, which may be given as its only entry."""
Variables = Annotated[Texts, AfterValidator(_names_only)]
"""The environment variables that a command gets, besides those that any program needs."""


def check_server(section: str, url: str | None, example: str, key_variable: str | None = None) -> None:
    """Refuse an address or a variable's name that may hold a key. A field's validator would quote the value."""
    if url and not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s?#]*)?", url):
        raise ValueError(f"{section}.url must look like {example}, with no password or query in it")
    if key_variable and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", key_variable):
        raise ValueError(
            f"{section}.key_variable is a variable's name in capitals, such as OPENAI_API_KEY, not the key"
        )


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)
