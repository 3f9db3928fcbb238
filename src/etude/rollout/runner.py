"""The runner, which plays every episode of training, evaluation and audits, and scores it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

from etude.images.tokens import token_ids
from etude.rewards.grader import Grade
from etude.rewards.types import Attempt
from etude.rewards.verdicts import NO_REWARDS, Panel
from etude.rollout.agent_episode import AgentEpisode
from etude.rollout.driver import Driver, Play, Work
from etude.rollout.episode import Episode, Rules, close_episodes
from etude.rollout.failures import FailureWatch
from etude.rollout.inclusion import InclusionSampler
from etude.rollout.resets import Resetter, check_one_problem
from etude.rollout.team_episode import TeamEpisode
from etude.rollout.verdicts import EpisodeVerdicts
from etude.types import Group, Problem, Rollout, Row, Sampling, State, rollouts_of
from etude.utils.seeds import derive_seed

EPISODES: dict[str, type[Episode]] = {"environment": Episode, "team": TeamEpisode, "agent": AgentEpisode}

Numbered = list[tuple[int, Problem]]
Inclusions = Mapping[str, InclusionSampler]
"""By role, what chooses the rollouts to finish. All are finished for a role that has none."""


@dataclass(frozen=True)
class Grading:
    """The run's reward functions, which score whole episodes."""

    grade: Callable[[Sequence[Attempt]], list[Grade]]
    alone: bool = True
    """False if the environment pays too. The two are then added."""
    panel: Panel = NO_REWARDS


