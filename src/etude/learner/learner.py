"""One policy's update from a batch of samples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from etude.errors import EtudeError
from etude.learner.averaging import WeightAverage
from etude.learner.correction import Correction, EntropyBonus, Regularisers, kl_estimate
from etude.learner.optimizer import Optimizer, Overflow
from etude.learner.schedule import Schedule
from etude.learner.scoring import Scorer
from etude.learner.steering import Slopes, SteeredRate, advantage_mass
from etude.models.hardware import to_device
from etude.models.policy import Policy
from etude.protocols import Average, Objective, Tokens, ratio_of
from etude.types import Rollout, Sample, State, Update, state_under
from etude.utils import plugins

Key = TypeVar("Key")


def saved_weights(state: State) -> dict[str, Tensor]:
    """The model in a learner's state: the average of its weights, if it kept one."""
    return state_under(state, "average") or state_under(state, "weight")


def joined(updates: Mapping[str, Update]) -> Update:
    """Several policies' updates as one: their metrics' means, and each one's own by its name."""
    if len(updates) == 1:
        return next(iter(updates.values()))
    values: dict[str, list[float]] = defaultdict(list)
    for policy, update in updates.items():
        for name, value in update.metrics.items():
            values[name].append(value)
            values[f"role/{policy}/{name}"].append(value)

    def log_ratios(rollouts: Sequence[Rollout]) -> list[float]:
        return [
            sum(ratios) for ratios in zip(*(update.log_ratios(rollouts) for update in updates.values()), strict=True)
        ]

    return Update({name: sum(each) / len(each) for name, each in values.items()}, log_ratios)


def token_weight(average: Average, length: int, sequences: int, tokens: int, max_tokens: int) -> float:
    """The weight in the loss of each token of a sequence of `length`, in a batch of `sequences` and `tokens`."""
    denominators = {
        "sequence-sum": sequences,
        "sequence-mean": sequences * length,
        "token-mean": tokens,
        "fixed-length": sequences * max_tokens,
    }
    return 1 / denominators[average]


