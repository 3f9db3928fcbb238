"""An `etude.teams.Environment`, which passes an episode's state from call to call, as an `Env`."""

import copy
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from etude.config import Config
from etude.envs.calls import EnvCall, close_all, run_all
from etude.envs.checks import as_reward, as_success, check_roles, checked_prompt
from etude.envs.images import marked
from etude.envs.spec import EnvSpec
from etude.envs.teams import coding, mathematics, planning
from etude.envs.teams.protocol import Environment, Outcome
from etude.envs.world import TRIED_RESETS, World, call_seconds
from etude.errors import EtudeError
from etude.images import images_in
from etude.protocols import Env, Prompt, Reply, Step
from etude.rewards.types import MAX_REWARD
from etude.types import Demonstrations, Problem, copied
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


class TeamWorld(World):
    """The one `Environment` that all of a run's episodes share."""

    def __init__(self, config: Config, environment: Environment) -> None:
        self._environment, self.name = environment, type(environment).__name__
        self.threads = ThreadPoolExecutor(usable_cores())
        self._assigned = Counter[str]()
        """How often `start` has set each attribute. What it sets only once, such as a model, belongs to no episode."""
        environment.sandbox, environment.alone = config.sandbox.make(), config.team.method == "single"
        check_roles(self.name, environment.roles)
        if environment.solo is not None and environment.solo not in environment.roles:
            raise EtudeError(f"{self.name}.solo is {environment.solo!r:.80}, which is not one of its roles.")
        for method in ("start", "prompt", "step"):
            if not plugins.overrides(environment, Environment, method):
                raise EtudeError(f"The environment {self.name} needs a method '{method}'.")
        make, roles, seconds = partial(TeamEnv, self), self.playing, call_seconds(config)
        spec = EnvSpec(
            self.name, make, config.team.turns * len(roles), roles, "team", seconds=seconds, code=environment
        )
        super().__init__(config, None, spec)

    @property
    def playing(self) -> Sequence[str]:
        """The roles that play now."""
        environment = self._environment
        return [environment.solo or environment.roles[-1]] if environment.alone else environment.roles

    def spec(self) -> EnvSpec:
        return replace(self._spec, roles=self.playing, max_moves=self.config.team.turns * len(self.playing))

    @contextmanager
    def roles(self, alone: bool) -> Iterator[None]:
        usual, self._environment.alone = self._environment.alone, alone
        try:
            yield
        finally:
            self._environment.alone = usual

    def start(self, problem: Problem) -> tuple[Environment, Any]:
        """An episode's instance of the environment, and its first state."""
        shared, before = self._environment, dict(vars(self._environment))
        try:
            state = shared.start(problem)
        except ValueError as error:
            if type(shared) not in BUILT_IN.values():
                raise
            raise EtudeError(f"{problem.place} does not suit team.use={self.config.team.use}: {error}.") from error
        self._assigned.update(
            name for name, now in vars(shared).items() if name not in before or before[name] is not now
        )
        return self.own_copy(shared), state

    def own_copy(self, environment: Environment) -> Environment:
        """The environment itself, or a copy if its `start` keeps an episode's facts in `self`."""
        if not (facts := [name for name, times in self._assigned.items() if times > 1]):
            return environment
        own = copy.copy(environment)
        vars(own).update(copied({name: value for name, value in vars(environment).items() if name in facts}))
        return own

    def check(self, problems: Sequence[Problem]) -> None:
        if self._environment.runs_code:
            self._environment.sandbox.check()
        self.openings(list(problems))

    def rehearse(self, problem: Problem) -> None:
        [env] = self._reset_all([problem])
        for _ in self.playing:
            self._each("prompt", [env], TeamEnv.prompt)
            try:
                self._each("step", [env], partial(TeamEnv.step, reply=Reply(TRIAL_REPLY)))
            except EtudeError as error:
                raise EtudeError(
                    f"{error} This was a trial on the reply {TRIAL_REPLY!r}. "
                    "If no model would write that, set reward.check=false."
                ) from error
            if env.done:
                break

    def openings(self, problems: list[Problem]) -> list[Problem]:
        """The problems with their first prompts. Where the environment draws images, only a few are held in memory."""
        prompts = list(self._reset_all(problems[:TRIED_RESETS]).values())
        if not any(
            set(images_in(prompt)) - set(problem.images) for problem, prompt in zip(problems, prompts, strict=False)
        ):
            prompts += self._reset_all(problems[TRIED_RESETS:]).values()
        shown = [replace(problem, prompt=prompt) for problem, prompt in zip(problems, prompts, strict=False)]
        return shown + problems[len(shown) :]

    def demonstrations(self, problems: Sequence[Problem]) -> Demonstrations:
        """The environment's own play, as a team and alone, so that every `team.method` can start from one model."""
        shown: dict[str, tuple[Problem, str]] = {}
        for alone in (False, True):
            with self.roles(alone):
                envs = list(self._reset_all(problems))
                for _ in range(self.spec().max_moves):
                    for problem, reply in filter(None, self._each("demonstrate", envs, TeamEnv.demonstrate)):
                        shown[repr(problem.row)] = problem, reply
                    envs = [env for env in envs if not env.done]
        if not shown:
            raise EtudeError(
                f"warm_start.data has no column 'completion', and {self.name} has no `demonstrate` that could "
                "write the replies. Name the column with warm_start.completion=NAME."
            )
        return list(shown.values())

    def _reset_all(self, problems: Sequence[Problem]) -> dict["TeamEnv", Prompt]:
        """An episode for each problem, with its first prompt."""
        envs = [TeamEnv(self, problem) for problem in problems]
        return dict(zip(envs, self._each("start", envs, lambda env: env.reset(env.problem.copy())), strict=True))

    def _each(self, method: str, envs: Sequence["TeamEnv"], function: Callable[["TeamEnv"], Any]) -> list[Any]:
        calls = [EnvCall(f"{self.name}.{method}", env.problem.place, partial(function, env)) for env in envs]
        return run_all(calls, self._spec.seconds)

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        close_all([self._environment], self.name)