@dataclass
class Played:
    """What a runner gives back."""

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
        self.rules, self._spec, self._sampling, self._seed, self._grading = rules, rules.spec, sampling, seed, grading
        self.opened = 0
        """How many problems it has begun. An episode's seed comes from its problem's number, and from `seed`."""
        # An evaluation starts from what training has found, and what it finds never reaches training.
        self.traits = rules.spec.traits if sampling.trains else replace(rules.spec.traits)
        self._resetter = Resetter(rules.spec, self.traits, derive_seed(*seed, "reset"), self._drive)
        self._failures = FailureWatch(rules.spec.max_failures or 0.0, f"{rules.spec.section}.max_failures")

    def run(
        self, problems: Sequence[Problem], size: int, inclusions: Mapping[str, InclusionSampler] = {}
    ) -> Work[Played]:
        """Play groups of `size`: each problem's whole episodes or, with branching, each move's candidates."""
        numbered, played, waves = list(enumerate(problems, self.opened)), Played(), 1
        self.opened += len(problems)
        if self._spec.max_open is not None:
            opened = size * max((inclusion.allocator.oversampling for inclusion in inclusions.values()), default=1)
            waves = math.ceil(len(problems) / max(1, self._spec.max_open // opened))
        play = self._play_trees if self.rules.branching else self._play_whole
        for wave in range(waves):
            part, begun = numbered[len(problems) * wave // waves : len(problems) * (wave + 1) // waves], list[Episode]()
            try:
                played.add((yield from play(part, size, inclusions, begun)))
            finally:
                close_episodes(begun, self._spec.name)
        return played

    def _play_whole(self, problems: Numbered, size: int, inclusions: Inclusions, begun: list[Episode]) -> Work[Played]:
        """A group is a problem's episodes, which the allocator chooses from at their first reply."""
        role, cache = self._spec.roles[0], dict[Any, Any]()
        inclusion = inclusions.get(role)
        size *= inclusion.allocator.oversampling if inclusion else 1

        def make() -> list[list[Episode]]:
            made = [[self._episode(problem, n, cache, index) for index in range(size)] for n, problem in problems]
            begun.extend(chain(*made))
            return made

        grouped = yield from self._resetter.begin(make)
        firsts = {episode: episode.open().rollouts[0] for episode in chain(*grouped)}
        groups = [
            Group(problem, [firsts[episode] for episode in episodes], problem_index=number)
            for (number, problem), episodes in zip(problems, grouped, strict=True)
        ]
        self._choose(inclusion, role, groups)
        # An episode that is left out may hold what the others need, such as an agent's lock.
        close_episodes([episode for episode, first in firsts.items() if not first.weight], self._spec.name)
        grouped = [[episode for episode in episodes if firsts[episode].weight] for episodes in grouped]
        played = Played(groups, [*chain(*grouped)])
        yield from self._drive(episode.contained(episode.play()) for episode in played.episodes)
        self._failures.observe([episode.failure for episode in played.episodes])
        for episodes in grouped:
            check_one_problem(episodes, self._spec)
        self._score_together(grouped)
        self._score(grouped)
        self._judge(played)
        self._report(inclusion, groups, played)
        return played

    def _play_trees(self, problems: Numbered, size: int, inclusions: Inclusions, begun: list[Episode]) -> Work[Played]:
        """AT-GRPO: each problem has one episode, and a group is the candidates for one of its moves."""
        cache: dict[Any, Any] = {}
        begun += [self._episode(problem, number, cache) for number, problem in problems]
        played = Played(episodes=begun)
        yield from self._drive(episode.reset() for episode in begun)
        if not any(inclusion.chooses for inclusion in inclusions.values()):
            for episode in begun:
                episode.open(size)
            yield from self._drive(episode.contained(episode.play()) for episode in begun)
        # An allocator weighs a role's moves against each other, so with one the episodes keep in step.
        while running := [episode for episode in begun if not episode.done]:
            inclusion = inclusions[role := running[0].role]
            moves = [episode.open(size * inclusion.allocator.oversampling) for episode in running]
            self._choose(inclusion, role, moves)
            yield from self._drive(episode.contained(episode.move()) for episode in running)
            self._report(inclusion, moves, played)
        self._failures.observe([episode.failure for episode in begun])
        played.groups = [move for episode in begun for move in episode.moves]
        self._judge(played)
        return played

    def _episode(self, problem: Problem, number: int, cache: dict[Any, Any], *index: int) -> Episode:
        return EPISODES[self._spec.kind](self.rules, problem, number, derive_seed(*self._seed, number, *index), cache)

    def _drive(self, plays: Iterable[Play[None]]) -> Work[None]:
        return Driver(plays, self._sampling, self._spec.seconds).run()

    def _choose(self, inclusion: InclusionSampler | None, role: str, groups: list[Group]) -> None:
        """Sample the allocator's prefix, and draw the rollouts to finish."""
        if inclusion:
            if (prefix := inclusion.allocator.prefix) is not None:
                self.rules.players[role].engine.generate(rollouts_of(groups), self._sampling, pause_at=prefix)
            inclusion.draw(groups)

    def _report(self, inclusion: InclusionSampler | None, groups: list[Group], played: Played) -> None:
        if inclusion:
            inclusion.allocator.observe(groups)
            played.allocations.append(dict(inclusion.allocator.metrics))

    def _score_together(self, groups: list[list[Episode]]) -> None:
        if not (score := self._spec.score_groups):
            return
        groups = list(filter(None, ([e for e in group if not (e.failure or e.is_cut_short)] for group in groups)))
        for group, steps in zip(groups, score([[episode.env for episode in group] for group in groups]), strict=True):
            for episode, step in zip(group, steps, strict=True):
                episode.steps[-1] = episode.checked_step(step)

    def _score(self, groups: list[list[Episode]]) -> None:
        """Give each episode's rollout its reward, unless the episode failed."""
        rollouts = {episode: episode.sum_up() for episode in chain(*groups)}
        grades = self._grades({episode: rollout for episode, rollout in rollouts.items() if not episode.failure})
        if self._grading and self._grading.alone:
            for episode, grade in grades.items():
                rollouts[episode].reward, rollouts[episode].correct = grade.reward, grade.correct
            return
        for group in groups:
            totals = {episode: episode.total_reward() for episode in group if not episode.failure}
            least = min([0.0, *totals.values()])
            for episode, total in totals.items():
                added = grades[episode].reward if grades else None
                rollouts[episode].reward = (least if episode.forfeits(least) else total) + (added or 0.0)

    def _judge(self, played: Played) -> None:
        """Give the verdicts that this batch alone supports, as a grader does."""
        if not (self._grading and self._grading.alone):
            self.traits.reports_success |= any(episode.reports_success for episode in played.episodes)
            EpisodeVerdicts(self._grading.panel if self._grading else NO_REWARDS, self._spec).mark(played.groups)

    def _grades(self, rollouts: Mapping[Episode, Rollout]) -> dict[Episode, Grade]:
        if not self._grading:
            return {}
        grades = dict(
            zip(rollouts, self._grading.grade([self._attempt(*each) for each in rollouts.items()]), strict=True)
        )
        for episode, grade in grades.items():
            rollouts[episode].details |= grade.details
        return grades

    def _attempt(self, episode: Episode, rollout: Rollout) -> Attempt:
        """An episode as reward functions get it."""
        problem, graded = episode.problem, self._spec.graded
        problem = graded(episode.env, problem, rollout.opening or problem.prompt) if graded else problem
        # As in TRL, a completion's ids include its tools' results.
        ids = token_ids(rollout.with_inserted(rollout.tokens)) if self.rules.token_budget else rollout.tokens
        parsed = self.rules.players[self._spec.roles[0]].prompter.parsed(episode.moves[-1].rollouts[0])
        return Attempt(problem, rollout.text, ids, rollout.messages, rollout.in_thought, parsed, rollout.opening)

    def state(self) -> State:
        return {"opened": self.opened} | asdict(self.traits)

    def restore(self, state: State) -> None:
        self.opened = state["opened"]
        vars(self.traits).update({name: state[name] for name in asdict(self.traits)})
