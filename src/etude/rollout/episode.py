"""One episode in an `Env`: the replies that it asks for, the steps that answer them, and what it earns."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from etude.envs.calls import EnvCall, close_all
from etude.envs.checks import as_reward, checked_prompt, checked_step
from etude.envs.images import marked
from etude.envs.spec import EnvSpec, HoldsSession, Invalid
from etude.errors import EtudeError
from etude.protocols import Env, Prompt, Reply, Step
from etude.rollout.conversation import Conversation
from etude.rollout.driver import Generate, Play, Player
from etude.rollout.failures import EpisodeFailure
from etude.types import ACTOR, Group, Problem, Rollout, Row
from etude.utils import plugins
from etude.utils.console import note
from etude.utils.seeds import derive_seed

Limit = Literal["context", "calls"]


@dataclass(frozen=True)
class Rules:
    """What all the episodes of a runner have in common."""

    spec: EnvSpec
    players: Mapping[str, Player]
    """Each role's policy."""
    branching: str | None = None
    """For AT-GRPO: "greedy" goes on from each move's best candidate, and "random" from its first."""
    token_budget: int | None = None
    """A limit on a conversation's replies and observations together, beside the one on each reply."""
    discount: float | None = None
    """With branching, a candidate is also paid the later rewards of an episode played on from it, so discounted."""
    told: set[str] = field(default_factory=set)

    def tell_once(self, topic: str, text: str) -> None:
        if topic not in self.told:
            self.told.add(topic)
            note(text)


