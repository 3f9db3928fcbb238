"""The runner, which plays every episode: questions, tools, a user's environment and teams."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from etude.envs.hosting import close_all
from etude.envs.spec import checked_step
from etude.rewards.grader import Grade
from etude.rewards.types import Attempt
from etude.rewards.verdicts import NO_REWARDS, Panel
from etude.rollout.agent_episode import AgentEpisode
from etude.rollout.episode import Episode, Rules
from etude.rollout.failures import FailureWatch
from etude.rollout.lots import Lottery
from etude.rollout.resets import Resetter, check_one_problem
from etude.rollout.scheduler import Play, Scheduler, Work
from etude.rollout.verdicts import EpisodeVerdicts
from etude.types import Group, Problem, Rollout, Row, Sampling, State, rollouts_of
from etude.utils.seeds import derive_seed

Numbered = list[tuple[int, Problem]]


@dataclass(frozen=True)
class Grading:
    """The run's reward functions, which score whole episodes."""

    grade: Callable[[Sequence[Attempt]], list[Grade]]
    alone: bool = True
    """False if the environment pays too. The two are then added."""
    panel: Panel = NO_REWARDS


@dataclass
class Played:
    groups: list[Group] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    allocations: list[Row] = field(default_factory=list)
    """The allocator's metrics, for each time that it was asked."""

    def add(self, other: "Played") -> None:
        self.groups += other.groups
        self.episodes += other.episodes
        self.allocations += other.allocations


