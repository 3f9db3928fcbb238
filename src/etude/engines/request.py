"""Requests: the rollouts that an engine is extending, with their random draws and their conditions for stopping."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from etude.engines.live import LiveRollout
from etude.engines.stop_texts import stop_texts_of
from etude.errors import EtudeError
from etude.models.policy import Policy
from etude.types import Rollout, Sampling


class Request:
    """A rollout that is being extended. Its draws depend on its seed alone, not on batching or pauses."""

    __slots__ = ("_stops", "done", "draws", "limit", "live", "paused", "rollout", "stop_ids", "stop_texts", "until")

    def __init__(
        self, rollout: Rollout, policy: Policy, max_tokens: int, pause_at: int | None, stop_texts: Sequence[str] = ()
    ) -> None:
        self.rollout, self.live = rollout, rollout if isinstance(rollout, LiveRollout) else None
        self.stop_ids, self.stop_texts = policy.stop_ids, (*stop_texts, *rollout.stop)
        self._stops = stop_texts_of(self.stop_texts, policy.decode) if self.stop_texts else None
        max_tokens = min(max_tokens, rollout.limit or max_tokens)
        self.limit = min(max_tokens, policy.context - len(rollout.prompt)) if policy.context else max_tokens
        self.until = self.limit if pause_at is None else min(self.limit, pause_at)
        """The reply's length at which it pauses. At `limit` it ends."""
        self.draws = 1 - np.random.default_rng(rollout.seed).random(max(self.until, 1), dtype=np.float32)
        if len(rollout.tokens) >= self.limit:
            rollout.finish = "length"
        # A pause before the first token still runs the prompt, for its hidden state.
        self.done = rollout.finish is not None or (bool(rollout.tokens) and self.remaining <= 0)
        self.paused = False

    @property
    def sequence(self) -> list[int]:
        return self.rollout.prompt + self.rollout.tokens

    def sequence_from(self, start: int) -> list[int]:
        return self.rollout.prompt[start:] + self.rollout.tokens[max(0, start - len(self.rollout.prompt)) :]

    @property
    def length(self) -> int:
        return len(self.rollout.prompt) + len(self.rollout.tokens)

    @property
    def remaining(self) -> int:
        return self.until - len(self.rollout.tokens)

    @property
    def max_length(self) -> int:
        """The greatest length that the sequence can reach in this call."""
        return len(self.rollout.prompt) + self.until

    def append(self, token: int, logprob: float) -> None:
        if self.done:
            return
        if not self.until:
            self.done = self.paused = True
            return
        if math.isnan(logprob):
            raise EtudeError(
                "The model's output is NaN. If training made it so, start again with a lower optim.lr. "
                "If it runs in float16, which some models overflow, set optim.dtype=float32."
            )
        rollout = self.rollout
        rollout.tokens.append(token)
        rollout.logprobs.append(logprob)
        if token in self.stop_ids:
            rollout.finish = "stop"
        elif self._stops and self._stops.ends(rollout.tokens):
            rollout.finish, rollout.stopped_by_text = "stop", True
        elif len(rollout.tokens) == self.limit:
            rollout.finish = "length"
        if self.live and not self.live.on_tokens():
            rollout.finish = rollout.finish or "length"
        self.paused = rollout.finish is None and len(rollout.tokens) == self.until
        self.done = self.paused or rollout.finish is not None

    def sibling(self, token: int, logprob: float, seed: int) -> Rollout:
        """A copy of its rollout that has another latest token, and its own seed for those to come."""
        own, other = self.rollout, copy.copy(self)
        other.rollout = replace(own, tokens=own.tokens[:-1], logprobs=own.logprobs[:-1], seed=seed, finish=None)
        other.done = other.rollout.stopped_by_text = False
        other.append(token, logprob)
        return other.rollout

    def extend(self, tokens: list[int], logprobs: list[float]) -> int:
        """Append at most `remaining` tokens, up to the first that stops the reply. Returns how many were taken."""
        rollout, before, plain = self.rollout, len(self.rollout.tokens), len(tokens) - 1
        may_stop = plain and (not self.stop_ids.isdisjoint(tokens) or (self._stops and self._stops.may_end_in(tokens)))
        if plain and not (may_stop or math.isnan(sum(logprobs))):
            rollout.tokens += tokens[:plain]
            rollout.logprobs += logprobs[:plain]
            tokens, logprobs = tokens[plain:], logprobs[plain:]
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.append(token, logprob)
        return len(rollout.tokens) - before


