"""A step's batch: problems from the curriculum, played by the runner, with what is logged about them."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from etude.config import Config
from etude.errors import EtudeError
from etude.protocols import Allocator, Curriculum
from etude.rollout.driver import Work
from etude.rollout.failures import KINDS
from etude.rollout.inclusion import InclusionSampler
from etude.rollout.runner import Played, Runner
from etude.rollout.team_episode import TeamEpisode, team_metrics
from etude.runs.metrics import Timed
from etude.types import Group, Problem, Row, Sample, Stateful, rollouts_of
from etude.utils import plugins


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    metrics: Row
    transcripts: list[Row]
    lookahead_tokens: int = 0
    """The tokens that were sampled only to find what a team's candidates lead to."""
    demonstrations: list[Sample] = field(default_factory=list)
    """The replies to imitate. A batch has either these or groups."""

    @property
    def tokens(self) -> int:
        return self.lookahead_tokens + sum(len(rollout.tokens) for rollout in rollouts_of(self.groups))


class Collector:
    """Makes each step's batch. Its `parts` are what a checkpoint must hold for that, by name."""

    def __init__(
        self,
        config: Config,
        curriculum: Curriculum,
        runner: Runner,
        allocator_for: Callable[[str], Allocator],
        take_logged: Callable[[], Row] = dict,
    ) -> None:
        """`take_logged` gives what rewards and tools have logged since it was last called."""
        self._config, self._curriculum, self.runner, self._take_logged = config, curriculum, runner, take_logged
        spec = runner.rules.spec
        # A team's roles have lengths and rewards of their own, so each has its own allocator.
        names = {role: f"allocator.{role}" for role in spec.roles} if config.team.use else {spec.roles[0]: "allocator"}
        self._inclusions = {role: InclusionSampler(allocator_for(role), config.seed) for role in names}
        self._allocator = self._inclusions[spec.roles[0]].allocator
        self.parts: dict[str, Stateful] = {"environment": runner} | {names[r]: self._inclusions[r] for r in names}
        if config.engine.depth > 1 and plugins.overrides(self._allocator, Allocator, "more_problems"):
            raise EtudeError(
                f"allocation.use={config.allocation.use} draws more problems within a batch, and a curriculum learns "
                "from its draws in order, so engine.queue_depth must be 0 or 1."
            )

    def collect(self) -> Work[Batch]:
        whole, draw, count = Played(), Timed(self._draw), self._config.rollout.problems
        while count:
            whole.add((yield from self.runner.run(draw(count), self._config.rollout.group, self._inclusions)))
            count = self._more_problems(whole.groups)
        metrics = dict(self._allocator.metrics) | self._take_logged() | {"curriculum/seconds": draw.seconds}
        metrics |= self._episode_metrics(whole)
        if not (teams := [episode for episode in whole.episodes if isinstance(episode, TeamEpisode)]):
            return Batch(whole.groups, metrics, [])
        if self.runner.rules.branching:
            metrics |= _over_moves(whole.allocations)
        metrics |= team_metrics(teams, reports_success := self.runner.traits.reports_success)
        transcripts = [episode.transcript(reports_success) for episode in teams[: self._config.team.transcripts]]
        return Batch(whole.groups, metrics, transcripts, sum(episode.lookahead_tokens for episode in teams))

    def _episode_metrics(self, played: Played) -> Row:
        counts = Counter(f"failed/{episode.failure.kind}" for episode in played.episodes if episode.failure)
        for episode in played.episodes:
            counts.update(episode.counts())
        if self.runner.rules.spec.max_failures is None or not played.episodes:
            return dict(counts)
        replies = statistics.fmean(len(episode.steps) for episode in played.episodes)
        return {f"failed/{kind}": 0 for kind in KINDS} | dict(counts) | {"replies": replies}

    def _draw(self, count: int) -> list[Problem]:
        drawn = self._curriculum.draw(count)
        drawn = drawn.tolist() if hasattr(drawn, "tolist") else drawn
        if not (isinstance(drawn, list | tuple) and all(isinstance(problem, Problem) for problem in drawn)):
            source = plugins.place_of(self._curriculum, "draw")
            raise EtudeError(f"{source} returned {drawn!r:.80}. It must return a list of `run.problems`.")
        if len(drawn) != count:
            source = plugins.place_of(self._curriculum, "draw")
            raise EtudeError(f"{source} was asked for {count} problems, and returned {len(drawn)}.")
        return list(drawn)

    def _more_problems(self, groups: list[Group]) -> int:
        count = self._allocator.more_problems(groups)
        if not (hasattr(count, "__index__") and count >= 0):
            source = plugins.place_of(self._allocator, "more_problems")
            raise EtudeError(f"{source} returned {count!r:.80}. It must return a whole number, or 0 for none.")
        return int(count)


def _over_moves(allocations: Sequence[Row]) -> Row:
    """The allocators' metrics for a whole step: the sum of their seconds, and the mean of the rest."""
    values: dict[str, list[float]] = defaultdict(list)
    for metrics in allocations:
        for name, value in metrics.items():
            values[name].append(value)
    return {name: sum(each) if name.endswith("seconds") else statistics.fmean(each) for name, each in values.items()}
