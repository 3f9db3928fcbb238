"""Predicts a paused rollout's reward and remaining length from the model's hidden state, and learns as it goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude.algorithms.allocation.design import Floats, Forecast
from etude.models.heads import Head
from etude.types import Group, Rollout, State
from etude.utils.seeds import derive_seed

# The predictor trains on this many of the latest rollouts, since older policies tell little about this one.
WINDOW = 2048
# After each batch it takes this many updates, each on this many rollouts, at this learning rate.
UPDATES, BATCH, RATE = 6, 256, 1e-2
# The decay, at each step, of the predictor's running errors.
DECAY = 0.9
# Forecasts are drawn toward the batch's average unless they have this skill, or this correlation with the rewards.
TRUSTED_SKILL, TRUSTED_CORRELATION = 0.25, 0.25
# A new predictor is trusted, and keeps this share of that credit at each step that puts it to the test.
CREDIT_KEPT = 0.7
# No reward is taken to vary by less than this share of the batch's average.
MIN_VARIANCE_SHARE = 0.02
CALIBRATION_BINS = 5
# The first features are the scalars that `_features` lists.
SCALARS = 4


@dataclass(frozen=True)
class Prediction:
    """The predictor's inputs and outputs for a batch's paused rollouts, in order."""

    rollouts: list[Rollout]
    paused_at: list[int]
    features: Tensor
    mean: Floats
    forecast: Forecast
    """The forecast for every rollout, paused or not, drawn toward the batch's average as far as it is not trusted."""


