"""Decides whether a run's rows hold replies that the model should imitate, and turns them into samples.

The rewards say which replies are right. How the model replies to a few training rows says whether it should learn them.
"""

import random
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from etude.config import Config
from etude.data.demonstrations import ANSWER, assistant_turns, reply_columns, reply_in
from etude.errors import EtudeError, suggestion
from etude.images import images_in, readable
from etude.models import thoughts
from etude.models.prompts import Prompter
from etude.rewards.right_replies import ReplyGrader, RightReplies, reaches, replies_in, right_replies
from etude.types import Group, Problem, Rollout, Row, Sample

TRIAL_ROWS = 16
# A reply that is so many times as long as the row's, and has this many tokens, may hold working.
LONGER, WORKING_TOKENS = 4, 24
# A model that writes working, and is right this often, learns better from its own than from another's.
OFTEN_RIGHT = 0.25
# An answer that takes working out: a number, a formula or a choice's letter.
WORKED_OUT = re.compile(r"\d|\\|^\W*[A-Za-z]\W*$")
NUMBER, CALCULATION = re.compile(r"^\W*\d[\d.,]*\W*$"), re.compile(r"[\d)] *[-+*/×=] *[\d(]")


def trial_rows(bank: Sequence[Problem]) -> list[Problem]:
    return random.Random(0).sample(bank, min(TRIAL_ROWS, len(bank)))


def find_right_replies(config: Config, grade: ReplyGrader, bank: Sequence[Problem]) -> list[RightReplies]:
    """The columns that hold right replies, the likeliest first. It needs no model, so its errors come early."""
    rows, named = trial_rows(bank), config.imitation.column
    columns = [named] if named else reply_columns(rows, config.data, known_only=grade.asks_a_server)
    found = [right for column in columns if (right := right_replies(grade, rows, column))]
    if named and not found:
        raise EtudeError(
            f"imitation.column is '{named}', but most rows have no reply there that earns the top reward. "
            f"{rows[0].place} has {reply_in(rows[0], named)!r:.80}. To imitate replies unchecked, use warm_start.data."
            + suggestion(named, map(str, set(rows[0].row) - {named}))
        )
    limit = config.rollout.max_tokens
    fitting = [right for right in found if _length(grade, right) <= limit]
    if found and not fitting and config.reward.check:
        raise EtudeError(
            f"Most right replies in {column_text(found[0].column)} have {_length(grade, found[0]):.0f} tokens or more, "
            f"and rollout.max_tokens cuts a reply at {limit}. Raise it, or set reward.check=false to go on."
        )
    return fitting


def _length(grade: ReplyGrader, right: RightReplies) -> float:
    """The median tokens of the right replies, without the token that ends them."""
    return statistics.median(len(grade.encode(*reply)) - 1 for reply in right.replies)


def column_text(column: str) -> str:
    return "the rows' answers" if column == ANSWER else f"the column '{column}'"


def trial_tokens(grade: ReplyGrader, found: Sequence[RightReplies]) -> int:
    """How many of the model's tokens are enough to show how it replies."""
    return LONGER * max(len(grade.encode(*reply)) for right in found for reply in right.replies) + WORKING_TOKENS


def why_not_imitated(grade: ReplyGrader, right: RightReplies, trial: Sequence[Group]) -> str | None:
    """Why the model, whose replies to some rows are in `trial`, should not imitate these. None if it should."""
    own = {group.problem: group.rollouts[0] for group in trial}
    if any(rollout.reward is not None and not reaches(right.top, rollout.reward) for rollout in own.values()):
        return "some of the model's own replies earn more"
    thinks = sum(rollout.in_thought or _has_thought(rollout.text) for rollout in own.values())
    if 2 * thinks >= len(own) and not any(_has_thought(text) for _, text in right.replies):
        return "the model thinks before it answers, and they hold no thought"
    length, demonstrated = statistics.median(len(r.tokens) for r in own.values()), _length(grade, right)
    solved = statistics.fmean(reaches(rollout.reward, right.top) for rollout in own.values())
    if min(length, demonstrated) >= WORKING_TOKENS and solved >= OFTEN_RIGHT:
        return f"the model's own long replies are often right ({solved:.0%}), so it learns better from those"
    is_cut = 2 * sum(rollout.finish == "length" for rollout in own.values()) >= len(own)
    is_longer = length >= LONGER * demonstrated and (is_cut or length >= WORKING_TOKENS)
    texts, answers = [rollout.text for rollout in own.values()], [text for _, text in right.replies]
    calculates = _mostly(CALCULATION, texts) and _mostly(NUMBER, answers)
    if not (is_longer or calculates):
        return None
    is_bare = _is_computed(right) or _allows_working(grade, right, own, bool(solved))
    return "the model works its answers out, and they hold no working" if is_bare else None


