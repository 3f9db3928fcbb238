"""Between an environment's text and a policy's tokens. Sampled ids are never tokenised again."""

from bisect import bisect_left
from collections.abc import Sequence

from etude.envs.tool_format import assistant_message
from etude.protocols import Prompt, Reply
from etude.rollout.scheduler import Sampler
from etude.types import Rollout
from etude.utils.seeds import derive_seed


def reply_of(rollout: Rollout, sampler: Sampler) -> Reply:
    """With tool calls, its text is what it says beside them."""
    said, calls = "", ()
    if sampler.tools and rollout.finish == "stop" and not rollout.in_thought:
        closing = sorted(sampler.prompter.turn_ends)[:1] if rollout.stopped_by_text else []
        said, calls = sampler.tools.read(rollout.prompt, rollout.tokens + closing)  # type: ignore[assignment]
    reply = Reply(said if calls else "<think>" * rollout.in_thought + rollout.text)
    reply.truncated, reply.tool_calls = rollout.finish == "length", calls
    return reply


def extend(
    whole: Rollout, latest: Rollout, reply: Reply, observation: Prompt, sampler: Sampler, token_budget: int | None
) -> Rollout | None:
    """Add an observation to `whole`, whose last reply was sampled as `latest`. Returns the next reply, unsampled.

    Returns None, and adds nothing, if that would leave no room to reply.
    """
    messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    stop = _stop_token(latest, sampler)
    if sampler.tools and reply.tool_calls:
        said = assistant_message(str(reply), reply.tool_calls)
        results = [message["content"] for message in messages]
        inserted = sampler.tools.after(reply.tool_calls, results, stop)
    else:
        said = {"role": "assistant", "content": str(reply)}
        inserted = sampler.prompter.between_replies(sampler.prompter.defused(messages), stop)
    sequence = latest.prompt + latest.tokens + inserted
    limits = [sampler.context_length, token_budget and len(whole.prompt) + token_budget]
    room = min(filter(None, limits), default=1 << 30) - len(sequence)
    if room <= 0:
        return None
    whole.inserted[len(whole.tokens)] = inserted
    whole.messages += [said, *messages]
    following = Rollout(sequence, derive_seed(whole.seed, len(whole.tokens)), limit=room)
    following.history, following.keeps_history, latest.history = latest.history, latest.keeps_history, None
    return following


def _stop_token(rollout: Rollout, sampler: Sampler) -> int | None:
    """The token that ended its turn, if any did. A stop string may name a special token."""
    if not rollout.tokens or rollout.finish != "stop":
        return None
    last = rollout.tokens[-1]
    return last if rollout.ends_in_stop_token or sampler.prompter.is_special(last) else None


def absorb(whole: Rollout, latest: Rollout) -> None:
    """Add a later reply, once it is sampled, to its conversation."""
    whole.tokens += latest.tokens
    whole.logprobs += latest.logprobs
    whole.finish, whole.stopped_by_text, whole.text = latest.finish, latest.stopped_by_text, latest.text
    whole.in_thought = latest.in_thought


def cut_at_stop(rollout: Rollout, stops: Sequence[str], sampler: Sampler) -> bool:
    """End a sampled reply with the token that completes a stop string, and its text before that string."""
    if not (places := [place for stop in stops if (place := rollout.text.find(stop)) >= 0]):
        return False

    def has_stopped(count: int) -> bool:
        [text] = sampler.prompter.transcribe([rollout.tokens[:count]])
        return any(stop in text for stop in stops)

    count = bisect_left(range(len(rollout.tokens)), True, key=has_stopped)
    del rollout.tokens[count:], rollout.logprobs[count:]
    rollout.text, rollout.finish, rollout.stopped_by_text = rollout.text[: min(places)], "stop", True
    return True


def token_texts(tokens: list[int], sampler: Sampler) -> list[str]:
    """The text that each token adds. A character of several tokens goes to the last of them."""
    texts, start, shown = [], 0, 0
    for end in range(1, len(tokens) + 1):
        # With the token before, since a tokenizer may drop its first token's space.
        before, after = sampler.prompter.transcribe([tokens[start:shown], tokens[start:end]])
        if after.endswith("\ufffd") and end < len(tokens):
            texts.append("")
        else:
            texts.append(after[len(before) :])
            start, shown = shown, end
    return texts
