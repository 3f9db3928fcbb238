"""From a chat request to a prompt's tokens, and from the sampled tokens to its answer. Agents and `serve` share it."""

from dataclasses import replace

from etude.envs.agents.chat import Answer, Refusal, Request
from etude.models import thoughts
from etude.models.turns import in_plain_turns
from etude.rollout.conversation import Conversation, cut_at_stop
from etude.rollout.detokenizer import token_texts
from etude.rollout.driver import Player
from etude.types import Messages, Problem

# A row's prompt that ends with the assistant's turn is continued. OpenAI's API opens a new turn.
NEW_TURN = {"chat_template_kwargs": {"add_generation_prompt": True, "continue_final_message": False}}


class ContextExceeded(Refusal):
    """OpenAI's error for a request that leaves no room for its reply."""

    def __init__(self, context: int | None, cause: str = "These messages") -> None:
        message = f"{cause} fill the model's context: its maximum context length is {context} tokens."
        super().__init__(message, code="context_length_exceeded", param="messages")


def shown_messages(player: Player, messages: Messages, instructions: str) -> Messages:
    """A request's messages in a form that the player's chat template writes, with the instructions added."""
    if instructions:  # In the last user turn, since a system turn would displace the run's or the template's.
        place = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
        told = messages[place] | {"content": f"{messages[place]['content']}\n\n{instructions}"}
        messages = [*messages[:place], told, *messages[place + 1 :]]
    return messages if player.tools and player.tools.native else in_plain_turns(messages)


def as_problem(player: Player, shown: Messages, continues: bool, place: str) -> Problem:
    """The messages as a problem. If it `continues`, the reply goes on from a last message of the assistant's."""
    return Problem(player.prompter.defused(shown), None, {} if continues else NEW_TURN, place)


def prompt_tokens(player: Player, problem: Problem) -> list[int]:
    """The problem's tokens. It is refused if they leave no room for a reply."""
    if player.context_length and player.prompter.overlong(problem, player.context_length - 1):
        raise ContextExceeded(player.context_length)
    return player.prompter.encode(problem)


def read_answer(request: Request, talk: Conversation) -> Answer:
    """The answer in the conversation's latest rollout, which has been sampled and has its text."""
    body, latest = request.body, talk.latest
    was_cut = cut_at_stop(latest, request.stops, talk.player)
    reply = talk.read(reads_calls=body.tool_choice != "none" and not was_cut)
    if body.parallel_tool_calls is False:
        reply.tool_calls = reply.tool_calls[:1]
    if was_cut:  # The client's history lacks the stop string that the model wrote, so it cannot be continued.
        talk.reply = None
    content = reply.rpartition(thoughts.CLOSE)[2].strip() if body.wants_json else str(reply)
    answer = Answer(content, reply.tool_calls, reply.truncated, len(latest.prompt), len(latest.tokens))
    texts = token_texts(latest.reply, talk.player.prompter) if body.logprobs else []
    return replace(answer, logprobs=list(zip(texts, latest.logprobs, strict=False)))  # The stop token has no text.
