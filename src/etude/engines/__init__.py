"""Engines, which sample rollouts from a policy."""

from etude.engines.general import GeneralEngine
from etude.engines.local import LocalEngine
from etude.models.policy import Policy
from etude.types import Engine


def make_engine(policy: Policy, cache_tokens: int, saved_tokens: int = 0, saved_logits: int = 0) -> Engine:
    """The fastest in-process engine that the policy's model allows."""
    if policy.why_unsupported:
        return GeneralEngine(policy, cache_tokens)
    return LocalEngine(policy, cache_tokens, saved_tokens, saved_logits)
