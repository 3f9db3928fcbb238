"""Continuous batching with prefix caching: decides which requests run next, on one prefix tree. It knows no device.

Requests with the same tokens so far are one node, and part where their draws differ. A pause, a later turn and a shared
prompt are all a prefix that the tree already has. Requests are admitted by the length that they are expected to reach.
If they outgrow the cache, the latest are preempted, and run again later.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from etude.engines.backend import Backend, ForwardBatch
from etude.engines.prefix_tree import ROOT, PrefixTree
from etude.engines.request import Request, by_prompt, draws_of, keep_hidden, places_by_sampling
from etude.engines.sampler import choose
from etude.models.hardware import to_device
from etude.models.image_inputs import image_tokens
from etude.models.packing import Indices, shared_length
from etude.models.policy import Policy
from etude.types import Sampling

# Until replies show that they are longer, room is kept for this many tokens of each.
EXPECTED_TOKENS = 256
# When the cache is full, at least this share of it is freed, so that it is not soon full again.
SLACK = 1 / 8
# Where prompts take a pass of their own, they wait until they would add this share to the batch.
LEAST_ENTERING = 1 / 8
# Requests can share a row only if the host sees every token, which rules out a burst. Sharing is preferred in a batch
# of more than SHARING_FROM requests, while it saves SHARING_SAVES of the rows.
SHARING_FROM, SHARING_SAVES = 64, 0.25
# A burst is as long as the shortest reply so far, up to SHORT_BURST, or BURST_SHARE of that reply if that is more.
SHORT_BURST, BURST_SHARE = 8, 1 / 16
PRUNE_GROWTH = 1.25

Watcher = Callable[[Sequence[list[Request]], Tensor], None]
"""It is shown each row's requests, and the logits that their latest token came from."""
Sampler = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""It maps rows' logits and draws to tokens and their log-probabilities."""


@dataclass(eq=False)
class Bookmark:
    """A rollout's place in the tree. While the rollout holds it, the tokens up to there are the last to be evicted."""

    node: int


@dataclass
class Queues:
    """The requests of one call to the scheduler."""

    waiting: deque[Request] = field(default_factory=deque)
    groups: dict[Request, int] = field(default_factory=dict)
    """A number for each request, which those with the same prompt share."""
    common: int = 0
    """The length of the prefix that all prompts share."""
    entering: list[Request] = field(default_factory=list)
    running: dict[Request, int] = field(default_factory=dict)
    """Each running request's node before its latest token."""
    ended: int = 0
    ended_tokens: int = 0

    def add(self, requests: Sequence[Request]) -> None:
        """Have these requests wait behind the others, with those of one prompt together."""
        self.waiting.extend(request for group in by_prompt(requests) for request in group)
        groups = by_prompt([*self.running, *self.waiting])
        self.groups = {request: number for number, group in enumerate(groups) for request in group}
        prompts = [group[0].rollout.prompt for group in groups]
        self.common = shared_length(min(prompts), max(prompts))


