"""The `etude` command. Nothing here imports torch until a command needs it."""

import gc
import logging
import os
import sys

from etude.cli import talking  # noqa: F401  # It adds its commands to the app.
from etude.cli.commands import app
from etude.errors import EtudeError, scrubbing_errors
from etude.utils.console import note

__all__ = ["app", "main"]


def main() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], 300)  # A full collection walks all of torch and transformers.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Its advice is for its own callers.
    # peft imports bitsandbytes, which then warns of 4-bit kernels and urges trust_remote_code, though none is used.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with scrubbing_errors():
            app(prog_name="etude")
    except EtudeError as error:
        if os.environ.get("ETUDE_TRACEBACK"):
            raise
        note(f"Error: {error}")
        sys.exit(1)
