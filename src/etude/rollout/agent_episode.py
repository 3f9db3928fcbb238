"""An episode that a user's agent drives: each of its requests begins a conversation, or continues one."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from etude.envs.agents.chat import Answer, Refusal, Request
from etude.envs.spec import as_reward, as_success
from etude.envs.tool_format import CallFormat, Offered, assistant_message
from etude.errors import EtudeError
from etude.models.turns import in_plain_turns
from etude.protocols import Reply, Step
from etude.rollout import conversation
from etude.rollout.episode import Episode
from etude.rollout.failures import EpisodeFailure
from etude.rollout.scheduler import EnvCall, Generate, Play, Sampler, together
from etude.seeds import derive_seed
from etude.types import Group, Messages, Rollout, Row


@dataclass(eq=False)
class Conversation:
    """Requests that each added to the one before, which are trained as one sequence."""

    role: str
    tools: list[Row]
    sampler: Sampler
    """The role's, with these tools on offer."""
    whole: Rollout
    latest: Rollout
    messages: Messages
    reply: Reply | None = None
    """The last of `messages`, while the conversation can go on from it."""

    def added_by(self, messages: Messages) -> Messages:
        """The messages that follow this conversation's, if those are unchanged and these can be appended."""
        added = messages[len(self.messages) :]
        if self.reply is None:
            return []
        wanted = ["tool"] * len(self.reply.tool_calls) or ["user"] * len(added)
        if [message["role"] for message in added] != wanted:
            return []
        return added if all(map(_same, messages, self.messages)) else []


