"""Each family's marks around a thought, as the `<think>` tags that rewards look for."""

import re

OPEN, CLOSE = "<think>", "</think>"
# Special tokens that mark a thought, which would vanish with the others when a reply is decoded.
TOKENS = {OPEN, CLOSE, "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|channel|>"}
# The marks of Mistral, Gemma 4 and gpt-oss, in that order.
OPENINGS = re.compile(r"\[THINK\]|<\|channel>(?:thought\n?)?|<\|channel\|>analysis<\|message\|>")
CLOSINGS = re.compile(r"\[/THINK\]|<channel\|>|<\|end\|><\|start\|>assistant")
FINAL_CHANNEL = "<|channel|>final<|message|>"


def tagged(text: str) -> str:
    """The text, which must still have its special tokens, with each family's marks turned into `<think>` tags."""
    return CLOSINGS.sub(CLOSE, OPENINGS.sub(OPEN, text)).replace(FINAL_CHANNEL, "")


def is_left_open(prompt: str, reply: str) -> bool:
    """Whether the prompt ends by opening a thought that the reply never closes."""
    return tagged(prompt).rstrip().endswith(OPEN) and CLOSE not in reply


def after_thought(reply: str) -> str:
    """What a reply says once it has finished thinking, which is nothing if it never does."""
    said = reply.rpartition(CLOSE)[2]
    return "" if said.lstrip().startswith(OPEN) else said.strip()
