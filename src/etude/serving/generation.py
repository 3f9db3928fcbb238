"""One reply on its way from the engine to whoever asked for it."""

from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace

from etude.engines.live import LiveRollout
from etude.envs.agents.chat import Request
from etude.rollout.answering import read_answer
from etude.rollout.conversation import Conversation
from etude.rollout.driver import Player
from etude.serving.text_stream import TextStream


@dataclass(slots=True, eq=False, kw_only=True)
class Generation(LiveRollout):
    """The rollout that answers a request. It settles the request's `answer`, and ends early if that is cancelled."""

    request: Request
    player: Player
    _stream: TextStream | None = field(default=None, init=False)
    _on_text: Callable[[str], object] = field(default=len, init=False)

    def stream_to(self, on_text: Callable[[str], object]) -> None:
        """Have the engine's thread call `on_text` with each piece of the reply, the last before it is answered."""
        self._stream, self._on_text = TextStream(self.request, self.player), on_text

    def on_tokens(self) -> bool:
        if self.request.answer.done():
            return False
        try:
            if self.finish:
                self._answer()
            elif self._stream and (piece := self._stream.advance(self.tokens)):
                self._on_text(piece)
        except Exception as error:  # It must not end the other replies of the batch.
            self.fail(error)
        return True

    def _answer(self) -> None:
        prompter = self.player.prompter
        [self.text] = prompter.transcribe([self.reply])
        self.in_thought = prompter.leaves_thought_open(self.prompt, self.text)
        # Reading may cut a rollout's tokens short, which the engine must not see.
        copy = replace(self, tokens=list(self.tokens), logprobs=list(self.logprobs))
        answer = read_answer(self.request, Conversation(self.player, copy))
        if self._stream and (rest := self._stream.rest(answer.content)):
            self._on_text(rest)
        with suppress(InvalidStateError):  # It may have been cancelled meanwhile.
            self.request.answer.set_result(answer)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.request.answer.set_exception(error)
