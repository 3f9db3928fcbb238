"""An episode that a user's agent drives: each of its requests begins a conversation, or continues one."""

import json
from collections.abc import Mapping
from typing import Any

from etude.envs.agents.api import role_of
from etude.envs.agents.chat import Answer, Refusal, Request
from etude.envs.agents.rejections import disobeys, rejects_a_reply
from etude.envs.calls import EnvCall
from etude.envs.checks import as_reward, as_success
from etude.envs.tool_format import assistant_message
from etude.errors import EtudeError
from etude.protocols import Step
from etude.rollout.answering import ContextExceeded, as_problem, prompt_tokens, read_answer, shown_messages
from etude.rollout.conversation import Conversation
from etude.rollout.driver import Generate, Play, Player, together
from etude.rollout.episode import Episode
from etude.rollout.failures import EpisodeFailure
from etude.types import Group, Messages, Rollout, Row, rollouts_of
from etude.utils.seeds import derive_seed


class Chat(Conversation):
    """A conversation of an agent's, made of requests that each added to the one before."""

    def __init__(self, player: Player, whole: Rollout, instructions: str, messages: Messages) -> None:
        super().__init__(player, whole)
        self.instructions, self.messages = instructions, messages

    def added_by(self, messages: Messages) -> Messages:
        """The messages that follow this conversation's, if those are unchanged and these can be appended."""
        added = messages[len(self.messages) :]
        if self.reply is None:
            return []
        wanted = ["tool"] * len(self.reply.tool_calls) or ["user"] * len(added)
        if [message["role"] for message in added] != wanted:
            return []
        return added if all(map(_same, messages, self.messages)) else []


