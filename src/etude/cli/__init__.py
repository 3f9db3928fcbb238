"""The `etude` command. Nothing here imports torch until a command needs it."""

import gc
import logging
import os
import sys

import typer

from etude.cli import (
    audit,
    choices,
    compare,
    discover,
    evaluate,
    export,
    inspect,
    plan,
    recipes,
    report,
    score,
    train,
    transcript,
)
from etude.errors import EtudeError, scrubbing_errors
from etude.utils.console import note

app = typer.Typer(
    help="Reinforcement learning for language models. Start with `etude train quickstart`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Unknown options reach the settings, whose errors say what to write instead.
TAKES_SETTINGS = {"ignore_unknown_options": True}
app.command("train", context_settings=TAKES_SETTINGS)(train.command)
app.command("eval", context_settings=TAKES_SETTINGS)(evaluate.command)
app.command("inspect", context_settings=TAKES_SETTINGS)(inspect.command)
app.command("plan", context_settings=TAKES_SETTINGS)(plan.command)
app.command("compare", context_settings=TAKES_SETTINGS)(compare.command)
app.command("audit", context_settings=TAKES_SETTINGS)(audit.command)
app.command("discover", context_settings=TAKES_SETTINGS)(discover.command)
app.command("export")(export.command)
app.command("report")(report.command)
app.command("choices")(choices.command)
app.command("score", context_settings=TAKES_SETTINGS)(score.command)
app.command("transcript")(transcript.command)
app.command("recipes")(recipes.command)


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
