"""What one group says of its problem's soundness.

An update's effect on the rollouts that it was fitted to says nothing of this, since noise is fitted as well as signal.
So a group is asked about an update that never saw it: making the policy surer of what it already believes. That
changes the reward at the rate Cov(r, log π), and a group's agreement is that covariance as a correlation. It is high
where the model has learned something about such problems, and zero on average where rewards are noise.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from etude.types import Group, Rollout, State

# Above this many nats, a reply's log-probability is mostly its wording, and says little about its being right.
MAX_SURPRISAL = 20.0
# These nats are added to the log-probabilities' spread, or a slight preference between two choices would count in full.
MIN_SPREAD = 0.3
# A grader is flaky if it pays equal replies this share of the group's range apart.
FLAKY_SHARE = 0.5
# A reply is common once so many problems have had it. A group is judged by those if they are this share of it.
COMMON_PROBLEMS, COMMON_SHARE = 3, 0.75
# The decay of a reply's usual log-probability at each problem that has it, and how many replies are remembered.
DECAY, MAX_REPLIES = 0.85, 2000


class CommonReplies:
    """The usual log-probability of the replies that many problems get, such as a question's choices.

    Favouring the choice that is most often right agrees with the rewards, without any reading of the problem.
    """

    def __init__(self) -> None:
        self._replies: dict[str, tuple[int, float, str]] = {}
        """By a reply's hash: how many problems have had it, its usual log-probability, and the latest one's place."""

    def usual(self, rollout: Rollout) -> float | None:
        count, logprob, _ = self._replies.get(_key(rollout), (0, 0.0, ""))
        return logprob if count >= COMMON_PROBLEMS else None

    def observe(self, groups: Sequence[Group]) -> None:
        for group in groups:
            for key, rollout in {_key(rollout): rollout for rollout in group.scored}.items():
                count, usual, place = self._replies.pop(key, (0, 0.0, None))
                if place != group.problem.place:
                    count += 1
                    usual += max(1 - DECAY, 1 / count) * (sum(rollout.logprobs) - usual)
                self._replies[key] = count, usual, group.problem.place
        self._replies = dict(list(self._replies.items())[-MAX_REPLIES:])

    def state(self) -> State:
        return {"replies": [[key, *entry] for key, entry in self._replies.items()]}

    def restore(self, state: State) -> None:
        self._replies = {key: (count, usual, place) for key, count, usual, place in state["replies"]}


def _key(rollout: Rollout) -> str:
    return str(hash(tuple(rollout.tokens)))


def agreement(group: Group, common: CommonReplies) -> float | None:
    """The correlation of the rewards with the replies' log-probabilities, or None where that tells nothing."""
    rows = [(rollout.reward, sum(rollout.logprobs), common.usual(rollout), rollout.weight) for rollout in group.scored]
    rewards, logprobs, usual, weights = np.array(rows, dtype=float).T
    if -np.average(logprobs, weights=weights) > MAX_SURPRISAL:
        return None
    if flaky_reply(group):
        return 0.0
    if np.average(is_common := ~np.isnan(usual), weights=weights) >= COMMON_SHARE:
        rewards, logprobs, weights = rewards[is_common], (logprobs - usual)[is_common], weights[is_common]
    if not (np.ptp(rewards) and np.ptp(logprobs)):
        return None
    covariance = np.cov(rewards, logprobs, aweights=weights, bias=True)
    of_rewards, of_logprobs = np.sqrt(covariance.diagonal())
    return float(covariance[0, 1] / of_rewards / (of_logprobs + MIN_SPREAD))


def flaky_reply(group: Group) -> Rollout | None:
    """A reply that the group has more than once, with very different rewards."""
    alike: dict[tuple[int, ...], list[Rollout]] = defaultdict(list)
    for rollout in group.scored:
        if rollout.text and not (rollout.inserted or rollout.moves):  # An environment may answer at random.
            alike[tuple(rollout.tokens)].append(rollout)
    least = FLAKY_SHARE * (max(rewards) - min(rewards)) if (rewards := group.rewards) else 0.0
    for same in alike.values():
        paid = [rollout.reward or 0.0 for rollout in same]
        if max(paid) - min(paid) > least:
            return same[0]
    return None
