"""Tells problems that teach from those that only look so, such as guessed choices or those of a flaky grader."""

from collections.abc import Sequence

import numpy as np
import torch

from etude.algorithms.curricula.agreement import CommonReplies, agreement
from etude.algorithms.curricula.kernel_regression import KernelRegression
from etude.algorithms.curricula.networks import Features
from etude.algorithms.curricula.selection import Floats
from etude.algorithms.curricula.success import TEACHING_VALUE
from etude.types import Group, State

# A problem is set against this quantile of the others. Nothing is judged until that has this agreement.
REFERENCE_QUANTILE, MIN_REFERENCE = 0.8, 0.3
MIN_GROUPS = 24
# Soundness rises from its least to 1 between these shares of the reference. At the least a verdict can still change.
BROKEN_SHARE, SOUND_SHARE = 0.15, 0.6
MIN_SOUNDNESS = 0.05
# A problem is reported under this share of a reference that is at least this.
REPORTED_SHARE, REPORTED_REFERENCE = 0.25, 0.45


class Soundness:
    """Predicts a problem's agreement from its text, and sets that against the bank's better problems.

    The measure is relative, so a task of which the model knows nothing yet is left alone.
    """

    def __init__(self, features: Features) -> None:
        self._features = features
        self._agreements, self._common = KernelRegression(), CommonReplies()
        self._reference = 0.0
        """The agreement of the bank's better problems."""

    def __call__(self, texts: Sequence[str]) -> Floats:
        """For each text, 1 if it seems sound, down to MIN_SOUNDNESS if it seems broken."""
        return np.interp(self._shares(texts, MIN_REFERENCE), (BROKEN_SHARE, SOUND_SHARE), (MIN_SOUNDNESS, 1))

    def has_met_broken(self) -> bool:
        """Whether `are_broken` holds for any of the problems that it has learned from."""
        least = REPORTED_SHARE * self._reference
        return self._reference >= REPORTED_REFERENCE and float(self._agreements.left_out().min()) < least

    def are_broken(self, texts: Sequence[str]) -> list[bool]:
        """The user is told on stronger evidence than a draw needs."""
        return [bool(share < REPORTED_SHARE) for share in self._shares(texts, REPORTED_REFERENCE)]

    def _shares(self, texts: Sequence[str], least_reference: float) -> Floats:
        if not texts or self._reference < least_reference:
            return np.ones(len(texts))
        return self._agreements.predict(self._features(texts)) / self._reference

    def observe(self, groups: Sequence[Group], values: Floats) -> None:
        teaching = [group for group, value in zip(groups, values, strict=True) if value > TEACHING_VALUE]
        known = [(group.problem.text, own) for group in teaching if (own := agreement(group, self._common)) is not None]
        self._common.observe(groups)
        self._agreements.add(self._features([text for text, _ in known]), torch.tensor([own for _, own in known]))
        self._find_reference()

    def _find_reference(self) -> None:
        has_enough = len(self._agreements) >= MIN_GROUPS
        self._reference = float(self._agreements.left_out().quantile(REFERENCE_QUANTILE)) if has_enough else 0.0

    def state(self) -> State:
        return self._agreements.state() | self._common.state()

    def restore(self, state: State) -> None:
        self._agreements.restore(state)
        self._common.restore(state)
        self._find_reference()
