"""An environment of `verifiers.v1` that answers every reply."""

import verifiers.v1 as vf
from sums_v1 import Sums

__all__ = ["Nagging", "Sums"]


class NaggingConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Nagging(vf.Env[NaggingConfig]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated:
                segment = await interaction.turn("Are you sure?")
