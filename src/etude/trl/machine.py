"""What a script asks for that this machine may lack. None of it changes what is learned, so the run goes on."""

import os
import shutil
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from transformers.integrations import get_reporting_integration_callbacks

from etude.errors import brief
from etude.utils.console import note

SHARDING_VARIABLES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")
UNSHARDED = "Each process holds the whole model. To shard it, use `etude.train` with optim.parallel=fsdp."
CONNECT_SECONDS = 5


def leave_unsharded() -> None:
    """Unset the variables through which `accelerate launch` asks for DeepSpeed or FSDP, and say so."""
    for name in SHARDING_VARIABLES:
        if os.environ.pop(name, "").lower() == "true":
            note(f"The launcher's {name.removeprefix('ACCELERATE_USE_')} settings are not used. {UNSHARDED}")


def why_no_vllm(url: str | None) -> str | None:
    """Why vLLM cannot sample, or None. Where it is installed, a silent server may be starting, and is waited for."""
    if shutil.which("vllm"):
        return None
    if url is None:
        return "vLLM is not installed"
    try:
        address = urlsplit(url)
        port = address.port or (443 if address.scheme == "https" else 80)
        socket.create_connection((address.hostname, port), CONNECT_SECONDS).close()
    except (OSError, ValueError):
        return f"vLLM is not installed, and nothing answers at {url}"
    return None


def reporters(names: Sequence[str]) -> list[Any]:
    """The callbacks for `report_to`. One whose package or login is missing is left out."""
    made = []
    for kind in get_reporting_integration_callbacks(names):
        try:
            made.append(_optional(kind)())
        except (RuntimeError, ImportError) as error:
            _going_on(kind, error)
    return made


def _optional(kind: Any) -> Any:
    def on_train_begin(self: Any, *arguments: Any, **named: Any) -> Any:
        try:
            return kind.on_train_begin(self, *arguments, **named)
        except Exception as error:  # Each tracker has its own kinds, for a missing login or network.
            _going_on(kind, error)
            vars(self).update({event: lambda *_, **__: None for event in dir(kind) if event.startswith("on_")})
            return None

    return type(kind.__name__, (kind,), {"on_train_begin": on_train_begin, "__module__": kind.__module__})


def _going_on(kind: Any, error: Exception) -> None:
    note(f"{kind.__name__} cannot start ({brief(error)}). The run goes on without it, and etude-run has the metrics.")
