"""Several rewards as one: their weighted sum, and whether a reply is right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from etude.config import Config
from etude.errors import EtudeError
from etude.rewards.resolve import resolve
from etude.rewards.types import COUNTS, MAX_REWARD, Attempt, Context, Reward, Score
from etude.rewards.verdicts import Panel, Verdicts
from etude.rewards.verifiers import NoReward
from etude.tasks import TASKS
from etude.types import Problem
from etude.utils.console import note


@dataclass(frozen=True, slots=True)
class Grade:
    reward: float | None
    correct: bool | None
    """As training may use it: no setting of evaluation bears on it."""
    details: dict[str, Any]


class ForSources(Reward):
    """A reward that scores only the named sources' problems or, if those are `excluded`, only the others."""

    def __init__(self, reward: Reward, sources: set[str], excluded: bool) -> None:
        self._reward, self._sources, self._excluded = reward, sources, excluded
        self.name, self.verifies, self.columns = reward.name, reward.verifies, reward.columns

    def _covers(self, problem: Problem) -> bool:
        return (problem.source in self._sources) != self._excluded

    def check(self, problems: Sequence[Problem]) -> None:
        if covered := list(filter(self._covers, problems)):
            self._reward.check(covered)

    def __call__(self, attempts: Sequence[Attempt], context: Context) -> list[Score]:
        covered = [attempt for attempt in attempts if self._covers(attempt.problem)]
        scores = iter(self._reward(covered, context) if covered else ())
        return [next(scores) if self._covers(attempt.problem) else Score(None) for attempt in attempts]

    def close(self) -> None:
        self._reward.close()


def _tasks_rewards(config: Config) -> dict[str, Any]:
    sources = [*config.data.eval_sources, *config.data.train_sources]
    return {source.name: task.reward for source in sources if (task := TASKS.get(source.use)) and task.reward}


def _trained_on(config: Config, by_source: Mapping[str, Any]) -> Any:
    """The reward for held-out data that has none, where each training source has its own."""
    rewards = list(dict.fromkeys(by_source[source.name] for source in config.data.train_sources))
    if len(rewards) > 1:
        unmatched = "".join(f" '{source.name}'" for source in config.data.eval_sources if source.name not in by_source)
        raise EtudeError(
            f"The held-out data{unmatched} has no reward, and the training sources' rewards differ. "
            "Give each set a source's name or a `reward`, or set reward.use."
        )
    return rewards[0]


class Grader:
    def __init__(
        self,
        config: Config,
        functions: Sequence[Any] | None = None,
        by_source: Mapping[str, Any] = {},
        added: Sequence[Any] = (),
    ) -> None:
        """`functions` stands in for `reward.use`, when that came from Python. A source's own reward replaces them.

        `added` follow them, each with a weight of 1.
        """
        shared = [*(functions or config.reward.use), *added]
        by_source = ({} if shared else _tasks_rewards(config)) | dict(by_source)
        sources = [*config.data.train_sources, *config.data.eval_sources]
        single = [name for name in (config.data.train, config.data.eval) if isinstance(name, str)]
        task = TASKS.get(single[0]) if single else None
        needs_default = single or not sources or any(source.name not in by_source for source in sources)
        default = task.reward if task else "judge" if config.judge.rubric else "math"
        if (
            needs_default
            and not shared
            and {source.name in by_source for source in config.data.train_sources} == {True}
        ):
            default = _trained_on(config, by_source)
        entries = list(shared or [default] * bool(needs_default))
        if entries == [None]:
            raise EtudeError(f"The task {single[0]} is played in an environment. Add team.use={single[0]}.")
        modules: dict[str, ModuleType] = {}
        self._rewards: dict[str, Reward] = {}
        self.asks_a_server = "judge" in [*entries, *by_source.values()]
        if config.judge.rubric and not self.asks_a_server:
            note("judge.rubric has no effect, since no reward is 'judge'. Add it to reward.use.")
        specific = list(dict.fromkeys(by_source.values()))
        for number, entry in enumerate(entries + specific, 1):
            reward = resolve(entry, config, modules)
            if by_source:
                covered = {name for name, its in by_source.items() if number <= len(entries) or its == entry}
                reward = ForSources(reward, covered, excluded=number <= len(entries))
            self._rewards[f"{reward.name}_{number}" if reward.name in self._rewards else reward.name] = reward
        self._weights = config.reward.weights + [1.0] * (len(self._rewards) - len(config.reward.weights))
        if config.eval.reward and config.eval.reward not in self._rewards:
            raise EtudeError(f"eval.reward is '{config.eval.reward}', but the rewards are: {', '.join(self._rewards)}.")
        names = dict(zip(self._rewards, entries + specific, strict=True))
        real = [name for name, entry in names.items() if entry != NoReward.name]
        common = [name for name in list(names)[: len(entries)] if name in real]
        own = {
            source: [name for name in real if name not in common and names[name] == entry]
            for source, entry in by_source.items()
        }
        self.panel = Panel(
            dict(zip(self._rewards, self._weights, strict=True)),
            [name for name in real if self._rewards[name].verifies],
            common,
            lambda problem: own.get(problem.source or "", common),
        )
        self.context = Context(steps=config.optim.updates or config.steps)

    @property
    def columns(self) -> set[str]:
        """Those that some reward asks for by name."""
        return {name for reward in self._rewards.values() for name in reward.columns}

    def check(self, problems: Sequence[Problem]) -> None:
        for reward in self._rewards.values():
            reward.check(problems)

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        return self.judged(attempts, self.score(attempts))

    def judged(self, attempts: Sequence[Attempt], grades: Sequence[Grade]) -> list[Grade]:
        """The grades with the verdicts that this batch alone supports."""
        verdicts = Verdicts(self.panel)([(a.problem, g.details) for a, g in zip(attempts, grades, strict=True)])
        return [replace(grade, correct=verdict) for grade, verdict in zip(grades, verdicts, strict=True)]

    def score(self, attempts: Sequence[Attempt]) -> list[Grade]:
        """Grades without verdicts."""
        columns = [reward(attempts, self.context) for reward in self._rewards.values()] if attempts else []
        grades = []
        for attempt, *row in zip(attempts, *columns, strict=True):
            scores = dict(zip(self._rewards, row, strict=True))
            weighted = zip(self._weights, scores.items(), strict=True)
            terms = [_term(name, s.value, weight, attempt) for weight, (name, s) in weighted if s.value is not None]
            details: dict[str, Any] = {name: score.value for name, score in scores.items()}
            details |= {f"{name}/{key}": value for name, s in scores.items() for key, value in s.details.items()}
            grades.append(Grade(sum(terms) if terms else None, None, details))
        return grades

    def take_metrics(self) -> dict[str, float]:
        """The mean of what rewards have logged since the last call."""
        logged = self.context.metrics.items()
        means = {f"logged/{name}": sum(values) / (1 if name in COUNTS else len(values)) for name, values in logged}
        self.context.metrics.clear()
        return means

    def close(self) -> None:
        for reward in self._rewards.values():
            reward.close()


def _term(name: str, score: float, weight: float, attempt: Attempt) -> float:
    if max(abs(score), abs(weight * score)) > MAX_REWARD:
        weighted = "" if weight == 1 else f", with a weight of {weight:g}"
        raise EtudeError(
            f"The reward '{name}' returned {score:g} for {attempt.problem.place}{weighted}. "
            f"A reward must lie within ±{MAX_REWARD:g}: clip it."
        )
    return weight * score
