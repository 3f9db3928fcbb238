"""Environments in the classic interface of `verifiers`."""

import verifiers as vf
from datasets import Dataset

torn_down = []


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def right(parser, completion, answer):
    return float(parser.parse_answer(completion) == answer)


def shortest(completions) -> list[float]:
    lengths = [len(completion[-1]["content"]) for completion in completions]
    return [float(length == min(lengths)) for length in lengths]


class Nagging(vf.MultiTurnEnv):
    async def env_response(self, messages, state):
        if messages[-1]["content"] == "Break.":
            raise vf.InfraError("The sandbox is gone.")
        return [vf.UserMessage(content="Are you sure?")]

    @vf.teardown
    async def note(self):
        torn_down.append(self)


def load_environment(kind="single", evaluation=True):
    def rows(numbers):
        return Dataset.from_list([{"question": f"{n}+1?", "answer": str(n + 1)} for n in numbers])

    parser = vf.XMLParser(["answer"])
    usual = {
        "dataset": rows(range(20)),
        "eval_dataset": rows([19, 20, 21]) if evaluation else None,
        "system_prompt": "Use tags.",
        "parser": parser,
        "rubric": vf.Rubric([right, shortest], [1.0, 0.25], parser),
    }
    if kind == "tools":
        return vf.ToolEnv(tools=[add], **usual)
    return Nagging(**usual) if kind == "nagging" else vf.SingleTurnEnv(**usual)
