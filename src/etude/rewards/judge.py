"""A language model on a server as a reward, scoring by a rubric."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from statistics import fmean
from typing import TYPE_CHECKING

from etude.clients.retries import Refusal
from etude.config import Config
from etude.errors import EtudeError
from etude.images import Image, images_in, readable
from etude.images.blank import blank_text
from etude.images.text import Part, parts_of, url_part
from etude.rewards.rubric import JudgePrompt, Rubric
from etude.rewards.types import RETRIES, Attempt, Context, Reward, Score
from etude.types import Problem
from etude.utils.console import NoteOnce, note

if TYPE_CHECKING:
    from etude.clients.chat import Completion, Question
    from etude.rewards.judge_client import JudgeClient

MAX_UNREAD = 16
# The judge is asked about this after a failure, to tell a completion's fault from the server's or the settings'.
PROBE = Attempt(Problem("Hello.", None, {}, ""), "Hello!", [])
# Servers limit an image to a few megabytes, so one of more pixels is sent as a JPEG, with sides of at most this length.
EXACT_PIXELS, LONGEST_SIDE = 1 << 20, 2048


class JudgeReward(Reward):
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
        self._note_once = NoteOnce()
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
        answers = self._ask(list(places))
        replies = {q: reply for q, reply in zip(places, answers, strict=True) if not isinstance(reply, Refusal)}
        refusals = {q: reply for q, reply in zip(places, answers, strict=True) if isinstance(reply, Refusal)}
        # A reply that was cut off may end in a draft, or in the 1 of a 10.
        verdicts = {q: self._rubric.score(q, reply.text) for q, reply in replies.items() if not reply.is_cut_off}
        values = [verdicts.get(question) for question in questions]
        self._count(list(replies.values()), values, context)
        context.count("judge_refused", sum(question in refusals for question in questions))
        context.count(RETRIES, self._client.retried - retried)
        for question, refusal in refusals.items():
            self._note_once(
                f"The judge refused a completion of {places[question]} ({refusal}). {self._client.advice(refusal)} "
                "Such completions are skipped, and logged/judge_refused counts them.",
                topic="refused",
            )
        unread = [(reply, places[q]) for q, reply in replies.items() if verdicts.get(q) is None]
        self._unread = self._unread + len(unread) if len(unread) == len(replies) else 0
        if unread:
            self._report_unread(*unread[0])
        return list(map(Score, _without_gaps(values, attempts) if self._is_summed else values))

    def close(self) -> None:
        """Tell the run's totals. They include evaluations, which the steps' metrics leave out."""
        if totals := self._totals:
            note(
                f"The judge read {totals['input_tokens']:,} tokens and wrote {totals['output_tokens']:,}. "
                f"{totals['skipped']:,} of {totals['completions']:,} completions had no readable verdict."
            )
        totals.clear()
        if client := vars(self).pop("_client", None):
            client.close()

    def _ask(self, questions: list[JudgePrompt]) -> list["Completion | Refusal"]:
        """Where the questions have images, so has the probe. A judge that cannot see then stops the run."""
        image_part, probe = cache(_image_part), self._probe
        if not self._settings.images:
            questions = [JudgePrompt(readable(question.text), question.label) for question in questions]
        elif any(images_in(question.text) for question in questions):
            probe = JudgePrompt(blank_text(probe.text), probe.label)
        requests = [self._request(question, image_part) for question in questions]
        return self._client.complete(requests, self._request(probe, image_part))

    def _request(self, question: JudgePrompt, image_part: Callable[[Image], Part]) -> "Question":
        schema = {"name": "verdict", "strict": True, "schema": self._rubric.schema(question)}
        form = {"response_format": {"type": "json_schema", "json_schema": schema}}
        content = parts_of(question.text, image_part) if images_in(question.text) else question.text
        return content, form if self._settings.structured else {}

    def _count(self, replies: list["Completion"], values: list[float | None], context: Context) -> None:
        counts = {
            "input_tokens": sum(reply.input_tokens for reply in replies),
            "output_tokens": sum(reply.output_tokens for reply in replies),
            "skipped": values.count(None),
        }
        for name, count in counts.items():
            context.metrics[f"judge_{name}"].append(count)
        self._totals.update(counts, completions=len(values))

    def _report_unread(self, reply: "Completion", place: str) -> None:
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
        self._note_once(f"The judge's {example} Such replies are skipped, and logged/judge_skipped counts them.")


def _image_part(image: Image) -> Part:
    longest = LONGEST_SIDE if image.size[0] * image.size[1] > EXACT_PIXELS else None
    return url_part(image, longest)


def _without_gaps(values: list[float | None], attempts: Sequence[Attempt]) -> list[float | None]:
    """The scores with each None replaced by its group's mean. In a sum of rewards, a gap would count as zero."""
    read = defaultdict(list)
    for value, attempt in zip(values, attempts, strict=True):
        if value is not None:
            read[id(attempt.problem)].append(value)
    means = {group: fmean(scores) for group, scores in read.items()}
    return [means.get(id(a.problem)) if value is None else value for value, a in zip(values, attempts, strict=True)]
