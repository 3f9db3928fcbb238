"""Question and answer: the environment with one role and one turn."""

from collections.abc import Callable, Sequence

from etude.models.prompts import Prompter
from etude.rewards.grader import Grade, Grader
from etude.rewards.types import Attempt
from etude.seeds import derive_seed
from etude.types import Allocator, Engine, Group, Problem, Rollout, Row, Sampling, State, Stateful


class QuestionAnswer:
    def __init__(
        self, prompter: Prompter, grade: Callable[[Sequence[Attempt]], list[Grade]], sampling: Sampling, seed: int
    ) -> None:
        self.sampling = sampling
        self.opened = 0
        """How many groups so far. A rollout's seed comes from its group's number and its place in it."""
        self._prompter = prompter
        self._grade = grade
        self._seed = seed

    def open(self, problems: Sequence[Problem], size: int) -> list[Group]:
        groups = []
        for number, problem in enumerate(problems, self.opened):
            prompt = self._prompter.encode(problem)
            groups.append(Group(problem, [Rollout(prompt, derive_seed(self._seed, number, i)) for i in range(size)]))
        self.opened += len(problems)
        return groups

    def score(self, groups: Sequence[Group]) -> None:
        finished = [(group.problem, rollout) for group in groups for rollout in group.rollouts if rollout.finish]
        texts = self._prompter.decode([rollout.reply for _, rollout in finished])
        attempts = [Attempt(own, text, r.tokens, r.messages) for (own, r), text in zip(finished, texts, strict=True)]
        for (_, rollout), text, grade in zip(finished, texts, self._grade(attempts), strict=True):
            rollout.text, rollout.reward = text, grade.reward
            rollout.correct, rollout.details = grade.correct, grade.details

    def state(self) -> State:
        return {"opened": self.opened}

    def restore(self, state: State) -> None:
        self.opened = state["opened"]


class AnswerCollector:
    def __init__(self, allocator: Allocator, environment: QuestionAnswer, engine: Engine, grader: Grader) -> None:
        self._allocator = allocator
        self._environment = environment
        self._engine = engine
        self._grader = grader
        self.parts: dict[str, Stateful] = {"allocator": allocator, "environment": environment}

    @property
    def drawn(self) -> int:
        return self._environment.opened

    def collect(self, draw: Callable[[int], list[Problem]]) -> list[Group]:
        return self._allocator.collect(draw, self._environment, self._engine)

    def take_metrics(self) -> Row:
        return {**self._allocator.metrics, **self._grader.take_metrics()}

    def transcripts(self) -> list[Row]:
        return []
