"""A team's batch: AT-GRPO's tree, or whole episodes for the controls."""

import copy
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from etude.allocation.dynamic import Dynamic
from etude.allocation.full import Full
from etude.config import Config
from etude.runs.metrics import batch_metrics
from etude.seeds import derive_seed
from etude.teams.episodes import Episode, Team, as_group
from etude.types import Allocator, Group, Problem, Row, State, Stateful

ROLE_METRICS = {"reward": "reward", "reward/team": "team", "reward/local": "local"} | {
    name: name for name in ("length", "truncated", "entropy", "informative")
}


class TeamCollector:
    def __init__(self, config: Config, team: Team, allocator: Allocator) -> None:
        self._config = config
        self._team = team
        self._branches = config.team.method == "at-grpo"
        # Dynamic sampling draws more problems, so it stands above the tree. The others work at each node.
        self._dynamic = allocator if isinstance(allocator, Dynamic) else None
        at_nodes = Full(1, config.rollout.group) if self._dynamic else allocator
        self._allocators = {role: copy.deepcopy(at_nodes) for role in team.referee.roles}
        self._episodes: list[Episode] = []
        self._waves: dict[str, list[float]] = defaultdict(list)
        self.parts: dict[str, Stateful] = {f"allocator.{role}": own for role, own in self._allocators.items()}
        self.parts["environment"] = self
        self.drawn = 0

    def collect(self, draw: Callable[[int], list[Problem]]) -> list[Group]:
        self._episodes = []
        self._waves.clear()
        sample = partial(self._sample, draw)
        return self._dynamic.fill(sample) if self._dynamic else sample(self._config.rollout.problems)

    def _sample(self, draw: Callable[[int], list[Problem]], count: int) -> list[Group]:
        config, problems = self._config, draw(count)
        seeds = [derive_seed(config.seed, "team", self.drawn + index) for index in range(len(problems))]
        self.drawn += len(problems)
        if not self._branches:
            apart = self._team.play_apart(problems, config.rollout.group, seeds)
            self._episodes += [episode for own in apart for episode in own]
            return list(map(as_group, apart))
        greedy = config.team.continuation == "greedy"
        episodes = self._team.play(problems, seeds, self._allocators, greedy, self._note_wave)
        self._episodes += episodes
        return [node for episode in episodes for node in episode.nodes]

    def _note_wave(self, allocator: Allocator) -> None:
        for name, value in allocator.metrics.items():
            self._waves[name].append(value)

    def take_metrics(self) -> Row:
        episodes = self._episodes
        row: Row = {
            "accuracy": statistics.fmean(episode.success for episode in episodes),
            "turns": statistics.fmean(episode.nodes[-1].labels["turn"] for episode in episodes),
        }
        for role in self._team.referee.roles:
            own = batch_metrics([node for e in episodes for node in e.nodes if node.labels["role"] == role])
            wanted = [name for name in ROLE_METRICS if self._branches or name != "informative"]
            row |= {f"role/{role}/{ROLE_METRICS[name]}": own.get(name) for name in wanted}
        for name, values in self._waves.items():
            row[name] = sum(values) if name.endswith("seconds") else statistics.fmean(values)
        return row | (self._dynamic.metrics if self._dynamic else {})

    def transcripts(self) -> list[Row]:
        return transcripts_of(self._episodes[: self._config.team.transcripts])

    def state(self) -> State:
        return {"opened": self.drawn}

    def restore(self, state: State) -> None:
        self.drawn = state["opened"]


def transcripts_of(episodes: Sequence[Episode]) -> list[Row]:
    return [
        {
            "place": episode.problem.place,
            "success": episode.success,
            "moves": [
                node.labels
                | {
                    "policy": node.policy,
                    "chosen": node.rollouts.index(chosen),
                    "candidates": [
                        {"text": r.text, "reward": r.reward, "finish": r.finish, **r.details} for r in node.rollouts
                    ],
                }
                for node, chosen in zip(episode.nodes, episode.chosen, strict=True)
            ],
        }
        for episode in episodes
    ]
