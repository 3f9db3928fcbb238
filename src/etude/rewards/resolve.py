"""Makes the reward that an entry of `reward.use` names."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from etude.config import Config
from etude.errors import EtudeError, suggestion
from etude.rewards.code import CodeReward
from etude.rewards.functions import adapt
from etude.rewards.judge import JudgeReward
from etude.rewards.puzzles import Arc, Countdown, Zebra
from etude.rewards.types import Reward
from etude.rewards.verifiers import Exact, Math, NoReward
from etude.utils import plugins

BUILT_IN: dict[str, Callable[[Config], Reward]] = {
    "exact": lambda config: Exact(),
    "math": lambda config: Math(config.reward.timeout),
    "code": lambda config: CodeReward(config.sandbox.make()),
    "judge": JudgeReward,
    "none": lambda config: NoReward(),
    "arc": lambda config: Arc(),
    "countdown": lambda config: Countdown(),
    "zebra": lambda config: Zebra(),
}


def resolve(entry: Any, config: Config, modules: dict[str, ModuleType]) -> Reward:
    """The reward that an entry names. `modules` holds the files already run, so that rewards share a file's state."""
    settings = config.reward
    if isinstance(entry, str) and plugins.is_reference(reference := plugins.reward_reference(entry)):
        entry = plugins.load(reference, "reward", modules)
    elif hasattr(entry, "save_pretrained"):
        raise EtudeError("Give a reward model by its name or folder, or call it from a reward function.")
    if not isinstance(entry, str):
        return adapt(entry, settings.timeout, settings.retries, settings.as_trl)
    if entry in BUILT_IN:
        return BUILT_IN[entry](config)
    if "/" in entry or os.path.isdir(entry):
        from etude.rewards.model import RewardModel

        return RewardModel(entry, config.device, config.trust_remote_code)
    raise EtudeError(
        f"Unknown reward '{entry}'.{suggestion(entry, BUILT_IN)} Use {', '.join(map(repr, BUILT_IN))}, "
        "'file.py:function', 'package.module:function', or a reward model's hub name or folder."
    )
