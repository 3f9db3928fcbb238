"""Several rewards as one: their weighted sum, and the verdict that accuracy counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from etude.config import Config
from etude.console import note
from etude.errors import EtudeError
from etude.rewards.resolve import resolve
from etude.rewards.types import COUNTS, MAX_REWARD, Attempt, Context, Reward, Score
from etude.tasks import TASKS
from etude.types import Problem

# A score within this share of eval.threshold is a near miss. So many of them, if they outnumber the hits, are reported.
NEAR, NEAR_MISSES = 0.1, 16


@dataclass(frozen=True, slots=True)
class Grade:
    reward: float | None
    correct: bool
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
        entries = list(shared or [task.reward if task else "math"] * bool(needs_default))
        if entries == [None]:
            raise EtudeError(f"The task {single[0]} is played in an environment. Add team.use={single[0]}.")
        if entries and not shared and {source.name in by_source for source in config.data.train_sources} == {True}:
            unmatched = "".join(f" '{source.name}'" for source in sources if source.name not in by_source)
            note(
                f"The held-out data{unmatched} is scored by '{entries[0]}', the default, though each training source "
                "has its own reward. Give each set a source's name or a `reward`, or set reward.use."
            )
        modules: dict[str, ModuleType] = {}
        self._rewards: dict[str, Reward] = {}
        self._shared_count = len(entries)
        self.asks_a_server = "judge" in [*entries, *by_source.values()]
        if config.judge.rubric and not self.asks_a_server:
            note("judge.rubric has no effect, since no reward is 'judge'. Add it to reward.use.")
        specific = list(dict.fromkeys(by_source.values()))
        for number, entry in enumerate(entries + specific, 1):
            reward = resolve(entry, config, modules)
            if by_source:
                names = {name for name, its in by_source.items() if number <= len(entries) or its == entry}
                reward = ForSources(reward, names, excluded=number <= len(entries))
            self._rewards[f"{reward.name}_{number}" if reward.name in self._rewards else reward.name] = reward
        self._weights = config.reward.weights + [1.0] * (len(self._rewards) - len(config.reward.weights))
        verifiers = [name for name, reward in self._rewards.items() if reward.verifies]
        self._judges = [config.eval.reward] if config.eval.reward else list(dict.fromkeys([*verifiers, *self._rewards]))
        if self._judges[0] not in self._rewards:
            raise EtudeError(f"eval.reward is '{self._judges[0]}', but the rewards are: {', '.join(self._rewards)}.")
        self._threshold = config.eval.threshold
        self._hits = self._near_misses = 0
        self._warned = False
        self.context = Context(steps=config.optim.updates or config.steps)

    @property
    def judge(self) -> str | None:
        """The reward that accuracy counts, if there are several."""
        return self._judges[0] if self._shared_count > 1 else None

    @property
    def columns(self) -> set[str]:
        """Those that some reward asks for by name."""
        return {name for reward in self._rewards.values() for name in reward.columns}

    def accuracy_rule(self) -> str | None:
        """What accuracy counts, unless that goes without saying."""
        judge = self._judges[0]
        if len(self._rewards) > self._shared_count:
            return (
                f"Accuracy counts a score of at least {self._threshold:g} from each source's reward (eval.threshold)."
            )
        if self._rewards[judge].verifies and not self.judge:
            return None
        rule = f"Accuracy counts a score of at least {self._threshold:g} from '{judge}' (eval.threshold, eval.reward)."
        others = ", ".join(name for name in self._rewards if name != judge)
        advice = f" Set eval.reward to judge by another ({others}), in a new `out` or with `etude eval RUN`."
        return rule + advice if len(self._judges) > 1 else rule

    def check(self, problems: Sequence[Problem]) -> None:
        for reward in self._rewards.values():
            reward.check(problems)

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        columns = [reward(attempts, self.context) for reward in self._rewards.values()] if attempts else []
        grades = []
        for attempt, *row in zip(attempts, *columns, strict=True):
            scores = dict(zip(self._rewards, row, strict=True))
            weighted = zip(self._weights, scores.items(), strict=True)
            terms = [_term(name, s.value, weight, attempt) for weight, (name, s) in weighted if s.value is not None]
            details: dict[str, Any] = {name: score.value for name, score in scores.items()}
            details |= {f"{name}/{key}": value for name, s in scores.items() for key, value in s.details.items()}
            # In a mixed data set, each row is judged by the first reward that does not skip it.
            judge = next((scores[name] for name in self._judges if scores[name].value is not None), None)
            correct = False
            if judge and judge.value is not None:
                accuracy = judge.details.get("acc")  # verl's scorers report it beside a shaped score.
                correct = bool(accuracy == 1 if accuracy is not None else self._reaches_threshold(judge.value))
            grades.append(Grade(sum(terms) if terms else None, correct, details))
        return grades

    def _reaches_threshold(self, score: float) -> bool:
        """A small penalty or noise puts right answers just under it, and accuracy is then silently too low."""
        reaches, lower = score >= self._threshold, (1 - NEAR) * self._threshold
        self._hits += reaches
        self._near_misses += lower <= score < self._threshold
        if not self._warned and self._near_misses > max(NEAR_MISSES, self._hits):
            self._warned = True
            note(
                f"More replies score just under eval.threshold, {self._threshold:g}, than reach it. If they are right, "
                f"accuracy is too low: set eval.threshold={lower:g}, in a new `out` or with `etude eval RUN`."
            )
        return reaches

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