class Runner:
    def __init__(
        self, rules: Rules, sampling: Sampling, seed: tuple[int | str, ...], grading: Grading | None = None
    ) -> None:
        self.rules = rules
        self.opened = 0
        """How many problems it has begun. An episode's seed comes from its problem's number, and from `seed`."""
        self._sampling = sampling
        self._seed = seed
        self._grading = grading
        # An evaluation starts from what training has found, and what it finds never reaches training.
        self.traits = rules.spec.traits if sampling.trains else replace(rules.spec.traits)
        self._resetter = Resetter(rules.spec, self.traits, derive_seed(*seed, "reset"), self._schedule)
        self._failures = FailureWatch(rules.spec.max_failures or 0.0, f"{rules.spec.section}.max_failures")

    def run(self, problems: Sequence[Problem], size: int, lotteries: Mapping[str, Lottery] = {}) -> Work[Played]:
        """Groups of `size`: a problem's whole episodes or, with branching, each move's candidates.

        `lotteries` say, by role, which rollouts to finish. Without one, all are.
        """
        numbered = list(enumerate(problems, self.opened))
        self.opened += len(problems)
        return self._in_waves(numbered, size, lotteries)

    def _in_waves(self, problems: Numbered, size: int, lotteries: Mapping[str, Lottery]) -> Work[Played]:
        waves, whole = 1, Played()
        if (most := self.rules.spec.max_open) is not None:
            opened = size * max((lottery.allocator.oversampling for lottery in lotteries.values()), default=1)
            waves = math.ceil(len(problems) / max(1, most // opened))
        for wave in range(waves):
            part = problems[len(problems) * wave // waves : len(problems) * (wave + 1) // waves]
            whole.add((yield from self._closing(part, size, lotteries)))
        return whole

    def _closing(self, problems: Numbered, size: int, lotteries: Mapping[str, Lottery]) -> Work[Played]:
        episodes: list[Episode] = []
        play = self._trees if self.rules.branching else self._whole_episodes
        try:
            return (yield from play(problems, size, lotteries, episodes))
        finally:
            close_all([env for episode in episodes for env in episode.envs], self.rules.spec.name)

    def _whole_episodes(
        self, problems: Numbered, size: int, lotteries: Mapping[str, Lottery], episodes: list[Episode]
    ) -> Work[Played]:
        role, encoded = self.rules.spec.roles[0], dict[Any, list[int]]()
        lottery = lotteries.get(role)
        size *= lottery.allocator.oversampling if lottery else 1
        kind = AgentEpisode if self.rules.spec.is_agent else Episode

        def make() -> list[list[Episode]]:
            episodes[:] = [
                kind(self.rules, problem, number, self._episode_seed(number, index), encoded)
                for number, problem in problems
                for index in range(size)
            ]
            return [episodes[start : start + size] for start in range(0, len(episodes), size)]

        grouped = yield from self._resetter.begin(make)
        nodes = [episode.open(1) for episode in episodes]
        firsts = rollouts_of(nodes)
        played = Played(
            [
                Group(problem, firsts[row * size : (row + 1) * size], problem_index=number)
                for row, (number, problem) in enumerate(problems)
            ]
        )
        self._draw_lots(lottery, role, played.groups)
        winners = {episode: node for episode, node in zip(episodes, nodes, strict=True) if node.rollouts[0].weight}
        if self.rules.spec.is_agent:  # One that is left waiting may hold a lock that the others need.
            close_all([env for e in episodes if e not in winners for env in e.envs], self.rules.spec.name)
        yield from self._schedule(episode.contained(episode.play(node)) for episode, node in winners.items())
        played.episodes = list(winners)
        self._failures.observe([episode.failure for episode in played.episodes])
        grouped = [[episode for episode in group if episode in winners] for group in grouped]
        for group in grouped:
            check_one_problem(group, self.rules.spec)
        self._score_together(grouped)
        self._score(grouped)
        self._judge(played)
        self._report(lottery, played.groups, played)
        return played

    def _trees(
        self, problems: Numbered, size: int, lotteries: Mapping[str, Lottery], episodes: list[Episode]
    ) -> Work[Played]:
        encoded: dict[Any, list[int]] = {}
        episodes += [
            Episode(self.rules, problem, number, derive_seed(*self._seed, number), encoded)
            for number, problem in problems
        ]
        played = Played(episodes=episodes)
        yield from self._schedule(episode.reset() for episode in episodes)
        if not any(lottery.chooses for lottery in lotteries.values()):
            yield from self._schedule(episode.contained(episode.play(episode.open(size))) for episode in episodes)
        # An allocator weighs a role's moves against each other, so then the episodes keep in step.
        while running := [episode for episode in episodes if not episode.done]:
            lottery = lotteries[role := running[0].role]
            nodes = [episode.open(size * lottery.allocator.oversampling) for episode in running]
            self._draw_lots(lottery, role, nodes)
            yield from self._schedule(map(Episode.contained, running, map(Episode.move, running, nodes)))
            self._report(lottery, nodes, played)
        self._failures.observe([episode.failure for episode in episodes])
        played.groups = [node for episode in episodes for node in episode.nodes]
        self._judge(played)
        return played

    def _schedule(self, plays: Iterable[Play[None]]) -> Work[None]:
        return Scheduler(plays, self._sampling, self.rules.spec.seconds).run()

    def _episode_seed(self, number: int, index: int) -> int:
        if self.rules.spec.is_team:
            return derive_seed(derive_seed(*self._seed, number), index)
        return derive_seed(*self._seed, number, index)

    def _draw_lots(self, lottery: Lottery | None, role: str, groups: list[Group]) -> None:
        if lottery:
            if (prefix := lottery.allocator.prefix) is not None:
                self.rules.samplers[role].engine.generate(rollouts_of(groups), self._sampling, pause_at=prefix)
            lottery.draw(groups)

    def _report(self, lottery: Lottery | None, groups: list[Group], played: Played) -> None:
        if lottery:
            lottery.allocator.observe(groups)
            played.allocations.append(dict(lottery.allocator.metrics))

    def _score_together(self, groups: list[list[Episode]]) -> None:
        if not (score := self.rules.spec.score_groups):
            return
        whole = ([e for e in group if not (e.failure or e.ran_out_of or e.rejected)] for group in groups)
        groups = list(filter(None, whole))
        for group, steps in zip(groups, score([[e.envs[0] for e in group] for group in groups]), strict=True):
            for episode, step in zip(group, steps, strict=True):
                episode.steps[-1] = checked_step(step, self.rules.spec, episode.problem.place)
                episode.reports_success = step.success is not None

    def _score(self, groups: list[list[Episode]]) -> None:
        summed = {episode: episode.sum_up() for group in groups for episode in group}
        rollouts = {episode: rollout for episode, rollout in summed.items() if not episode.failure}
        grades = self._grades(rollouts)
        if self._grading and self._grading.alone:
            for episode, rollout in rollouts.items():
                rollout.reward, rollout.correct = grades[episode].reward, grades[episode].correct
            return
        for group in groups:
            # An agent that is cut short returns no reward. It gets none, and no more than any that it is compared with.
            # Nor may an episode escape a loss by stalling.
            least = min([0.0, *(summed[episode].reward or 0.0 for episode in group)])
            for episode in group:
                is_cut_short = self.rules.spec.is_agent and (episode.ran_out_of or episode.rejected)
                if (is_cut_short or (least < 0 and episode.has_stalled)) and not episode.failure:
                    summed[episode].reward = least
        for episode, grade in grades.items():
            summed[episode].reward = (summed[episode].reward or 0.0) + (grade.reward or 0.0)

    def _judge(self, played: Played) -> None:
        """Give the verdicts that this batch alone supports, as a grader does."""
        if not (self._grading and self._grading.alone):
            self.traits.reports_success |= any(episode.reports_success for episode in played.episodes)
            EpisodeVerdicts(self._grading.panel if self._grading else NO_REWARDS, self.rules.spec).judge(played.groups)

    def _grades(self, rollouts: Mapping[Episode, Rollout]) -> dict[Episode, Grade]:
        if not self._grading:
            return {}
        # As in TRL, a completion's ids include its tools' results.
        ids = {r: r.with_inserted(r.tokens) if self.rules.token_budget else r.tokens for r in rollouts.values()}
        attempts = [
            Attempt(e.graded, r.text, ids[r], r.messages, r.in_thought, self._parsed(r)) for e, r in rollouts.items()
        ]
        grades = dict(zip(rollouts, self._grading.grade(attempts), strict=True))
        for episode, grade in grades.items():
            rollouts[episode].details |= grade.details
        return grades

    def _parsed(self, rollout: Rollout) -> Row | None:
        last = rollout.moves[-1].rollouts[0] if rollout.moves else rollout
        return next(iter(self.rules.samplers.values())).prompter.parsed(last)

    def state(self) -> State:
        return {"opened": self.opened} | asdict(self.traits)

    def restore(self, state: State) -> None:
        self.opened = state["opened"]
        vars(self.traits).update({name: state[name] for name in asdict(self.traits)})
