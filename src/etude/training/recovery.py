"""Going back to earlier weights when training has clearly damaged the model.

A fall in the batches' rewards only raises the suspicion, since the curriculum or the reward may have changed. Both sets
of weights then attempt the same training problems, and that decides. No batch follows the last update, so there the
suspicion is that it made its own batch's better replies less likely.
"""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from accelerate.utils import set_seed

from etude.algorithms.credit import credit
from etude.protocols import Objective
from etude.runs import fallbacks
from etude.runs.events import TRIAL_TOKENS, WENT_BACK
from etude.runs.fallbacks import Weights
from etude.training.policies import Policies
from etude.training.writing import BackgroundWriter
from etude.types import Group, Problem, Row, State, rollouts_of
from etude.utils.seeds import derive_seed

# The latest groups whose mean rewards stand for the weights as they are, and the few in which a sudden fall shows.
WINDOW, SUDDEN = 48, 12
# One-sided p-values: of a fall in the batches' rewards that leads to a trial,
SUSPICIOUS, SUSPICIOUS_AT_CHECKPOINT, SUSPICIOUS_AT_END = 0.001, 0.01, 0.05
# of one that keeps the fallback as it is, and of a lost trial.
DOUBTFUL, PROVEN = 0.1, 0.005
TRIAL_PROBLEMS, TRIAL_ATTEMPTS = 64, 2
# The last update is tried if so many of its batch's better replies lost this many nats on average.
RESCORED, SUSPICIOUS_NATS = 32, 0.3


