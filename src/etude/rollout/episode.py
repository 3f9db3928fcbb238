"""One episode: its environment, and the moves made in it so far."""

import asyncio
import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from etude.envs.spec import EnvSpec, HoldsSession, Invalid, as_reward, checked_prompt, checked_step
from etude.envs.tool_format import CallFormat, Offered
from etude.errors import EtudeError
from etude.protocols import Env, Prompt, Reply, Step
from etude.rewards.calling import event_loop
from etude.rollout import conversation
from etude.rollout.failures import EpisodeFailure
from etude.rollout.scheduler import EnvCall, Generate, Play, Sampler, together
from etude.types import ACTOR, Group, Problem, Rollout, Row
from etude.utils import plugins
from etude.utils.console import note
from etude.utils.seeds import derive_seed

Limit = Literal["context", "calls"]


@dataclass
class Rules:
    """What all the episodes of a runner have in common."""

    spec: EnvSpec
    samplers: Mapping[str, Sampler]
    """By role."""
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


@dataclass(eq=False)
class Episode:
    rules: Rules
    problem: Problem
    problem_index: int
    seed: int
    encoded: dict[Any, Any]
    """Prompts' tokens, shared by a batch, since an engine runs a prompt once if its rollouts hold the same list."""
    nodes: list[Group] = field(default_factory=list)
    """The candidates for each move that had a prompt of its own."""
    chosen: list[Rollout] = field(default_factory=list)
    """The candidate of each node that the episode went on from."""
    steps: list[Step] = field(default_factory=list)
    done: bool = False
    failure: EpisodeFailure | None = None
    ran_out_of: Limit | None = None
    """The limit that ended it early. It is scored as it stands, so that rambling on can be discouraged."""
    rejected: bool = False
    """Whether an agent raised on a reply that it could not use. That reply is trained on too."""
    reports_success: bool = False
    """Whether the environment said of any reply that it was a success, or that it was not."""
    openings: list[Prompt] = field(default_factory=list)
    """The first prompt, if the environment wrote it. An agent has one for each conversation."""
    envs: list[Any] = field(default_factory=list)
    """Every instance that it has made or forked, for the runner to close."""
    lookahead_tokens: int = 0
    """Sampled only to find what its candidates lead to."""
    _env: Any = None
    _prompt: Prompt | None = None
    _latest: Rollout | None = None

    @property
    def role(self) -> str:
        """Whose move it is."""
        return self.rules.spec.roles[len(self.steps) % len(self.rules.spec.roles)]

    @property
    def _sampler(self) -> Sampler:
        """The role's, with the tools that this problem has."""
        tools_of = self.rules.spec.tools_of
        return self._offering(self.role, tools_of(self.problem) if tools_of else [], {})

    def _offering(self, role: str, tools: list[Row], chat_args: Row) -> Sampler:
        """It writes prompts and reads replies. Sampling goes through the role's own, so that batches stay whole."""
        sampler = self.rules.samplers[role]
        if not (tools or chat_args):
            return sampler
        if (key := ("offering", role, json.dumps([tools, chat_args]))) not in self.encoded:
            (prompter := copy.copy(sampler.prompter)).offer(chat_args)
            calls = CallFormat(prompter, Offered(tools)) if tools else None
            self.encoded[key] = replace(sampler, prompter=prompter, tools=calls)
        offering: Sampler = self.encoded[key]
        return offering

    @property
    def success(self) -> bool:
        """Whether its last step said so."""
        return bool(self.steps and self.steps[-1].success and not self.failure)

    @property
    def has_stalled(self) -> bool:
        """Whether it spent turns on invalid actions, and never reached its end."""
        return any(isinstance(step, Invalid) for step in self.steps) and not self.steps[-1].done

    def contained(self, play: Play[None]) -> Play[None]:
        """Where failures are allowed, one ends only this episode."""
        try:
            yield from play
        except EpisodeFailure as failure:
            if self.rules.spec.max_failures is None and failure.kind != "refused":
                raise
            self.failure, self.done = failure, True
            if failure.kind == "refused":  # The engine does not know the problem.
                self.failure = EpisodeFailure(f"On {self.problem.place}, {failure}", "refused")
        finally:
            if self._latest:
                self._latest.history = None
            if self.done and isinstance(self._env, HoldsSession):
                asyncio.run_coroutine_threadsafe(self._env.close(), event_loop())

    def reset(self) -> Play[None]:
        self._env = self.rules.spec.make_for(self.problem)
        self.envs.append(self._env)
        if plugins.overrides(self._env, Env, "reset"):
            [prompt] = yield [self._call("reset", partial(self._env.reset, self.problem.copy()))]
            self._prompt = prompt if prompt is None else self._checked(prompt, "reset")
            self.openings = [self._prompt or self.problem.prompt]

    def await_opening(self) -> Play[None]:
        """Wait for the first prompt, if `reset` stopped waiting for it."""
        yield from ()

    def open(self, size: int) -> Group:
        """The next move's candidates, which have a prompt and a seed but no tokens yet."""
        spec, sampler, prompt = self.rules.spec, self.rules.samplers[self.role], self._prompt
        if spec.is_team or self.steps:
            seeds = [derive_seed(self.seed, len(self.steps), index) for index in range(size)]
        else:
            seeds = [self.seed]
        tokens = self._prompt_tokens()
        node = Group(self.problem, [Rollout(tokens, seed) for seed in seeds], sampler.policy)
        node.problem_index = self.problem_index
        for rollout in node.rollouts:
            rollout.opening = prompt
            rollout.keeps_history = sampler.keeps_history and not spec.is_team and len(self.steps) + 1 < spec.max_moves
            rollout.finish = "stop" if self.failure else None
        if spec.is_team:
            turn = len(self.steps) // len(spec.roles) + 1
            node.labels = {"turn": turn, "role": self.role, "prompt": prompt or self.problem.prompt}
        return node

    def _prompt_tokens(self) -> list[int]:
        sampler, prompt = self._sampler, self._prompt
        if (key := (id(self.problem), sampler.policy, repr(prompt))) not in self.encoded:
            shown = self.problem if prompt is None else replace(self.problem, prompt=sampler.prompter.defused(prompt))
            self.encoded[key] = sampler.prompter.encode(shown)
        tokens: list[int] = self.encoded[key]
        return tokens

    def play(self, node: Group) -> Play[None]:
        """Make this move, and then the rest, each with as many candidates."""
        if self.failure:
            self.nodes, self.chosen = [node], node.rollouts[:1]
            return
        yield from self.move(node)
        while not self.done:
            yield from self.move(self.open(len(node.rollouts)))

    def move(self, node: Group) -> Play[None]:
        """Finish the candidates, show each to the environment, and go on from one until a new prompt is due."""
        sampler, first = self._sampler, node.rollouts[0]
        # The first is finished whatever the lots say, so that there is a fair draw to go on from.
        finished = [rollout for rollout in node.rollouts if rollout.weight or rollout.finish or rollout is first]
        self.nodes.append(node)
        self.chosen.append(first)
        self._latest = first
        yield Generate(self.rules.samplers[self.role], finished)
        if not all(rollout.tokens for rollout in finished):
            raise self._no_room()
        replies = {rollout.text: conversation.reply_of(rollout, sampler) for rollout in finished}  # Each once.
        outcomes = dict(zip(replies, (yield from self._try(list(replies.values()))), strict=True))
        for rollout in finished:
            _, step = outcomes[rollout.text]
            rollout.reward, rollout.success, rollout.details = step.reward, step.success, dict(step.details)
        if self.rules.discount is not None:
            yield from self._add_later_rewards({rollout: outcomes[rollout.text] for rollout in finished})
        chosen = max(finished, key=lambda rollout: rollout.reward or 0.0) if self.rules.branching == "greedy" else first
        self.chosen[-1] = chosen
        step = self._take(*outcomes[chosen.text])
        if not self.done and step.prompt is None:
            step = yield from self._converse(sampler, chosen, replies[chosen.text], step)
        latest, self._latest.history = self._latest, None
        length = len(latest.prompt) + len(latest.tokens)
        if self.done and len(self.steps) > 1 and latest.finish == "length" and self._fills_context(length):
            self._out_of_context()
        yield from self._next_prompt(step)

    def _next_prompt(self, step: Step) -> Play[None]:
        if not self.done:
            [prompt] = (yield [self._call("prompt", step.prompt)]) if callable(step.prompt) else [step.prompt]
            self._prompt = self._checked(prompt, "step")
            if self._fills_context(len(self._prompt_tokens())):
                self._out_of_context()

    def _add_later_rewards(self, outcomes: Mapping[Rollout, tuple[Any, Step]]) -> Play[None]:
        """Play each candidate's episode to its end once, in a fork, with one reply a move."""
        rules, discount, made = replace(self.rules, branching=None, discount=None), self.rules.discount, len(self.steps)
        assert discount is not None
        trials = {
            rollout: Episode(
                rules, self.problem, self.problem_index, rollout.seed, {}, steps=[*self.steps], envs=self.envs
            )
            for rollout, (_, step) in outcomes.items()
            if not step.done and made + 1 < rules.spec.max_moves
        }
        yield from together([trial._play_on(*outcomes[rollout]) for rollout, trial in trials.items()])
        for rollout, trial in trials.items():
            rollout.reward = sum(discount**ahead * step.reward for ahead, step in enumerate(trial.steps[made:]))
            self.lookahead_tokens += sum(len(move.tokens) for move in trial.chosen)

    def _play_on(self, env: Any, step: Step) -> Play[None]:
        [fork] = yield from self._forks(env, 1)
        yield from self._next_prompt(self._take(fork, step))
        if not self.done:
            yield from self.play(self.open(1))

    def _forks(self, env: Any, count: int) -> Play[list[Any]]:
        forks: list[Any] = yield [self._call("fork", plugins.method(env, Env, "fork"))] * count
        self.envs += [fork for fork in forks if hasattr(fork, "close")]
        return forks

    def _converse(self, sampler: Sampler, whole: Rollout, reply: Reply, step: Step) -> Play[Step]:
        """Answer observations within one conversation, which stays one rollout."""
        latest = whole
        while not self.done and step.prompt is None:
            assert step.observation
            following = conversation.extend(whole, latest, reply, step.observation, sampler, self.rules.token_budget)
            if following is None:
                whole.finish, self.done = "length", True
                if not self.rules.token_budget or self._fills_context(len(whole.prompt) + self.rules.token_budget):
                    self._out_of_context()
                break
            latest = self._latest = following
            yield Generate(self.rules.samplers[self.role], [latest])
            conversation.absorb(whole, latest)
            [outcome] = yield from self._try([reply := conversation.reply_of(latest, sampler)])
            step = self._take(*outcome)
        return step

    def _try(self, replies: Sequence[Reply]) -> Play[list[tuple[Any, Step]]]:
        """For each reply, the environment after it, and its answer."""
        envs = (yield from self._forks(self._env, len(replies))) if len(replies) > 1 else [self._env]
        steps = yield [self._call("step", partial(env.step, reply)) for env, reply in zip(envs, replies, strict=True)]
        checked = [checked_step(step, self.rules.spec, self.problem.place) for step in steps]
        self.reports_success |= any(step.success is not None for step in checked)
        return list(zip(envs, checked, strict=True))

    def _take(self, env: Any, step: Step) -> Step:
        self._env = env
        self.steps.append(step)
        self.done = bool(step.done) or len(self.steps) >= self.rules.spec.max_moves
        return step

    def sum_up(self) -> Rollout:
        """Make its first rollout stand for the whole episode, with all its moves' tokens and its total reward."""
        whole, spec, place = self.chosen[0], self.rules.spec, self.problem.place
        if spec.is_team or self.ran_out_of or len(self.nodes) > 1 or self.nodes[0].policy != ACTOR:
            self.chosen[0] = self.nodes[0].rollouts[0] = replace(whole)
            moves = self.chosen
            whole.tokens = [token for move in moves for token in move.tokens]
            whole.logprobs = [logprob for move in moves for logprob in move.logprobs]
            whole.finish = "stop" if all(move.finish == "stop" for move in moves) and not self.ran_out_of else "length"
            whole.moves, whole.text, whole.in_thought = self.nodes, moves[-1].text, moves[-1].in_thought
        if spec.is_team:
            roles = (node.labels["role"] for node in self.nodes)
            whole.text = "\n".join(f"{role}: {move.text}" for role, move in zip(roles, self.chosen, strict=True))
        if self.failure:
            whole.reward, whole.success, whole.details = None, None, {"failure": str(self.failure)}
            return whole
        name = f"{spec.name}.total_reward"
        steps = [replace(step, success=False) if step.success is None else step for step in self.steps]
        total = plugins.guarded(name, place, plugins.method(self._env, Env, "total_reward"), steps)
        if (reward := as_reward(total)) is None:
            raise EtudeError(f"{name} returned {total!r:.40} on {place}. It must be a finite number.")
        whole.reward, whole.success = reward, self.success if self.reports_success else None
        whole.details = {} if spec.is_team else {key: value for s in self.steps for key, value in s.details.items()}
        return whole

    @property
    def graded(self) -> Problem:
        """The problem as reward functions get it."""
        shown = self.rules.spec.graded
        return shown(self._env, self.problem, self.chosen[0].opening or self.problem.prompt) if shown else self.problem

    def _call(self, method: str, function: Any) -> EnvCall:
        return EnvCall(f"{self.rules.spec.name}.{method}", self.problem.place, function)

    def _checked(self, prompt: Any, method: str) -> Prompt:
        return checked_prompt(prompt, self.rules.spec.place_of(method), self.problem.place, self.role)

    def _fills_context(self, tokens: int) -> bool:
        context = self.rules.samplers[self.role].context_length
        return context is not None and tokens >= context

    def _out_of_context(self) -> None:
        self._run_out_of("context", f"The model's context is full on {self.problem.place}.")

    def _run_out_of(self, limit: Limit, cause: str) -> None:
        self.ran_out_of, self.done = limit, True
        self.rules.tell_once(
            limit, f"{cause} That episode ends there and is scored as it stands. `out_of_{limit}` counts the like."
        )

    def _no_room(self) -> EpisodeFailure:
        """The model has made no move, so there is nothing to score."""
        return EpisodeFailure(
            f"The first prompt of {self.problem.place} fills the model's context. Shorten it.", "context"
        )