class Predictor:
    """Predicts a reward's mean m, scaled to [0, 1], its variance as a share of m(1 - m), and the log of tokens left."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._head = Head(3, SCALARS, RATE, derive_seed(seed, "predictor"))
        self._features = torch.empty(0)
        self._outcomes = torch.empty(0, 4, dtype=torch.float64)
        """By rollout: reward, half its squared distance from its group's others, log of tokens left, weight."""
        self._errors = [0.0, 0.0]
        """Recent squared errors in the reward: the predictor's, and those of always predicting the average."""
        self._spread = 0.0
        """The predictions' recent squared distance from that average."""
        self._credit = 1.0
        self._fits = 0

    @property
    def ready(self) -> bool:
        return self._fits > 0

    @property
    def skill(self) -> float:
        """The share of the reward's variance that was predicted in recent batches, before training on them."""
        return 1 - self._errors[0] / self._errors[1] if self._errors[1] > 1e-20 else 0.0

    @property
    def trust(self) -> float:
        """How far, from 0 to 1, a forecast follows the predictions instead of the batch's average.

        Skill alone will not do: a young head that ranks problems well is overconfident, and so shows none.
        """
        own, plain = self._errors
        scale = 2 * math.sqrt(self._spread * plain)
        correlation = (self._spread + plain - own) / scale if scale > 1e-20 else 0.0
        earned = self._credit + (1 - self._credit) * correlation / TRUSTED_CORRELATION
        return min(1 - MIN_VARIANCE_SHARE, max(0.0, earned, self.skill / TRUSTED_SKILL))

    def predict(self, groups: Sequence[Group]) -> Prediction:
        """Forecast each rollout's reward and remaining tokens. The groups must be of one size."""
        paused = np.array([[rollout.finish is None for rollout in group.rollouts] for group in groups])
        so_far = np.array([[len(rollout.tokens) for rollout in group.rollouts] for group in groups])
        rollouts = [rollout for group in groups for rollout in group.rollouts if rollout.finish is None]
        features = torch.as_tensor(np.array([_features(rollout) for rollout in rollouts], dtype=np.float32))
        mean, variance, cost = np.full(paused.shape, 0.5), np.full(paused.shape, 0.25), paused.astype(float)
        if not (self.ready and rollouts):
            forecast = Forecast(mean, variance, cost, cost + so_far)
            return Prediction(rollouts, so_far[paused].tolist(), features, np.empty(0), forecast)

        with torch.no_grad():
            predicted_mean, predicted_variance, log_cost = (part.double().numpy() for part in self._outputs(features))
        cost[paused] = np.exp(log_cost.clip(0, float(self._outcomes[:, 2].max())))
        trust = self.trust
        for table, values in ((mean, predicted_mean), (variance, predicted_variance)):
            table[paused] = trust * values + (1 - trust) * values.mean()
            # A rollout that ended within its prefix is taken to be like the rest of its group.
            counts = paused.sum(1, keepdims=True)
            usual = np.where(counts, (table * paused).sum(1, keepdims=True) / np.maximum(counts, 1), values.mean())
            np.copyto(table, usual, where=~paused)
        low, span = self._range()
        forecast = Forecast(mean, variance, cost, cost + so_far)
        return Prediction(rollouts, so_far[paused].tolist(), features, low + span * predicted_mean, forecast)

    def learn(self, prediction: Prediction, groups: Sequence[Group]) -> dict[str, float]:
        """Train on the rollouts that were finished, and say how well they were predicted."""
        observed = {rollout: values for group in groups for rollout, values in _outcomes(group).items()}
        rows = [row for row, rollout in enumerate(prediction.rollouts) if rollout in observed]
        if not rows:
            return {}
        reward, spread, length, weight = np.array([observed[prediction.rollouts[row]] for row in rows]).T
        log_cost = np.log(np.maximum(length - np.array(prediction.paused_at)[rows], 1))
        report = self._assess(prediction.mean[rows], reward, weight) if self.ready else {}

        outcomes = torch.as_tensor(np.stack([reward, spread, log_cost, weight], 1))
        room = max(WINDOW, len(rows))
        self._features = torch.cat([self._features, prediction.features[rows]])[-room:]
        self._outcomes = torch.cat([self._outcomes, outcomes])[-room:]
        self._fit()
        return report

    def _range(self) -> tuple[float, float]:
        low, high = map(float, self._outcomes[:, 0].aminmax())
        return low, high - low

    def _mean_logit(self) -> float:
        """The log-odds of the mean reward, which a head would take dozens of steps to learn if successes are rare."""
        (low, span), (reward, *_, weight) = self._range(), self._outcomes.unbind(1)
        successes = float(weight @ (reward - low)) / (span or 1)
        return math.log((successes + 0.5) / (float(weight.sum()) - successes + 0.5))

    def _outputs(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, share, log_cost = self._head(features).unbind(1)
        mean = (mean + self._mean_logit()).sigmoid()
        variance = (mean * (1 - mean)).detach() * share.sigmoid() + 1e-8
        return mean, variance, log_cost + float(self._outcomes[:, 2].mean())

    def _fit(self) -> None:
        low, span = self._range()
        reward, spread, log_cost, weight = self._outcomes.unbind(1)
        targets = torch.stack([(reward - low) / (span or 1), spread / (span or 1) ** 2, log_cost], 1).float()
        self._head.standardise(self._features)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "predictor", self._fits))
        # Drawing rollouts by their weight weights the loss.
        for rows in torch.multinomial(weight, UPDATES * BATCH, True, generator=generator).split(BATCH):
            mean, variance, length = self._outputs(self._features[rows])
            reward, spread, log_cost = targets[rows].unbind(1)
            # Poisson's deviance is least at the spread's mean, and is as keen near zero as elsewhere.
            about_reward = (mean - reward) ** 2 + variance - spread * variance.log()
            self._head.descend((4 * bool(span) * about_reward + (length - log_cost) ** 2).mean())
        self._fits += 1

    def _assess(self, predicted: Floats, reward: Floats, weight: Floats) -> dict[str, float]:
        """Add a batch to the running errors, before training on it, and return the metrics."""
        weight = weight / weight.sum()
        known, known_weight = self._outcomes[:, 0].numpy(), self._outcomes[:, 3].numpy()
        average = np.average(known, 0, known_weight)
        errors = [float(weight @ (reward - guess) ** 2) for guess in (predicted, average)]
        self._spread = DECAY * self._spread + float(weight @ (predicted - average) ** 2)
        self._credit *= CREDIT_KEPT
        self._errors = [DECAY * old + new for old, new in zip(self._errors, errors, strict=True)]
        low, span = self._range()
        bins = ((predicted - low) / (span or 1) * CALIBRATION_BINS).astype(int).clip(0, CALIBRATION_BINS - 1)
        return {
            "predictor/reward": float(weight @ predicted),
            "predictor/brier": errors[0],
            "predictor/calibration_error": float(np.abs(np.bincount(bins, weight * (predicted - reward))).sum()),
            "predictor/skill": self.skill,
            "predictor/trust": self.trust,
        }

    def state(self) -> State:
        memory = {"features": self._features, "outcomes": self._outcomes}
        record = {"errors": self._errors, "spread": self._spread, "credit": self._credit}
        return self._head.state() | memory | record | {"fits": self._fits}

    def restore(self, state: State) -> None:
        self._head.restore(state)
        self._features, self._outcomes = state["features"].clone(), state["outcomes"].clone()
        self._errors, self._fits = state["errors"], state["fits"]
        self._spread, self._credit = state["spread"], state["credit"]


def _features(rollout: Rollout) -> Floats:
    """The head's inputs. The hidden state has not read the last token, so the log-probabilities tell of that."""
    size, logprobs = len(rollout.prompt), rollout.logprobs
    scalars = [size, math.log(size), sum(logprobs), min(logprobs, default=0.0)]
    return np.concatenate([scalars, [] if rollout.hidden is None else rollout.hidden])


def _outcomes(group: Group) -> dict[Rollout, tuple[float, float, int, float]]:
    """Each scored rollout's reward, half its squared distance from the others', its length and its weight."""
    if not (scored := group.scored):
        return {}
    reward, weight = np.array([(rollout.reward, rollout.weight) for rollout in scored], dtype=float).T
    gap = reward - np.average(reward, weights=weight)
    spreads = (weight.sum() * gap**2 + weight @ gap**2) / (2 * (len(group.rollouts) - 1))
    return {
        rollout: (value, spread, len(rollout.tokens), rollout.weight * group.weight)
        for rollout, value, spread in zip(scored, reward, spreads, strict=True)
    }