class Learner:
    """Makes `epochs` passes over each batch, with an update after each of its `minibatches` parts.

    Every process sees the whole batch, for the loss's denominators, and computes its own groups' part.
    """

    def __init__(
        self,
        policy: Policy,
        objective: Objective,
        scorer: Scorer,
        optimizer: Optimizer,
        schedule: Schedule,
        max_tokens: int,
        epochs: int = 1,
        minibatches: int = 1,
        measures_change: bool = False,
        correction: Correction | None = None,
        steering: SteeredRate | None = None,
        regularisers: Regularisers | None = None,
    ) -> None:
        """`measures_change` makes `Update.log_ratios` work. With minibatches, that, `correction` or bf16 costs a pass.

        With `steering`, the schedule gives shares of the steered rate.
        """
        self._policy, self._processes = policy, policy.processes
        self._objective, self._regularisers = objective, regularisers or Regularisers()
        self._kl, self._bonus = self._regularisers.kl_in_loss, EntropyBonus(self._regularisers)
        self._scorer = scorer
        self._optimizer = optimizer
        self._schedule = schedule
        self._rate_share = 1.0
        self._steering = steering
        self._max_tokens = max_tokens
        self._epochs = epochs
        self._minibatches = minibatches
        self._correction = correction
        # In bf16 the sampler's rounding is wider than a narrow clip, so a ratio is taken to the learner's own pass.
        self._ratios_from_learner = policy.dtype != torch.float32 and epochs * minibatches > 1
        self._remembers = measures_change or correction is not None or self._ratios_from_learner
        self._batch: Sequence[Sample] = ()
        self._others: set[Sample] = set()
        """Those of the batch that other processes work on."""
        self._before: dict[Sample, Tensor] = {}
        """The last batch's log-probabilities under the weights that it began with."""
        self.average = WeightAverage(policy)
        self.version = 0
        """How many batches it has been given."""
        self._processes.register(self)
        self._anchor()

    @property
    def progress(self) -> tuple[int, int]:
        """It changes as soon as an update changes anything that `state` holds."""
        return self.version, self._optimizer.steps_begun

    def anchor(self) -> None:
        """Measure the KL term from the weights as they are now, adapter and all."""
        self._processes.run_on_all(self._anchor)

    def count_batch(self) -> None:
        """Count a batch that was imitated, so that the version and the schedule keep to the run's steps."""
        self._processes.run_on_all(self._count_batch)

    def _count_batch(self) -> None:
        self.version += 1

    def recount(self) -> None:
        """Count batches from zero again, after a warm start."""
        self._processes.run_on_all(self._recount)

    def _recount(self) -> None:
        self.version = 0

    def _anchor(self) -> None:
        self._reference = self._policy.snapshot() if self._regularisers.kl else {}

    def slow_down(self) -> None:
        """After going back to earlier weights: drop the momentum and the average, and halve a steered rate."""
        self._processes.run_on_all(self._slow_down)

    def _slow_down(self) -> None:
        self._optimizer.drop_momentum()
        self.average.clear()
        if self._steering:
            self._steering.target /= 2

    def scale_rate(self, share: float) -> None:
        """From now on, the rate is this share of the scheduled one."""
        if share != self._rate_share:
            self._processes.run_on_all(self._scale_rate, share)

    def _scale_rate(self, share: float) -> None:
        self._rate_share = share

    def update(self, samples: Sequence[Sample]) -> Update:
        if self._processes.size == 1:
            return Update(self._update(samples), partial(self._log_ratios, samples))
        # Only the main process's objective has seen the groups, and its loss may depend on what it learned.
        self._processes.run_on_all(self._follow_objective, self._objective.state())
        bare = [replace(sample, rollout=None) for sample in samples]
        return Update(self._processes.run_on_all(self._update, bare), partial(self._log_ratios, samples))

    def _follow_objective(self, state: State) -> None:
        if not self._processes.is_main:
            self._objective.restore(state)

    def _update(self, samples: Sequence[Sample]) -> dict[str, float]:
        cuts = [len(samples) * part // self._minibatches for part in range(self._minibatches + 1)]
        parts = [samples[cuts[index] : cuts[index + 1]] for index in range(self._minibatches)]
        self._batch, self._others = samples, {sample for part in parts for sample in self._left_to_others(part)}
        local = [sample for sample in samples if self._teaches(sample) and sample not in self._others]
        references: dict[Sample, Tensor] = {}
        if self._kl:
            with self._policy.using_weights(self._reference):
                references = dict(zip(local, self._scorer.each(local), strict=True))
        self._before = {}
        if self._remembers and self._minibatches > 1:
            for part in parts:  # In the micro-batches that the update will use, so that they round alike.
                useful = [sample for sample in part if self._teaches(sample) and sample not in self._others]
                self._before.update(zip(useful, self._scorer.each(useful), strict=True))
        reports: list[dict[str, float]] = []
        schedule, moved, rate = self._schedule, False, self._rate_share * self._schedule(self.version)
        for done, part in enumerate(parts * self._epochs, self.version * len(parts) * self._epochs):
            if schedule.by_update and done >= schedule.steps:
                break
            rate = self._rate_share * schedule(done) if schedule.by_update else rate
            if report := self._descend(part, references, moved, rate):
                if self._bonus.adapts:
                    report["entropy_weight"] = self._bonus.observe(report.pop("entropy"))
                reports.append(report)
            elif schedule.by_update and not self._steering:
                self._optimizer.coast(rate)
            moved = bool(reports) or schedule.by_update
            self._move_reference(done + 1)
        self.version += 1

        metrics = {"lr": self._steering.rate * rate if self._steering else rate, "loss": 0.0, "grad_norm": 0.0}
        for name in reports[0] if reports else ():
            values = [report[name] for report in reports if name in report]
            metrics[name] = sum(values) / len(values)
        return metrics

    def _descend(
        self, samples: Sequence[Sample], references: dict[Sample, Tensor], moved: bool, rate: float
    ) -> dict[str, float]:
        while True:
            with suppress(Overflow):
                report = self.accumulate(samples, references, moved)
                return report and report | self._step(samples, rate)

    @torch.no_grad()
    def _move_reference(self, updates: int) -> None:
        if (every := self._regularisers.reference_every) and updates % every == 0:
            for name, reference in self._reference.items():
                reference.lerp_(self._policy.masters[name].to(reference.dtype), self._regularisers.reference_mix)

    def reference_logprobs(self, samples: Sequence[Sample]) -> list[float]:
        """The sum over each sample's trained tokens."""
        bare = [replace(sample, rollout=None) for sample in samples]
        return self._processes.run_on_all(self._reference_logprobs, bare)

    def _reference_logprobs(self, samples: Sequence[Sample]) -> list[float]:
        size, rank = self._processes.size, self._processes.rank
        share = samples[len(samples) * rank // size : len(samples) * (rank + 1) // size]
        with self._policy.using_weights(self._reference):
            sums = [float(logprobs.sum()) for logprobs in self._scorer.on_host(share)]
        return [total for part in self._processes.gather(sums) for total in part]

    def _step(self, samples: Sequence[Sample], scheduled: float) -> dict[str, float]:
        if not (steering := self._steering):
            return {"grad_norm": self._optimizer.step(scheduled)}
        lengths = [sum(sample.mask) for sample in samples]
        weight = partial(token_weight, self._objective.average, sequences=len(samples), tokens=sum(lengths))
        total = advantage_mass(
            (sample.tokens, length, sample.advantage / sample.odds * weight(length, max_tokens=self._max_tokens))
            for sample, length in zip(samples, lengths, strict=True)
            if length and sample.advantage
        )
        surprisal = -sum(sum(sample.logprobs) for sample in samples) / max(1, sum(len(s.logprobs) for s in samples))
        report: dict[str, float] = {}

        def steer(slopes: Slopes) -> float:
            moved = steering.steer(total, slopes, surprisal)
            report.update(lr=scheduled * steering.rate, moved=scheduled * moved)
            return report["lr"]

        return {"grad_norm": self._optimizer.step(steer)} | report

    def _teaches(self, sample: Sample) -> bool:
        regularised = self._kl or self._bonus.is_used or self._regularisers.router_loss
        return bool(sample.advantage or regularised) and any(sample.mask)

    def _left_to_others(self, samples: Sequence[Sample]) -> list[Sample]:
        if self._processes.size == 1:
            return []
        by_prompt = groupby(filter(self._teaches, samples), lambda sample: sample.tokens[: sample.mask.index(True)])
        groups = [(len(prompt), list(same)) for prompt, same in by_prompt]
        ranks = self._processes.shard([size + sum(len(s.tokens) - size for s in same) for size, same in groups])
        return [s for (_, same), rank in zip(groups, ranks, strict=True) if rank != self._processes.rank for s in same]

    def _log_ratios(self, samples: Sequence[Sample], rollouts: Sequence[Rollout]) -> list[float]:
        assert self._remembers
        wanted = set(rollouts)
        places = [place for place, sample in enumerate(samples) if sample.rollout in wanted]
        changes: dict[Rollout | None, float] = defaultdict(float)
        for place, change in self._processes.run_on_all(self._changes, places).items():
            changes[samples[place].rollout] += change
        return [changes[rollout] for rollout in rollouts]

    def _changes(self, places: list[int]) -> dict[int, float]:
        """Against the learner's own pass, since the sampler's rounding can be larger than an update."""
        local = {self._batch[place]: place for place in places if self._batch[place] in self._before}
        after = zip(local, self._scorer.each(list(local)), strict=True)
        changes = _floats({local[sample]: (logprobs - self._before[sample]).sum() for sample, logprobs in after})
        return {place: change for part in self._processes.gather(changes) for place, change in part.items()}

    def accumulate(
        self, samples: Sequence[Sample], references: dict[Sample, Tensor], moved: bool = False
    ) -> dict[str, float]:
        """Add these samples' gradient, and report on it; nothing if they have nothing to teach.

        `moved` says that the weights have changed since the batch began.
        """
        lengths = {sample: sum(sample.mask) for sample in samples}
        useful = list(filter(self._teaches, samples))
        local = [sample for sample in useful if sample not in self._others]
        sums = self._scorer.within_memory(local, partial(self._backpropagate, lengths, references, moved))
        trained, report = sum(lengths[sample] for sample in useful), defaultdict[str, float](float)
        for part in self._processes.gather(_floats(sums)):
            for name, total in part.items():
                report[name] += total / (1 if name == "loss" else trained)
        return dict(report)

    def _backpropagate(
        self, lengths: dict[Sample, int], references: dict[Sample, Tensor], moved: bool, batches: list[list[Sample]]
    ) -> dict[str, Tensor]:
        """Returns the sums of what is reported. `lengths` has the trained tokens of every sample, skipped or not."""
        average, device, bonus = self._objective.average, self._policy.device, self._bonus
        counts = len(lengths), sum(lengths.values()), self._max_tokens
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        for batch in batches:
            if self._regularisers.router_loss:
                balance_s = self._scorer.router_losses(batch)
                self._optimizer.backward(term := self._regularisers.router_loss * balance_s.sum() / counts[0])
                sums["loss"] += term.detach()
                sums["router_loss"] += (balance_s.detach() * to_device([lengths[s] for s in batch], device)).sum()
            logprobs, entropies = self._scorer.with_entropies(batch) if bonus.is_used else (self._scorer(batch), None)
            if not batch:
                self._optimizer.backward(logprobs.sum())
                continue
            lengths_s = to_device([lengths[sample] for sample in batch], device)
            rollout_t = torch.repeat_interleave(lengths_s, output_size=len(logprobs))
            weights_t = to_device([token_weight(average, lengths[s], *counts) for s in batch], device)[rollout_t]
            sampled = _end_to_end([sample.logprobs for sample in batch], device)
            if self._remembers and not moved:
                self._before.update(zip(batch, logprobs.detach().split([lengths[s] for s in batch]), strict=True))
            current = all(sample.version == self.version for sample in batch)
            on_policy, corrected, importance = current and not moved, logprobs, None
            if self._correction:
                old = torch.cat([self._before[sample] for sample in batch])
                corrected, capped = self._correction(logprobs, old - sampled, lengths_s)
                sums["capped"] += capped
                if self._correction.per_token:
                    importance, _ = self._correction.weights(old - sampled, lengths_s)
            elif current and self._ratios_from_learner:
                old = torch.cat([self._before[sample] for sample in batch])
            else:
                # On-policy, the ratio is exactly 1, whatever the sampler's rounding was.
                old = logprobs.detach() if on_policy else sampled
            tokens = Tokens(
                corrected, old, _advantages(batch, rollout_t), rollout_t, lengths_s, {}, sampled, importance
            )
            loss = (self._losses(tokens) * weights_t).sum()
            if self._kl:
                kl = kl_estimate(logprobs, torch.cat([references[sample] for sample in batch]))
                kl = kl * ratio_of(logprobs - old) if self._regularisers.kl_form == "weighted" else kl
                kl_weights_t = weights_t * to_device([sample.weight for sample in batch], device)[rollout_t]
                loss = loss + self._kl * (kl * kl_weights_t).sum()
                sums["kl"] += kl.detach().sum()
            if entropies is not None:
                inclusion_t = to_device([sample.weight for sample in batch], device)[rollout_t]
                loss = loss - bonus.paid * (entropies * inclusion_t).sum() / counts[1]
                if bonus.adapts:
                    sums["entropy"] += entropies.detach().sum()
            if on_policy or self._correction:
                sums["sampler_gap"] += (old - sampled).abs().sum()
            for name, values in tokens.metrics.items():
                sums[name] += torch.as_tensor(values).detach().sum()
            sums["loss"] += loss.detach()
            self._optimizer.backward(loss)
        return sums

    def _losses(self, tokens: Tokens) -> Tensor:
        losses = self._objective.loss(tokens)
        if not (isinstance(losses, Tensor) and losses.shape == tokens.logprobs.shape):
            given = f"a tensor of shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"{losses!r:.60}"
            raise EtudeError(
                f"{plugins.place_of(self._objective, 'loss')} returned {given}. It must give each token's loss, in the "
                "shape of `tokens.logprobs`. Etude does the averaging."
            )
        if not losses.requires_grad:
            raise EtudeError(
                f"{plugins.place_of(self._objective, 'loss')} has no gradient. It must depend on `tokens.logprobs`."
            )
        return losses

    def state(self) -> State:
        """The same whatever the number of processes."""
        return self._processes.run_on_all(self._state) if self._policy.is_sharded else self._state()

    def _state(self) -> State:
        return self._policy.whole(
            {"version": self.version}
            | {f"weight/{name}": master for name, master in self._policy.masters.items()}
            | {f"reference/{name}": weight for name, weight in self._reference.items()}
            | self._optimizer.state()
            | self._bonus.state()
            | self.average.state()
            | (self._steering.state() if self._steering else {})
        )

    def restore(self, state: State) -> None:
        # A weight at a time, since each is copied on its way to the others.
        common = {key: value for key, value in state.items() if "/" not in key}
        pieces: dict[str, State] = {name: dict(common) for name in self._policy.masters}
        for key, value in state.items():
            if "/" in key:
                pieces[key.partition("/")[2]][key] = value
        for piece in pieces.values():
            self._processes.run_on_all(self._restore, piece)

    def _restore(self, state: State) -> None:
        state = self._policy.local_shard(state)
        self.version = state["version"]
        self._policy.load(state_under(state, "weight"))
        for name, weight in state_under(state, "reference").items():
            self._reference[name].copy_(weight)
        self._optimizer.restore(state)
        self._bonus.restore(state)
        self.average.restore(state)
        if self._steering:
            self._steering.restore(state)


def _floats(scalars: Mapping[Key, Tensor]) -> dict[Key, float]:
    """The scalars' values, for one wait on the device."""
    return dict(zip(scalars, torch.stack([*scalars.values()]).tolist(), strict=True)) if scalars else {}


def _end_to_end(lists: Sequence[list[float]], device: torch.device) -> Tensor:
    return to_device(np.fromiter(chain.from_iterable(lists), np.float32), device)


def _advantages(batch: Sequence[Sample], rollout_t: Tensor) -> Tensor:
    """One for each trained token."""
    if any(sample.token_advantages for sample in batch):
        return _end_to_end([sample.token_advantages or [] for sample in batch], rollout_t.device)
    return to_device([float(sample.advantage) for sample in batch], rollout_t.device)[rollout_t]
