"""The in-process engine: a scheduler, with the backend that suits the model and the device."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from etude.engines.beams import sample_distinct
from etude.engines.compiled.backend import CompiledBackend
from etude.engines.compiled.stack import CompiledStack, can_compile
from etude.engines.compiled.training_pass import CompiledTrainingPass
from etude.engines.fused import fuse
from etude.engines.general import GeneralEngine
from etude.engines.live import Arrivals
from etude.engines.paged.backend import PagedBackend
from etude.engines.request import Request, by_rotary_regime, open_requests
from etude.engines.scheduler import Scheduler, Watcher
from etude.models.policy import Policy
from etude.types import Rollout, Sampling


class LocalEngine:
    def __init__(self, policy: Policy, cache_tokens: int, saved_tokens: int = 0, saved_logits: int = 0) -> None:
        """The compiled backend saves so many tokens' activations and logits, for `training_pass`."""
        self._policy = policy
        self._cache_tokens, self._version = cache_tokens, 0
        self._general: GeneralEngine | None = None
        self.fused = fuse(policy.network)
        self.training_pass: CompiledTrainingPass | None = None
        if self.fused and can_compile(policy.network, policy.device, policy.dtype):
            backend = CompiledBackend(policy, CompiledStack(self.fused), cache_tokens, saved_tokens, saved_logits)
            self.scheduler = Scheduler(policy, backend)
            self.training_pass = CompiledTrainingPass(self.scheduler, backend, policy)
        else:
            self.scheduler = Scheduler(policy, PagedBackend(policy, self.fused, cache_tokens))
        self._code = self._other_code = policy.current_code()
        self._others: dict[int, Scheduler] = {}
        """Further schedulers, by rotary regime, which run the model's own code where `scheduler` does not apply."""

    def sync(self, version: int) -> None:
        self._version = version
        for scheduler in (self.scheduler, *self._others.values()):
            scheduler.forget()

    @torch.no_grad()
    def generate(
        self,
        rollouts: Sequence[Rollout],
        sampling: Sampling,
        pause_at: int | None = None,
        arrivals: Arrivals | None = None,
    ) -> None:
        """Extend the rollouts as `Engine` says. Any `arrivals` that can join their batch are finished too."""
        code = self._policy.current_code()
        if code != self._code and self._policy.why_unsupported:
            self.release()
            self._general = self._general or GeneralEngine(self._policy, self._cache_tokens)
            self._general.sync(self._version)
            return self._general.generate(rollouts, sampling, pause_at)
        if sampling.distinct and pause_at is None:
            new = [rollout for rollout in rollouts if rollout.finish is None]
            return sample_distinct(new, sampling, partial(self._extend, code, sampling))
        return self._extend(code, sampling, rollouts, pause_at, arrivals=arrivals)

    def _extend(
        self,
        code: object,
        sampling: Sampling,
        rollouts: Sequence[Rollout],
        pause_at: int | None,
        watcher: Watcher | None = None,
        arrivals: Arrivals | None = None,
    ) -> None:
        for regime, requests in by_rotary_regime(rollouts, self._policy, sampling, pause_at, self._version):
            scheduler = (
                self.scheduler if code == self._code and not regime else self._other(code, regime, requests[0].length)
            )
            self.release(but=scheduler)  # Each scheduler may take all the memory.
            # A rollout that needs another regime would wait for ever behind a batch that kept growing.
            stays = partial(self._stays_in, regime, sampling)
            joining = partial(self._opened, arrivals, stays) if arrivals and all(map(stays, rollouts)) else None
            scheduler.extend(requests, sampling, watcher, joining)

    def _stays_in(self, regime: int, sampling: Sampling, rollout: Rollout) -> bool:
        """Whether the rollout is in this rotary regime however long its reply grows."""
        lengths = len(rollout.prompt), len(rollout.prompt) + (rollout.limit or sampling.max_tokens)
        return all(self._policy.rotary.regime(length) == regime for length in lengths)

    def _opened(self, arrivals: Arrivals, fits: Callable[[Rollout], bool]) -> list[Request]:
        return [
            r for new in arrivals(fits) for r in open_requests([new], self._policy, new.sampling, None, self._version)
        ]

    def _other(self, code: object, regime: int, length: int) -> Scheduler:
        """The scheduler for this code and regime. A KV cache is valid only for the pair that filled it."""
        if code != self._other_code:
            self._others, self._other_code = {}, code
        if regime not in self._others:
            # Dynamic NTK has a regime for every length, so only the latest is kept beside the first.
            self._others = {0: self._others[0]} if 0 in self._others else {}
            self._others[regime] = Scheduler(self._policy, PagedBackend(self._policy, None, self._cache_tokens, length))
        return self._others[regime]

    def release(self, but: Scheduler | None = None) -> None:
        """Free the memory that sampling holds, for the update."""
        for scheduler in (self.scheduler, *self._others.values()):
            if scheduler is not but:
                scheduler.release()
