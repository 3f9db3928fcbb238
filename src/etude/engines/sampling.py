"""Choosing tokens and recording them in rollouts, which every in-process engine does alike."""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.errors import EtudeError
from etude.models.policy import Policy
from etude.types import Rollout, Sampling

NUCLEUS_GUESS = 128


def choose(logits_bv: Tensor, draws: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token for each uniform draw in (0, 1], and its log-probability before any cut. A row has one draw, or a row."""
    draws_bd = draws.view(len(draws), -1)
    if sampling.temperature not in (0, 1):
        logits_bv = logits_bv.float() / sampling.temperature
    probabilities = logits_bv.softmax(-1, dtype=torch.float32)
    if sampling.temperature == 0:
        chance, tokens = probabilities.max(-1, keepdim=True)
        return tokens.expand_as(draws_bd).view_as(draws), chance.log().expand_as(draws_bd).view_as(draws)

    order = None
    cuts_top_k = 0 < sampling.top_k < probabilities.shape[-1]
    if cuts_top_k:
        probabilities, order = probabilities.topk(sampling.top_k)
    elif sampling.top_p < 1:
        probabilities, order = _likeliest(probabilities, sampling.top_p)
    cumulative = probabilities.cumsum(-1)
    total = cumulative[:, -1:]
    last = cumulative.shape[-1] - 1
    if sampling.top_p < 1:
        mass = sampling.top_p * (total if cuts_top_k else torch.ones_like(total))
        total = cumulative.gather(1, torch.searchsorted(cumulative, mass).clamp_(max=last))
    if sampling.min_p:
        likely = probabilities >= sampling.min_p * probabilities.amax(-1, keepdim=True)
        cumulative = (probabilities * likely).cumsum(-1)
        total = torch.minimum(total, cumulative[:, -1:]) if sampling.top_p < 1 else cumulative[:, -1:]
    index = torch.searchsorted(cumulative, total * draws_bd).clamp_(max=last)
    chosen = index if order is None else order.gather(1, index)
    return chosen.view_as(draws), probabilities.gather(1, index).log().view_as(draws)


def _likeliest(probabilities: Tensor, mass: float) -> tuple[Tensor, Tensor]:
    """Enough of each row's tokens to hold `mass`, in falling order. A CPU is slow to sort them all."""
    count = NUCLEUS_GUESS
    while probabilities.is_cpu and count < probabilities.shape[-1]:
        top, order = probabilities.topk(count)
        if top.sum(-1).min() > mass:
            return top, order
        count *= 8
    top, order = probabilities.sort(descending=True)
    return top, order


class Job:
    """A rollout that is being extended. Its draws depend on its seed alone, not on batching or pauses."""

    __slots__ = ("decode", "done", "draws", "limit", "paused", "rollout", "stop_ids", "stop_texts", "until")

    def __init__(
        self, rollout: Rollout, policy: Policy, max_tokens: int, pause_at: int | None, stop_texts: Sequence[str] = ()
    ) -> None:
        self.rollout = rollout
        self.stop_ids, self.stop_texts, self.decode = policy.stop_ids, (*stop_texts, *rollout.stop), policy.decode
        max_tokens = min(max_tokens, rollout.limit or max_tokens)
        self.limit = min(max_tokens, policy.context - len(rollout.prompt)) if policy.context else max_tokens
        self.until = self.limit if pause_at is None else min(self.limit, pause_at)
        draws = 1 - np.random.default_rng(rollout.seed).random(max(self.until, 1), dtype=np.float32)
        self.draws = array("f", draws.tobytes())  # Quicker than numpy to read one at a time.
        if len(rollout.tokens) >= self.limit:
            rollout.finish = "length"
        # A pause before the first token still runs the prompt, for its hidden state.
        self.done = rollout.finish is not None or (bool(rollout.tokens) and self.room <= 0)
        self.paused = False

    @property
    def sequence(self) -> list[int]:
        return self.rollout.prompt + self.rollout.tokens

    @property
    def length(self) -> int:
        return len(self.rollout.prompt) + len(self.rollout.tokens)

    @property
    def room(self) -> int:
        return self.until - len(self.rollout.tokens)

    @property
    def reach(self) -> int:
        """The longest that the sequence can get."""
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
        elif self.stop_texts and self._completes_a_stop_text():
            rollout.finish, rollout.stopped_by_text = "stop", True
        elif len(rollout.tokens) == self.limit:
            rollout.finish = "length"
        self.paused = rollout.finish is None and len(rollout.tokens) == self.until
        self.done = self.paused or rollout.finish is not None

    def _completes_a_stop_text(self) -> bool:
        # A token holds at least a byte. One more is read, since a tokenizer may drop its first token's space.
        tail = self.decode(self.rollout.tokens[-1 - max(len(text.encode()) for text in self.stop_texts) :])
        return any(text in tail for text in self.stop_texts)


Row = list[Job]
"""Rollouts with the same tokens so far."""


def open_jobs(
    rollouts: Sequence[Rollout], policy: Policy, sampling: Sampling, pause_at: int | None, version: int
) -> list[Job]:
    unfinished = (rollout for rollout in rollouts if rollout.finish is None)
    jobs = [Job(rollout, policy, sampling.max_tokens, pause_at, sampling.stop) for rollout in unfinished]
    for job in jobs:
        job.rollout.version = version
        if not job.done:
            job.rollout.hidden = None
    return [job for job in jobs if not job.done]


def stages(
    rollouts: Sequence[Rollout], policy: Policy, sampling: Sampling, pause_at: int | None, version: int
) -> Iterator[tuple[int, list[Job]]]:
    """Each rotary regime in turn, with the jobs to extend in it. One that outgrows its regime goes on in the next."""
    rotary, jobs = policy.rotary, open_jobs(rollouts, policy, sampling, pause_at, version)
    while jobs:
        regime = rotary.regime(min(job.length for job in jobs))
        goals = {job: job.until for job in jobs if rotary.regime(job.length) == regime}
        for job in goals:
            job.until = min(job.until, rotary.longest(job.length) + 1 - len(job.rollout.prompt))
        rotary.reset()
        yield regime, list(goals)
        for job, goal in goals.items():
            if job.paused and job.until < goal:
                job.until, job.done, job.paused, job.rollout.hidden = goal, False, False, None
        jobs = [job for job in jobs if not job.done]


def by_prompt(jobs: Sequence[Job]) -> list[list[Job]]:
    """Wherever they stand: episodes that have gone alike so far need not be neighbours."""
    groups: dict[tuple[int, ...], list[Job]] = {}
    for prompt, neighbours in groupby(jobs, lambda job: job.rollout.prompt):
        groups.setdefault(tuple(prompt), []).extend(neighbours)
    return list(groups.values())


def advance(rows: Sequence[Row], hidden_bd: Tensor, logits_bv: Tensor, sampling: Sampling) -> None:
    """Give each rollout its next token, by its own draw from its row's logits."""
    jobs, width = [job for row in rows for job in row], max(map(len, rows))
    places: Any = (
        [start + at for start, row in zip(count(0, width), rows) for at in range(len(row))] if width > 1 else ...
    )
    draws = np.ones(len(rows) * width, dtype=np.float32)
    draws[places] = [job.draws[len(job.rollout.tokens)] for job in jobs]
    chosen = choose(logits_bv, torch.as_tensor(draws.reshape(-1, width), device=logits_bv.device), sampling)
    for job, token, logprob in zip(
        jobs, *(part.cpu().numpy().ravel()[places].tolist() for part in chosen), strict=True
    ):
        job.append(token, logprob)
    if any(job.paused for job in jobs):
        keep_hidden(jobs, hidden_bd[[place for place, row in enumerate(rows) for _ in row]])


def draws_of(jobs: Sequence[Job], count: int, device: torch.device) -> Tensor:
    """The next draws, as [count, jobs]."""
    draws = [[job.draws[len(job.rollout.tokens) + ahead] for job in jobs] for ahead in range(count)]
    return torch.as_tensor(np.array(draws, dtype=np.float32), device=device)


def keep_hidden(jobs: Sequence[Job], hidden_bd: Tensor) -> None:
    """Give each rollout that has just paused the state that its last token was chosen from."""
    if rows := [row for row, job in enumerate(jobs) if job.paused and job.rollout.hidden is None]:
        for row, state in zip(rows, hidden_bd[rows].float().cpu().numpy(), strict=True):
            jobs[row].rollout.hidden = state


def record(jobs: Sequence[Job], tokens: Tensor, logprobs: Tensor) -> None:
    for job, token, logprob in zip(jobs, tokens.tolist(), logprobs.tolist(), strict=True):
        job.append(token, logprob)
