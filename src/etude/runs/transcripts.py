"""Reading transcripts.jsonl."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from textwrap import indent

from etude.images import readable
from etude.types import Row


def at_step(rows: Iterable[Row], step: int | None) -> list[Row]:
    """The episodes of `step`, or of the last step if it is None."""
    found: list[Row] = []
    for row_step, episodes in groupby(rows, itemgetter("step")):
        if step in (None, row_step):
            found = list(episodes)
    return found


def prompt_text(prompt: str | list[Row]) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(map(_message_text, prompt))


def _message_text(message: Row) -> str:
    calls = (call.get("function", call) for call in message.get("tool_calls") or [])
    made = "".join(f" {call.get('name')}({call.get('arguments')})" for call in calls)
    return f"{message['role']}: {message['content']}{made}"


def reward_text(candidate: Row) -> str:
    if candidate["reward"] is None:
        return "abandoned"
    parts = [f"{name} {candidate[name]:.3g}" for name in ("team", "local") if isinstance(candidate.get(name), float)]
    parts += ["cut off"] * (candidate["finish"] == "length")
    return f"reward {candidate['reward']:.3g}" + (f" ({', '.join(parts)})" if parts else "")


def outcome_text(episode: Row) -> str:
    return {True: ": solved", False: ": not solved", None: ""}[episode["success"]]


def transcript_text(episode: Row) -> str:
    lines = [f"Step {episode['step']}, {episode['place']}{outcome_text(episode)}"]
    for move in episode["moves"]:
        lines += ["", f"Turn {move['turn']}, {move['role']}", indent(prompt_text(move["prompt"]), "  | ", bool)]
        for index, candidate in enumerate(move["candidates"]):
            lines.append(f"  {index + 1}. {reward_text(candidate)}{'  <- chosen' if index == move['chosen'] else ''}")
            lines.append(indent(candidate["text"], "     "))
    return readable("\n".join(lines))
