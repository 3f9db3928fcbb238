"""One policy's update from a batch of samples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from etude.learner.objectives import Objective, kl_estimate
from etude.learner.optimizer import Optimizer, Schedule
from etude.learner.scoring import Scorer
from etude.models.hardware import to_device
from etude.models.policy import Policy
from etude.types import Rollout, Sample, State, Update


def saved_weights(state: State, kind: str = "weight") -> dict[str, Tensor]:
    return {key.removeprefix(f"{kind}/"): value for key, value in state.items() if key.startswith(f"{kind}/")}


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
        return [sum(own) for own in zip(*(update.log_ratios(rollouts) for update in updates.values()), strict=True)]

    return Update({name: sum(own) / len(own) for name, own in values.items()}, log_ratios)


class Learner:
    """Makes `epochs` passes over each batch, with an update after each of its `minibatches` parts."""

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
    ) -> None:
        """`measures_change` makes `Update.log_ratios` work, which with minibatches costs a forward pass."""
        self._policy = policy
        self._objective = objective
        self._scorer = scorer
        self._optimizer = optimizer
        self._schedule = schedule
        self._max_tokens = max_tokens
        self._epochs = epochs
        self._minibatches = minibatches
        self._measures_change = measures_change
        self._before: dict[Sample, Tensor] = {}
        """The last batch's log-probabilities under the weights that it began with."""
        self.version = 0
        """How many batches it has been given."""
        self.anchor()

    def anchor(self) -> None:
        """Measure the KL term from the weights as they are now, adapter and all."""
        trained = self._policy.trained if self._objective.kl else {}
        self._reference = {name: weight.detach().clone() for name, weight in trained.items()}

    def update(self, samples: Sequence[Sample]) -> Update:
        rate = self._schedule(self.version)
        references: dict[Sample, Tensor] = {}
        if self._reference:
            with self._policy.wearing(self._reference):
                references = dict(zip(samples, self._scorer.each(samples), strict=True))
        self._before = {}
        if self._measures_change and self._minibatches > 1:
            useful = [sample for sample in samples if sample.advantage]
            self._before = dict(zip(useful, self._scorer.each(useful), strict=True))
        cuts = [len(samples) * part // self._minibatches for part in range(self._minibatches + 1)]
        parts = [samples[cuts[index] : cuts[index + 1]] for index in range(self._minibatches)]
        reports: list[dict[str, float]] = []
        for part in parts * self._epochs:
            if report := self.accumulate(part, references, moved=bool(reports)):
                reports.append(report | {"grad_norm": self._optimizer.step(rate)})
        self.version += 1

        metrics = {"lr": rate, "loss": 0.0, "grad_norm": 0.0}
        for name in reports[0] if reports else ():
            values = [report[name] for report in reports if name in report]
            metrics[name] = sum(values) / len(values)
        return Update(metrics, self._log_ratios)

    def _log_ratios(self, rollouts: Sequence[Rollout]) -> list[float]:
        """Against the learner's own pass, since the sampler's rounding can be larger than an update."""
        assert self._measures_change
        wanted = set(rollouts)
        samples = [sample for sample in self._before if sample.rollout in wanted and any(sample.mask)]
        changes: dict[Rollout | None, float] = defaultdict(float)
        for sample, logprobs in zip(samples, self._scorer.each(samples), strict=True):
            changes[sample.rollout] += float((logprobs - self._before[sample]).sum())
        return [changes[rollout] for rollout in rollouts]

    def accumulate(
        self, samples: Sequence[Sample], references: dict[Sample, Tensor], moved: bool = False
    ) -> dict[str, float]:
        """Add these samples' gradient, and report on it; nothing if they have nothing to teach.

        `moved` says that the weights have changed since the batch began.
        """
        objective, device = self._objective, self._policy.device
        lengths = {sample: sum(sample.mask) for sample in samples}
        # Samples that are skipped below still count here.
        counts = len(samples), sum(lengths.values()), self._max_tokens
        useful = [sample for sample in samples if lengths[sample] and (sample.advantage or objective.kl)]
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        for batch in self._scorer.batches(useful):
            lengths_s = to_device([lengths[sample] for sample in batch], device)
            weights_s = to_device([objective.token_weight(lengths[s], *counts) for s in batch], device)
            advantages_s = to_device([float(sample.advantage) for sample in batch], device)
            sampled = to_device([value for sample in batch for value in sample.logprobs], device)
            logprobs = self._scorer(batch)
            if self._measures_change and not moved:
                self._before.update(zip(batch, logprobs.detach().split([lengths[s] for s in batch]), strict=True))
            on_policy = not moved and all(sample.version == self.version for sample in batch)
            # On-policy, the ratio is exactly 1, whatever the sampler's rounding was.
            old = logprobs.detach() if on_policy else sampled
            loss, clipped = objective.loss(logprobs, old, advantages_s, weights_s, lengths_s)
            if objective.kl:
                kl = kl_estimate(logprobs, torch.cat([references[sample] for sample in batch]))
                kl_weights_s = weights_s * to_device([sample.weight for sample in batch], device)
                loss = loss + objective.kl * (kl * kl_weights_s.repeat_interleave(lengths_s, output_size=len(kl))).sum()
                sums["kl"] += kl.detach().sum()
            if on_policy:
                sums["sampler_gap"] += (old - sampled).abs().sum()
            sums["clipped"] += clipped
            sums["loss"] += loss.detach()
            self._optimizer.backward(loss)
        tokens = sum(lengths[sample] for sample in useful)
        return {name: float(total) / (1 if name == "loss" else tokens) for name, total in sums.items()}

    def state(self) -> State:
        return (
            {"version": self.version}
            | {f"weight/{name}": master for name, master in self._policy.masters.items()}
            | {f"reference/{name}": weight for name, weight in self._reference.items()}
            | self._optimizer.state()
        )

    def restore(self, state: State) -> None:
        self.version = state["version"]
        self._policy.load(saved_weights(state))
        for name, weight in saved_weights(state, "reference").items():
            self._reference[name].copy_(weight)
        self._optimizer.restore(state)
