"""From a name in `reward.use` to a reward."""

import os
from types import ModuleType
from typing import Any

from etude.config import Config
from etude.errors import EtudeError, suggestion
from etude.rewards.code import Code
from etude.rewards.functions import adapt
from etude.rewards.judge import Judge
from etude.rewards.puzzles import Arc, Countdown, Zebra
from etude.rewards.types import Reward
from etude.rewards.verifiers import Exact, Math, NoReward
from etude.utils import plugins

PUZZLES = {"arc": Arc, "countdown": Countdown, "zebra": Zebra}
BUILT_IN = ("exact", "math", "code", "judge", "none", *PUZZLES)


def resolve(entry: Any, config: Config, modules: dict[str, ModuleType]) -> Reward:
    """The reward that an entry names. `modules` holds the files already run, so that rewards share a file's state."""
    timeout = config.reward.timeout
    if not isinstance(entry, str):
        if hasattr(entry, "save_pretrained"):
            raise EtudeError("Give a reward model by its name or folder, or call it from a reward function.")
        return adapt(entry, timeout, config.reward.retries, config.reward.as_trl)
    if entry in PUZZLES:
        return PUZZLES[entry]()
    if entry == "none":
        return NoReward()
    if entry == "code":
        return Code(config.sandbox.make())
    if entry == "judge":
        return Judge(config)
    if entry in BUILT_IN:
        return Math(timeout) if entry == "math" else Exact()
    if plugins.is_reference(reference := plugins.reward_reference(entry)):
        return adapt(plugins.load(reference, "reward", modules), timeout, config.reward.retries, config.reward.as_trl)
    if "/" in entry or os.path.isdir(entry):
        from etude.rewards.model import RewardModel

        return RewardModel(entry, config.device, config.trust_remote_code)
    raise EtudeError(
        f"Unknown reward '{entry}'.{suggestion(entry, BUILT_IN)} Use {', '.join(map(repr, BUILT_IN))}, "
        "'file.py:function', 'package.module:function', or a reward model's hub name or folder."
    )
