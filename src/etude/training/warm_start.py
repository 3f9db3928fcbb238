"""Supervised steps on demonstrations, so that reinforcement learning has some right answers to start from."""

import hashlib
from collections.abc import Callable

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from etude.config.schema import WarmStart
from etude.learner.schedule import Schedule
from etude.models.policy import Policy
from etude.runs.progress import Progress
from etude.types import Row, Sample, State
from etude.utils.console import note
from etude.utils.files import cache_folder, checksum, replacing, write_text

WARMUP_SHARE = 0.02
REACHED = {"accuracy": "{:.0%} of sampled answers are right", "reward": "the mean reward of sampled answers is {:.3g}"}


def imitate(
    step: Callable[[list[Sample], float], float],
    count: int,
    sample: Callable[[int], Sample],
    settings: WarmStart,
    check: Callable[[], Row],
) -> None:
    """Minimise the cross-entropy of replies, until the steps run out or `settings.until` is reached.

    That is a share of right answers or, where `check` gives no accuracy, a mean reward.
    """
    schedule = Schedule(settings.lr, settings.steps, warmup=int(settings.steps * WARMUP_SHARE))
    rng = np.random.default_rng(settings.seed)
    queue: list[int] = []
    shown: dict[str, float] = {}
    if settings.until:
        note(f"The warm start ends at warm_start.until = {settings.until:g}, often long before its last step.")
    with Progress("warm start", 0, settings.steps) as progress:
        for done in range(1, settings.steps + 1):
            while len(queue) < settings.batch:
                queue += rng.permutation(count).tolist()
            shown["loss"] = step([sample(queue.pop()) for _ in range(settings.batch)], schedule(done - 1))
            if settings.until and (done % settings.check_every == 0 or done == settings.steps):
                figures = check()
                name = "reward" if figures["accuracy"] is None else "accuracy"
                shown = {"loss": shown["loss"], name: figures[name]}
                reached = REACHED[name].format(shown[name])
                if shown[name] >= settings.until:
                    note(f"Warm start: {reached} after {done} steps.")
                    return
            progress.show(done, shown)
    if settings.until:
        note(f"Warm start: {reached}, short of warm_start.until. Try more warm_start.steps.")


def cached(policy: Policy, recipe: str, train: Callable[[], None], load: Callable[[State], None]) -> None:
    """Load the result of this `recipe` on these weights, or `train` and store it."""
    # The same weights make another model with, say, another number of heads.
    form = {name: value for name, value in policy.network.config.to_dict().items() if type(value) in (int, float, dict)}
    key = hashlib.sha256(repr((recipe, form)).encode())
    for weight in policy.model.parameters():
        key.update(weight.detach().float().cpu().contiguous().numpy().data)
    file = cache_folder() / f"warm-{key.hexdigest()[:24]}.safetensors"
    recorded = file.with_suffix(".checksum")
    file.parent.mkdir(parents=True, exist_ok=True)
    # Runs that start together wait for the first.
    with FileLock(file.with_suffix(".lock")):
        try:
            if recorded.exists() and recorded.read_bytes() != checksum(file).encode():
                file.unlink()
            load(load_file(file))
            note("Warm start: loaded from the cache.")
        except (FileNotFoundError, SafetensorError):
            note("Warm start: nothing is cached for this model, data, reward and sampling, so it is trained now.")
            train()
            with replacing(file) as partial:
                save_file({name: master.detach() for name, master in policy.masters.items()}, partial)
            write_text(recorded, checksum(file))