def _is_computed(right: RightReplies) -> bool:
    """Whether the replies are many different numbers that their prompts do not show."""
    computed = {text for problem, text in right.replies if NUMBER.search(text) and text not in readable(problem.text)}
    return 2 * len(computed) > len(right.replies)


def _allows_working(grade: ReplyGrader, right: RightReplies, own: Mapping[Problem, Rollout], solves: bool) -> bool:
    """Whether these answers may need working, and the rewards take them after the model's words or in a calculation."""
    if solves or not _mostly(WORKED_OUT, [text for _, text in right.replies]):
        return solves
    worked = [
        [(problem, f"{own[problem].text}\n\n{text}") for problem, text in right.replies],
        [(problem, f"0 + {text}") for problem, text in right.replies],
    ]
    grades = (grade.try_on(replies) or [] for replies in worked)
    return any(2 * sum(reaches(g.reward, right.top) for g in each) >= len(right.replies) for each in grades)


def _mostly(pattern: re.Pattern[str], texts: Sequence[str]) -> bool:
    return 2 * sum(bool(pattern.search(text)) for text in texts) >= len(texts)


def _has_thought(text: str) -> bool:
    return thoughts.OPEN in text or thoughts.CLOSE in text


def wrong_answers_note(grade: ReplyGrader, bank: Sequence[Problem]) -> str | None:
    """A warning if the rewards pay nothing for most rows' own answers."""
    replies = replies_in(trial_rows(bank), ANSWER)
    grades = (grade.try_on(replies) if replies else None) or []
    unpaid = [reply for reply, own in zip(replies, grades, strict=False) if (own.reward or 0) <= 0]
    if 2 * len(unpaid) <= len(replies):
        return None
    return (
        f"The rewards pay nothing for the rows' own answers, such as {unpaid[0][1]!r:.60} for {unpaid[0][0].place}. "
        "Unless a right reply looks different from its answer, check the rewards: `etude inspect` scores "
        "the rows that have a `completion`."
    )


def demonstration(problem: Problem, reply: str | Row, prompter: Prompter, context: int | None) -> Sample:
    """A sample that trains on the reply, which is a text or a message, and on the token that ends it."""
    message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    if images_in([message]):
        raise EtudeError(f"{problem.place} has an image in a reply, and the model writes only text.")
    if context and prompter.far_over(prompter.render(problem) + message["content"], context):
        raise EtudeError(f"{problem.place} has more than the {context} tokens that the model reads.")
    prompt, tokens = prompter.encode_turn(problem, message)
    if context and len(prompt) + len(tokens) > context:
        raise EtudeError(f"{problem.place} has {len(prompt) + len(tokens)} tokens, but the model reads {context}.")
    return Sample(prompt + tokens, [False] * len(prompt) + [True] * len(tokens), advantage=1.0)


def conversation_samples(problem: Problem, column: str | None, prompter: Prompter, context: int | None) -> list[Sample]:
    """Samples that train on each of the assistant's turns, as the model would see the conversation at that turn.

    Turns share a sample unless the chat template rewrites earlier ones, as it may to drop their thoughts.
    """
    samples: list[Sample] = []
    for before, message in assistant_turns(problem, column):
        turn = demonstration(before, message, prompter, context)
        if samples and turn.tokens[: len(samples[-1].tokens)] == samples[-1].tokens:
            earlier = samples.pop().mask
            turn = replace(turn, mask=earlier + turn.mask[len(earlier) :])
        samples.append(turn)
    return samples


def check_conversation(problem: Problem, column: str | None, prompter: Prompter, context: int | None) -> None:
    """Refuse a row that has no reply, or that is too long for the model."""
    if not (turns := list(assistant_turns(problem, column))):
        raise EtudeError(
            f"{problem.place} has no reply to imitate, and the run has no reward. The columns are "
            f"{', '.join(map(repr, problem.row)):.400}. Fill it in, name the replies' column with "
            "imitation.column, or set reward.use."
        )
    before, message = turns[-1]
    # No token is shorter than a byte, so most rows need no tokenising.
    if context and prompter.overlong(before, context - 2 * len(repr(message).encode(errors="replace"))):
        conversation_samples(problem, column, prompter, context)
