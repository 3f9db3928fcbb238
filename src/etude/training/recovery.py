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

# The mean rewards of this many of the latest groups stand for the present weights. A sudden fall shows in the fewer.
WINDOW, SUDDEN = 48, 12
# A fall in those rewards leads to a trial if its one-sided p-value is under these.
TRIAL_P, TRIAL_P_AT_CHECKPOINT, TRIAL_P_AT_END = 0.001, 0.01, 0.05
# A fall whose p-value is over this is taken for no fall, so that a checkpoint may become the fallback.
NO_FALL_P = 0.1
# The run goes back if the fallback's lead in a trial has a p-value under this.
GO_BACK_P = 0.005
TRIAL_PROBLEMS, TRIAL_ATTEMPTS = 64, 2
# The last update is tried if up to so many of its batch's better replies lost this many nats on average.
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
        """Groups' mean rewards at the fallback where they were highest, so that small falls cannot add up unseen."""
        self._recent: list[float] = []

    def observe(self, groups: Sequence[Group], step: int, is_checkpoint: bool) -> None:
        """Take in a batch that the present weights sampled. Only such a batch can vouch for them as a fallback."""
        means = [mean for group in groups if (mean := group.mean_reward) is not None]
        kept = max(WINDOW, len(means))
        if self._at_fallback:
            self._before, self._at_fallback = (self._before + means)[-kept:], False
            return
        self._recent = (self._recent + means)[-kept:]
        if is_checkpoint and means and min(self._p_of_fall(), _rank_test(self._before, means)) > NO_FALL_P:
            self._fallback_step = step
            self._before = max(self._recent, self._before or self._recent, key=statistics.fmean)
            self.store(step)

    def review(self, step: int, is_checkpoint: bool) -> Row:
        """If rewards have fallen, hold the trial, and go back if the fallback wins it. Returns what happened."""
        suspicious = self._p_of_fall() < (TRIAL_P_AT_CHECKPOINT if is_checkpoint else TRIAL_P)
        if not suspicious or self._stored_step(self._file) != self._fallback_step:
            return {}
        p_value, outcome = self._trial(step, self._file, self._fallback_step)
        if p_value > NO_FALL_P:  # The problems or the reward have changed, so these rewards are the new normal.
            self._before = self._recent[-SUDDEN:]
        self._recent = []
        self._at_fallback |= p_value < GO_BACK_P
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
        if has_moved and has_earlier and (trial := self._trial(step, self._before_last, step - 1))[0] < GO_BACK_P:
            outcome = trial[1]
        suspicious = self._p_of_fall(self._policies.config.rollout.problems) < TRIAL_P_AT_END
        if (suspicious or (has_moved and not has_earlier)) and self._stored_step(self._file) == self._fallback_step:
            p_value, further = self._trial(step, self._file, self._fallback_step)
            if p_value < GO_BACK_P:
                outcome = further | {TRIAL_TOKENS: further[TRIAL_TOKENS] + outcome.get(TRIAL_TOKENS, 0)}
                self._recent, self._at_fallback = [], True
        return outcome

    def finish(self) -> None:
        self._before_last.unlink(missing_ok=True)

    def _lost_good_replies(self, groups: Sequence[Group]) -> bool:
        """Whether the update made its batch's better replies much less likely, which a sound one does not."""
        rewards = {rollout: reward for g in groups for rollout, reward in zip(g.scored, g.rewards, strict=True)}
        best = max(rewards.values(), default=0.0)
        least = min(best, statistics.fmean(rewards.values())) if rewards else best
        # An unlikely one of distinct replies has a small weight, and a sound update may well make it less likely.
        good = {rollout for rollout, reward in rewards.items() if reward >= least and rollout.weight >= 1}
        samples = [sample for sample in credit(groups, Objective()) if sample.rollout in good and sample.logprobs]
        samples = samples[:: math.ceil(len(samples) / RESCORED) or 1]
        if not samples:
            return False
        lost = sum(sum(sample.logprobs) for sample in samples) - self._policies.total_logprob(samples)
        return not lost < SUSPICIOUS_NATS * len(samples)  # NaN is suspicious too.

    def _trial(self, step: int, file: Path, its_step: int) -> tuple[float, Row]:
        """Go back to the file's weights if they win. Returns the p-value of their lead, and what happened."""
        now, earlier = self._play(step), fallbacks.read(file)
        current = {name: weight.detach().to("cpu", copy=True) for name, weight in self._weights().items()}
        p_value = 1.0
        try:
            self._load(earlier)
            then = self._play(step)
            means = ((new.mean_reward, old.mean_reward) for new, old in zip(now, then, strict=True))
            pairs = [(new, old) for new, old in means if new is not None and old is not None]
            p_value = _signed_rank_test(pairs)
        finally:
            if p_value >= GO_BACK_P:
                self._load(current)
        outcome = {TRIAL_TOKENS: sum(len(rollout.tokens) for rollout in rollouts_of(now + then))}
        if p_value >= GO_BACK_P:
            return p_value, outcome
        for learner in self._policies.learners.values():
            learner.slow_down()
        new, old = map(statistics.fmean, zip(*pairs, strict=True))
        return p_value, outcome | {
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

    def restart(self, step: int) -> None:
        """Make the present weights the fallback. No batch may have been observed yet."""
        self._fallback_step = step
        self.store(step)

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

    def _p_of_fall(self, sudden: int = SUDDEN) -> float:
        return min(_rank_test(self._before, latest) for latest in (self._recent, self._recent[-sudden:]))

    def _play(self, step: int) -> list[Group]:
        """Play a trial's problems. They and the random draws depend on the step, and not on the weights."""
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


def _rank_test(before: list[float], recent: list[float]) -> float:
    """The p-value that recent rewards are lower. It goes by ranks, so that scale and outliers do not matter."""
    if not (before and recent) or len({*before, *recent}) < 2:
        return 1.0
    from scipy.stats import mannwhitneyu

    return float(mannwhitneyu(recent, before, alternative="less", method="asymptotic").pvalue)


def _signed_rank_test(pairs: list[tuple[float, float]]) -> float:
    """The p-value that the first of a pair is lower. Unlike a sign test, it lets no small bonus hide a large loss."""
    from scipy.stats import wilcoxon

    gaps = [new - old for new, old in pairs if new != old]
    return float(wilcoxon(gaps, alternative="less", method="approx").pvalue) if gaps else 1.0
