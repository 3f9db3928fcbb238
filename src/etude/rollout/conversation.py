"""Between an environment's text and a policy's tokens. Sampled ids are never tokenised again."""

from bisect import bisect_left
from collections.abc import Sequence

from etude.envs.tool_format import assistant_message
from etude.protocols import Prompt, Reply
from etude.rollout.driver import Player
from etude.types import Rollout
from etude.utils.seeds import derive_seed


class Conversation:
    """A prompt with the replies and observations that follow it, which are trained as one sequence."""

    def __init__(self, player: Player, whole: Rollout) -> None:
        self.player = player
        self.whole = whole
        """The first reply's rollout, to which each later observation and reply is added."""
        self.latest = whole
        """The rollout of the latest reply, whose prompt is all that came before it."""
        self.reply: Reply | None = None
        """The latest reply, once it has been read."""

    def read(self, reads_calls: bool = True) -> Reply:
        """Take in `latest` once it is sampled. If it calls tools, the reply's text is what it says beside the calls."""
        whole, latest, tools = self.whole, self.latest, self.player.tools
        if latest is not whole:
            whole.tokens += latest.tokens
            whole.logprobs += latest.logprobs
            whole.finish, whole.stopped_by_text = latest.finish, latest.stopped_by_text
            whole.text, whole.in_thought = latest.text, latest.in_thought
        self.reply = Reply("<think>" * latest.in_thought + latest.text)
        if tools and reads_calls and latest.finish == "stop" and not latest.in_thought:
            closing = sorted(self.player.prompter.turn_ends)[:1] if latest.stopped_by_text else []
            said, calls = tools.read(latest.prompt, latest.tokens + closing)
            if calls:
                self.reply = Reply(said)
                self.reply.tool_calls = calls
        self.reply.truncated = latest.finish == "length"
        return self.reply

    def extend(self, observation: Prompt, token_budget: int | None = None) -> bool:
        """Add an observation, and make `latest` the next reply's rollout. With no room to reply, return False."""
        whole, latest, reply, player = self.whole, self.latest, self.reply, self.player
        assert reply is not None
        messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        if player.tools and reply.tool_calls:
            said = assistant_message(str(reply), reply.tool_calls)
            results = [message["content"] for message in messages]
            inserted = player.tools.after(reply.tool_calls, results, self._stop_token())
        else:
            said = {"role": "assistant", "content": str(reply)}
            inserted = player.prompter.between_replies(player.prompter.defused(messages), self._stop_token())
        sequence = latest.prompt + latest.tokens + inserted
        limits = [player.context_length, token_budget and len(whole.prompt) + token_budget]
        room = min(filter(None, limits), default=1 << 30) - len(sequence)
        if room <= 0:
            return False
        whole.inserted[len(whole.tokens)] = inserted
        whole.messages += [said, *messages]
        seed = derive_seed(whole.seed, len(whole.tokens))
        self.latest = Rollout(sequence, seed, limit=room, keeps_history=latest.keeps_history, history=latest.history)
        self.reply = latest.history = None
        return True

    def _stop_token(self) -> int | None:
        """The token that ended the latest reply's turn, if any did. A stop string may name a special token."""
        if not self.latest.tokens or self.latest.finish != "stop":
            return None
        last = self.latest.tokens[-1]
        return last if self.latest.ends_in_stop_token or self.player.prompter.is_special(last) else None

    def close(self) -> None:
        """Let the engine drop the conversation's cache."""
        self.latest.history = None


def cut_at_stop(rollout: Rollout, stops: Sequence[str], player: Player) -> bool:
    """End a sampled reply with the token that completes a stop string, and its text before that string."""
    if not (places := [place for stop in stops if (place := rollout.text.find(stop)) >= 0]):
        return False

    def has_stopped(count: int) -> bool:
        [text] = player.prompter.transcribe([rollout.tokens[:count]])
        return any(stop in text for stop in stops)

    count = bisect_left(range(len(rollout.tokens)), True, key=has_stopped)
    del rollout.tokens[count:], rollout.logprobs[count:]
    rollout.text, rollout.finish, rollout.stopped_by_text = rollout.text[: min(places)], "stop", True
    return True
