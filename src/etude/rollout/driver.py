"""Drives many episodes at once: their sampling in batches, and each one on as soon as its environment answers.

An episode is a generator that yields what it needs next. The driver is one too: it yields when all it can do is
wait, so that its caller may train in the meantime.

Episodes that answer at once are always batched alike, so their runs repeat exactly. With episodes that run side by
side, timing can change the batches, and so the rounding.
"""

import copy
import math
import time
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from etude.envs.calls import EnvCall, Pending, start_all
from etude.envs.tool_format import CallFormat
from etude.errors import EtudeError
from etude.rollout.failures import EpisodeFailure
from etude.types import Engine, Rollout, Row, Sampling
from etude.utils.threads import in_thread

if TYPE_CHECKING:
    from etude.models.prompts import Prompter

Result = TypeVar("Result")

# Before sampling for some episodes, the driver waits for the others for up to this share of the last sampling's time.
PATIENCE = 0.5
# The driver waits on, a slice of seconds at a time, while environments keep answering and use this share of a core.
SLICE_SECONDS, BUSY = 0.01, 0.25
# After so many seconds in which no play has ended, the rest are taken to be waiting for those that have.
STALL_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class Player:
    """A policy, as the runner sees it."""

    policy: str
    prompter: "Prompter"
    engine: Engine
    context_length: int | None = None
    tools: CallFormat | None = None
    is_remote: bool = False
    """Whether its engine samples on other hardware, so that this process is free in the meantime."""
    keeps_history: bool = False
    """Whether its engine can take up a conversation where the last turn ended."""

    def offering(self, tools: list[Row], chat_args: Row) -> "Player":
        """The same policy, with these tools and arguments for the chat template in its prompts."""
        (prompter := copy.copy(self.prompter)).offer(chat_args)
        return replace(self, prompter=prompter, tools=CallFormat(prompter, tools) if tools else None)


@dataclass(frozen=True)
class Generate:
    """A request to finish these rollouts, and to give each its text."""

    player: Player
    rollouts: Sequence[Rollout]


Play = Generator[Generate | list[EnvCall], Any, Result]
"""Part of an episode. For a list of calls, it is sent their results, or thrown an `EpisodeFailure`."""


def together(plays: Sequence[Play[Any]]) -> Play[None]:
    """Several plays as one, with their requests merged."""
    requests = {play: request for play in plays if (request := _resume(play, None)) is not None}
    while requests:
        answers: dict[Play[Any], Any]
        if asking := {play: calls for play, calls in requests.items() if isinstance(calls, list)}:
            results = iter((yield [call for calls in asking.values() for call in calls]))
            answers = {play: [next(results) for _ in calls] for play, calls in asking.items()}
        else:
            wanted = {play: request for play, request in requests.items() if isinstance(request, Generate)}
            player = next(iter(wanted.values())).player
            answers = {play: None for play, request in wanted.items() if request.player.engine is player.engine}
            yield Generate(player, [rollout for play in answers for rollout in wanted[play].rollouts])
        for play, answer in answers.items():
            if (request := _resume(play, answer)) is None:
                del requests[play]
            else:
                requests[play] = request


def _resume(play: Play[Any], answer: Any) -> Generate | list[EnvCall] | None:
    """Send a play its answer, and return its next request, or None if it has ended."""
    failure = next((result for result in answer or () if isinstance(result, EpisodeFailure)), None)
    try:
        return play.throw(failure) if failure else play.send(answer)
    except StopIteration:
        return None


@dataclass(frozen=True)
class Waiting:
    """What a driver waits for: it can go on once any of the futures is done, or at the deadline."""

    answers: Sequence[Future[Any]] = ()
    samples: Sequence[Future[Any]] = ()
    deadline: float = math.inf


Work = Generator[Waiting, None, Result]
"""A computation that yields whenever it can only wait."""


def wait_for_any(waits: Sequence[Waiting]) -> None:
    futures = [future for waiting in waits for future in (*waiting.answers, *waiting.samples)]
    seconds = min(waiting.deadline for waiting in waits) - time.monotonic()
    wait(futures, None if math.isinf(seconds) else max(0, seconds), FIRST_COMPLETED)


def finish(work: Work[Result]) -> Result:
    """Do the work to its end, waiting whenever it must."""
    try:
        while True:
            wait_for_any([next(work)])
    except StopIteration as end:
        result: Result = end.value
        return result
    finally:
        work.close()


