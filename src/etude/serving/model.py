"""A loaded model, with the prompt and the sampling that its run evaluated it with."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from etude.envs.agents.api import role_of
from etude.envs.agents.chat import Refusal, Request
from etude.envs.agents.request_images import RequestImages
from etude.rollout.answering import ContextExceeded, as_problem, prompt_tokens, shown_messages
from etude.rollout.driver import Player
from etude.serving.generation import Generation
from etude.serving.requests import SampledBody
from etude.types import Messages, Problem, Row, Sampling
from etude.utils.console import NoteOnce

PLACE = "the request"
# The limit on a reply, for a model that states no context length.
MAX_TOKENS = 1_000_000
KEPT_TOOL_SETS = 64


@dataclass(frozen=True)
class Defaults:
    """What a request gets, unless it says otherwise."""

    sampling: Sampling
    opening: Messages = field(default_factory=list)
    """The messages that all of the run's prompts began with: a system message, worked turns, or both."""
    fetches_images: bool = False


class ServedModel:
    """Turns requests into rollouts for its engines. Any thread may do so, while one runs the engines."""

    def __init__(self, players: Mapping[str, Player], defaults: Defaults) -> None:
        """`players` has each policy, by the name that a request gives as its `model`."""
        self.players, self.defaults = players, defaults
        self._note_once = NoteOnce()
        self._offering = lru_cache(KEPT_TOOL_SETS)(self._offering_json)

    def begin(self, request: Request) -> Generation:
        """The rollout that will answer this request. It raises a `Refusal` or an `EtudeError` for a bad one."""
        body, images = request.body, RequestImages(self.defaults.fetches_images)
        assert isinstance(body, SampledBody)
        role = role_of(body.model, list(self.players))
        player = self._offering(role, json.dumps([request.tools, body.chat_template_kwargs or {}]))
        messages = shown_messages(player, self._with_opening(request.messages(images)), request.instructions)
        prompt = prompt_tokens(player, _problem(player, messages, body.continue_final_message))
        if player.context_length and len(prompt) + (request.max_tokens or 0) > player.context_length:
            cause = f"These messages' {len(prompt)} tokens and max_tokens={request.max_tokens} more than"
            raise ContextExceeded(player.context_length, cause)
        for name in body.unsupported:
            self._note_once(f"A request has set `{name}`, which Etude ignores.", name)
        return Generation(
            prompt,
            body.rollout_seed,
            limit=request.max_tokens or self.defaults.sampling.max_tokens,
            stop=request.stops,
            sampling=replace(body.sampling(self.defaults.sampling), max_tokens=MAX_TOKENS),
            request=request,
            player=player,
        )

    def _offering_json(self, role: str, offered: str) -> Player:
        """The role's player with a request's tools and template arguments, which `offered` holds as JSON."""
        (tools, chat_args), player = json.loads(offered), self.players[role]
        _check_template_arguments(chat_args, player)
        return player.offering(tools, chat_args) if tools or chat_args else player

    def _with_opening(self, messages: Messages) -> Messages:
        """The messages after the run's opening, unless they have a system message. No worked turn is given twice."""
        if messages[0]["role"] == "system":
            return messages
        opening = self.defaults.opening
        worked = [message for message in opening if message["role"] != "system"]
        return [*opening, *messages[len(worked) if _begins_with(messages, worked) else 0 :]]


def _begins_with(messages: Messages, start: Messages) -> bool:
    return len(messages) > len(start) and messages[: len(start)] == start


def _problem(player: Player, messages: Messages, continues: bool) -> Problem:
    """The messages as a problem. For a model that was trained on plain text, they are joined into one."""
    if player.prompter.has_template:
        return as_problem(player, messages, continues, PLACE)
    texts = [message["content"] for message in messages]
    row = {"system": texts.pop(0)} if messages[0]["role"] == "system" else {}
    return Problem("\n\n".join(texts), None, row, PLACE)


def _check_template_arguments(chat_args: Row, player: Player) -> None:
    """Refuse the options of transformers' own method, with which a client could run a template of its own."""
    options = inspect.signature(player.prompter.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
    if taken := sorted(options & chat_args.keys()):
        message = f"chat_template_kwargs is for the template's variables, and cannot set `{taken[0]}`."
        raise Refusal(message, param="chat_template_kwargs")