class TeamEnv(Env):
    """One episode: its state, and whose move it is."""

    def __init__(self, world: TeamWorld, problem: Problem) -> None:
        self._world, self.problem, self.roles = world, problem, world.playing
        self._moves, self.done = 0, False

    def reset(self, problem: Problem) -> Prompt:
        self._environment, self._state = self._call("start", self._world.start, problem)
        return self.prompt()

    def prompt(self) -> Prompt:
        prompt = self._call("prompt", self._environment.prompt, self._state, self._role)
        source, place = f"{self._world.name}.prompt", self.problem.place
        return checked_prompt(marked(prompt, self._world.loader, f"{source}, on {place}"), source, place, self._role)

    def step(self, reply: Reply) -> Any:
        return self._on_a_core(partial(self._step, str(reply)))

    def _step(self, reply: str) -> Step:
        environment = self._environment = self._world.own_copy(self._environment)
        state = self._call("copy", environment.copy, self._state)
        outcome = self._checked(self._call("step", environment.step, state, self._role, reply))
        self._state, self._moves, self.done = outcome.state, self._moves + 1, outcome.done
        reward = self._world.config.team.alpha * outcome.team + outcome.local
        details = {"team": outcome.team, "local": outcome.local}
        return Step(reward, prompt=self.prompt, done=outcome.done, success=outcome.success, details=details)

    def fork(self) -> Self:
        return copy.copy(self)  # Every step works on a copy of the state.

    def total_reward(self, steps: Sequence[Step]) -> float:
        """An episode earns its moves' mean reward, since a sum would pay for dragging on, and 1 more for success."""
        return bool(steps[-1].success) + statistics.fmean(step.reward for step in steps)

    def demonstrate(self) -> Any:
        """Make the environment's own move, and give it as a problem and a reply. A role that has none passes."""
        reply = self._environment.demonstrate(self._state, self._role)
        if reply is None:
            self._moves += 1
            return None
        if not isinstance(reply, str):
            raise EtudeError(f"{self._world.name}.demonstrate returned {reply!r:.80}. It must return text or None.")
        shown = Problem(prompt := self.prompt(), None, {"prompt": prompt, "completion": reply}, self.problem.place)
        return self._on_a_core(lambda: self._step(reply) and (shown, reply))

    @property
    def _role(self) -> str:
        return self.roles[self._moves % len(self.roles)]

    def _on_a_core(self, step: Callable[[], Any]) -> Any:
        """A step's result, or its future if it runs code. That waits its turn for a core, and the sandbox times it."""
        return self._world.threads.submit(step) if self._environment.runs_code else step()

    def _call(self, method: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return plugins.guarded(f"{self._world.name}.{method}", self.problem.place, function, *arguments)

    def _checked(self, outcome: Any) -> Outcome:
        source, place = f"{self._world.name}.step", self.problem.place
        if not isinstance(outcome, Outcome):
            kind = "None" if outcome is None else f"a value of type {type(outcome).__name__}"
            raise EtudeError(f"{source} returned {kind} on {place}. It must return an Outcome.")
        team, local = as_reward(outcome.team), as_reward(outcome.local)
        if team is None or local is None:
            raise EtudeError(
                f"{source} gave team={outcome.team!r:.40} and local={outcome.local!r:.40} on {place}. "
                f"Both must be finite numbers, within ±{MAX_REWARD:g}."
            )
        if isinstance(outcome.success, float) and outcome.success not in (0, 1):
            raise EtudeError(f"{source} gave success={outcome.success} on {place}. It must be true or false.")
        return replace(outcome, team=team, local=local, success=as_success(outcome.success))
