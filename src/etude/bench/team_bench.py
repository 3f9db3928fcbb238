"""A team's policies, seated at its environment."""

from collections.abc import Mapping, Sequence
from itertools import count, islice

from etude.bench.base import Bench
from etude.bench.evaluation import Play
from etude.bench.player import Player
from etude.config import Config
from etude.models.source import ModelSource
from etude.rewards.types import Context
from etude.seeds import derive_seed
from etude.teams.collector import TeamCollector
from etude.teams.episodes import Seat, Team, as_group
from etude.teams.referee import Referee
from etude.types import ACTOR, Allocator, Collector, Group, Problem, Sampling


class TeamBench(Bench):
    def __init__(self, config: Config, sources: Mapping[str, ModelSource], referee: Referee, trainable: bool) -> None:
        super().__init__(config, sources, Context(), trainable)
        self._referee = referee

    def collector(self, allocator: Allocator) -> Collector:
        return TeamCollector(self.config, self._team(self.sampling), allocator)

    def playing(self, sampling: Sampling, seed: int, player: Player | None = None) -> Play:
        seeds = (derive_seed(seed, number) for number in count())

        def play(problems: Sequence[Problem], size: int) -> list[Group]:
            # A warm start is measured as a team whatever the method, so that the controls can share it.
            with self._referee.playing(alone=player is None and self.config.team.method == "single"):
                apart = self._team(sampling, player).play_apart(problems, size, list(islice(seeds, len(problems))))
            return list(map(as_group, apart))

        return play

    def _team(self, sampling: Sampling, everywhere: Player | None = None) -> Team:
        roles, seats = self._referee.roles, {}
        for index, role in enumerate(roles):
            name = ACTOR if list(self.players) == [ACTOR] else roles[(index + self.config.team.swap) % len(roles)]
            player = everywhere or self.players[name]
            seats[role] = Seat(name, player.source.prompter, player.engine)
        return Team(self._referee, seats, sampling, self.config.team.turns)
