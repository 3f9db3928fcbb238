"""Noticing a model that gives one reply to nearly every problem."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from etude.images import readable
from etude.runs.events import IMITATED
from etude.types import Group, Rollout, Row, State

# Fewer problems than this may get one reply by chance.
LEAST_PROBLEMS = 8
NEARLY_ALL = 0.9
# Without held-out data, so many of the latest training problems are looked at.
WINDOW = 32
EXCERPT_CHARS = 120
CHECK_REWARD = "Check that no reward pays for that reply everywhere."
IMITATE_MORE = "Imitation often learns the commonest reply first, so more steps may mend this."


class Usual(NamedTuple):
    """What most of a problem's replies were. Texts that are only compared are kept as digests."""

    prompt: str
    """The prompt with its images' marks, so that two pictures make two prompts."""
    reply: str | None
    """The reply that made up over half of them, if one did."""
    excerpt: str
    answer: str | None
    """The row's answer or, if it has none, the reply where one of its columns holds just that."""
    is_wrong: bool


def usual_reply(group: Group) -> Usual | None:
    problem, finished = group.problem, [r for r in group.rollouts if r.weight and r.tokens]
    if not finished:
        return None
    replies, shares = list(map(_reply, finished)), defaultdict[str, float](float)
    for reply, rollout in zip(replies, finished, strict=True):
        shares[reply] += rollout.weight
    reply = max(shares, key=shares.__getitem__)
    rollout, answer = finished[replies.index(reply)], problem.answer
    if answer is None and reply in map(str, problem.row.values()):
        answer = reply
    return Usual(
        _digest(repr(group.labels.get("prompt") or rollout.opening or problem.prompt)),
        _digest(reply) if 2 * shares[reply] > sum(shares.values()) else None,
        readable(_text(rollout))[:EXCERPT_CHARS],
        None if answer is None else _digest(answer),
        rollout.correct is False,
    )


def one_reply(usuals: Sequence[Usual]) -> Row:
    """If one reply goes to nearly every problem, and their answers do not call for it: its share and its text."""
    problems = list({usual.prompt: usual for usual in usuals}.values())
    counts = Counter(usual.reply for usual in problems if usual.reply)
    if len(problems) < LEAST_PROBLEMS or max(counts.values(), default=0) < NEARLY_ALL * len(problems):
        return {}
    [(reply, count)] = counts.most_common(1)
    given = [usual for usual in problems if usual.reply == reply]
    [(answer, _)] = Counter(usual.answer for usual in given).most_common(1)
    others = [usual.reply == reply for usual in problems if usual.answer != answer]
    is_called_for = answer is not None and 2 * sum(usual.is_wrong for usual in given) < count
    if is_called_for and 2 * sum(others) <= len(others):
        return {}
    return {"one_reply": count / len(problems), "one_reply_text": given[0].excerpt}


class OneReplyWatch:
    """Looks at the latest training problems, for a run with too few held-out ones."""

    def __init__(self) -> None:
        self._latest: list[Usual] = []

    def observe(self, groups: Sequence[Group]) -> Row:
        self._latest = [*self._latest, *filter(None, map(usual_reply, groups))][-max(WINDOW, len(groups)) :]
        return one_reply(self._latest)

    def state(self) -> State:
        return {"usual_replies": self._latest}

    def restore(self, state: State) -> None:
        self._latest = [Usual(*usual) for usual in state["usual_replies"]]


def one_reply_text(figures: Row, prefix: str = "", which: str = "held-out") -> str | None:
    if not (share := figures.get(f"{prefix}one_reply")):
        return None
    remedy = IMITATE_MORE if IMITATED in figures else CHECK_REWARD
    return (
        f"The model gives the same reply to {share:.0%} of {which} problems: {figures[f'{prefix}one_reply_text']!r}. "
        f"It is not using the prompt, whatever the figures say. {remedy}"
    )


def one_reply_finding(rows: Sequence[Row]) -> str | None:
    """What a run's latest evaluation shows, or else its latest training steps."""
    evaluated = next((row for row in reversed(rows) if "eval_accuracy" in row), {})
    return one_reply_text(evaluated, "eval_") or one_reply_text(rows[-1] if rows else {}, which="the latest training")


def _reply(rollout: Rollout) -> str:
    """The text that replies are compared by. For several turns it is all the tokens, since many end alike."""
    return repr(rollout.tokens) if rollout.inserted or rollout.moves or rollout.messages else _text(rollout)


def _text(rollout: Rollout) -> str:
    return " ".join(rollout.text.rpartition("</think>")[2].split())


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))
