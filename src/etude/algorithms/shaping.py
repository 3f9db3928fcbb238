"""Changes to rewards that the advantages see, and the logs and the curriculum do not."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from etude.types import Group, Rollout


@contextmanager
def shaped(
    groups: Sequence[Group], clip: Sequence[float] | None, penalties: Mapping[Rollout | None, float]
) -> Iterator[None]:
    """Inside this context, each reward is clipped to the range and then reduced by its penalty."""
    rewards = {r: reward for group in groups for r, reward in zip(group.scored, group.rewards, strict=True)}
    try:
        for rollout, reward in rewards.items():
            rollout.reward = (min(max(reward, clip[0]), clip[1]) if clip else reward) - penalties.get(rollout, 0.0)
        yield
    finally:
        for rollout, reward in rewards.items():
            rollout.reward = reward