class Episode:
    """One attempt at a problem. The runner calls `reset`, `open`, `play` and `sum_up`, in that order.

    A move is a prompt and the conversation that follows it. `TeamEpisode` and `AgentEpisode` make theirs otherwise.
    """

    has_observations = True
    """Whether a conversation may go on after its first reply."""

    def __init__(self, rules: Rules, problem: Problem, problem_index: int, seed: int, cache: dict[Any, Any]) -> None:
        """A batch's episodes share `cache`, so that each prompt is tokenised once."""
        self.rules, self.spec, self.seed, self._cache = rules, rules.spec, seed, cache
        self.problem, self.problem_index = problem, problem_index
        self.env: Any = None
        self.unclosed: list[Any] = []
        """The instances that it has made or forked, until they are closed."""
        self.moves: list[Group] = []
        """A group for each move, which holds one rollout unless the runner branches."""
        self.steps: list[Step] = []
        self.openings: list[Prompt] = []
        """The first prompt, if the environment wrote it. An agent has one for each conversation."""
        self.done = False
        self.failure: EpisodeFailure | None = None
        self.ran_out_of: Limit | None = None
        """The limit that ended it early. It is scored as it stands, so that rambling on can be discouraged."""
        self.reports_success = False
        """Whether the environment said of any reply that it was a success, or that it was not."""
        self._prompt: Prompt | None = None

    def contained(self, play: Play[None]) -> Play[None]:
        """Run part of the episode. Where failures are allowed, one ends only this episode."""
        try:
            yield from play
        except EpisodeFailure as failure:
            if self.spec.max_failures is None and failure.kind != "refused":
                raise
            self.failure, self.done = failure, True
            if failure.kind == "refused":  # The engine does not know the problem.
                self.failure = EpisodeFailure(f"On {self.problem.place}, {failure}", "refused")
        finally:
            if self.done and isinstance(self.env, HoldsSession):
                self._call("close", self.env.close).start()

    def reset(self) -> Play[None]:
        self.env = self.spec.make(self.problem)
        self.unclosed.append(self.env)
        if plugins.overrides(self.env, Env, "reset"):
            [prompt] = yield [self._showing("reset", partial(self.env.reset, self.problem.copy()))]
            self._prompt = prompt if prompt is None else self._checked(prompt, "reset")
            self.openings = [self._prompt or self.problem.prompt]

    def await_opening(self) -> Play[None]:
        """Wait for the first prompt, if `reset` stopped waiting for it."""
        yield from ()

    def open(self, size: int = 1) -> Group:
        """Begin the next move, with so many candidates, which have a prompt and a seed but no tokens yet."""
        player, tokens, made = self.rules.players[self.role], self._prompt_tokens(), len(self.steps)
        seeds = [derive_seed(self.seed, made, index) for index in range(size)] if made or size > 1 else [self.seed]
        may_go_on = player.keeps_history and self.has_observations and made + 1 < self.spec.max_moves
        finish: Any = "stop" if self.failure else None
        rollouts = [Rollout(tokens, s, finish=finish, opening=self._prompt, keeps_history=may_go_on) for s in seeds]
        return self._add_move(rollouts, player)

    def _add_move(self, rollouts: list[Rollout], player: Player) -> Group:
        for rollout in rollouts:
            rollout.problem_index = self.problem_index
        self.moves.append(Group(self.problem, rollouts, player.policy, problem_index=self.problem_index))
        return self.moves[-1]

    def play(self) -> Play[None]:
        """Make the open move and then the rest, each with as many candidates."""
        while not self.done:
            yield from self.move()
            if not self.done:
                self.open(len(self.moves[-1].rollouts))

    def move(self) -> Play[None]:
        """Reply to the open prompt and to each observation, until the episode ends or a new prompt is due."""
        with closing(Conversation(self._player, self.moves[-1].rollouts[0])) as talk:
            while True:
                yield from self._generate([talk.latest])
                [step] = yield from self._try([self.env], [talk.read()])
                self._take(step)
                if self.done or step.prompt is not None or not self._observe(talk, step):
                    break
        yield from self._end_move(talk.latest)

    @property
    def role(self) -> str:
        """The role whose move it is."""
        return self.spec.roles[len(self.steps) % len(self.spec.roles)]

    @property
    def _player(self) -> Player:
        """The role's player, with the tools that this problem has."""
        return self._offering(self.role, self.spec.tools_of(self.problem) if self.spec.tools_of else [], {})

    def _offering(self, role: str, tools: list[Row], chat_args: Row) -> Player:
        if not (tools or chat_args):
            return self.rules.players[role]
        if (key := (role, json.dumps([tools, chat_args]))) not in self._cache:
            self._cache[key] = self.rules.players[role].offering(tools, chat_args)
        player: Player = self._cache[key]
        return player

    def _prompt_tokens(self) -> list[int]:
        player, prompt = self._player, self._prompt
        if (key := (player, self.problem_index, repr(prompt))) not in self._cache:
            shown = self.problem if prompt is None else replace(self.problem, prompt=player.prompter.defused(prompt))
            self._cache[key] = player.prompter.encode(shown)
        tokens: list[int] = self._cache[key]
        return tokens

    def _generate(self, rollouts: list[Rollout]) -> Play[None]:
        yield Generate(self.rules.players[self.role], rollouts)
        if not all(rollout.tokens for rollout in rollouts):  # The model has made no move, so there is nothing to score.
            cause = f"The first prompt of {self.problem.place} fills the model's context. Shorten it."
            raise EpisodeFailure(cause, "context")

    def _try(self, envs: Sequence[Any], replies: Sequence[Reply]) -> Play[list[Step]]:
        """Show each reply to its environment, and return their answers."""
        pairs = zip(envs, replies, strict=True)
        given = yield [self._showing("step", partial(env.step, reply)) for env, reply in pairs]
        return list(map(self.checked_step, given))

    def checked_step(self, given: Any) -> Step:
        step = checked_step(
            self._marked(given, "step"), self.spec.place_of("step"), self.problem.place, self.has_observations
        )
        self.reports_success |= step.success is not None
        return step

    def _take(self, step: Step) -> None:
        self.steps.append(step)
        self.done = bool(step.done) or len(self.steps) >= self.spec.max_moves

    def _observe(self, talk: Conversation, step: Step) -> bool:
        """Add a step's observation to the conversation. If that leaves no room to reply, end the episode."""
        assert isinstance(step.observation, str | list)
        if talk.extend(step.observation, budget := self.rules.token_budget):
            return True
        talk.whole.finish, self.done = "length", True
        if not budget or self._fills_context(len(talk.whole.prompt) + budget):
            self._out_of_context()
        return False

    def _end_move(self, last: Rollout) -> Play[None]:
        """Take the next move's prompt, and notice a context that it or the `last` reply has filled."""
        if self.done:
            is_cut_off = len(self.steps) > 1 and last.finish == "length"
            length = len(last.prompt) + len(last.tokens) if is_cut_off else 0
        else:
            prompt = self.steps[-1].prompt
            [prompt] = (yield [self._showing("prompt", prompt)]) if callable(prompt) else [prompt]
            self._prompt = self._checked(prompt, "step")
            length = len(self._prompt_tokens())
        if self._fills_context(length):
            self._out_of_context()

    def _call(self, method: str, function: Callable[[], Any]) -> EnvCall:
        return EnvCall(f"{self.spec.name}.{method}", self.problem.place, function)

    def _showing(self, method: str, function: Callable[[], Any]) -> EnvCall:
        """A call whose images are read as soon as it returns, before another episode draws on the same canvas."""
        return self._call(method, lambda: self._marked(function(), method))

    def _marked(self, given: Any, method: str) -> Any:
        """What a method gave, with marks for its images. An image that cannot be read fails the episode."""
        try:
            return marked(given, self.spec.loader, f"{self.spec.name}.{method}, on {self.problem.place}")
        except EtudeError as error:
            raise EpisodeFailure(str(error)) from error

    def _checked(self, prompt: Any, method: str) -> Prompt:
        return checked_prompt(self._marked(prompt, method), self.spec.place_of(method), self.problem.place, self.role)

    def _fills_context(self, tokens: int) -> bool:
        context = self.rules.players[self.role].context_length
        return context is not None and tokens >= context

    def _out_of_context(self) -> None:
        self._run_out_of("context", f"The model's context is full on {self.problem.place}.")

    def _run_out_of(self, limit: Limit, cause: str) -> None:
        self.ran_out_of, self.done = limit, True
        self.rules.tell_once(
            limit, f"{cause} That episode ends there and is scored as it stands. `out_of_{limit}` counts the like."
        )

    def sum_up(self) -> Rollout:
        """Make its first rollout, which the problem's group holds, stand for the whole episode. It has no reward."""
        first, whole = self.moves[0], self.moves[0].rollouts[0]
        if first.labels or self.ran_out_of or len(self.moves) > 1 or first.policy != ACTOR:
            first.rollouts[0] = replace(whole)
            parts = [move.rollouts[0] for move in self.moves]
            whole.tokens = [token for part in parts for token in part.tokens]
            whole.logprobs = [logprob for part in parts for logprob in part.logprobs]
            whole.finish = "stop" if all(part.finish == "stop" for part in parts) and not self.ran_out_of else "length"
            whole.moves, whole.text, whole.in_thought = self.moves, parts[-1].text, parts[-1].in_thought
        whole.reward, whole.success = None, self.success if self.reports_success and not self.failure else None
        whole.details = {"failure": str(self.failure)} if self.failure else self._details()
        return whole

    def _details(self) -> Row:
        return {key: value for step in self.steps for key, value in step.details.items()}

    @property
    def success(self) -> bool:
        """Whether its last step says that the problem is solved."""
        return bool(self.steps and self.steps[-1].success and not self.failure)

    @property
    def is_cut_short(self) -> bool:
        return bool(self.ran_out_of)

    def total_reward(self) -> float:
        """What the environment pays for the whole episode."""
        name, place = f"{self.spec.name}.total_reward", self.problem.place
        steps = [replace(step, success=False) if step.success is None else step for step in self.steps]
        total = plugins.guarded(name, place, plugins.method(self.env, Env, "total_reward"), steps)
        if (reward := as_reward(total)) is None:
            raise EtudeError(f"{name} returned {total!r:.40} on {place}. It must be a finite number.")
        return reward

    def forfeits(self, least: float) -> bool:
        """Whether it gets `least`, its group's lowest reward or 0, so that invalid actions cannot escape a loss."""
        return least < 0 and any(isinstance(step, Invalid) for step in self.steps) and not self.steps[-1].done

    def counts(self) -> dict[str, int]:
        """What it adds to the step's metrics."""
        return {"out_of_context": int(self.ran_out_of == "context")} if self.spec.max_moves > 1 else {}


def close_episodes(episodes: Sequence[Episode], name: str) -> None:
    """Close the episodes' environments side by side. `name` is the environment's, for messages."""
    envs = [env for episode in episodes for env in episode.unclosed]
    for episode in episodes:
        episode.unclosed.clear()
    close_all(envs, name)
