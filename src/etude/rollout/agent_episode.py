"""An episode that a user's agent drives: each of its requests begins a conversation, or continues one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from etude.envs.agents.api import role_of
from etude.envs.agents.chat import Answer, Refusal, Request
from etude.envs.agents.rejections import disobeys, rejects_a_reply
from etude.envs.spec import as_reward, as_success
from etude.envs.tool_format import assistant_message
from etude.errors import EtudeError
from etude.models import thoughts
from etude.models.turns import in_plain_turns
from etude.protocols import Reply, Step
from etude.rollout import conversation
from etude.rollout.episode import Episode
from etude.rollout.failures import EpisodeFailure
from etude.rollout.scheduler import EnvCall, Generate, Play, Sampler, together
from etude.types import Group, Messages, Rollout, Row
from etude.utils.seeds import derive_seed


@dataclass(eq=False)
class Conversation:
    """Requests that each added to the one before, which are trained as one sequence."""

    role: str
    instructions: str
    sampler: Sampler
    """The role's, with the requests' tools and arguments for the chat template."""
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
    _answers: list[Answer] = field(default_factory=list)
    _calls: int = 0
    _disobeyed: bool = False
    """Whether a reply of the latest round was not in the form that its request asked for."""
    _overflowed: bool = False
    """Whether its latest request was refused for its length."""

    def reset(self) -> Play[None]:
        self._env = self.rules.spec.make()
        self.envs.append(self._env)
        self._env.start(self.problem.copy())
        # Its first request may have to wait for another episode's reply, as behind a semaphore.
        yield from self._listen(may_lag=True)

    def await_opening(self) -> Play[None]:
        return self._listen()

    def open(self, size: int) -> Group:
        """Its first request's reply or, if it has made none, an empty one."""
        if not self.nodes:
            sampler = self.rules.samplers[self.rules.spec.roles[0]]
            self._add(Rollout(sampler.prompter.encode_text("?"), self.seed, finish="stop"), sampler)
        return self.nodes[0]

    def play(self, node: Group) -> Play[None]:
        try:
            yield from self._listen()
            while not self.done:
                self._take_requests()  # Parallel calls that came a moment after the first.
                if self.done:
                    break
                due, self._due, self._disobeyed = self._due, {}, False
                yield from together([self._answer(request, talk) for request, talk in due.items()])
                yield from self._listen()
        finally:
            for talk in self._conversations:
                talk.latest.history = None

    def _listen(self, may_lag: bool = False) -> Play[None]:
        """Until a reply is due, or the agent has ended."""
        call = EnvCall(self.rules.spec.name, self.problem.place, self._env.next_event, is_timed=True, may_lag=may_lag)
        while not (self._due or self.done):
            if (yield [call]) == [None]:
                return
            if self._env.outcome.done():
                return self._end()
            self._take_requests()

    def _take_requests(self) -> None:
        spec, requests = self.rules.spec, self._env.take_requests()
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

    def _raised(self, error: BaseException) -> None:
        if self._overflowed and self.steps:
            return self._out_of_context()
        if not (self._disobeyed or rejects_a_reply(error, self._answers)):
            raise EpisodeFailure(str(error), "context" if self._overflowed else "raised") from error
        self.rejected = self.done = True
        self.rules.tell_once(
            "rejected",
            f"{error} The model's reply caused that, so the episode is trained on with 0, or its group's lowest "
            "reward. `rejected` counts the like.",
        )

    def _end(self) -> None:
        if error := self._env.outcome.exception():
            return self._raised(error)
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
        messages, instructions = request.messages, request.instructions
        role = role_of(request.body.model, self.rules.spec.roles)
        sampler = self._offering(role, request.tools, request.body.chat_template_kwargs or {})
        for talk in reversed(self._conversations):
            if (
                (talk.role, talk.instructions) == (role, instructions)
                and talk.sampler is sampler
                and talk.reply is not None
                and (added := talk.added_by(messages))
            ):
                following = conversation.extend(talk.whole, talk.latest, talk.reply, added, talk.sampler, None)
                if following is None:
                    raise self._too_long()
                talk.latest, talk.messages, talk.reply = following, messages, None
                break
        else:
            talk = self._begin(role, sampler, instructions, messages, request.body.continue_final_message)
        talk.latest.limit = min(filter(None, (talk.latest.limit, request.max_tokens)), default=None)
        talk.latest.stop, self._overflowed = request.stops, False
        return talk

    def _begin(
        self, role: str, sampler: Sampler, instructions: str, messages: Messages, continues: bool
    ) -> Conversation:
        shown = _with_instructions(messages, instructions)
        shown = shown if sampler.tools and sampler.tools.native else in_plain_turns(shown)
        if (key := (id(sampler), json.dumps([shown, continues]))) not in self.encoded:
            # A row's prompt that ends with the assistant's turn is continued. OpenAI's API opens a new turn.
            new_turn = {"chat_template_kwargs": {"add_generation_prompt": True, "continue_final_message": False}}
            problem = replace(self.problem, prompt=sampler.prompter.defused(shown), row={} if continues else new_turn)
            if sampler.context_length and sampler.prompter.overlong(problem, sampler.context_length - 1):
                raise self._too_long()
            self.encoded[key] = sampler.prompter.encode(problem)
        if self._conversations or not self.nodes:
            self._add(Rollout([], 0), sampler)
        # If the first request lagged, its group already holds the rollout that `open` gave.
        rollout, self.nodes[-1].policy = self.chosen[-1], sampler.policy
        rollout.prompt = self.encoded[key]
        # The first has an environment's seed, so that a game trains alike in either form.
        rollout.seed = derive_seed(self.seed, "conversation", len(self.openings)) if self.openings else self.seed
        rollout.opening, rollout.keeps_history, rollout.finish = shown, sampler.keeps_history, None
        self.openings.append(messages)
        self._conversations.append(Conversation(role, instructions, sampler, rollout, rollout, messages))
        return self._conversations[-1]

    def _add(self, rollout: Rollout, sampler: Sampler) -> None:
        self.nodes.append(Group(self.problem, [rollout], sampler.policy, problem_index=self.problem_index))
        self.chosen.append(rollout)

    def _too_long(self) -> Refusal:
        self._overflowed = True
        return Refusal("These messages fill the model's context.", code="context_length_exceeded")

    def _answer(self, request: Request, talk: Conversation) -> Play[None]:
        latest = talk.latest
        yield Generate(self.rules.samplers[talk.role], [latest])
        was_cut = conversation.cut_at_stop(latest, request.stops, talk.sampler)
        reads_calls = request.body.tool_choice != "none" and not was_cut
        reply = conversation.reply_of(latest, talk.sampler if reads_calls else replace(talk.sampler, tools=None))
        if request.body.parallel_tool_calls is False:
            reply.tool_calls = reply.tool_calls[:1]
        content = reply.rpartition(thoughts.CLOSE)[2].strip() if request.body.wants_json else str(reply)
        answer = Answer(content, reply.tool_calls, reply.truncated, len(latest.prompt), len(latest.tokens))
        self._answers.append(answer)
        self._disobeyed |= disobeys(request.body, answer)
        request.answer.set_result(replace(answer, logprobs=self._logprobs(request, talk)))
        if latest is not talk.whole:
            conversation.absorb(talk.whole, latest)
        talk.messages = [*talk.messages, assistant_message(content, reply.tool_calls)]
        talk.reply = None if was_cut else reply  # The agent's history lacks the stop string that the model wrote.
        self.steps.append(Step())

    def _logprobs(self, request: Request, talk: Conversation) -> list[tuple[str, float]]:
        if request.body.top_logprobs:
            self.rules.tell_once("top_logprobs", "`top_logprobs` is empty: only each sampled token's own is known.")
        texts = conversation.token_texts(talk.latest.reply, talk.sampler) if request.body.logprobs else []
        return list(zip(texts, talk.latest.logprobs, strict=False))  # The stop token has no text.

    def sum_up(self) -> Rollout:
        """With all its conversations in `messages`, one after another, for whoever reads it."""
        said: Messages = []
        for number, rollout in enumerate(self.chosen):
            opening = rollout.opening if number and isinstance(rollout.opening, list) else []
            said += [*opening, *rollout.messages, {"role": "assistant", "content": rollout.text}]
        whole = super().sum_up()
        whole.messages = said[:-1]
        return whole


def _with_instructions(messages: Messages, instructions: str) -> Messages:
    """They end the last user turn, since a system turn of their own would displace the run's or the template's."""
    if not instructions:
        return messages
    place = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
    told = messages[place] | {"content": f"{messages[place]['content']}\n\n{instructions}"}
    return [*messages[:place], told, *messages[place + 1 :]]


def _same(one: Row, other: Row) -> bool:
    """Frameworks trim the replies that they send back."""
    texts = [m["content"].strip() if m["role"] == "assistant" else m["content"] for m in (one, other)]
    calls = [m.get("tool_calls") or [] for m in (one, other)]
    return bool(one["role"] == other["role"] and texts[0] == texts[1] and calls[0] == calls[1])