class AgentEpisode(Episode):
    """Its `env` is the agent's `Session`, and each of the agent's conversations is a move."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._chats: list[Chat] = []
        self._due: dict[Request, Chat] = {}
        self._answers: list[Answer] = []
        self._calls = 0
        self._disobeyed = False
        """Whether a reply of the latest round was not in the form that its request asked for."""
        self._overflowed = False
        """Whether the latest request was refused for its length."""
        self._rejected = False
        """Whether the agent raised on a reply that it could not use. That reply is trained on too."""

    def reset(self) -> Play[None]:
        self.env = self.spec.make(self.problem)
        self.unclosed.append(self.env)
        # Its first request may have to wait for another episode's reply, as behind a semaphore.
        yield from self._listen(may_lag=True)

    def await_opening(self) -> Play[None]:
        return self._listen()

    def open(self, size: int = 1) -> Group:
        """The move that answers the first request or, if the agent has made none, an empty one."""
        if not self.moves:
            player = self.rules.players[self.spec.roles[0]]
            self._add_move([Rollout(player.prompter.encode_text("?"), self.seed, finish="stop")], player)
        return self.moves[0]

    def play(self) -> Play[None]:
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
            for talk in self._chats:
                talk.close()

    def _listen(self, may_lag: bool = False) -> Play[None]:
        """Wait until a reply is due, or the agent has ended."""
        call = EnvCall(self.spec.name, self.problem.place, self.env.next_event, is_timed=True, may_lag=may_lag)
        while not (self._due or self.done):
            if (yield [call]) == [None]:
                return
            if self.env.outcome.done():
                return self._end()
            self._take_requests()

    def _take_requests(self) -> None:
        spec, requests = self.spec, self.env.take_requests()
        self._calls += len(requests)
        if self._calls > spec.max_moves:
            cause = f"{spec.name} made more than agent.calls = {spec.max_moves} calls on {self.problem.place}."
            if not self.steps:
                raise EpisodeFailure(cause, "hung")
            return self._run_out_of("calls", cause)
        for request in requests:
            try:
                self._due[request] = self._chat_of(request)
            except (Refusal, EtudeError) as error:
                self._overflowed |= isinstance(error, ContextExceeded)
                request.answer.set_exception(error if isinstance(error, Refusal) else Refusal(str(error)))

    def _raised(self, error: BaseException) -> None:
        if self._overflowed and self.steps:
            return self._out_of_context()
        if not (self._disobeyed or rejects_a_reply(error, self._answers)):
            raise EpisodeFailure(str(error), "context" if self._overflowed else "raised") from error
        self._rejected = self.done = True
        self.rules.tell_once(
            "rejected",
            f"{error} The model's reply caused that, so the episode is trained on with 0, or its group's lowest "
            "reward. `rejected` counts the like.",
        )

    def _end(self) -> None:
        if error := self.env.outcome.exception():
            return self._raised(error)
        given = self.env.outcome.result()
        result = given if isinstance(given, Mapping) else {"reward": given}
        if (reward := as_reward(result.get("reward"))) is None:
            raise EpisodeFailure(
                f"{self.spec.name} returned {given!r:.80} on {self.problem.place}. It must return its reward: a "
                "finite number, or a dict with one in 'reward'."
            )
        if not self._chats:
            self.rules.tell_once(
                "no reply",
                f"{self.spec.name} got no reply from the model on {self.problem.place}, so that episode trains "
                "nothing. Does it use the base_url and api_key that it is given, and does it hide an error?",
            )
        numbers = {str(key): as_reward(value) for key, value in result.items() if key not in ("reward", "success")}
        details = {key: number for key, number in numbers.items() if number is not None}
        success = as_success(result.get("success"))
        self.steps[-1:] = [Step(reward, done=True, success=success, details=details)]
        self.done, self.reports_success = True, success is not None

    def _chat_of(self, request: Request) -> Chat:
        """The conversation that a request continues or begins, with the reply's rollout as its `latest`."""
        messages, instructions = request.messages(self.env.images), request.instructions
        role = role_of(request.body.model, self.spec.roles)
        player = self._offering(role, request.tools, request.body.chat_template_kwargs or {})
        for talk in reversed(self._chats):
            if talk.player is player and talk.instructions == instructions and (added := talk.added_by(messages)):
                if not talk.extend(added):
                    raise ContextExceeded(player.context_length)
                talk.messages = messages
                break
        else:
            talk = self._begin(player, instructions, messages, request.body.continue_final_message)
        talk.latest.limit = min(filter(None, (talk.latest.limit, request.max_tokens)), default=None)
        talk.latest.stop, self._overflowed = request.stops, False
        return talk

    def _begin(self, player: Player, instructions: str, messages: Messages, continues: bool) -> Chat:
        shown = shown_messages(player, messages, instructions)
        if (key := (player, json.dumps([shown, continues]))) not in self._cache:
            self._cache[key] = prompt_tokens(player, as_problem(player, shown, continues, self.problem.place))
        if self._chats or not self.moves:
            self._add_move([Rollout([], 0)], player)
        # If the first request lagged, its group already holds the rollout that `open` gave.
        [rollout], self.moves[-1].policy = self.moves[-1].rollouts, player.policy
        rollout.prompt = self._cache[key]
        # The first has an environment's seed, so that a game trains alike in either form.
        rollout.seed = derive_seed(self.seed, "conversation", len(self.openings)) if self.openings else self.seed
        rollout.opening, rollout.keeps_history, rollout.finish = shown, player.keeps_history, None
        self.openings.append(messages)
        self._chats.append(Chat(player, rollout, instructions, messages))
        return self._chats[-1]

    def _answer(self, request: Request, talk: Chat) -> Play[None]:
        yield Generate(talk.player, [talk.latest])
        self._answers.append(answer := read_answer(request, talk))
        self._disobeyed |= disobeys(request.body, answer)
        if request.body.top_logprobs:
            self.rules.tell_once("top_logprobs", "`top_logprobs` is empty: only each sampled token's own is known.")
        request.answer.set_result(answer)
        talk.messages = [*talk.messages, assistant_message(answer.content, answer.calls)]
        self.steps.append(Step())

    def sum_up(self) -> Rollout:
        """The episode's rollout has all its conversations in `messages`, one after another, for whoever reads it."""
        said: Messages = []
        for number, rollout in enumerate(rollouts_of(self.moves)):
            opening = rollout.opening if number and isinstance(rollout.opening, list) else []
            said += [*opening, *rollout.messages, {"role": "assistant", "content": rollout.text}]
        whole = super().sum_up()
        whole.messages = said[:-1]
        return whole

    @property
    def is_cut_short(self) -> bool:
        return super().is_cut_short or self._rejected

    def forfeits(self, least: float) -> bool:
        return self.is_cut_short  # The agent returned no reward, and must earn no more than any that did.

    def counts(self) -> dict[str, int]:
        return super().counts() | {"out_of_calls": int(self.ran_out_of == "calls"), "rejected": int(self._rejected)}


def _same(one: Row, other: Row) -> bool:
    """Whether two messages are equal, but for the space that frameworks trim from the replies that they send back."""
    texts = [m["content"].strip() if m["role"] == "assistant" else m["content"] for m in (one, other)]
    calls = [m.get("tool_calls") or [] for m in (one, other)]
    return bool(one["role"] == other["role"] and texts[0] == texts[1] and calls[0] == calls[1])
