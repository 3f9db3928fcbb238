"""Question and answer: the environment with one role and one turn."""

from collections.abc import Sequence

from etude.models.prompts import Prompter
from etude.rewards.grader import Grader
from etude.rewards.types import Attempt
from etude.seeds import derive_seed
from etude.types import Group, Problem, Rollout, Sampling, State


class QuestionAnswer:
    def __init__(self, prompter: Prompter, grader: Grader, sampling: Sampling, seed: int) -> None:
        self.sampling = sampling
        self.opened = 0
        """How many groups so far. A rollout's seed comes from its group's number and its place in it."""
        self._prompter = prompter
        self._grader = grader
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
        # A stop token is trained on, but is not part of the text, even if the tokenizer thinks it ordinary.
        texts = self._prompter.decode([r.tokens[:-1] if r.finish == "stop" else r.tokens for _, r in finished])
        attempts = [Attempt(problem, text, r.tokens) for (problem, r), text in zip(finished, texts, strict=True)]
        for (_, rollout), text, grade in zip(finished, texts, self._grader.grade(attempts), strict=True):
            rollout.text, rollout.reward = text, grade.reward
            rollout.correct, rollout.details = grade.correct, grade.details

    def state(self) -> State:
        return {"opened": self.opened}

    def restore(self, state: State) -> None:
        self.opened = state["opened"]
