"""The steps of a run that imitate the replies in its rows, before it learns from its own.

With rewards, some rows are kept back, and imitation ends when their loss stops falling, since only sampling can gain
more from then on. The clock plays no part, so a resumed run decides as an unbroken one does.
Without rewards, every step imitates.
"""

import random
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from etude.learner.steering import SteeredRate
from etude.rewards.right_replies import ReplyGrader, RightReplies, replies_in
from etude.runs.events import IMITATION_CHOICE
from etude.training import demonstrations
from etude.training.policies import Policies
from etude.types import ACTOR, Problem, Row, Sample, State, Update
from etude.utils.seeds import derive_seed

# Adam's momentum spreads a batch over many steps. To first order, they lower its loss by so many times that loss.
TARGET = 8.0
# The steered rate rises over so many steps, since Adam's first ones move every weight by the whole rate.
WARMUP_STEPS = 4
# So many rows, or this share of them, are kept back for the checks. If that is too few, checks read imitated rows.
CHECK_ROWS, CHECK_SHARE, LEAST_CHECK_ROWS = 64, 1 / 8, 8
CHECK_EVERY = 16
# Imitation ends after so many checks in a row in which the loss, in nats a token, is not this far below its lowest.
# It waits longer while some rows have not been imitated yet, since so few rows' loss is noisy.
PATIENCE, FIRST_PASS_PATIENCE, LEAST_FALL = 2, 6, 0.003
# Once every row has been imitated, it ends as soon as a whole reply costs under so many nats.
LEARNED = 0.05


@dataclass
class ImitationState:
    """How far imitation has come, which a checkpoint holds."""

    is_decided: bool = False
    end: int | None = 0
    """The number of steps that imitate, or None while that is open."""
    column: str | None = None
    top: float = 0.0
    """The reward that a row's reply must earn to be imitated."""
    drawn: int = 0
    lowest_loss: float | None = None
    checks_since_lowest: int = 0


