"""Users' reward functions, in the plain, TRL and verl signatures."""

import asyncio
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from etude.errors import EtudeError, brief
from etude.plugins import where
from etude.rewards.deadline import Deadline, Overdue
from etude.rewards.types import Attempt, Context, Reward, Score
from etude.types import Problem, Row

CALL_SECONDS = 60
BATCH_SECONDS_EACH = 2
CONCURRENT_CALLS = 64
TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
_VARIADIC = {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL}


def function_name(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def adapt(function: Callable[..., Any], timeout: float | None) -> Reward:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise EtudeError(f"The reward {function!r:.80} is not a Python function.") from None
    kinds = {parameter.kind for parameter in parameters.values()}
    if "solution_str" in parameters:
        return VerlFunction(function, timeout)
    if "solution_strs" in parameters:
        return VerlBatchFunction(function, timeout)
    only_keywords = inspect.Parameter.VAR_KEYWORD in kinds and kinds <= _VARIADIC
    if "completion" not in parameters and (only_keywords or TRL_ARGUMENTS & set(parameters)):
        return TrlFunction(function, timeout)
    return PlainFunction(function, timeout)


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole process, since a reward's client may be bound to the loop it first ran on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class UserFunction(Reward):
    def __init__(self, function: Callable[..., Any], timeout: float | None) -> None:
        self.name = function_name(function)
        self._function = function
        self._timeout = timeout
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._named = {parameter.name: parameter for parameter in parameters if parameter.kind not in _VARIADIC}

    def _require(self, offered: set[str], place: str) -> None:
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in offered:
                raise EtudeError(
                    f"The reward '{self.name}' needs '{name}', but {place} has no such column. "
                    f"It can be given: {', '.join(sorted(offered))}."
                )

    def _accepted(self, arguments: Row) -> Row:
        return arguments if self._takes_any else {name: arguments[name] for name in self._named if name in arguments}

    def _run(self, calls: list[Callable[[], Any]], places: list[str], seconds: float) -> list[Any]:
        """The calls' results. Those of an async function run side by side."""
        deadline = Deadline(seconds)
        try:
            results = deadline.map(lambda call: call(), calls)
        except (Exception, Overdue, SystemExit) as error:
            raise self._failure(error, places[min(deadline.done, len(places) - 1)], seconds) from error
        if not any(map(inspect.isawaitable, results)):
            return results

        async def settle(result: Awaitable[Any], place: str, gate: asyncio.Semaphore) -> Any:
            async with gate:
                try:
                    return await result if inspect.isawaitable(result) else result
                except (Exception, SystemExit) as error:
                    raise self._failure(error, place, seconds) from error

        gate = asyncio.Semaphore(CONCURRENT_CALLS)
        futures = [
            asyncio.run_coroutine_threadsafe(settle(result, place, gate), event_loop())
            for result, place in zip(results, places, strict=True)
        ]
        settled = []
        try:
            # Timed from this thread, which also catches a coroutine that blocks the loop.
            for future in futures:
                settled.append(future.result(seconds))
        except TimeoutError:
            raise self._failure(Overdue(), places[len(settled)], seconds) from None
        finally:
            for future in futures:
                future.cancel()
        return settled

    def _failure(self, error: BaseException, place: str, seconds: float) -> EtudeError:
        if isinstance(error, Overdue):
            return EtudeError(
                f"The reward '{self.name}' gave no answer within {seconds:g} seconds on {place}. "
                "If it needs longer, raise reward.timeout."
            )
        return EtudeError(f"The reward '{self.name}' failed on {place} with {brief(error)}{where(error)}.")

    def _score(self, result: Any, place: str) -> Score:
        details = {}
        if isinstance(result, Mapping) and "score" in result:
            details = {str(key): value for key, value in result.items() if key != "score"}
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
    """score(completion, **row)"""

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
        return list(map(self._score, self._run(calls, places, self._timeout or CALL_SECONDS), places))


class VerlFunction(PlainFunction):
    """compute_score(data_source, solution_str, ground_truth, extra_info)"""

    def _text_argument(self) -> str:
        return "solution_str"

    def _keywords(self, problem: Problem) -> Row:
        return _verl_arguments(problem)


class BatchFunction(UserFunction):
    def _scores(self, arguments: Row, attempts: Sequence[Attempt]) -> list[Score]:
        place = f"the batch that starts with {attempts[0].problem.place}"
        seconds = self._timeout or CALL_SECONDS + BATCH_SECONDS_EACH * len(attempts)
        [results] = self._run([partial(self._function, **self._accepted(arguments))], [place], seconds)
        results = results.tolist() if hasattr(results, "tolist") else results
        if (
            not isinstance(results, Iterable)
            or isinstance(results, str | Mapping)
            or (len(results := list(results)) != len(attempts))
        ):
            raise EtudeError(
                f"The reward '{self.name}' must return a list of {len(attempts)} scores, one for each completion, "
                f"but it returned {results!r:.80}."
            )
        return [self._score(result, a.problem.place) for result, a in zip(results, attempts, strict=True)]


class VerlBatchFunction(BatchFunction):
    """compute_score(data_sources, solution_strs, ground_truths, extra_infos)"""

    def check(self, problems: Sequence[Problem]) -> None:
        self._require({"solution_strs", *(f"{name}s" for name in _verl_arguments(problems[0]))}, problems[0].place)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        rows = [_verl_arguments(attempt.problem) | {"solution_str": attempt.text} for attempt in attempts]
        return self._scores({f"{name}s": [row[name] for row in rows] for name in rows[0]}, attempts)


class TrlFunction(BatchFunction):
    """score(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns)"""

    _columns: frozenset[str] = frozenset()

    def check(self, problems: Sequence[Problem]) -> None:
        # Every batch gets every column, as it would from a table.
        self._columns |= {name for problem in problems for name in _columns(problem)} - {"prompt", "completion"}
        self._require(TRL_ARGUMENTS | self._columns, problems[0].place)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        extras: dict[str, list[Any]] = {}
        rows = [_columns(attempt.problem) for attempt in attempts]
        arguments: Row = {name: [row.get(name) for row in rows] for name in sorted(self._columns)} | {
            "prompts": [attempt.problem.prompt for attempt in attempts],
            "completions": [
                a.text if isinstance(a.problem.prompt, str) else [*a.earlier, {"role": "assistant", "content": a.text}]
                for a in attempts
            ],
            "completion_ids": [list(attempt.token_ids) for attempt in attempts],
            "trainer_state": _trainer_state(context),
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(values),
            "log_metric": lambda name, value: context.metrics[str(name)].append(float(value)),
        }
        scores = self._scores(arguments, attempts)
        for column, values in extras.items():
            for score, value in zip(scores, values, strict=False):
                score.details[column] = value
        return scores


def _columns(problem: Problem) -> Row:
    """Each also in lower case, so that a function need not know how a spreadsheet's headers were typed."""
    return {str(name).strip().lower(): value for name, value in problem.row.items()} | problem.row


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
