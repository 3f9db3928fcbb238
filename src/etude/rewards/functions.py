"""Users' reward functions, in the plain, TRL and verl signatures."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from etude.errors import EtudeError
from etude.images import images_in, readable
from etude.images.lazy import map_images, sharing_decodes
from etude.images.text import parts_of
from etude.rewards.calling import CALL_SECONDS, Caller
from etude.rewards.types import Attempt, Context, Reward, Score
from etude.types import Messages, Problem, Row, copied
from etude.utils.console import NoteOnce
from etude.utils.fingerprints.code import Fingerprinter
from etude.utils.rows import lowered

BATCH_SECONDS_EACH = 2
# Sums of larger values overflow.
MAX_LOGGED = 1e200
TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
# What Python says when text is read as a list of messages.
READ_AS_MESSAGES = ("string indices must be integers", "'str' object has no attribute 'get'")
_VARIADIC = {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL}


def function_name(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def adapt(function: Callable[..., Any], timeout: float | None, retries: int = 0, as_trl: bool = False) -> Reward:
    """The function as a reward, in the convention that its parameters' names show."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise EtudeError(f"The reward {function!r:.80} is not a Python function.") from None
    kinds = {parameter.kind for parameter in parameters.values()}
    if "solution_str" in parameters:
        return VerlFunction(function, timeout, retries)
    if "solution_strs" in parameters:
        return VerlBatchFunction(function, timeout, retries)
    only_keywords = inspect.Parameter.VAR_KEYWORD in kinds and (as_trl or kinds <= _VARIADIC)
    if "completion" not in parameters and (only_keywords or TRL_ARGUMENTS & set(parameters)):
        return (NanSkipping if as_trl else TrlFunction)(function, timeout, retries)
    return PlainFunction(function, timeout, retries)


class WantsMessages(EtudeError):
    """A reward read a text completion as messages. It is a fault of the data's layout, whatever the reply was."""