class Driver:
    """Answers plays' requests until all have ended."""

    def __init__(self, plays: Iterable[Play[Any]], sampling: Sampling, seconds: float | None) -> None:
        """`seconds` is the limit on each call to an environment."""
        self._plays, self._sampling, self._seconds = list(plays), sampling, seconds
        # An episode that has not ended is in one of these four, by its index.
        self._ready: dict[int, Any] = dict.fromkeys(range(len(self._plays)))
        self._to_sample: dict[int, Generate] = {}
        self._being_sampled: dict[Future[Any], dict[int, Generate]] = {}
        self._asking: dict[int, list[Any]] = {}
        self._patience = 0.0
        self._stalls_at = math.inf

    def run(self) -> Work[None]:
        try:
            while self._ready or self._to_sample or self._being_sampled or self._asking:
                if self._ready:
                    self._advance()
                elif self._to_sample:
                    self._sample()
                else:
                    pending = self._pending()
                    deadline = min(map(self._deadline, pending), default=math.inf)
                    yield Waiting([call.future for call in pending], list(self._being_sampled), deadline)
                    self._gather(0.0)
                    self._take_answers()
        finally:
            for call in self._pending():
                call.future.cancel()

    def _advance(self) -> None:
        ready, self._ready = self._ready, {}
        asked: dict[int, list[EnvCall]] = {}
        for index in sorted(ready):
            request = _resume(self._plays[index], ready[index])
            if isinstance(request, Generate):
                self._to_sample[index] = request
            elif request is not None:
                asked[index] = request
            else:
                self._stalls_at = time.monotonic() + STALL_SECONDS
        results = iter(start_all([call for calls in asked.values() for call in calls], self._seconds))
        self._asking |= {index: [next(results) for _ in calls] for index, calls in asked.items()}
        self._take_answers()

    def _pending(self) -> list[Pending]:
        return [result for results in self._asking.values() for result in results if isinstance(result, Pending)]

    def _take_answers(self) -> None:
        for index, results in list(self._asking.items()):
            results[:] = map(self._answer, results)
            if not any(isinstance(result, Pending) for result in results):
                self._ready[index] = self._asking.pop(index)
        for future in [future for future in self._being_sampled if future.done()]:
            future.result()
            self._deliver(self._being_sampled.pop(future))

    def _answer(self, result: Any) -> Any:
        """A call's result or its `EpisodeFailure`, or the same `Pending` while it is still worth waiting for."""
        if isinstance(result, Pending):
            if result.future.done():
                result = error if isinstance(error := result.future.exception(), EtudeError) else result.future.result()
            elif time.monotonic() >= result.deadline:
                result.future.cancel()
                return EpisodeFailure(str(result.call.overdue(self._seconds)), "hung")
            elif time.monotonic() >= self._deadline(result):
                return None
        return EpisodeFailure.of(result) if isinstance(result, EtudeError) else result

    def _deadline(self, pending: Pending) -> float:
        return min(pending.deadline, self._stalls_at) if pending.call.may_lag else pending.deadline

    def _gather(self, seconds: float) -> None:
        """Wait for more answers. While this process is busy making them, going on would only split the batch."""
        late = {call.future for call in self._pending() if not call.future.done()}
        while late:
            count, started, used = len(late), time.monotonic(), time.process_time()
            late = wait(late, max(seconds, SLICE_SECONDS)).not_done
            if len(late) == count or time.process_time() - used < BUSY * (time.monotonic() - started):
                break

    def _sample(self) -> None:
        if self._patience and self._pending():
            self._gather(self._patience)
            self._patience = 0.0
            return self._take_answers()
        player = self._to_sample[min(self._to_sample)].player
        engine = player.engine
        indices = sorted(index for index, request in self._to_sample.items() if request.player.engine is engine)
        requests = {index: self._to_sample.pop(index) for index in indices}
        rollouts = [rollout for request in requests.values() for rollout in request.rollouts]
        if player.is_remote:
            self._being_sampled[in_thread(engine.generate, rollouts, self._sampling)] = requests
            return None
        started = time.monotonic()
        engine.generate(rollouts, self._sampling)
        self._patience = PATIENCE * (time.monotonic() - started)
        return self._deliver(requests)

    def _deliver(self, requests: dict[int, Generate]) -> None:
        rollouts = [rollout for request in requests.values() for rollout in request.rollouts]
        prompter = next(iter(requests.values())).player.prompter
        for rollout, text in zip(rollouts, prompter.transcribe([rollout.reply for rollout in rollouts]), strict=True):
            rollout.text, rollout.in_thought = text, prompter.leaves_thought_open(rollout.prompt, text)
        for index, request in requests.items():
            refusals = (rollout.refusal for rollout in request.rollouts if rollout.refusal)
            self._ready[index] = [EpisodeFailure(refusal, "refused") for refusal in refusals] or None
