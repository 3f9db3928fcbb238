"""Predicts a number from a text's features, by kernel ridge regression on the latest examples.

A run gives few examples, each very noisy, so every fit uses all those that are kept.
"""

import torch
from torch import Tensor

from etude.algorithms.curricula.selection import Floats
from etude.types import State

# The latest examples that are kept. A fit's time grows with the cube of this.
WINDOW = 512
# An example's noise, against the kernel's 1. It grows e-fold over so many steps, since the policy moves on.
RIDGE, MEMORY = 2.0, 60
# Texts whose features have the cosine c count as exp(SHARPNESS · (c - 1)) alike.
SHARPNESS = 2.0
# This is added to each feature's spread, as a share of the median one, so that a rare feature is not blown up.
MIN_SPREAD = 0.3
# A feature whose correlation with the targets is z standard errors counts 1 + RELEVANCE · (z² - CHANCE) times.
RELEVANCE, CHANCE = 4.0, 2.0


class KernelRegression:
    def __init__(self) -> None:
        self._features, self._targets, self._ages = torch.empty(0), torch.empty(0), torch.empty(0)
        self._is_fitted = False

    def __len__(self) -> int:
        return len(self._targets)

    def add(self, features_nd: Tensor, targets_n: Tensor) -> None:
        """Age the examples by a step, and add these, if there are any."""
        self._features = torch.cat([self._features, features_nd.float()])[-WINDOW:]
        self._targets = torch.cat([self._targets, targets_n.float()])[-WINDOW:]
        self._ages = torch.cat([self._ages + 1, torch.zeros(len(targets_n))])[-WINDOW:]
        self._is_fitted = False

    def predict(self, features_nd: Tensor) -> Floats:
        """It needs at least one example."""
        self._fit()
        gaps = self._kernel(self._directions(features_nd)) @ self._coefficients
        return (self._targets.mean() + gaps).double().numpy()

    def left_out(self) -> Tensor:
        """Each example's prediction from the others, with the features weighted as they are."""
        self._fit()
        return self._targets - self._coefficients / torch.cholesky_inverse(self._factor).diagonal()

    def _fit(self) -> None:
        if self._is_fitted:
            return
        self._is_fitted = True
        gaps, self._centre = self._targets - self._targets.mean(), self._features.mean(0)
        centred = self._features - self._centre
        spread = centred.square().mean(0).sqrt()
        spread += MIN_SPREAD * spread.median() + 1e-6
        errors = (gaps @ centred) / (spread * gaps.norm() + 1e-9)
        # A broken source may differ from the rest in a word or two, which all the other features would drown.
        self._scale = (1 + RELEVANCE * (errors.square() - CHANCE).relu()).sqrt() / spread
        self._examples = self._directions(self._features)
        noise = RIDGE * (self._ages / MEMORY).clamp(max=20).exp()
        self._factor = torch.linalg.cholesky(self._kernel(self._examples) + noise.diag())
        self._coefficients = torch.cholesky_solve(gaps[:, None], self._factor)[:, 0]

    def _directions(self, features_nd: Tensor) -> Tensor:
        return torch.nn.functional.normalize((features_nd - self._centre) * self._scale)

    def _kernel(self, directions_nd: Tensor) -> Tensor:
        return (SHARPNESS * (directions_nd @ self._examples.T - 1)).exp()

    def state(self) -> State:
        return {"features": self._features, "targets": self._targets, "ages": self._ages}

    def restore(self, state: State) -> None:
        self._features, self._targets, self._ages = (state[key].clone() for key in ("features", "targets", "ages"))
        self._is_fitted = False
