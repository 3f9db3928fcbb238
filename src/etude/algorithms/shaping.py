"""Changes to rewards that the advantages see, and the logs and the curriculum do not."""

from collections.abc import Mapping, Sequence

from etude.types import Group, Rollout


def shaped_rewards(
    groups: Sequence[Group], clip: Sequence[float] | None, penalties: Mapping[Rollout | None, float]
) -> dict[Rollout, float]:
    """Each reward clipped to the range and then reduced by its penalty. With neither, the result is empty."""
    return {
        rollout: (min(max(reward, clip[0]), clip[1]) if clip else reward) - penalties.get(rollout, 0.0)
        for group in (groups if clip or penalties else ())
        for rollout, reward in zip(group.scored, group.rewards, strict=True)
    }