@dataclass(eq=False)
class AgentEpisode(Episode):
    _conversations: list[Conversation] = field(default_factory=list)
    _due: dict[Request, Conversation] = field(default_factory=dict)
    _calls: int = 0
    _overflowed: bool = False
    """Whether its latest request was refused for its length."""

    def reset(self) -> Play[None]:
        self._env = self.rules.spec.make()
        self.envs.append(self._env)
        self._env.start(self.problem.copy())
        yield from self._listen()

    def open(self, size: int) -> Group:
        """Its first request's reply or, if it made none, an empty one."""
        if not self.nodes:
            sampler = self.rules.samplers[self.rules.spec.roles[0]]
            self._add(Rollout(sampler.prompter.encode_text("?"), self.seed, finish="stop"), sampler)
        return self.nodes[0]

    def play(self, node: Group) -> Play[None]:
        try:
            while self._due and not self.done:
                due, self._due = self._due, {}
                yield from together([self._answer(request, talk) for request, talk in due.items()])
                yield from self._listen()
        finally:
            for talk in self._conversations:
                talk.latest.history = None

    def _listen(self) -> Play[None]:
        """Until a reply is due, or the agent has ended."""
        spec = self.rules.spec
        while not (self._due or self.done):
            [requests] = yield [EnvCall(spec.name, self.problem.place, self._env.next_requests, is_timed=True)]
            if not requests:
                self._end()
            self._calls += len(requests)
            if self._calls > spec.max_moves:
                cause = f"{spec.name} made more than agent.calls = {spec.max_moves} calls on {self.problem.place}."
                if not self.steps:
                    raise EpisodeFailure(cause, "hung")
                return self._run_out_of("calls", cause)
            for request in requests:
                try:
                    self._due[request] = self._conversation_of(request)
                except (Refusal, EtudeError) as error:
                    request.answer.set_exception(error if isinstance(error, Refusal) else Refusal(str(error)))

    def _end(self) -> None:
        if error := self._env.outcome.exception():
            if self._overflowed and self.steps:
                return self._out_of_context()
            raise EpisodeFailure(str(error), "context" if self._overflowed else "raised") from error
        given = self._env.outcome.result()
        result = given if isinstance(given, Mapping) else {"reward": given}
        if (reward := as_reward(result.get("reward"))) is None:
            raise EpisodeFailure(
                f"{self.rules.spec.name} returned {given!r:.80} on {self.problem.place}. It must return its reward: a "
                "finite number, or a dict with one in 'reward'."
            )
        if not self._conversations:
            self.rules.tell_once(
                "no reply",
                f"{self.rules.spec.name} got no reply from the model on {self.problem.place}, so that episode trains "
                "nothing. Does it use the base_url and api_key that it is given, and does it hide an error?",
            )
        numbers = {str(key): as_reward(value) for key, value in result.items() if key not in ("reward", "success")}
        details = {key: number for key, number in numbers.items() if number is not None}
        success = as_success(result.get("success"))
        self.steps[-1:] = [Step(reward, done=True, success=success, details=details)]
        self.done, self.reports_success = True, success is not None

    def _conversation_of(self, request: Request) -> Conversation:
        """With the request's reply, unsampled, as its `latest`."""
        roles, messages, tools = self.rules.spec.roles, request.messages, request.tools
        role = request.body.model if len(roles) > 1 else roles[0]
        if role not in roles:
            raise Refusal(f"The model must be one of agent.roles: {', '.join(roles)}.", 404, "model_not_found")
        for talk in reversed(self._conversations):
            if (
                (talk.role, talk.tools) == (role, tools)
                and talk.reply is not None
                and (added := talk.added_by(messages))
            ):
                following = conversation.extend(talk.whole, talk.latest, talk.reply, added, talk.sampler, None)
                if following is None:
                    raise self._too_long()
                talk.latest, talk.messages, talk.reply = following, messages, None
                break
        else:
            talk = self._begin(role, tools, messages)
        talk.latest.limit = min(filter(None, (talk.latest.limit, request.max_tokens)), default=None)
        self._overflowed = False
        return talk

    def _begin(self, role: str, tools: list[Row], messages: Messages) -> Conversation:
        sampler = self._offering(role, tools)
        shown = messages if sampler.tools and sampler.tools.native else in_plain_turns(messages)
        if (key := (sampler.policy, json.dumps([tools, messages]))) not in self.encoded:
            problem = replace(self.problem, prompt=sampler.prompter.defused(shown), row={})
            if sampler.context_length and sampler.prompter.overlong(problem, sampler.context_length - 1):
                raise self._too_long()
            self.encoded[key] = sampler.prompter.encode(problem)
        rollout = Rollout(self.encoded[key], derive_seed(self.seed, len(self.nodes)), opening=shown)
        rollout.keeps_history = sampler.keeps_history
        self._add(rollout, sampler)
        self.openings.append(messages)
        self._conversations.append(Conversation(role, tools, sampler, rollout, rollout, messages))
        return self._conversations[-1]

    def _add(self, rollout: Rollout, sampler: Sampler) -> None:
        self.nodes.append(Group(self.problem, [rollout], sampler.policy, problem_index=self.problem_index))
        self.chosen.append(rollout)

    def _offering(self, role: str, tools: list[Row]) -> Sampler:
        sampler = self.rules.samplers[role]
        if tools and (key := ("tools", role, json.dumps(tools))) not in self.encoded:
            prompter = copy.copy(sampler.prompter)
            self.encoded[key] = replace(sampler, prompter=prompter, tools=CallFormat(prompter, Offered(tools)))
        offering: Sampler = self.encoded[key] if tools else sampler
        return offering

    def _too_long(self) -> Refusal:
        self._overflowed = True
        return Refusal("These messages fill the model's context.", code="context_length_exceeded")

    def _answer(self, request: Request, talk: Conversation) -> Play[None]:
        latest = talk.latest
        yield Generate(self.rules.samplers[talk.role], [latest])
        was_cut = conversation.cut_at_stop(latest, request.stops, talk.sampler)
        reads_calls = request.body.tool_choice != "none" and not was_cut
        reply = conversation.reply_of(latest, talk.sampler if reads_calls else replace(talk.sampler, tools=None))
        request.answer.set_result(Answer(reply, len(latest.prompt), len(latest.tokens)))
        if latest is not talk.whole:
            conversation.absorb(talk.whole, latest)
        talk.messages = [*talk.messages, assistant_message(str(reply), reply.tool_calls)]
        talk.reply = None if was_cut else reply  # The agent's history lacks the stop string that the model wrote.
        self.steps.append(Step())

    def sum_up(self) -> Rollout:
        """With all its conversations in `messages`, one after another, for whoever reads it."""
        said: Messages = []
        for number, rollout in enumerate(self.chosen):
            opening = rollout.opening if number and isinstance(rollout.opening, list) else []
            said += [*opening, *rollout.messages, {"role": "assistant", "content": rollout.text}]
        whole = super().sum_up()
        whole.messages = said[:-1]
        return whole


def _same(one: Row, other: Row) -> bool:
    """Frameworks trim the replies that they send back."""
    texts = [m["content"].strip() if m["role"] == "assistant" else m["content"] for m in (one, other)]
    calls = [m.get("tool_calls") or [] for m in (one, other)]
    return bool(one["role"] == other["role"] and texts[0] == texts[1] and calls[0] == calls[1])
