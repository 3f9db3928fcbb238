"""A reasoner and a tool user, who go on until their answers agree."""

import re
import threading
from dataclasses import dataclass, replace

from etude.envs.teams.excerpts import FORMAT_PENALTY, excerpt, what_it_printed
from etude.envs.teams.protocol import Environment, Outcome
from etude.images import readable
from etude.rewards.extraction import HEDGED, final_answer
from etude.rewards.types import Attempt, Context
from etude.rewards.verifiers import Math
from etude.tasks.snippets import code_of
from etude.types import Problem

REASONER, TOOL = "reasoner", "tool"
REQUESTS = {
    REASONER: "Reason step by step, and put the final answer in \\boxed{}.",
    TOOL: "Write a Python program that works out the answer and prints it as its last line, in a ```python block.",
}


@dataclass(frozen=True)
class Working:
    problem: Problem
    reasoning: str = ""
    answer: str | None = None
    right: bool = False
    """Whether the reasoner's answer is right. Rewards use it, and no prompt shows it."""
    history: tuple[str, ...] = ()


def _stated_answer(text: str, question: str = "") -> str | None:
    answer = final_answer(text, True, question)
    return None if answer is HEDGED else answer


def _printed_answer(output: str) -> str | None:
    """The last line, less any label or sentence around the answer."""
    line = output.strip().rpartition("\n")[2].rpartition(": ")[2]
    return _stated_answer(line) if re.search(r"(?<![\\\w{])[A-Za-z]{2,} .*\d|\d [A-Za-z]{2}", line) else line


class Mathematics(Environment):
    roles = (REASONER, TOOL)
    solo = REASONER

    def __init__(self) -> None:
        self._verifier = Math(None)
        self._lock = threading.Lock()

    @property
    def runs_code(self) -> bool:  # type: ignore[override]
        return not self.alone

    def start(self, problem: Problem) -> Working:
        self._verifier.check([problem])
        return Working(problem)

    def copy(self, state: Working) -> Working:
        return state

    def prompt(self, state: Working, role: str) -> str:
        question = [message["content"] for message in state.problem.messages]
        advice = ["Either may have been wrong."] if state.history else []
        return "\n\n".join([*question, *state.history, *advice, REQUESTS[role]])

    def step(self, state: Working, role: str, reply: str) -> Outcome:
        problem = state.problem
        if role == REASONER:
            answer = _stated_answer(reply, readable(problem.messages[-1]["content"]))
            right = self._same(answer, problem)
            after = replace(state, reasoning=reply.rpartition("</think>")[2], answer=answer, right=right)
            return Outcome(after, right, right if answer else FORMAT_PENALTY, self.alone, right)

        code = code_of(reply)
        ran = self.sandbox.run(code)
        answer = None if ran.error else _printed_answer(ran.output)
        agreed = bool(state.answer) and self._same(answer, replace(problem, answer=state.answer))
        record = (
            f"In turn {len(state.history) + 1} the reasoner wrote:\n{excerpt(state.reasoning, 600)}\n"
            f"The tool user wrote:\n```python\n{excerpt(code, 600)}\n```\n{what_it_printed(ran)}\n"
            f"They disagreed: {state.answer or 'no answer':.100} against {answer or 'no answer':.100}."
        )
        local = self._same(answer, problem) if answer else FORMAT_PENALTY
        return Outcome(replace(state, history=(*state.history, record)), state.right, local, agreed, state.right)

    def _same(self, answer: str | None, problem: Problem) -> bool:
        if not answer:
            return False
        with self._lock:
            return self._verifier([Attempt(problem, f"\\boxed{{{answer}}}", [])], Context())[0].value == 1

    def close(self) -> None:
        self._verifier.close()
