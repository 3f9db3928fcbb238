"""A taskset in the current interface of `verifiers`."""

import itertools

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    answer: str


class Sum(vf.Task[SumData]):
    @vf.reward(weight=2.0)
    async def right(self, trace: vf.Trace) -> float:
        assert trace.last_reply != "Break."
        return float(trace.last_reply == self.data.answer)

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class SumsConfig(vf.TasksetConfig):
    first: int = 0


class Sums(vf.Taskset[Sum, SumsConfig]):
    INFINITE = True

    def load(self):
        for n in itertools.count(self.config.first):
            yield Sum(SumData(prompt=f"{n}+1?", system_prompt="Be brief.", answer=str(n + 1)), self.config.task)
