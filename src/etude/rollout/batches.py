"""A step's batch: problems from the curriculum, played by the runner, with what is logged about them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from etude.config import Config
from etude.errors import EtudeError
from etude.protocols import Allocator, Curriculum
from etude.rollout.episode import Episode
from etude.rollout.failures import failure_counts
from etude.rollout.lots import Lottery
from etude.rollout.runner import Played, Runner
from etude.rollout.scheduler import Work
from etude.runs.metrics import Timed, batch_metrics
from etude.types import Group, Problem, Row, Stateful, rollouts_of
from etude.utils import plugins

ROLE_METRICS = {"reward": "reward", "reward/team": "team", "reward/local": "local"} | {
    name: name for name in ("length", "truncated", "entropy", "informative")
}


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    metrics: Row
    transcripts: list[Row]
    lookahead_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.lookahead_tokens + sum(len(rollout.tokens) for rollout in rollouts_of(self.groups))


class Collector:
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
        # Each role's moves have lengths and rewards of their own, so each role has its own allocator.
        self._lotteries = {role: Lottery(allocator_for(role), config.seed) for role in spec.roles}
        self._allocator = self._lotteries[spec.roles[0]].allocator
        self.parts: dict[str, Stateful] = {"environment": runner} | {
            f"allocator.{role}" if spec.is_team else "allocator": lottery for role, lottery in self._lotteries.items()
        }
        if config.engine.depth > 1 and plugins.overrides(self._allocator, Allocator, "more_problems"):
            raise EtudeError(
                f"allocation.use={config.allocation.use} draws more problems within a batch, and a curriculum learns "
                "from its draws in order, so engine.queue_depth must be 0 or 1."
            )

    def collect(self) -> Work[Batch]:
        whole, draw, count = Played(), Timed(self._draw), self._config.rollout.problems
        while count:
            played = yield from self.runner.run(draw(count), self._config.rollout.group, self._lotteries)
            whole.add(played)
            count = self._more_problems(whole.groups)
        metrics = dict(self._allocator.metrics) | self._take_logged() | {"curriculum/seconds": draw.seconds}
        if self.runner.rules.spec.max_failures is not None and whole.episodes:
            metrics |= failure_counts([episode.failure for episode in whole.episodes])
            metrics["replies"] = statistics.fmean(len(episode.steps) for episode in whole.episodes)
        if refused := sum(episode.failure.kind == "refused" for episode in whole.episodes if episode.failure):
            metrics["failed/refused"] = refused
        if self.runner.rules.spec.max_moves > 1:
            limits = ["context", "calls"] if self.runner.rules.spec.is_agent else ["context"]
            metrics |= {f"out_of_{limit}": sum(e.ran_out_of == limit for e in whole.episodes) for limit in limits}
        if self.runner.rules.spec.is_agent:
            metrics["rejected"] = sum(episode.rejected for episode in whole.episodes)
        if not self.runner.rules.spec.is_team:
            return Batch(whole.groups, metrics, [])
        if self.runner.rules.branching:
            metrics |= _over_moves(whole.allocations)
        shown = whole.episodes[: self._config.team.transcripts]
        metrics |= self._team_metrics(whole.episodes)
        lookahead = sum(episode.lookahead_tokens for episode in whole.episodes)
        return Batch(whole.groups, metrics, [transcript_of(e, self._solved(e)) for e in shown], lookahead)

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

    def _solved(self, episode: Episode) -> bool | None:
        return episode.success if self.runner.traits.reports_success else None

    def _team_metrics(self, episodes: Sequence[Episode]) -> Row:
        solved = [verdict for episode in episodes if (verdict := self._solved(episode)) is not None]
        row: Row = {
            "accuracy": statistics.fmean(solved) if solved else None,
            "turns": statistics.fmean(episode.nodes[-1].labels["turn"] for episode in episodes) if episodes else None,
        }
        wanted = [name for name in ROLE_METRICS if self.runner.rules.branching or name != "informative"]
        for role in self.runner.rules.spec.roles:
            of_role = batch_metrics([node for e in episodes for node in e.nodes if node.labels["role"] == role])
            row |= {f"role/{role}/{ROLE_METRICS[name]}": of_role.get(name) for name in wanted}
        return row


def _over_moves(allocations: Sequence[Row]) -> Row:
    values: dict[str, list[float]] = defaultdict(list)
    for metrics in allocations:
        for name, value in metrics.items():
            values[name].append(value)
    return {name: sum(each) if name.endswith("seconds") else statistics.fmean(each) for name, each in values.items()}


def transcript_of(episode: Episode, success: bool | None) -> Row:
    moves = [
        node.labels
        | {
            "policy": node.policy,
            "chosen": node.rollouts.index(chosen),
            "candidates": [r.details | {"text": r.text, "reward": r.reward, "finish": r.finish} for r in node.rollouts],
        }
        for node, chosen in zip(episode.nodes, episode.chosen, strict=True)
    ]
    return {"place": episode.problem.place, "success": success, "moves": moves}
