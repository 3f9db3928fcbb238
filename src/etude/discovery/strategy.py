"""How the next candidate is made: afresh, by an edit of a parent, or by tuning a parent's constants.

The three ways are the arms of a bandit, drawn by Thompson sampling. An arm is paid for a candidate that leads.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from etude.discovery.archive import Archive
from etude.discovery.candidates import EDIT, FRESH, TUNE, Candidate, score

# Each arm's Beta prior, while no program has learned anything, and once one has.
PRIORS_BEFORE = {FRESH: (1.0, 1.0), EDIT: (1.0, 1.5)}
PRIORS_AFTER = {FRESH: (1.0, 3.0), EDIT: (2.5, 1.5), TUNE: (1.0, 2.5)}
# Earlier outcomes fade, since what pays changes as the best improves.
DECAY = 0.85
# A rate this far above the best so far is a lead, and not luck.
LEAD = 0.02
PLATEAU = 6
# A parent's chance, as a share of that of the one which ranks above it.
NEXT_PARENT = 0.3


@dataclass(frozen=True)
class Plan:
    """What is decided about a candidate before it is asked for. It is stored, since a reply may be an edit."""

    number: int
    seen: int
    """The last candidate whose result it may use, or -1."""
    way: str = FRESH
    parent: int | None = None


def leads(history: Sequence[Candidate], mark: float) -> list[bool]:
    """Whether each candidate clearly beat all before it, and the `mark` of having learned anything."""
    best, found = mark - LEAD, []
    for candidate in history:
        rate = 0.0 if candidate.is_barred else candidate.success or 0.0
        found.append(rate > best + LEAD)
        best = max(best, rate)
    return found


def is_on_plateau(history: Sequence[Candidate], mark: float) -> bool:
    return len(history) >= PLATEAU and not any(leads(history, mark)[-PLATEAU:])


def choose(
    archive: Archive, mark: float, can_tune: Callable[[Candidate], bool], rng: np.random.Generator
) -> tuple[str, Candidate | None]:
    """A way, and its parent. `rng` is the candidate's own generator, so that a resumed search draws the same."""
    history = archive.history
    parents = {EDIT: archive.elites()}
    parents[TUNE] = [elite for elite in parents[EDIT] if elite.has_learned(mark) and can_tune(elite)]
    has_learned = any(elite.has_learned(mark) for elite in parents[EDIT])
    counts = {way: list(prior) for way, prior in (PRIORS_AFTER if has_learned else PRIORS_BEFORE).items()}
    for age, (candidate, has_led) in enumerate(zip(reversed(history), reversed(leads(history, mark)), strict=True)):
        if candidate.way in counts:
            counts[candidate.way][not has_led] += DECAY**age
    counts[FRESH][0] += is_on_plateau(history, mark)
    draws = {way: rng.beta(led, not_led) for way, (led, not_led) in counts.items() if parents.get(way, True)}
    if (way := max(draws, key=draws.__getitem__)) == FRESH:
        return way, None
    return way, _parent(parents[way], history, rng)


def _parent(elites: list[Candidate], history: Sequence[Candidate], rng: np.random.Generator) -> Candidate:
    """A better elite is likelier, and one whose children have done no better than it becomes less so."""
    ranked = sorted(elites, key=lambda elite: (elite.is_barred, -score(elite.result or {})))
    rates = {elite.number: elite.success or 0.0 for elite in ranked}
    failed = Counter(c.parent for c in history if c.parent in rates and (c.success or 0.0) <= rates[c.parent])
    odds = np.array([NEXT_PARENT**place / (1 + failed[elite.number]) for place, elite in enumerate(ranked)])
    return ranked[rng.choice(len(ranked), p=odds / odds.sum())]
