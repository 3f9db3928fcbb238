"""A question is an episode of one turn. With tools, each round of calls is one turn more.

These environments pay nothing: the run's reward functions score the finished episodes, as one batch.
"""

from collections.abc import Sequence
from concurrent.futures import Future

from etude.envs.spec import EnvSpec
from etude.envs.tool_calls import Call, Result
from etude.envs.tool_format import tool_message
from etude.envs.toolbox import Toolbox
from etude.errors import EtudeError
from etude.protocols import Env, Reply, Step
from etude.utils.threads import in_thread

ENDED = Step(done=True)


class Question(Env):
    def step(self, reply: Reply) -> Step:
        return ENDED


class QuestionWithTools(Env):
    def __init__(self, toolbox: Toolbox, rounds: int, logged: dict[str, list[float]]) -> None:
        self._toolbox, self._rounds, self._logged = toolbox, rounds, logged

    def step(self, reply: Reply) -> Step | Future[Step]:
        if not (reply.tool_calls and self._rounds):
            return ENDED
        self._rounds -= 1
        started = self._toolbox.start(reply.tool_calls)
        if all(isinstance(call, Result) for call in started):
            return self._answer(reply.tool_calls, self._toolbox.results(started))
        return in_thread(lambda: self._answer(reply.tool_calls, self._toolbox.results(started)))

    def _answer(self, calls: Sequence[Call], results: Sequence[Result]) -> Step:
        if fatal := [result.text for result in results if result.is_fatal]:
            raise EtudeError(fatal[0])
        self._logged["tool_failures"].extend([float(result.failed) for result in results])
        return Step(observation=[tool_message(call, result.text) for call, result in zip(calls, results, strict=True)])


QUESTION = EnvSpec("Question", lambda _: Question(), max_moves=1, pays=False)


def with_tools(toolbox: Toolbox, rounds: int, logged: dict[str, list[float]]) -> EnvSpec:
    return EnvSpec("Tools", lambda _: QuestionWithTools(toolbox, rounds, logged), max_moves=rounds + 1, pays=False)
