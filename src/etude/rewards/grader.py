"""Several rewards as one: their weighted sum, and whether a reply is right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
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
    """Whether the reply is right, as training may use it: no setting of evaluation bears on it."""
    details: dict[str, Any]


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


def _default_rewards(config: Config, by_source: Mapping[str, Any]) -> list[Any]:
    """The reward for data that has none of its own, when the settings name none. It is empty if no data needs one."""
    trained, held_out = config.data.train_sources, config.data.eval_sources
    single = [name for name in (config.data.train, config.data.eval) if isinstance(name, str)]
    if not single and (trained or held_out) and all(source.name in by_source for source in (*trained, *held_out)):
        return []
    if trained and all(source.name in by_source for source in trained):
        return [_trained_on(config, by_source)]
    if single and single[0] in TASKS:
        if (reward := TASKS[single[0]].reward) is None:
            raise EtudeError(f"The task {single[0]} is played in an environment. Add team.use={single[0]}.")
        return [reward]
    return ["judge" if config.judge.rubric else "math"]


class Grader:
    """A run's rewards. It scores each reply with the rewards of its problem's source, and sums them by weight."""

    def __init__(
        self,
        config: Config,
        functions: Sequence[Any] | None = None,
        by_source: Mapping[str, Any] = {},
        added: Sequence[Any] = (),
    ) -> None:
        """`functions` stands in for `reward.use`, when that came from Python. `added` follow them, with weights of 1.

        For the problems of a source in `by_source`, its own reward replaces both.
        """
        shared = [*(functions or config.reward.use), *added]
        if not shared:
            by_source = _tasks_rewards(config) | dict(by_source)
            shared = _default_rewards(config, by_source)
        own = list(dict.fromkeys(by_source.values()))
        self.asks_a_server = "judge" in shared + own
        if config.judge.rubric and not self.asks_a_server:
            note("judge.rubric has no effect, since no reward is 'judge'. Add it to reward.use.")
        modules: dict[str, ModuleType] = {}
        self._rewards: dict[str, Reward] = {}
        for number, entry in enumerate(shared + own, 1):
            reward = resolve(entry, config, modules)
            self._rewards[f"{reward.name}_{number}" if reward.name in self._rewards else reward.name] = reward
        names = list(self._rewards)
        if config.eval.reward and config.eval.reward not in names:
            raise EtudeError(f"eval.reward is '{config.eval.reward}', but the rewards are: {', '.join(names)}.")
        self._shared, own_names = names[: len(shared)], names[len(shared) :]
        self._by_source = {source: [own_names[own.index(entry)]] for source, entry in by_source.items()}
        self._weights = dict(zip(names, chain(config.reward.weights, repeat(1.0)), strict=False))
        real = {name for name in names if not isinstance(self._rewards[name], NoReward)}
        self.panel = Panel(
            self._weights,
            [name for name in names if self._rewards[name].verifies],
            [name for name in self._shared if name in real],
            lambda problem: [name for name in self._names_for(problem) if name in real],
        )
        self.context = Context(steps=config.optim.updates or config.steps)

    def _names_for(self, problem: Problem) -> list[str]:
        """The names of the rewards that score a problem."""
        return self._by_source.get(problem.source or "", self._shared)

    @property
    def columns(self) -> set[str]:
        """The columns of the data that some reward asks for by name."""
        return {name for reward in self._rewards.values() for name in reward.columns}

    def check(self, problems: Sequence[Problem]) -> None:
        for name, reward in self._rewards.items():
            if covered := [problem for problem in problems if name in self._names_for(problem)]:
                reward.check(covered)

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        return self.with_verdicts(attempts, self.score(attempts))

    def with_verdicts(self, attempts: Sequence[Attempt], grades: Sequence[Grade]) -> list[Grade]:
        """The grades with the verdicts that this batch alone supports."""
        verdicts = Verdicts(self.panel)([(a.problem, g.details) for a, g in zip(attempts, grades, strict=True)])
        return [replace(grade, correct=verdict) for grade, verdict in zip(grades, verdicts, strict=True)]

    def score(self, attempts: Sequence[Attempt]) -> list[Grade]:
        """Each attempt's grade, with `correct` left as None."""
        columns = {name: self._scores(name, attempts) for name in self._rewards}
        grades = []
        for index, attempt in enumerate(attempts):
            scores = {name: column[index] for name, column in columns.items()}
            values = {name: score.value for name, score in scores.items() if score.value is not None}
            terms = [_term(name, value, self._weights[name], attempt) for name, value in values.items()]
            details: dict[str, Any] = {name: score.value for name, score in scores.items()}
            details |= {f"{name}/{key}": value for name, s in scores.items() for key, value in s.details.items()}
            grades.append(Grade(sum(terms) if terms else None, None, details))
        return grades

    def _scores(self, name: str, attempts: Sequence[Attempt]) -> list[Score]:
        """One reward's score of each attempt, which is None where the problem's source has another reward."""
        covered = [attempt for attempt in attempts if name in self._names_for(attempt.problem)]
        scores = iter(self._rewards[name](covered, self.context) if covered else ())
        return [next(scores) if name in self._names_for(attempt.problem) else Score(None) for attempt in attempts]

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