class Scheduler:
    def __init__(self, policy: Policy, backend: Backend) -> None:
        self.backend, self.tree = backend, PrefixTree()
        self._policy = policy
        self._stamp: object = None
        self._trains = False
        self._bookmarks: WeakSet[Bookmark] = WeakSet()
        self._size_when_pruned = 0

    def forget(self) -> None:
        """Have the tree cleared before its next use."""
        self._stamp = None

    def release(self) -> None:
        if self.backend.release():
            self.forget()

    @torch.no_grad()
    def follow_weights(self) -> None:
        """Clear the tree if the policy's weights have changed."""
        if self._policy.stamp() != self._stamp:
            self._clear()

    def _clear(self) -> None:
        self.tree, self._bookmarks, self._size_when_pruned = PrefixTree(), WeakSet(), 0
        self.backend.clear()
        self._stamp = self._policy.stamp()

    def extend(
        self,
        requests: list[Request],
        sampling: Sampling,
        watcher: Watcher | None = None,
        arrivals: Callable[[], list[Request]] | None = None,
    ) -> None:
        """Sample until every request has finished or paused. Before each step, any `arrivals` join them."""
        if sampling.trains != self._trains:
            # An evaluation's cached tokens would change the batches, and so their rounding. A resumed run lacks them.
            self._trains, self._stamp = sampling.trains, None
        self.follow_weights()
        self._enqueue(queues := Queues(), requests)
        try:
            if not arrivals:  # A server's finished rollouts stay while there is room, since clients continue them.
                self._prune(queues)
            while queues.running or queues.waiting:
                if arrivals and (arrived := arrivals()):
                    self._enqueue(queues, arrived)
                self._admit(queues)
                self._make_room(queues)
                self._step(queues, sampling, watcher)
        except BaseException:
            self.forget()  # The tree may have nodes that were never run.
            raise

    def _enqueue(self, queues: Queues, requests: list[Request]) -> None:
        self.backend.allow(max(request.max_length for request in requests))
        queues.add(requests)

    def _admit(self, queues: Queues) -> None:
        """Move as many waiting requests to `entering` as the cache is expected to hold, or one if none is running."""
        running, waiting, backend = queues.running, queues.waiting, self.backend
        if not waiting or len(running) >= backend.max_rows:
            return
        seen = queues.ended_tokens + sum(len(request.rollout.tokens) for request in running)
        expected = max(EXPECTED_TOKENS, seen // max(1, queues.ended + len(running)))
        groups, room, count = set[int](), backend.capacity - queues.common, -len(running)
        for request in [*running, *islice(waiting, backend.max_rows - len(running))]:
            reply = max(expected, int((1 + 2 * SLACK) * len(request.rollout.tokens)))
            room -= min(request.until, reply) + backend.page - 1
            if queues.groups[request] not in groups:
                groups.add(queues.groups[request])
                room -= len(request.rollout.prompt) - queues.common
            if room < 0:
                break
            count += 1
        if 0 < count < len(waiting) and not backend.keeps_outputs:
            whole = count  # A group enters whole, so that its prompt runs once.
            while whole and queues.groups[waiting[whole - 1]] == queues.groups[waiting[count]]:
                whole -= 1
            count = whole * (whole >= LEAST_ENTERING * len(running)) if running or whole else count
        queues.entering = [waiting.popleft() for _ in range(max(count, not running))]

    def _steps(self, queues: Queues) -> int:
        """How many tokens the next batch gives each request."""
        running = queues.running
        if queues.entering or self.backend.max_burst == 1:
            return 1
        if len(running) > SHARING_FROM and len(self._tips(queues)) <= (1 - SHARING_SAVES) * len(running):
            return 1
        shortest = min(len(request.rollout.tokens) for request in running)
        wanted = max(min(shortest, SHORT_BURST), int(BURST_SHARE * shortest))
        return min(wanted, self.backend.max_burst, *(request.remaining for request in running))

    def _tips(self, queues: Queues) -> set[tuple[int, int]]:
        """The distinct pairs of a node and a token to run after it."""
        return {(node, request.rollout.tokens[-1]) for request, node in queues.running.items()}

    def _starts(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Request]]]:
        """Each run of requests with the same tokens, after the last of their nodes that need not be run again."""
        tree, rerun = self.tree, int(not self.backend.keeps_outputs)

        def after_bookmark(request: Request) -> tuple[int, list[int]]:
            """A request's bookmarked node and its tokens after that, so that a turn does not walk the conversation."""
            mark = request.rollout.history
            node = mark.node if isinstance(mark, Bookmark) and mark in self._bookmarks else ROOT
            node = tree.parent(node) if tree.length(node) > request.length - rerun else node
            return node, request.sequence_from(tree.length(node))

        for (node, keys), alike in groupby(requests, after_bookmark):
            yield self.backend.resumable(tree, tree.longest_prefix(keys[: len(keys) - rerun], node)), list(alike)

    def _cost(self, queues: Queues) -> int:
        """The most room that the next batch can take."""
        steps, page = self._steps(queues), self.backend.page
        parents = list(queues.running.values()) if steps > 1 else [node for node, _ in self._tips(queues)]
        prompts = (
            row[0].length - self.tree.length(node) + 2 * (page - 1) for node, row in self._starts(queues.entering)
        )
        return self.backend.cost(parents, steps) + sum(prompts)

    def _make_room(self, queues: Queues) -> None:
        """If the next batch might not fit, evict finished rollouts, then idle ones, and then preempt running ones."""
        backend = self.backend
        most = len(queues.running) * (backend.max_burst + 2 * backend.page)
        if not queues.entering and backend.used + most <= backend.capacity:
            return
        if backend.used + self._cost(queues) <= backend.capacity:
            return
        kept = self._lineage(queues, with_idle=True)
        while not self._leaves_room(kept, queues) and not self._leaves_room(kept := self._lineage(queues), queues):
            requests = [*queues.running, *queues.entering]
            if len(requests) == 1:  # Run again from its start, a lone request has no half-filled pages.
                queues.running, queues.entering = {}, requests
                return self._clear()
            # Half of the entering requests go back to wait. Once none is left, the latest running ones do.
            count = -(-len(queues.entering) // 2) or max(1, int(SLACK * len(requests)))
            for request in reversed(requests[-min(count, len(requests) - 1) :]):
                queues.waiting.appendleft(request)
                queues.entering.pop() if queues.entering else queues.running.pop(request)
        self._keep(kept, queues)

    def _leaves_room(self, lineage: Indices, queues: Queues) -> bool:
        capacity = self.backend.capacity
        growth = sum(request.remaining for request in (*queues.running, *queues.entering))
        return self.backend.size(lineage) + self._cost(queues) + min(SLACK * capacity, growth) <= capacity

    def _lineage(self, queues: Queues, with_idle: bool = False) -> Indices:
        """The nodes that the next batch reads, and perhaps those of waiting, paused and continuing rollouts."""
        starts = [node for node, _ in self._starts([*queues.entering, *(queues.waiting if with_idle else ())])]
        marked = [bookmark.node for bookmark in self._bookmarks if with_idle]
        return self.tree.lineage([*queues.running.values(), *starts, *marked])

    def _prune(self, queues: Queues) -> None:
        """Drop finished rollouts from a large tree. Finding them takes a walk, so it waits until the tree has grown."""
        if self.backend.is_large and len(self.tree) > PRUNE_GROWTH * self._size_when_pruned:
            if len(kept := self._lineage(queues, with_idle=True)) < len(self.tree) / 2:
                self._keep(kept, queues)
            self._size_when_pruned = len(self.tree)

    def _keep(self, lineage: Indices, queues: Queues) -> None:
        if len(lineage) == len(self.tree):
            return
        self.backend.keep(lineage, numbers := self.tree.keep(lineage))
        queues.running = {request: int(numbers[node]) for request, node in queues.running.items()}
        for bookmark in self._bookmarks:
            bookmark.node = int(numbers[bookmark.node])

    def _add_nodes(self, queues: Queues, trains: bool) -> tuple[ForwardBatch, list[list[Request]]]:
        """Add the next batch's nodes to the tree. Returns the batch, and the requests of each of its rows."""
        tree, first, steps = self.tree, len(self.tree), self._steps(queues)
        starts, reuses = list(self._starts(queues.entering)), self.backend.keeps_outputs
        rows: dict[int, list[Request]] = {}
        for request, node in queues.running.items():
            since = len(tree) if steps > 1 else 0 if reuses else first  # In a burst, each rollout has its own row.
            rows.setdefault(tree.child(node, request.rollout.tokens[-1], since), []).append(request)
        decoding, since, images = len(rows), 0 if reuses else len(tree), {}
        for node, row in starts:
            rows.setdefault(tree.add(new := row[0].sequence_from(tree.length(node)), node, since), []).extend(row)
            images.update(image_tokens(new) if self._policy.vision else {})
        outputs = tree.grow(list(rows), steps - 1) if steps > 1 else np.array([list(rows)])
        return ForwardBatch(tree, first, outputs, decoding, trains, images), list(rows.values())

    def _step(self, queues: Queues, sampling: Sampling, watcher: Watcher | None) -> None:
        batch, rows = self._add_nodes(queues, sampling.trains)
        draws_sbd = to_device(draws_of(rows, len(batch.outputs_sb)), self.backend.device)
        sample, passes = self._sampler(rows, sampling), self.backend.run(batch)
        hidden, logits = next(passes)
        chosen = [sample(logits, draws_sbd[0])]
        for step in range(1, len(draws_sbd)):
            hidden, logits = passes.send(chosen[-1][0][:, 0])
            chosen.append(sample(logits, draws_sbd[step]))
        tokens_bds, logprobs_bds = (torch.stack(part, -1).cpu().numpy() for part in zip(*chosen, strict=True))
        self.tree.name(batch.outputs_sb[1:], tokens_bds[:, 0, :-1].T)
        self._record(queues, batch, rows, tokens_bds.tolist(), logprobs_bds.tolist())
        keep_hidden(rows, hidden)
        if watcher:
            watcher(rows, logits)

    def _sampler(self, rows: Sequence[list[Request]], sampling: Sampling) -> Sampler:
        """The sampler for these rows. A live rollout has its own sampling, and the others have this one."""
        places = places_by_sampling(rows, sampling)
        indices = {own: to_device(pairs, self.backend.device).unbind() for own, pairs in places.items()}

        def sample(logits_bv: Tensor, draws_bd: Tensor) -> tuple[Tensor, Tensor]:
            if not indices:
                return choose(logits_bv, draws_bd, sampling)
            tokens_bd, logprobs_bd = torch.zeros_like(draws_bd, dtype=torch.long), torch.zeros_like(draws_bd)
            for own, index in indices.items():
                tokens_bd[index], logprobs_bd[index] = choose(logits_bv[index[0]], draws_bd[index], own)
            return tokens_bd, logprobs_bd

        return sample

    def _record(
        self,
        queues: Queues,
        batch: ForwardBatch,
        rows: Sequence[list[Request]],
        tokens: list[list[list[int]]],
        logprobs: list[list[list[float]]],
    ) -> None:
        """Give the requests their tokens. Those that go on keep the order in which they entered."""
        backend, reached = self.backend, dict[Request, int]()
        for row, path, chosen, chances in zip(rows, batch.outputs_sb.T.tolist(), tokens, logprobs, strict=True):
            for request, own_tokens, own_logprobs in zip(row, chosen, chances, strict=False):
                reached[request] = path[max(0, request.extend(own_tokens, own_logprobs) - 1)]
        running, queues.running = queues.running, {}
        for request in (*running, *queues.entering):
            rollout, node = request.rollout, reached[request]
            if not request.done:
                queues.running[request] = node
                if rollout.keeps_history and backend.max_burst > 1 and request not in running:
                    backend.hold(node)  # A burst may run past the reply's end, so the next turn starts here.
                continue
            queues.ended, queues.ended_tokens = queues.ended + 1, queues.ended_tokens + len(rollout.tokens)
            rollout.history = None
            if request.paused or rollout.keeps_history:
                rollout.history = Bookmark(node)
                self._bookmarks.add(rollout.history)
                backend.hold(node)
        queues.entering = []
