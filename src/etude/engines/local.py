"""The in-process engine. It runs each distinct token once, on a tree where the model is compiled and else in slots."""

from collections.abc import Sequence

import torch

from etude.engines.compiled import CompiledStack, can_compile
from etude.engines.fused import fuse
from etude.engines.prefix_cache import PrefixCache
from etude.engines.replay import Replay
from etude.engines.sampling import open_jobs
from etude.engines.slot_decoder import SlotDecoder
from etude.engines.tree_decoder import TreeDecoder
from etude.models.policy import Policy
from etude.types import Rollout, Sampling


class LocalEngine:
    def __init__(self, policy: Policy, batch_tokens: int, taped: int = 0, taped_logits: int = 0) -> None:
        """For `replay`, it records the activations of `taped` tokens of a training batch, and some of their logits."""
        self._policy = policy
        self._version = 0
        self.fused = fuse(policy.network)
        self.replay: Replay | None = None
        self.decoder: TreeDecoder | SlotDecoder
        if self.fused and can_compile(policy.network, policy.device, policy.dtype):
            cache = PrefixCache(policy, CompiledStack(self.fused), batch_tokens, taped, taped_logits)
            self.decoder, self.replay = TreeDecoder(cache, batch_tokens), Replay(cache)
        else:
            self.decoder = SlotDecoder(policy, self.fused, batch_tokens)

    @torch.no_grad()
    def sync(self, version: int) -> None:
        self._version = version
        self.decoder.sync()

    @torch.no_grad()
    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        if jobs := open_jobs(rollouts, self._policy, sampling, pause_at, self._version):
            self.decoder.extend(jobs, sampling)

    def release(self) -> None:
        """Free what sampling holds, for the update."""
        self.decoder.release()
