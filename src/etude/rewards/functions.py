"""Users' reward functions, in the plain, TRL and verl signatures."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from etude.errors import EtudeError
from etude.rewards.calling import CALL_SECONDS, Caller
from etude.rewards.types import Attempt, Context, Reward, Score
from etude.types import Problem, Row, copied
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
        return {name: copied(value) for name, value in arguments.items() if self._takes_any or name in self._named}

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
        usual = {"prompt": problem.prompt} | ({} if problem.answer is None else {"answer": problem.answer})
        row = usual | _columns(problem)
        return {name: value for name, value in row.items() if name != self._text_argument()}

    def _text_argument(self) -> str:
        return "completion" if "completion" in self._named else next(iter(self._named), "completion")

    def _call(self, attempt: Attempt) -> Any:
        keywords, name = self._accepted(self._keywords(attempt.problem)), self._text_argument()
        if name in self._named and self._named[name].kind is not inspect.Parameter.POSITIONAL_ONLY:
            return self._function(**keywords | {name: attempt.text})
        return self._function(attempt.text, **keywords)

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            self._require({self._text_argument(), *self._keywords(problem)}, problem.place)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        places = [attempt.problem.place for attempt in attempts]
        calls: list[Callable[[], Any]] = [partial(self._call, attempt) for attempt in attempts]
        return list(map(self._score, self._caller.run(calls, places, self._timeout or CALL_SECONDS, context), places))


class VerlFunction(PlainFunction):
    """verl's function of one reply: `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

    def _text_argument(self) -> str:
        return "solution_str"

    def _keywords(self, problem: Problem) -> Row:
        return _verl_arguments(problem)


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
        self._require({"solution_strs", *(f"{name}s" for name in _verl_arguments(problems[0]))}, problems[0].place)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        rows = [_verl_arguments(attempt.problem) | {"solution_str": attempt.text} for attempt in attempts]
        arguments = {f"{name}s": [row[name] for row in rows] for name in rows[0]}
        return self._scores(lambda: self._function(**self._accepted(arguments)), attempts, context)


class TrlFunction(BatchFunction):
    """TRL's function of a batch: `score(prompts, completions, completion_ids, trainer_state, ..., **columns)`."""

    _offered: frozenset[str] = frozenset()

    def check(self, problems: Sequence[Problem]) -> None:
        # Every batch gets every column, as it would from a table.
        self._offered |= {name for problem in problems for name in _columns(problem)} - {"prompt", "completion"}
        self._require(TRL_ARGUMENTS | self._offered, problems[0].place)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        extras: dict[str, list[Any]] = {}
        logged: list[tuple[str, float]] = []
        rows = [_columns(attempt.problem) for attempt in attempts]
        # TRL's own rewards read only messages.
        is_trls = getattr(getattr(self._function, "func", self._function), "__module__", "").startswith("trl.rewards")
        as_text = [isinstance(attempt.problem.prompt, str) and not is_trls for attempt in attempts]
        arguments: Row = {name: [row.get(name) for row in rows] for name in sorted(self._offered)} | {
            "prompts": [attempt.problem.prompt for attempt in attempts],
            "completions": [
                attempt.text if plain else [*attempt.earlier, _last_message(attempt)]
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
