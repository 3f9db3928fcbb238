"""A team's `Environment`: held to its protocol, and made into an `Env` for the runner."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from etude.config import Config
from etude.envs.custom import check_models, check_roles
from etude.envs.spec import EnvSpec, Traits, as_reward, as_success, checked_prompt, overdue
from etude.envs.teams import coding, mathematics, planning
from etude.envs.teams.instances import Instances, Situation
from etude.envs.teams.protocol import Environment, Outcome
from etude.errors import EtudeError, brief, suggestion
from etude.protocols import Env, Prompt, Reply, Step
from etude.rewards.calling import CALL_SECONDS
from etude.rewards.deadline import Deadline, Overdue
from etude.rewards.types import MAX_REWARD
from etude.types import Problem
from etude.utils import plugins
from etude.utils.cores import usable_cores

BUILT_IN: dict[str, type[Environment]] = {
    "plan-path": planning.PlanPath,
    "plan-path-tiny": planning.TinyPlanPath,
    "sokoban": planning.Sokoban,
    "sudoku": planning.Sudoku,
    "code": coding.Coding,
    "math": mathematics.Mathematics,
}
TRIAL_REPLY = "I do not know."

Move = tuple[Problem, Situation, str]
"""A state, with the problem that it began as and a reply to it."""


def find(entry: Any) -> Any:
    """The class or object that `team.use` names."""
    if not isinstance(entry, str):
        return entry
    if entry in BUILT_IN:
        return BUILT_IN[entry]
    if plugins.is_reference(entry):
        return plugins.load(entry, "environment", {}, "class")
    raise EtudeError(
        f"Unknown environment '{entry}'.{suggestion(entry, BUILT_IN)} Use {', '.join(map(repr, BUILT_IN))}, "
        "'file.py:Class' or 'package.module:Class'."
    )


class GuardedEnvironment:
    def __init__(self, config: Config, found: Any) -> None:
        """`found` is a subclass of Environment, or an instance of one."""
        kind = found if isinstance(found, type) else type(found)
        self._name, self._is_ours = kind.__name__, kind in BUILT_IN.values()
        self._settings = config.team
        self._seconds = config.reward.timeout or CALL_SECONDS
        self._environment: Environment = (
            plugins.construct(kind, config.team.args, "team.args") if found is kind else found
        )
        self._environment.sandbox = config.sandbox.make()
        self._environment.alone = config.team.method == "single"
        self._threads = ThreadPoolExecutor(usable_cores())
        self._instances, self._traits = Instances(self._environment), Traits()
        self._check_form(kind)

    def _check_form(self, kind: type[Environment]) -> None:
        roles, solo = self._environment.roles, self._environment.solo
        check_roles(self._name, roles)
        if solo is not None and solo not in roles:
            raise EtudeError(f"{self._name}.solo is {solo!r:.80}, which is not one of its roles.")
        for name in ("start", "prompt", "step"):
            if getattr(kind, name) is getattr(Environment, name):
                raise EtudeError(f"The environment {self._name} needs a method '{name}'.")
        check_models(self._settings.models, self.roles)

    @property
    def roles(self) -> Sequence[str]:
        """Those that play."""
        environment = self._environment
        return [environment.solo or environment.roles[-1]] if environment.alone else environment.roles

    @contextmanager
    def playing(self, alone: bool) -> Iterator[None]:
        usual, self._environment.alone = self._environment.alone, alone
        try:
            yield
        finally:
            self._environment.alone = usual

    def check(self, problems: Sequence[Problem]) -> None:
        if self._environment.runs_code:
            self._environment.sandbox.check()
        self.start(problems)

    def rehearse(self, problem: Problem) -> None:
        """One made-up turn, so that a broken environment shows before the model loads."""
        [state] = self.start([problem])
        for role in self.roles:
            self.prompts([(problem, state)], role)
            try:
                [outcome] = self.step([(problem, state, TRIAL_REPLY)], role)
            except EtudeError as error:
                raise EtudeError(
                    f"{error} This was a trial on the reply {TRIAL_REPLY!r}. "
                    "If no model would write that, set reward.check=false."
                ) from error
            if outcome.done:
                break
            state = outcome.state

    def spec(self) -> EnvSpec:
        """For the roles that play now."""
        moves, make = self._settings.turns * len(self.roles), partial(TeamEpisode, self)
        return EnvSpec(self._name, make, moves, self.roles, self._seconds, True, self._environment, traits=self._traits)

    def start_one(self, problem: Problem) -> Any:
        return self._guarded("start", problem.place, self._instances.start, problem)

    def prompt_one(self, role: str, problem: Problem, now: Situation) -> Prompt:
        prompt = self._guarded("prompt", problem.place, now.environment.prompt, now.state, role)
        return checked_prompt(prompt, f"{self._name}.prompt", problem.place, role)

    def step_one(self, role: str, problem: Problem, now: Situation, reply: str) -> Outcome:
        """The outcome's `state` is the next `Situation`."""
        environment = self._instances.fork(now.environment)
        state = self._guarded("copy", problem.place, environment.copy, now.state)
        given = self._guarded("step", problem.place, environment.step, state, role, reply)
        outcome = self._checked(given, problem.place)
        return replace(outcome, state=Situation(environment, outcome.state))

    def schedule(self, step: Callable[[], Step]) -> Step | Future[Step]:
        """Steps that run code wait their turn for a core, and the sandbox times them."""
        return self._threads.submit(step) if self._environment.runs_code else step()

    def start(self, problems: Sequence[Problem]) -> list[Any]:
        return self._each("start", [(problem.copy(),) for problem in problems], self.start_one)

    def prompts(self, states: Sequence[tuple[Problem, Any]], role: str) -> list[Prompt]:
        return self._each("prompt", states, partial(self.prompt_one, role))

    def first_prompts(self, problems: Sequence[Problem]) -> list[Prompt]:
        return self.prompts(list(zip(problems, self.start(problems), strict=True)), self.roles[0])

    def step(self, moves: Sequence[Move], role: str) -> list[Outcome]:
        if self._environment.runs_code:
            return list(self._threads.map(lambda move: self.step_one(role, *move), moves))
        return self._each("step", moves, partial(self.step_one, role))

    def reward(self, outcome: Outcome) -> float:
        return self._settings.alpha * outcome.team + outcome.local

    def demonstrations(self, problems: Sequence[Problem]) -> list[tuple[Problem, str]]:
        """The environment's own play, as a team and alone, so that every `team.method` can start from one model."""
        shown: dict[str, tuple[Problem, str]] = {}
        for alone in (False, True):
            with self.playing(alone):
                states = list(zip(problems, self.start(problems), strict=True))
                for role in list(self.roles) * self._settings.turns:
                    replies = self._demonstrate(states, role)
                    moves = [
                        (*before, reply) for before, reply in zip(states, replies, strict=True) if reply is not None
                    ]
                    prompts = self.prompts([move[:2] for move in moves], role)
                    states = [before for before, reply in zip(states, replies, strict=True) if reply is None]
                    for (problem, _, reply), prompt, outcome in zip(
                        moves, prompts, self.step(moves, role), strict=True
                    ):
                        row = {"prompt": prompt, "completion": reply}
                        shown[repr(row)] = Problem(prompt, None, row, problem.place), reply
                        states += [] if outcome.done else [(problem, outcome.state)]
        if not shown:
            raise EtudeError(
                f"warm_start.data has no column 'completion', and {self._name} has no `demonstrate` that could "
                "write the replies. Name the column with warm_start.completion=NAME."
            )
        return list(shown.values())

    def _demonstrate(self, states: Sequence[tuple[Problem, Any]], role: str) -> list[str | None]:
        replies = self._each("demonstrate", states, lambda _, now: now.environment.demonstrate(now.state, role))
        if odd := [reply for reply in replies if not isinstance(reply, str | None)]:
            raise EtudeError(f"{self._name}.demonstrate returned {odd[0]!r:.80}. It must return text or None.")
        return replies

    def _each(self, method: str, calls: Sequence[tuple[Any, ...]], function: Callable[..., Any]) -> list[Any]:
        """Each call's first argument is its problem."""
        deadline = Deadline(self._seconds)
        try:
            return deadline.map(lambda call: self._guarded(method, call[0].place, function, *call), list(calls))
        except Overdue:
            place = calls[min(deadline.done, len(calls) - 1)][0].place
            raise overdue(f"{self._name}.{method}", self._seconds, place) from None

    def _guarded(self, method: str, place: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except EtudeError:
            raise
        except (Exception, SystemExit) as error:
            if self._is_ours and method == "start" and isinstance(error, ValueError):
                raise EtudeError(f"{place} does not suit team.use={self._settings.use}: {error}.") from error
            raise EtudeError(
                f"{self._name}.{method} failed on {place} with {brief(error)}{plugins.where(error)}."
            ) from error

    def _checked(self, outcome: Any, place: str) -> Outcome:
        if not isinstance(outcome, Outcome):
            kind = "None" if outcome is None else f"a value of type {type(outcome).__name__}"
            raise EtudeError(f"{self._name}.step returned {kind} on {place}. It must return an Outcome.")
        team, local = as_reward(outcome.team), as_reward(outcome.local)
        if team is None or local is None:
            raise EtudeError(
                f"{self._name}.step gave team={outcome.team!r:.40} and local={outcome.local!r:.40} on {place}. "
                f"Both must be finite numbers, within ±{MAX_REWARD:g}."
            )
        if isinstance(outcome.success, float) and outcome.success not in (0, 1):
            raise EtudeError(f"{self._name}.step gave success={outcome.success} on {place}. It must be true or false.")
        return replace(outcome, team=team, local=local, success=as_success(outcome.success))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._guarded("close", "closing", self._environment.close)


class TeamEpisode(Env):
    """An episode of an `Environment`, as the runner plays it."""

    def __init__(self, environment: GuardedEnvironment) -> None:
        self._environment, self.roles, self._moves = environment, environment.roles, 0

    def reset(self, problem: Problem) -> Prompt:
        self._problem, self._state = problem, self._environment.start_one(problem)
        return self._prompt()

    def step(self, reply: Reply) -> Step | Future[Step]:
        return self._environment.schedule(partial(self._step, str(reply)))

    def _step(self, reply: str) -> Step:
        outcome = self._environment.step_one(self._role, self._problem, self._state, reply)
        self._state, self._moves = outcome.state, self._moves + 1
        details = {"team": outcome.team, "local": outcome.local}
        return Step(self._environment.reward(outcome), None, self._prompt, outcome.done, outcome.success, details)

    def fork(self) -> Self:
        return copy.copy(self)  # Every step works on a copy of the state.

    def total_reward(self, steps: Sequence[Step]) -> float:
        """Its moves' mean reward, since a sum would pay for dragging on, and 1 more for success."""
        return bool(steps[-1].success) + statistics.fmean(step.reward for step in steps)

    @property
    def _role(self) -> str:
        return self.roles[self._moves % len(self.roles)]

    def _prompt(self) -> Prompt:
        return self._environment.prompt_one(self._role, self._problem, self._state)
