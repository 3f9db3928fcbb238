"""A language model on a server as a reward, scoring by a rubric."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

from etude.clients.retries import Refusal
from etude.config import Config
from etude.errors import EtudeError
from etude.rewards.rubric import Question, Rubric
from etude.rewards.types import (
    JUDGE_INPUT_TOKENS,
    JUDGE_OUTPUT_TOKENS,
    JUDGE_REFUSED,
    JUDGE_SKIPPED,
    RETRIES,
    Attempt,
    Context,
    Reward,
    Score,
)
from etude.types import Problem, Row
from etude.utils.console import note

if TYPE_CHECKING:
    from etude.clients.chat import Completion
    from etude.rewards.judge_client import JudgeClient

MAX_UNREAD = 16
# Asked after a failure, to tell a completion's fault from the server's or the settings'.
PROBE = Attempt(Problem("Hello.", None, {}, ""), "Hello!", [])


class Judge(Reward):
    name = "judge"

    def __init__(self, config: Config) -> None:
        settings = self._settings = config.judge
        if not (settings.rubric and settings.rubric.strip()):
            raise EtudeError("The reward 'judge' needs judge.rubric: a text that says what makes a completion good.")
        if not settings.url:
            raise EtudeError("The reward 'judge' needs judge.url, such as http://localhost:8080/v1.")
        self._rubric = Rubric(settings.rubric, *settings.scale)
        self._probe = Rubric("The response is polite.", *settings.scale).question(PROBE)
        self._is_summed = len(config.reward.use) > 1 or config.has_environment
        self._unread = 0
        self._has_skipped = self._was_refused = False
        self._totals: Counter[str] = Counter()
        self.columns = self._rubric.columns

    @cached_property
    def _client(self) -> "JudgeClient":
        from etude.rewards.judge_client import JudgeClient

        return JudgeClient(self._settings)

    def check(self, problems: Sequence[Problem]) -> None:
        _ = self._client  # It checks the address and the key.
        for problem in problems:
            self._rubric.filled(problem)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        questions = list(map(self._rubric.question, attempts))
        # Equal completions of a problem are paid for once, and cannot get different scores.
        places = {question: attempt.problem.place for question, attempt in zip(questions, attempts, strict=True)}
        retried = self._client.retried
        answers = self._client.complete(list(map(self._request, places)), self._request(self._probe))
        replies = {q: reply for q, reply in zip(places, answers, strict=True) if not isinstance(reply, Refusal)}
        refusals = {q: reply for q, reply in zip(places, answers, strict=True) if isinstance(reply, Refusal)}
        # A reply that was cut off may end in a draft, or in the 1 of a 10.
        verdicts = {q: self._rubric.score(q, reply.text) for q, reply in replies.items() if not reply.is_cut_off}
        values = [verdicts.get(question) for question in questions]
        rare = {JUDGE_REFUSED: sum(q in refusals for q in questions), RETRIES: self._client.retried - retried}
        self._count(list(replies.values()), values, rare, context)
        for question, refusal in refusals.items():
            self._report_refusal(refusal, places[question])
        unread = [(reply, places[q]) for q, reply in replies.items() if verdicts.get(q) is None]
        self._unread = self._unread + len(unread) if len(unread) == len(replies) else 0
        if unread:
            self._report(*unread[0])
        return list(map(Score, _without_gaps(values, attempts) if self._is_summed else values))

    def close(self) -> None:
        """The totals include evaluations, which the steps' metrics leave out."""
        if totals := self._totals:
            note(
                f"The judge read {totals[JUDGE_INPUT_TOKENS]:,} tokens and wrote {totals[JUDGE_OUTPUT_TOKENS]:,}. "
                f"{totals[JUDGE_SKIPPED]:,} of {totals['completions']:,} completions had no readable verdict."
            )
        totals.clear()
        if client := vars(self).pop("_client", None):
            client.close()

    def _request(self, question: Question) -> tuple[str, Row]:
        schema = {"name": "verdict", "strict": True, "schema": self._rubric.schema(question)}
        form = {"response_format": {"type": "json_schema", "json_schema": schema}}
        return question.text, form if self._settings.structured else {}

    def _count(
        self, replies: list["Completion"], values: list[float | None], rare: dict[str, int], context: Context
    ) -> None:
        """The counts in `rare` are logged only if they are not zero."""
        counts = {
            JUDGE_INPUT_TOKENS: sum(reply.input_tokens for reply in replies),
            JUDGE_OUTPUT_TOKENS: sum(reply.output_tokens for reply in replies),
            JUDGE_SKIPPED: values.count(None),
        } | {name: count for name, count in rare.items() if count}
        for name, count in counts.items():
            context.metrics[name].append(count)
        self._totals.update(counts, completions=len(values))

    def _report_refusal(self, refusal: Refusal, place: str) -> None:
        if not self._was_refused:
            note(
                f"The judge refused a completion of {place} ({refusal}). {self._client.advice(refusal)} "
                f"Such completions are skipped, and logged/{JUDGE_REFUSED} counts them."
            )
        self._was_refused = True

    def _report(self, reply: "Completion", place: str) -> None:
        settings = self._settings
        if reply.is_cut_off:
            fault, advice = f"was cut off at {settings.max_tokens} tokens", "Raise judge.max_tokens"
        else:
            fault = f"has no single score from {settings.scale[0]} to {settings.scale[1]} in the form asked for"
            advice = "Take any other scale or format out of judge.rubric"
            advice += "" if settings.structured else ", set judge.structured=true"
        example = f"reply on {place} {fault}: {self._client.connections.excerpt(reply.text)!r}."
        if self._unread >= MAX_UNREAD:
            raise EtudeError(
                f"None of the judge's last {self._unread} replies could be read. Its {example} "
                f"{advice}, or use a stronger judge."
            )
        if not self._has_skipped:
            note(f"The judge's {example} Such replies are skipped, and logged/{JUDGE_SKIPPED} counts them.")
        self._has_skipped = True


def _without_gaps(values: list[float | None], attempts: Sequence[Attempt]) -> list[float | None]:
    """A term left out of a sum is a zero. Its group's mean takes its place, and so gives it no advantage."""
    read = defaultdict(list)
    for value, attempt in zip(values, attempts, strict=True):
        if value is not None:
            read[id(attempt.problem)].append(value)
    means = {group: fmean(scores) for group, scores in read.items()}
    return [means.get(id(a.problem)) if value is None else value for value, a in zip(values, attempts, strict=True)]
