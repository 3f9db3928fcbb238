"""PAIR's estimator for a caller's own tensors. It checks them, and calls the function that Etude trains with."""

import torch
from torch import Tensor

from etude.algorithms.credit import leave_one_out
from etude.errors import EtudeError


def pair_advantages(rewards: Tensor, finished: Tensor, probabilities: Tensor) -> Tensor:
    """Leave-one-out advantages from the finished rollouts alone, unbiased over which ones were finished.

    The last axis is the group, and the three tensors broadcast. With w = finished / probabilities,
    A_i = w_i · Σ_j w_j (r_i - r_j) / (G - 1). Rollouts must have been drawn independently within a group, and the
    loss must be divided by all G of them. An unfinished rollout gets zero, whatever its reward or probability.
    """
    rewards = torch.as_tensor(rewards)
    exact = torch.promote_types(rewards.dtype, torch.float32)
    finished = torch.as_tensor(finished, device=rewards.device)
    if ((finished != 0) & (finished != 1)).any():
        raise BadArgument("finished must hold only True and False. The order is rewards, finished, probabilities.")
    given = (
        rewards.to(exact),
        finished.bool(),
        torch.as_tensor(probabilities, dtype=exact, device=rewards.device),
    )
    try:
        rewards, finished, probabilities = torch.broadcast_tensors(*given)
    except RuntimeError:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in given)
        raise BadArgument(f"rewards, finished and probabilities have shapes that do not broadcast: {shapes}.") from None
    if rewards.ndim == 0 or rewards.shape[-1] < 2:
        raise BadArgument(f"A group needs at least 2 rollouts, but the last axis of {tuple(rewards.shape)} has fewer.")
    for valid, fault in (
        ((probabilities > 0) & (probabilities <= 1), "a probability outside (0, 1]"),
        (rewards.isfinite(), "a reward that is not finite"),
    ):
        if len(places := (finished & ~valid).nonzero()):
            raise BadArgument(f"The finished rollout at {places[0].tolist()} has {fault}.")

    return leave_one_out(rewards, finished / probabilities.where(finished, 1))


class BadArgument(EtudeError, ValueError):
    """A bad argument to `pair_advantages`. Callers of a tensor function expect a ValueError."""
