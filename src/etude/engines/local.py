"""The in-process engine. It runs each distinct token once, on a tree where the model is compiled and else in slots."""

from collections.abc import Sequence

import torch

from etude.engines.compiled import CompiledStack, can_compile
from etude.engines.fused import fuse
from etude.engines.general import GeneralEngine
from etude.engines.prefix_cache import PrefixCache
from etude.engines.replay import Replay
from etude.engines.sampling import stages
from etude.engines.slot_decoder import SlotDecoder
from etude.engines.tree_decoder import TreeDecoder
from etude.models.policy import Policy
from etude.types import Rollout, Sampling


class LocalEngine:
    def __init__(self, policy: Policy, batch_tokens: int, taped: int = 0, taped_logits: int = 0) -> None:
        """For `replay`, it records the activations of `taped` tokens of a training batch, and some of their logits."""
        self._policy = policy
        self._batch_tokens, self._version = batch_tokens, 0
        self._code = policy.current_code()
        self._general: GeneralEngine | None = None
        self._others: dict[int, SlotDecoder] = {}
        """By rotary regime, decoders that run the model's own code, where `decoder` does not apply."""
        self._others_code = self._code
        self.fused = fuse(policy.network)
        self.replay: Replay | None = None
        self.decoder: TreeDecoder | SlotDecoder
        if self.fused and can_compile(policy.network, policy.device, policy.dtype):
            cache = PrefixCache(policy, CompiledStack(self.fused), batch_tokens, taped, taped_logits)
            self.decoder, self.replay = TreeDecoder(cache, batch_tokens), Replay(cache, policy)
        else:
            self.decoder = SlotDecoder(policy, self.fused, batch_tokens)

    @torch.no_grad()
    def sync(self, version: int) -> None:
        self._version = version
        if self._policy.current_code() == self._code:  # Otherwise it may hold modules that have since been replaced.
            self.decoder.sync()
        for decoder in self._others.values():
            decoder.sync()

    @torch.no_grad()
    def generate(self, rollouts: Sequence[Rollout], sampling: Sampling, pause_at: int | None = None) -> None:
        code = self._policy.current_code()
        if code != self._code:
            self.decoder.release()
            if self._policy.why_unsupported:
                self._general = self._general or GeneralEngine(self._policy, self._batch_tokens)
                self._general.sync(self._version)
                return self._general.generate(rollouts, sampling, pause_at)
        for regime, jobs in stages(rollouts, self._policy, sampling, pause_at, self._version):
            decoder = self.decoder if code == self._code and not regime else self._other(code, regime)
            decoder.extend(jobs, sampling)

    def _other(self, code: object, regime: int) -> SlotDecoder:
        """Keys and values hold only for the code and the regime that made them, so each has a decoder of its own."""
        if code != self._others_code:
            self._others, self._others_code = {}, code
        if regime not in self._others:
            # Dynamic NTK has a regime for every length, so only the latest is kept beside the first.
            self._others = {0: self._others[0]} if 0 in self._others else {}
            # Run alone, a common beginning would fall into an earlier regime.
            self._others[regime] = SlotDecoder(self._policy, None, self._batch_tokens, stems=not regime)
        return self._others[regime]

    def release(self) -> None:
        """Free what sampling holds, for the update."""
        self.decoder.release()