class Recovery:
    """The fallback is the weights of the last checkpoint at which rewards had not fallen."""

    def __init__(
        self,
        policies: Policies,
        bank: Sequence[Problem],
        file: Path,
        writer: BackgroundWriter,
        saved: Callable[[], Path | None],
    ) -> None:
        """`saved` gives the file of a checkpoint that holds the present weights, if one does."""
        self._policies, self._writer, self._saved = policies, writer, saved
        self._bank = bank
        self._file = file
        self._before_last = file.with_stem(f"{file.stem}-last")
        """The weights that the last update began with, until it has been reviewed."""
        self._fallback_step = 0
        self._at_fallback = True
        """Whether the next batch comes from the fallback's own weights."""
        self._before: list[float] = []
        """Groups' mean rewards at their highest fallback, so that small falls cannot add up unseen."""
        self._recent: list[float] = []

    def observe(self, groups: Sequence[Group], step: int, is_checkpoint: bool) -> None:
        """A batch that the present weights sampled. Only such a batch can vouch for them as the next fallback."""
        means = [mean for mean in map(_mean_reward, groups) if mean is not None]
        kept = max(WINDOW, len(means))
        if self._at_fallback:
            self._before, self._at_fallback = (self._before + means)[-kept:], False
            return
        self._recent = (self._recent + means)[-kept:]
        if is_checkpoint and means and min(self._chance_of_fall(), _chance_of_ranks(self._before, means)) > DOUBTFUL:
            self._fallback_step = step
            self._before = max(self._recent, self._before or self._recent, key=statistics.fmean)
            self.store(step)

    def review(self, step: int, is_checkpoint: bool) -> Row:
        """If rewards have fallen, hold the trial, and go back if the fallback wins it. Returns what happened."""
        suspicious = self._chance_of_fall() < (SUSPICIOUS_AT_CHECKPOINT if is_checkpoint else SUSPICIOUS)
        if not suspicious or self._stored_step(self._file) != self._fallback_step:
            return {}
        chance, outcome = self._trial(step, self._file, self._fallback_step)
        if chance > DOUBTFUL:  # The problems or the reward have changed, so these rewards are the new normal.
            self._before = self._recent[-SUDDEN:]
        self._recent = []
        self._at_fallback |= chance < PROVEN
        return outcome

    def before_last_update(self, step: int) -> None:
        self._write(self._before_last, step)

    def review_end(self, step: int, groups: Sequence[Group] | None) -> Row:
        """Undo damage that no batch is left to show. `groups` are the last batch's, unless a resume has lost them.

        Where there is none, nothing changes, so that a run that is extended equals an unbroken one.
        """
        outcome: Row = {}
        has_moved = groups is None or self._lost_good_replies(groups)
        has_earlier = self._stored_step(self._before_last) == step - 1
        if has_moved and has_earlier and (trial := self._trial(step, self._before_last, step - 1))[0] < PROVEN:
            outcome = trial[1]
        suspicious = self._chance_of_fall(self._policies.config.rollout.problems) < SUSPICIOUS_AT_END
        if (suspicious or (has_moved and not has_earlier)) and self._stored_step(self._file) == self._fallback_step:
            chance, further = self._trial(step, self._file, self._fallback_step)
            if chance < PROVEN:
                outcome = further | {TRIAL_TOKENS: further[TRIAL_TOKENS] + outcome.get(TRIAL_TOKENS, 0)}
                self._recent, self._at_fallback = [], True
        return outcome

    def finish(self) -> None:
        self._before_last.unlink(missing_ok=True)

    def _lost_good_replies(self, groups: Sequence[Group]) -> bool:
        """A sound update keeps the replies that were paid most about as likely, and one forward pass shows that."""
        rewards = {rollout: reward for g in groups for rollout, reward in zip(g.scored, g.rewards, strict=True)}
        best = max(rewards.values(), default=0.0)
        least = min(best, statistics.fmean(rewards.values())) if rewards else best
        good = {rollout for rollout, reward in rewards.items() if reward >= least}
        samples = [sample for sample in credit(groups, Objective()) if sample.rollout in good and sample.logprobs]
        samples = samples[:: math.ceil(len(samples) / RESCORED) or 1]
        if not samples:
            return False
        lost = sum(sum(sample.logprobs) for sample in samples) - self._policies.rescorer(samples)
        return not lost < SUSPICIOUS_NATS * len(samples)  # NaN is suspicious too.

    def _trial(self, step: int, file: Path, its_step: int) -> tuple[float, Row]:
        """Go back to the file's weights if they win. Returns the p-value of their lead, and what happened."""
        now, earlier = self._play(step), fallbacks.read(file)
        current = {name: weight.detach().to("cpu", copy=True) for name, weight in self._weights().items()}
        chance = 1.0
        try:
            self._load(earlier)
            then = self._play(step)
            means = zip(map(_mean_reward, now), map(_mean_reward, then), strict=True)
            pairs = [(new, old) for new, old in means if new is not None and old is not None]
            chance = _chance_of_losses(pairs)
        finally:
            if chance >= PROVEN:
                self._load(current)
        outcome = {TRIAL_TOKENS: sum(len(rollout.tokens) for rollout in rollouts_of(now + then))}
        if chance >= PROVEN:
            return chance, outcome
        for learner in self._policies.learners.values():
            learner.slow_down()
        new, old = map(statistics.fmean, zip(*pairs, strict=True))
        return chance, outcome | {
            WENT_BACK: its_step,
            "safeguard/damaged_reward": new,
            "safeguard/restored_reward": old,
            "safeguard/slowed": int(self._policies.config.optim.lr == "auto"),
        }

    def store(self, step: int) -> None:
        """Write the present weights, unless the file holds the fallback. A lost fallback is thereby replaced."""
        if fallbacks.stored_step(self._file) != self._fallback_step:
            self._fallback_step = step
            self._write(self._file, step)

    def _write(self, file: Path, step: int) -> None:
        if tensors := self._saved():
            self._writer.submit(partial(fallbacks.link, file, step, tensors))
        else:
            self._writer.wait()
            self._writer.submit(partial(fallbacks.write, file, step, self._writer.on_host(self._weights())))

    def _stored_step(self, file: Path) -> int | None:
        """The step of the file's weights, once every write has ended. A trial may follow, which changes the weights."""
        self._writer.wait()
        return fallbacks.stored_step(file)

    def _chance_of_fall(self, sudden: int = SUDDEN) -> float:
        return min(_chance_of_ranks(self._before, latest) for latest in (self._recent, self._recent[-sudden:]))

    def _play(self, step: int) -> list[Group]:
        """The same problems and random draws, whatever the weights."""
        seed = derive_seed(self._policies.config.seed, "trial", step)
        set_seed(seed % 2**32)
        problems = random.Random(seed).choices(self._bank, k=TRIAL_PROBLEMS)
        return self._policies.playing(self._policies.sampling, seed)(problems, TRIAL_ATTEMPTS)

    def _weights(self) -> Weights:
        workers = self._policies.workers.items()
        return {f"{policy}/{name}": weight for policy, worker in workers for name, weight in worker.weights().items()}

    def _load(self, weights: Weights) -> None:
        for policy, worker in self._policies.workers.items():
            worker.load({name: weights[f"{policy}/{name}"] for name in worker.policy.masters})
            worker.sync()

    def state(self) -> State:
        rewards = {"before": self._before, "recent": self._recent}
        return rewards | {"fallback_step": self._fallback_step, "at_fallback": self._at_fallback}

    def restore(self, state: State) -> None:
        self._before, self._recent = state["before"], state["recent"]
        self._fallback_step, self._at_fallback = state["fallback_step"], state["at_fallback"]


def _mean_reward(group: Group) -> float | None:
    rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
    return statistics.fmean(rewards) if rewards else None


def _chance_of_ranks(before: list[float], recent: list[float]) -> float:
    """How likely so low a rank is by luck. Ranks, so that the reward's scale and outliers do not matter."""
    if not (before and recent) or len({*before, *recent}) < 2:
        return 1.0
    from scipy.stats import mannwhitneyu

    return float(mannwhitneyu(recent, before, alternative="less", method="asymptotic").pvalue)


def _chance_of_losses(pairs: list[tuple[float, float]]) -> float:
    """How likely the first of a pair is to lose so by luck. Signed ranks, so that a small bonus hides no large loss."""
    from scipy.stats import wilcoxon

    gaps = [new - old for new, old in pairs if new != old]
    return float(wilcoxon(gaps, alternative="less", method="approx").pvalue) if gaps else 1.0