class UserFunction(Reward):
    def __init__(self, function: Callable[..., Any], timeout: float | None, retries: int) -> None:
        self.name = function_name(function)
        self._function = function
        self._timeout = timeout
        self._caller = Caller(self.name, retries)
        self._note_once = NoteOnce()
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._named = {parameter.name: parameter for parameter in parameters if parameter.kind not in _VARIADIC}
        self._has_images = False
        """Whether any row of the data has an image."""
        self._as_pil = sharing_decodes()

    def check(self, problems: Sequence[Problem]) -> None:
        self._has_images = self._has_images or any(problem.images for problem in problems)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        try:
            return self._score_all(attempts, context)
        finally:
            self._as_pil = sharing_decodes()  # This frees the batch's pixels.

    def _score_all(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        raise NotImplementedError

    @cached_property
    def columns(self) -> set[str]:  # type: ignore[override]
        return {*self._named, *Fingerprinter(self._function, False, {}).spelled_names()}

    def _require(self, offered: set[str], place: str) -> None:
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in offered:
                raise EtudeError(
                    f"The reward '{self.name}' needs '{name}', but {place} has no such column. "
                    f"It can be given: {', '.join(sorted(offered))}."
                )

    def _accepted(self, arguments: Row) -> Row:
        """Copies of the arguments that the function takes, so that it cannot change the data."""
        taken = {name: value for name, value in arguments.items() if self._takes_any or name in self._named}
        taken = map_images(taken, self._as_pil) if self._has_images else taken
        return {name: copied(value) for name, value in taken.items()}

    def _prompt(self, problem: Problem) -> str | Messages:
        """Text stays text. As in TRL, where there are images, every message's content is a list of parts."""
        if isinstance(problem.prompt, str):
            return readable(problem.prompt, "") if self._has_images else problem.prompt
        return list(map(self._in_parts, problem.prompt)) if self._has_images or problem.images else problem.prompt

    def _in_parts(self, message: Row) -> Row:
        parts = parts_of(message["content"], lambda image: {"type": "image", "image": self._as_pil(image)})
        return message | {"content": parts}

    def _images(self, problem: Problem) -> Row:
        """The prompt's images, for a function that names `images`. A column of that name takes their place."""
        return {"images": problem.images} if self._has_images and "images" in self._named else {}

    def _loggable(self, name: str, value: Any) -> Any:
        """The value as a plain Python one, or None if no mean could be taken of it."""
        if hasattr(value, "tolist"):
            value = value.item() if math.prod(getattr(value, "shape", ())) == 1 else value.tolist()
        elif hasattr(value, "__float__") and not isinstance(value, int):
            value = float(value)
        if not isinstance(value, int | float) or abs(value) < MAX_LOGGED:
            return value
        told = f"The reward '{self.name}' gave {value!r:.40} as '{name}'. Such values are left out of its mean."
        self._note_once(told, topic=name)
        return None

    def _score(self, result: Any, place: str) -> Score:
        details = {}
        if isinstance(result, Mapping) and "score" in result:
            details = {str(key): self._loggable(str(key), value) for key, value in result.items() if key != "score"}
            result = result["score"]
        if result is None:
            return Score(None, details)
        try:
            value = math.nan if isinstance(result, str | bytes) else float(result)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            value = math.nan
        if not math.isfinite(value):
            shown = "NaN" if repr(result) == "nan" else f"{result!r:.80}"
            raise EtudeError(
                f"The reward '{self.name}' returned {shown} for {place}. "
                "It must return a finite number, a dict with 'score', or None to skip a completion."
            )
        return Score(value, details)


class PlainFunction(UserFunction):
    """A function of one reply: `score(completion, **row)`."""

    def _keywords(self, problem: Problem) -> Row:
        usual = {"prompt": self._prompt(problem)} | ({} if problem.answer is None else {"answer": problem.answer})
        row = usual | self._images(problem) | _columns(problem)
        if self._has_images and isinstance(row["prompt"], list):  # The column may only mark its images' places.
            row["prompt"] = usual["prompt"]
        return {name: value for name, value in row.items() if name != self._text_argument()}

    def _text_argument(self) -> str:
        return "completion" if "completion" in self._named else next(iter(self._named), "completion")

    def _call(self, attempt: Attempt) -> Any:
        keywords, name = self._accepted(self._keywords(attempt.problem)), self._text_argument()
        if name in self._named and self._named[name].kind is not inspect.Parameter.POSITIONAL_ONLY:
            return self._function(**keywords | {name: attempt.text})
        return self._function(attempt.text, **keywords)

    def check(self, problems: Sequence[Problem]) -> None:
        super().check(problems)
        for problem in problems:
            self._require({self._text_argument(), *self._keywords(problem)}, problem.place)

    def _score_all(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        places = [attempt.problem.place for attempt in attempts]
        calls: list[Callable[[], Any]] = [partial(self._call, attempt) for attempt in attempts]
        return list(map(self._score, self._caller.run(calls, places, self._timeout or CALL_SECONDS, context), places))


class VerlFunction(PlainFunction):
    """verl's function of one reply: `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

    def _text_argument(self) -> str:
        return "solution_str"

    def _keywords(self, problem: Problem) -> Row:
        return _verl_arguments(problem) | self._images(problem)


class BatchFunction(UserFunction):
    def _scores(self, call: Callable[[], Any], attempts: Sequence[Attempt], context: Context) -> list[Score]:
        place = f"the batch that starts with {attempts[0].problem.place}"
        seconds = self._timeout or CALL_SECONDS + BATCH_SECONDS_EACH * len(attempts)
        [results] = self._caller.run([call], [place], seconds, context)
        results = results.tolist() if hasattr(results, "tolist") else results
        is_sequence = isinstance(results, Iterable) and not isinstance(results, str | Mapping)
        if not is_sequence or len(results := list(results)) != len(attempts):
            raise EtudeError(
                f"The reward '{self.name}' must return a list of {len(attempts)} scores, one for each completion, "
                f"but it returned {results!r:.80}."
            )
        return [self._score(result, a.problem.place) for result, a in zip(results, attempts, strict=True)]


class VerlBatchFunction(BatchFunction):
    """verl's function of a batch: `compute_score(data_sources, solution_strs, ground_truths, extra_infos)`."""

    def check(self, problems: Sequence[Problem]) -> None:
        super().check(problems)
        offered = {"solution_strs", *(f"{name}s" for name in _verl_arguments(problems[0])), *self._images(problems[0])}
        self._require(offered, problems[0].place)

    def _score_all(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        rows = [_verl_arguments(attempt.problem) | {"solution_str": attempt.text} for attempt in attempts]
        arguments = {f"{name}s": [row[name] for row in rows] for name in rows[0]}
        arguments |= {name: [a.problem.images for a in attempts] for name in self._images(attempts[0].problem)}
        return self._scores(lambda: self._function(**self._accepted(arguments)), attempts, context)


class TrlFunction(BatchFunction):
    """TRL's function of a batch: `score(prompts, completions, completion_ids, trainer_state, ..., **columns)`."""

    _offered: frozenset[str] = frozenset()

    def check(self, problems: Sequence[Problem]) -> None:
        super().check(problems)
        # Every batch gets every column, as it would from a table.
        self._offered |= {name for problem in problems for name in _columns(problem)} - {"prompt", "completion"}
        self._offered |= self._images(problems[0]).keys()
        self._require(TRL_ARGUMENTS | self._offered, problems[0].place)

    def _score_all(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        extras: dict[str, list[Any]] = {}
        logged: list[tuple[str, float]] = []
        rows = [self._images(attempt.problem) | _columns(attempt.problem) for attempt in attempts]
        # TRL's own rewards read only messages.
        is_trls = getattr(getattr(self._function, "func", self._function), "__module__", "").startswith("trl.rewards")
        as_text = [isinstance(attempt.problem.prompt, str) and not is_trls for attempt in attempts]
        arguments: Row = {name: [row.get(name) for row in rows] for name in sorted(self._offered)} | {
            "prompts": [self._prompt(attempt.problem) for attempt in attempts],
            "completions": [
                attempt.text if plain else self._completion(attempt)
                for attempt, plain in zip(attempts, as_text, strict=True)
            ],
            "completion_ids": [attempt.token_ids for attempt in attempts],
            "trainer_state": _trainer_state(context),
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(values),
            "log_metric": lambda name, value: logged.append((str(name), float(value))),
        }

        def call() -> Any:
            extras.clear()  # Drop what a failed try logged.
            logged.clear()
            return self._function(**self._accepted(arguments))

        try:
            scores = self._scores(call, attempts, context)
        except EtudeError as error:
            if not (any(as_text) and any(words in str(error.__cause__) for words in READ_AS_MESSAGES)):
                raise
            raise WantsMessages(
                f"{error} As in TRL, a prompt that is plain text gets completions that are plain text. If the function "
                'reads completion[0]["content"], read the completion itself, or give prompts as lists of messages.'
            ) from error
        for name, value in logged:
            if self._loggable(name, value) is not None:
                context.metrics[name].append(value)
        for column, values in extras.items():
            for score, value in zip(scores, values, strict=False):
                score.details[column] = self._loggable(column, value)
        return scores

    def _completion(self, attempt: Attempt) -> Messages:
        """As in TRL, a tool's result is a list of parts only if it has an image."""
        earlier = (self._in_parts(message) if images_in([message]) else message for message in attempt.earlier)
        return [*earlier, _last_message(attempt)]


class NanSkipping(TrlFunction):
    """A TRL function whose NaN skips a completion, as it does in TRL."""

    def _score(self, result: Any, place: str) -> Score:
        if not (hasattr(result, "__float__") and math.prod(getattr(result, "shape", ())) == 1 and result != result):
            return super()._score(result, place)
        self._note_once(f"The reward '{self.name}' returned NaN for {place}. As in TRL, it skips such completions.")
        return Score(None)


def _last_message(attempt: Attempt) -> Row:
    """The reply as a message. As in TRL, its thought is set apart only if the prompt is a conversation."""
    parsed = None if isinstance(attempt.problem.prompt, str) else attempt.message
    return parsed or {"role": "assistant", "content": attempt.text}


def _columns(problem: Problem) -> Row:
    """The row's columns, each also in lower case, so that a function need not know how headers were typed."""
    return lowered(problem.row) | problem.row


def _verl_arguments(problem: Problem) -> Row:
    row = _columns(problem)
    spec = row.get("reward_model")
    return {
        "data_source": row.get("data_source"),
        "ground_truth": spec.get("ground_truth", problem.answer) if isinstance(spec, Mapping) else problem.answer,
        "extra_info": row.get("extra_info") or {},
    }


def _trainer_state(context: Context) -> Any:
    from transformers.trainer_callback import TrainerState

    return TrainerState(global_step=context.step, max_steps=context.steps, epoch=context.epoch)
