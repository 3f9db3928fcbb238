"""Engines, which sample rollouts from a policy."""

from etude.engines.general import GeneralEngine
from etude.engines.local import LocalEngine
from etude.models.policy import Policy
from etude.types import Engine


def make_engine(policy: Policy, batch_tokens: int, taped: int = 0, taped_logits: int = 0) -> Engine:
    if policy.why_unsupported:
        return GeneralEngine(policy, batch_tokens)
    return LocalEngine(policy, batch_tokens, taped, taped_logits)
