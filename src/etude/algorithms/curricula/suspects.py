"""The problems that seem broken, for the user to read. This changes no draw."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress

import torch

from etude.algorithms.curricula.agreement import flaky_reply
from etude.algorithms.curricula.kernel_regression import KernelRegression
from etude.algorithms.curricula.networks import Features
from etude.algorithms.curricula.selection import Floats
from etude.algorithms.curricula.soundness import Soundness
from etude.algorithms.curricula.success import TEACHING_VALUE, reward_variance
from etude.types import Group, Problem, State, Suspect

FLAKY = "Equal replies were paid very differently, so the reward may be flaky."
DISPUTED = "The model is sure of a reply that counts as wrong, and is mostly right when sure. Check the row."
GUESSED = "Problems like it are often paid, but as if by chance: the model's likelier replies earn no more."
# The model guesses on problems that are too hard as well, but those are paid less often than this.
OFTEN_PAID = 0.3
# The model is sure of a reply with this probability.
SURE = 0.9
# Its sure replies are held against the rows once there have been so many, of which this share were right.
MIN_SURE, MOSTLY_RIGHT = 10, 0.7
SURE_DECAY = 0.99
# Limits on the problems that are remembered, on those that are judged by their text, and on a reply's characters.
MAX_REMEMBERED, MAX_READ, MAX_CHARS = 1000, 10_000, 200


class Suspects:
    def __init__(self, soundness: Soundness, features: Features) -> None:
        self._soundness, self._features = soundness, features
        self._rates = KernelRegression()
        """Of groups' success rates. The model of success is too coarse for the problems that are seldom drawn."""
        self._seen: dict[str, list[str]] = {}
        """By a problem's place: the reason, and the reply that gave it."""
        self._sure = [0.0, 0.0]
        """Decayed counts of the sure replies, and of those that were right."""

    def observe(self, groups: Sequence[Group], rates: Floats) -> None:
        self._rates.add(self._features([group.problem.text for group in groups]), torch.as_tensor(rates))
        for group, teaches in zip(groups, reward_variance(rates) > TEACHING_VALUE, strict=True):
            place, likeliest = group.problem.place, max(group.scored, key=lambda rollout: sum(rollout.logprobs))
            is_sure = bool(likeliest.logprobs) and sum(likeliest.logprobs) > math.log(SURE)
            if teaches and (flaky := flaky_reply(group)):  # In a flat group, any jitter is the whole range.
                self._seen[place] = [FLAKY, flaky.text[-MAX_CHARS:]]
            elif self._seen.get(place, [None])[0] != FLAKY:
                self._seen.pop(place, None)
                # A team's move may be right in an episode that is not.
                if is_sure and likeliest.correct is not None and "role" not in group.labels:
                    self._sure = [SURE_DECAY * self._sure[0] + 1, SURE_DECAY * self._sure[1] + likeliest.correct]
                    self._seen |= {} if likeliest.correct else {place: [DISPUTED, likeliest.text[-MAX_CHARS:]]}
        self._seen = dict(list(self._seen.items())[-MAX_REMEMBERED:])

    def among(self, bank: Sequence[Problem]) -> Iterator[Suspect]:
        sure, right = self._sure
        is_trusted = sure >= MIN_SURE and right >= MOSTLY_RIGHT * sure
        seen = {place: found for place, found in self._seen.items() if is_trusted or found[0] == FLAKY}
        yield from (Suspect(problem, *seen[problem.place]) for problem in bank if problem.place in seen)
        if not self._soundness.has_met_broken():  # Reading the bank is slow with an encoder.
            return
        others = [problem for problem in bank[:: math.ceil(len(bank) / MAX_READ)] if problem.place not in seen]
        if unsound := list(compress(others, self._soundness.are_broken([problem.text for problem in others]))):
            least_sound = self._soundness([problem.text for problem in unsound]).argsort(kind="stable")
            unsound = [unsound[place] for place in least_sound]
            is_paid = self._rates.predict(self._features([problem.text for problem in unsound])) >= OFTEN_PAID
            yield from (Suspect(problem, GUESSED) for problem in compress(unsound, is_paid))

    def state(self) -> State:
        return self._rates.state() | {"seen": dict(self._seen), "sure": self._sure}

    def restore(self, state: State) -> None:
        self._rates.restore(state)
        self._seen, self._sure = dict(state["seen"]), state["sure"]
