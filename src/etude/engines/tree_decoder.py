"""Decoding on a tree of tokens: rollouts with the same tokens so far are one node, and part where their draws differ.

Nothing is copied when they part, pause or take another turn. Waiting rollouts enter as soon as there is room, and
their prompts run in the same pass as the others' next tokens.
"""

from collections import Counter, deque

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
        if capacity > cache.states.capacity or cache.is_large:
            wanted = cache.wanted(cache.tree.longest_prefix(job.sequence) for job in jobs)
            if capacity > cache.states.capacity or len(wanted) < len(cache.tree) / 2:
                cache.keep_only(wanted, max(capacity, cache.states.capacity))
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
        sequence, node = list[int](), 0
        for job in entering:
            if job.sequence != sequence:
                node = tree.add(sequence := job.sequence)
            rows.setdefault(node, []).append(job)
        return rows

    def _make_room(
        self, running: dict[Job, int], entering: list[Job], waiting: deque[tuple[Job, int]], reserved: int
    ) -> None:
        """If the next pass might not fit, drop the finished rollouts' tokens, and then if need be the waiting ones'."""
        cache, capacity = self.cache, self.cache.states.capacity
        prompts = {id(job.rollout.prompt): len(job.rollout.prompt) for job in entering}
        new = len(running) + sum(prompts.values()) + sum(len(job.rollout.tokens) for job in entering)
        if len(cache.tree) + min(new, reserved) <= capacity:
            return
        leaves = [*running.values(), *(cache.tree.longest_prefix(job.sequence) for job in entering)]
        needed = cache.tree.lineage(leaves)
        wanted = cache.wanted([*leaves, *(cache.tree.longest_prefix(job.sequence) for job, _ in waiting)])
        if len(needed) < len(cache.tree):
            numbers = cache.keep_only(wanted if len(wanted) - len(needed) + reserved <= capacity else needed, capacity)
            running.update({job: numbers[node] for job, node in running.items()})
