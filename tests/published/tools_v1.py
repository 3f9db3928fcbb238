"""A taskset of `verifiers.v1` whose tool has a server of its own."""

import verifiers.v1 as vf
from sums_v1 import Sums

__all__ = ["SumsWithTools"]


class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "calculator"

    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        return a + b


class SumsWithTools(Sums):
    @classmethod
    def toolsets(cls, config):
        return [Calculator(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Calculator.run()
