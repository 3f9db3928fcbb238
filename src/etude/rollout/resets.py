"""Resetting a batch's episodes so that each group plays one problem, even if the environment ignores its seed."""

import operator
import pickle
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, takewhile
from typing import Any

import numpy as np
import torch

from etude.envs.spec import EnvSpec, Resets, Traits
from etude.errors import EtudeError
from etude.images.text import MARK, readable
from etude.rollout.driver import Play, Work, finish
from etude.rollout.episode import Episode, close_episodes
from etude.utils import plugins
from etude.utils.seeds import derive_seed

Groups = list[list[Episode]]

LABELS = "session|id|uuid|nonce|episode|ticket|request|trace|conversation|sandbox|container|port|pid"
UNIQUE = re.compile(
    rf"""
      (?<![a-z])(?:{LABELS})(?:[ _-]?(?:id|number|key|token))?(?:[ ]is)?(?![a-z])  # A label, and then its value:
        (?:['"]?[ ]?[:=\#]\W{{0,3}}[\w-]+ | \W{{0,3}}(?:[\w-]*\d[\w-]*|[a-f]{{4,}}\b) | _\w+)
    | [0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}  # A UUID.
    | (?:\d{{4}}-\d\d-\d\d[ T])?\d\d?:\d\d(?::\d\d(?:\.\d+)?)? | \b1\d{{9}}(?:\.\d+|\d{{3}})?\b  # The time.
    | (?:/tmp|/var/folders)/[\w./-]+ | \btmp\w{{8}}\b | (?:localhost|127\.0\.0\.1):\d+  # Where it works.
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""What may differ between the first prompts of one problem."""
HASH = re.compile(r"\b(?:[0-9a-f]{4}){2,}\b")


class Resetter:
    """Resets run side by side. Those that draw from a global generator are made again in turn, with it seeded."""

    def __init__(
        self, spec: EnvSpec, traits: Traits, seed: int, drive: Callable[[Iterable[Play[None]]], Work[None]]
    ) -> None:
        self._spec, self._traits, self._seed, self._drive = spec, traits, seed, drive
        self._is_first = True

    def begin(self, make: Callable[[], Groups]) -> Work[Groups]:
        """Groups of episodes that have been reset. `make` gives new ones each time that it is called."""
        while True:
            groups, way = make(), self._traits.resets
            episodes, before = [episode for group in groups for episode in group], global_state()
            if way == "together":
                work = self._drive(episode.contained(episode.reset()) for episode in episodes)
                # The queue swaps the global generators while a batch waits, which would hide a thread's draws.
                if self._is_first:
                    finish(work)
                else:
                    yield from work
                if drew := _has_changed(before):
                    yield from self._drive(episode.contained(episode.await_opening()) for episode in episodes)
            else:
                drew = sum(self._reset_seeded(episode, way) for episode in episodes) > 0
            self._is_first = False
            if (better := self._better_way(groups, way, drew)) is None:
                self._traits.resets = way if drew else "together"
                return groups
            self._traits.resets = better
            set_global_state(before)
            close_episodes(episodes, self._spec.name)

    def _reset_seeded(self, episode: Episode, way: Resets) -> bool:
        """Reset an episode with the global generators seeded, and return whether it drew from them."""
        # By the draw and not by the row, since equal rows may stand for problems that the environment makes up.
        seed = derive_seed(self._seed, episode.problem_index if way == "seeded by group" else episode.seed)
        with _seeded(seed):
            before = global_state()
            finish(self._drive([episode.contained(episode.reset())]))
            return _has_changed(before)

    def _better_way(self, groups: Groups, way: Resets, drew: bool) -> Resets | None:
        """The way to reset these groups again, or None if they can be played as they are."""
        if way == "seeded by group" or (self._spec.kind == "agent" and not drew):
            return None
        if any(_mismatch(group) for group in groups):
            return "seeded by group"
        if way != "together" or not drew or self._spec.is_async:
            return None
        # A hidden secret may differ. But the draws may also have made the ids in the prompts, which must differ.
        has_ids = any(len({texts[0] for texts in _first_texts(group)}) > 1 for group in groups)
        return "seeded by episode" if has_ids else "seeded by group"


def check_one_problem(group: Sequence[Episode], spec: EnvSpec) -> None:
    """Refuse a group whose episodes had different problems, since the update would take their luck for skill."""
    if not (texts := _mismatch(group)):
        return
    words = [readable(text) for text in texts]
    same = sum(1 for _ in takewhile(bool, map(operator.eq, *words)))
    start = max(0, same - 30)
    one, other = (f"{'…' * bool(start)}{text[start : start + 70]}" for text in words)
    has_same_images = MARK.findall(texts[0]) == MARK.findall(texts[1])
    difference = f"{one!r} and {other!r}" if has_same_images else "their images differ"
    source = spec.name if spec.code is None else plugins.place_of(spec.code)
    raise EtudeError(
        f"{source} gave different first prompts on {group[0].problem.place}: {difference}. Episodes are "
        "compared with each other, so they must play one problem. Make it only from the seed or the row that is given, "
        "as with random.Random(seed), or from the `random` module's own functions, which Etude seeds. If the "
        "difference is only a name for the episode, label it, as in 'session: 17'."
    )


def _first_texts(group: Sequence[Episode]) -> list[list[str]]:
    """Each episode's opening prompts. An agent may have several, in any order."""
    openings = (episode.openings for episode in group if not episode.failure)
    return [
        [prompt if isinstance(prompt, str) else "\n".join(turn["content"] for turn in prompt) for prompt in prompts]
        for prompts in openings
        if prompts
    ]


def _mismatch(group: Sequence[Episode]) -> tuple[str, str] | None:
    """Two episodes' first prompts, if they have none in common."""
    first, *others = texts = _first_texts(group) or [[]]
    if not (others := [other for other in others if set(first).isdisjoint(other)]):
        return None
    # One hash may happen to have no letter. If none has, they are the problem's numbers.
    has_hashes = any(not found.isdigit() for text in chain(*texts) for found in HASH.findall(readable(text)))

    def without_ids(prompts: list[str]) -> set[tuple[str, ...]]:
        """Each prompt's words without ids, and its images' digests, which look like ids and are not."""
        bare = {prompt: UNIQUE.sub("", readable(prompt)) for prompt in prompts}
        return {(HASH.sub("", words) if has_hashes else words, *MARK.findall(prompt)) for prompt, words in bare.items()}

    wanted = without_ids(first)
    return next(((first[0], other[0]) for other in others if wanted.isdisjoint(without_ids(other))), None)


def global_state() -> Any:
    """The states of Python's, NumPy's and torch's global generators."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


def set_global_state(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(torch.from_numpy(state[2]))


def _has_changed(state: Any) -> bool:
    return pickle.dumps(state) != pickle.dumps(global_state())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    usual = global_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        set_global_state(usual)
