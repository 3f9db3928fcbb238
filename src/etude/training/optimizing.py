"""The optimiser and the schedule that the settings name."""

from importlib.util import find_spec

import torch

from etude.config import Config
from etude.errors import EtudeError
from etude.learner.schedule import Schedule


def schedule_of(config: Config) -> Schedule:
    optim = config.optim
    peak, steps = 1.0 if optim.lr == "auto" else optim.lr, optim.updates or config.steps
    return Schedule(
        peak, steps, optim.schedule, optim.warmup_steps, optim.min_lr_share, bool(optim.updates), optim.schedule_args
    )


def why_no_bitsandbytes(device: torch.device) -> str | None:
    if not find_spec("bitsandbytes"):
        return "needs bitsandbytes, which `pip install 'etude-rl[qlora]'` installs"
    return "does not run on a Mac's GPU" if device.type == "mps" else None


def check_optimizer(config: Config, device: torch.device) -> None:
    """Raise, before any weights load, if the optimiser or the schedule could not be made."""
    optim = config.optim
    if optim.use != "adamw" and (reason := "cannot be sharded" if optim.shards else why_no_bitsandbytes(device)):
        raise EtudeError(f"optim.use={optim.use} {reason}. optim.use=adamw works everywhere.")
    if optim.schedule == "constant" and optim.schedule_args:
        raise EtudeError("optim.schedule_args needs a schedule in optim.schedule.")
    schedule_of(config)(optim.warmup_steps)