def open_requests(
    rollouts: Sequence[Rollout], policy: Policy, sampling: Sampling, pause_at: int | None, version: int
) -> list[Request]:
    """A request for each rollout that can take more tokens. It marks unfinished rollouts with `version`."""
    unfinished = (rollout for rollout in rollouts if rollout.finish is None)
    requests = [Request(rollout, policy, sampling.max_tokens, pause_at, sampling.stop) for rollout in unfinished]
    for request in requests:
        request.rollout.version = version
        if not request.done:
            request.rollout.hidden = None
    return [request for request in requests if not request.done]


def by_rotary_regime(
    rollouts: Sequence[Rollout], policy: Policy, sampling: Sampling, pause_at: int | None, version: int
) -> Iterator[tuple[int, list[Request]]]:
    """Each rotary regime in turn, with its requests. A request that outgrows its regime goes on in the next."""
    rotary, requests = policy.rotary, open_requests(rollouts, policy, sampling, pause_at, version)
    while requests:
        regime = rotary.regime(min(request.length for request in requests))
        goals = {request: request.until for request in requests if rotary.regime(request.length) == regime}
        for request in goals:
            request.until = min(request.until, rotary.longest(request.length) + 1 - len(request.rollout.prompt))
        rotary.reset()
        yield regime, list(goals)
        for request, goal in goals.items():
            if request.paused and request.until < goal:
                request.until, request.done, request.paused, request.rollout.hidden = goal, False, False, None
        requests = [request for request in requests if not request.done]


def by_prompt(requests: Sequence[Request]) -> list[list[Request]]:
    """The requests grouped by prompt, even if they are not neighbours, as with episodes that have gone alike so far."""
    groups: dict[tuple[int, ...], list[Request]] = {}
    for prompt, neighbours in groupby(requests, lambda request: request.rollout.prompt):
        groups.setdefault(tuple(prompt), []).extend(neighbours)
    return list(groups.values())


def draws_of(rows: Sequence[list[Request]], steps: int) -> NDArray[np.float32]:
    """The requests' next draws, as [steps, rows, the most requests in a row]. A row's requests have equal tokens."""
    draws = np.ones((steps, len(rows), max(map(len, rows))), dtype=np.float32)
    places = [number * draws.shape[2] + place for number, row in enumerate(rows) for place in range(len(row))]
    own = [request.draws[(drawn := len(request.rollout.tokens)) : drawn + steps] for row in rows for request in row]
    draws.reshape(steps, -1)[:, places] = np.concatenate(own).reshape(-1, steps).T
    return draws


def places_by_sampling(rows: Sequence[list[Request]], sampling: Sampling) -> dict[Sampling, NDArray[np.int64]]:
    """Each sampling's requests, as [their rows, their places in those]. It is empty if all have this `sampling`."""
    if not any(request.live and request.live.sampling != sampling for row in rows for request in row):
        return {}
    places: dict[Sampling, list[tuple[int, int]]] = {}
    for number, row in enumerate(rows):
        for place, request in enumerate(row):
            places.setdefault(request.live.sampling if request.live else sampling, []).append((number, place))
    return {own: np.array(pairs).T.copy() for own, pairs in places.items()}


def keep_hidden(rows: Sequence[list[Request]], hidden_bd: Tensor) -> None:
    """Give each rollout that has just paused the state that its last token was chosen from."""
    paused = [(place, request) for place, row in enumerate(rows) for request in row if request.paused]
    if paused := [(place, request) for place, request in paused if request.rollout.hidden is None]:
        states = hidden_bd.float().cpu().numpy()
        for place, request in paused:
            request.rollout.hidden = states[place].copy()