class Imitation:
    def __init__(
        self, policies: Policies, bank: list[Problem], grade: ReplyGrader | None, found: Sequence[RightReplies]
    ) -> None:
        """`found` has the columns that hold right replies. Without `grade`, there are no rewards to ask."""
        self._policies, self._bank, self._grade, self._found = policies, bank, grade, found
        self._config, self._settings = policies.config, policies.config.imitation
        self._progress = ImitationState(is_decided=not self._settings.use)
        self._steering = SteeredRate(TARGET)
        self._order: tuple[int, list[Problem]] = (-1, [])
        """The latest pass over the rows, and its order."""
        self._metrics: Row = {}

    @property
    def end(self) -> int | None:
        """The number of steps that imitate, or None while that is open."""
        return self._progress.end

    def take(self, step: int) -> list[Sample]:
        """The step's demonstrations. There are none if it is to sample."""
        if not self._progress.is_decided:
            self._decide()
        if self.end is not None:
            return []
        # Most rows hold a right reply, so a whole pass finds none only if the rewards have changed.
        for _ in range(0, len(self._bank), self._settings.batch):
            if samples := self._samples(self._draw()):
                return samples
        self._end(step, "no row's reply earns the top reward any more")
        return []

    def learn(self, step: int, samples: list[Sample], rate_share: float) -> Update:
        """Make the update of the step that follows `step` others, and check whether another should imitate."""
        worker, rate = self._policies.workers[ACTOR], self._settings.lr
        assert worker.learner
        worker.rest()
        share = rate_share * (min(1.0, (step + 1) / WARMUP_STEPS) if rate == "auto" else rate)
        metrics = worker.imitator.step(samples, share, self._steering if rate == "auto" else None)
        worker.learner.count_batch()
        self._policies.average(is_noisy=True)
        if self._grade and (step + 1) % CHECK_EVERY == 0:
            self._check(step + 1)
        return Update(metrics, lambda rollouts: [0.0] * len(rollouts))

    def finish(self) -> None:
        """Let the steps that sample begin from the averaged weights, with a fresh optimiser."""
        self._policies.adopt_average()
        self._policies.sync()
        self._policies.workers[ACTOR].imitator.finish()

    def take_metrics(self) -> Row:
        """What has been measured and decided since the last call."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    def _decide(self) -> None:
        if not self._grade:
            self._progress = ImitationState(True, None, self._settings.column)
            self._metrics[IMITATION_CHOICE] = "There is no reward, so every step imitates the rows' replies."
            return
        faults = self._faults(self._grade) if self._found and not self._settings.column else [None] * len(self._found)
        if chosen := next((right for right, fault in zip(self._found, faults, strict=True) if not fault), None):
            self._progress = ImitationState(True, None, chosen.column, chosen.top)
            self._metrics[IMITATION_CHOICE] = (
                f"The replies in {demonstrations.column_text(chosen.column)} earn the top reward, so the run imitates "
                "them while that gains, and then learns from its own. imitation=false turns this off."
            )
            return
        self._progress.is_decided = True
        if self._found:
            self._metrics[IMITATION_CHOICE] = (
                f"The replies in {demonstrations.column_text(self._found[0].column)} earn the top reward, but are not "
                f"imitated: {faults[0]}. imitation.column names a column to imitate all the same."
            )

    def _faults(self, grade: ReplyGrader) -> list[str | None]:
        """For each column, why it should not be imitated, going by the model's own replies to some training rows."""
        sampling = self._policies.sampling
        limit = min(sampling.max_tokens, demonstrations.trial_tokens(grade, self._found))
        play = self._policies.playing(replace(sampling, max_tokens=limit), derive_seed(self._config.seed, "imitation"))
        trial = play(demonstrations.trial_rows(self._bank), 1)
        return [demonstrations.why_not_imitated(grade, right, trial) for right in self._found]

    def _check(self, steps: int) -> None:
        progress = self._progress
        if not (samples := self._samples(self._rows[0])):
            return
        with self._policies.averaged():
            loss = self._metrics["imitation/check_loss"] = self._policies.loss(samples)
        if progress.lowest_loss is None or loss < progress.lowest_loss - LEAST_FALL:
            progress.lowest_loss, progress.checks_since_lowest = loss, 0
        else:
            progress.checks_since_lowest += 1
        has_seen_all = progress.drawn >= len(self._rows[1])
        if has_seen_all and loss * statistics.fmean(sum(sample.mask) for sample in samples) < LEARNED:
            self._end(steps, f"the model now gives the replies of {len(samples)} training rows")
        elif progress.checks_since_lowest >= (PATIENCE if has_seen_all else FIRST_PASS_PATIENCE):
            self._end(steps, f"the loss on {len(samples)} training rows has stopped falling")

    def _end(self, steps: int, cause: str) -> None:
        self._progress.end = steps
        self._metrics[IMITATION_CHOICE] = (
            f"Imitation ends after step {steps}, since {cause}. The run now learns from the model's own replies."
        )

    @cached_property
    def _rows(self) -> tuple[list[Problem], list[Problem]]:
        """The rows that the checks read, and those that are imitated."""
        rows = random.Random(derive_seed(self._config.seed, "imitation rows")).sample(self._bank, len(self._bank))
        kept = min(CHECK_ROWS, int(CHECK_SHARE * len(rows)))
        return (rows[:kept], rows[kept:]) if self._grade and kept >= LEAST_CHECK_ROWS else (rows[:CHECK_ROWS], rows)

    def _draw(self) -> list[Problem]:
        rows, drawn = self._rows[1], []
        for _ in range(min(self._settings.batch, len(rows))):
            number, place = divmod(self._progress.drawn, len(rows))
            if self._order[0] != number:
                self._order = number, self._shuffled(rows, number)
            drawn.append(self._order[1][place])
            self._progress.drawn += 1
        return drawn

    def _shuffled(self, rows: list[Problem], number: int) -> list[Problem]:
        """One pass's rows. Where the data's sources have weights, it draws from them in those shares."""
        rng = random.Random(derive_seed(self._config.seed, "imitation order", number))
        if not (weights := self._config.data.train_weights):
            return rng.sample(rows, len(rows))
        sizes = Counter(row.source or "" for row in rows)
        return rng.choices(rows, [weights[row.source or ""] / sizes[row.source or ""] for row in rows], k=len(rows))

    def _samples(self, problems: Sequence[Problem]) -> list[Sample]:
        column, source = self._progress.column, self._policies.workers[ACTOR].source
        if not (self._grade and column):
            return self._policies.conversations(problems)
        right = self._grade.best(replies_in(problems, column), self._progress.top)
        samples = (demonstrations.demonstration(*reply, source.prompter, None) for reply in right)
        return [sample for sample in samples if len(sample.tokens) <= (source.context or len(sample.tokens))]

    def state(self) -> State:
        return asdict(self._progress) | self._steering.state()

    def restore(self, state: State) -> None:
        self._progress = ImitationState(**{name: state[name] for name in asdict(self._progress)})
        self._steering.restore(state)
