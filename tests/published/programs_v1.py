"""A taskset of `verifiers.v1` whose reward runs the reply."""

import verifiers.v1 as vf

__all__ = ["Programs"]


class Program(vf.Task[vf.TaskData]):
    @vf.reward
    async def runs(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        return float((await runtime.run(["sh", "-c", trace.last_reply], {})).exit_code == 0)


class Programs(vf.Taskset[Program, vf.TasksetConfig]):
    def load(self):
        return [Program(vf.TaskData(prompt="Succeed."), self.config.task)]
