"""Decoding on a tree of tokens: rollouts with the same tokens so far are one node, and part where their draws differ.

Nothing is copied when they part, pause or take another turn. Waiting rollouts enter as soon as there is room, and
their prompts run in the same pass as the others' next tokens.
"""

from collections import Counter, deque
from itertools import groupby

from etude.engines.prefix_cache import PrefixCache
from etude.engines.sampling import Job, Row, advance, by_prompt
from etude.models.memory import MAX_ROWS
from etude.types import Sampling


class TreeDecoder:
    def __init__(self, cache: PrefixCache, batch_tokens: int) -> None:
        self.cache = cache
        self._batch_tokens = batch_tokens

    def sync(self) -> None:
        self.cache.forget()

    def release(self) -> None:
        """The update reads the cache, so it stays."""

    def extend(self, jobs: list[Job], sampling: Sampling) -> None:
        try:
            self._extend(jobs, sampling)
        except BaseException:
            self.cache.forget()  # It may name nodes that were never run.
            raise

    def _extend(self, jobs: list[Job], sampling: Sampling) -> None:
        cache = self.cache
        cache.follow_weights()
        waiting = deque((job, number) for number, group in enumerate(by_prompt(jobs)) for job in group)
        groups, sizes = dict(waiting), Counter[int]()
        capacity = max(self._batch_tokens, *(job.reach for job in jobs))
        cache.capacity = max(cache.capacity, capacity)
        cache.prune(map(self._known, jobs))
        cache.reserve(self._most_new([job for job, _ in waiting]) + sum(job.room for job in jobs))
        running: dict[Job, int] = {}
        """Each rollout's node before its latest token."""
        reserved = 0

        def cost(job: Job) -> int:
            """The most nodes that it can need. The first of a group to enter, and the last to leave, has the prompt."""
            return job.until + len(job.rollout.prompt) * (not sizes[groups[job]])

        while running or waiting:
            entering: list[Job] = []
            while waiting and len(running) + len(entering) < MAX_ROWS and reserved + cost(waiting[0][0]) <= capacity:
                entering.append(job := waiting.popleft()[0])
                reserved += cost(job)
                sizes[groups[job]] += 1
            self._make_room(running, entering, waiting, reserved)
            rows = self._rows(running, entering)
            cache.run_new(sampling.trains)
            hidden, logits = cache.outputs(list(rows), sampling.trains)
            advance(list(rows.values()), hidden, logits, sampling)
            running = {}
            for node, row in rows.items():
                for job in row:
                    if not job.done:
                        running[job] = node
                        continue
                    sizes[groups[job]] -= 1
                    reserved -= cost(job)
                    job.rollout.history = cache.bookmark(node) if job.paused or job.rollout.keeps_history else None

    def _rows(self, running: dict[Job, int], entering: list[Job]) -> dict[int, Row]:
        """The rollouts by the node of their latest token."""
        tree, rows = self.cache.tree, dict[int, Row]()
        for job, node in running.items():
            rows.setdefault(tree.child(node, job.rollout.tokens[-1]), []).append(job)
        for unseen, alike in groupby(entering, lambda job: self.cache.unseen(job.rollout)):
            rows.setdefault(tree.add(*unseen), []).extend(alike)
        return rows

    def _known(self, job: Job) -> int:
        """The last node of its sequence that has been run."""
        return self.cache.tree.longest_prefix(*self.cache.unseen(job.rollout))

    def _most_new(self, entering: list[Job]) -> int:
        """The most nodes that their sequences add to the tree."""
        return sum(len(tokens) for (tokens, _), _ in groupby(self.cache.unseen(job.rollout) for job in entering))

    def _make_room(
        self, running: dict[Job, int], entering: list[Job], waiting: deque[tuple[Job, int]], reserved: int
    ) -> None:
        """If the next pass might not fit, drop the finished rollouts' tokens, and then if need be the waiting ones'."""
        cache, capacity = self.cache, self.cache.capacity
        if len(cache.tree) + min(len(running) + self._most_new(entering), reserved) <= capacity:
            return
        leaves = [*running.values(), *map(self._known, entering)]
        needed = cache.tree.lineage(leaves)
        wanted = cache.wanted([*leaves, *(self._known(job) for job, _ in waiting)])
        if len(needed) < len(cache.tree):
            numbers = cache.keep_only(wanted if len(wanted) - len(needed) + reserved <= capacity else needed)
            running.update({job: numbers[node] for job, node in running.items()})
