"""A loaded policy with its engine and rewards: what training, warm start and evaluation all work on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from etude import warm_start
from etude.config import Config
from etude.console import note
from etude.engines import make_engine
from etude.environment import QuestionAnswer
from etude.errors import EtudeError
from etude.evaluation import measure, subset
from etude.inputs import digest
from etude.models.hardware import batch_tokens, reuse_freed_memory
from etude.models.source import ModelSource
from etude.rewards.grader import Grader
from etude.seeds import derive_seed
from etude.types import Problem, Sampling


def fitting(problems: list[Problem], source: ModelSource, config: Config) -> list[Problem]:
    """The problems within data.max_prompt_tokens. A prompt that leaves the model no room is an error."""
    wanted, room = config.data.max_prompt_tokens, (source.context or 1 << 30) - 1
    kept = []
    for problem in problems:
        length = source.prompter.overlong(problem, min(wanted or room, room))
        if length is None:
            kept.append(problem)
        elif not wanted:
            raise EtudeError(
                f"The prompt of {problem.place} is too long: it has {length} tokens, and the model reads at most "
                f"{source.context}, the reply included. Shorten it, or set data.max_prompt_tokens to skip such rows."
            )
    if problems and not kept:
        raise EtudeError(
            f"Every prompt is too long, from {problems[0].place} on: the limit is {min(wanted or room, room)} tokens."
        )
    if len(kept) < len(problems):
        note(f"Skipping {len(problems) - len(kept)} of {len(problems)} problems, whose prompts are too long.")
    return kept


class Workbench:
    def __init__(self, config: Config, source: ModelSource, grader: Grader, trainable: bool = True) -> None:
        self.config = config
        self.source = source
        self.grader = grader
        self.policy = source.load(trainable)
        cache_tokens, micro_tokens = batch_tokens(self.policy.network, holds_logits=bool(self.policy.misfit))
        self.micro_batch_tokens = config.optim.micro_batch_tokens or micro_tokens
        self.engine = make_engine(self.policy, config.rollout.batch_tokens or cache_tokens)
        if self.policy.device.type == "cpu":
            reuse_freed_memory()
        rollout = config.rollout
        self.sampling = Sampling(rollout.max_tokens, rollout.temperature, rollout.top_p, rollout.top_k)
        note(f"{config.model} on {self.policy.device}, in {str(self.policy.dtype).removeprefix('torch.')}.")
        if rule := grader.accuracy_rule():
            note(rule)
        if self.policy.misfit:
            note(f"This model takes the general path, which is slower, because {self.policy.misfit}.")

    def close(self) -> None:
        if self.source.is_callers:
            self.policy.release()

    def environment(self, sampling: Sampling, *purpose: int | str) -> QuestionAnswer:
        return QuestionAnswer(self.source.prompter, self.grader, sampling, derive_seed(*purpose))

    def evaluate(self, problems: Sequence[Problem]) -> dict[str, Any]:
        settings = self.config.eval
        usual = self.sampling.temperature if settings.samples > 1 else 0.0
        sampling = replace(
            self.sampling,
            temperature=usual if settings.temperature is None else settings.temperature,
            max_tokens=settings.max_tokens or self.sampling.max_tokens,
        )
        result = measure(problems, settings.samples, self.environment(sampling, self.config.seed, "eval"), self.engine)
        self.grader.take_metrics()  # Not to be mixed into the next step's.
        return result

    def warm_up(self, demonstrations: Sequence[tuple[Problem, str]], checks: list[Problem]) -> None:
        settings, prompter = self.config.warm_start, self.source.prompter
        checks = subset(checks, settings.check_problems)

        def sample(index: int) -> Any:
            return warm_start.demonstration(*demonstrations[index], prompter, self.policy.context)

        def accuracy() -> float:
            self.engine.sync(0)
            environment = self.environment(self.sampling, settings.seed, "warm start")
            result = measure(checks, 1, environment, self.engine)
            if result["reward"] is None:
                raise EtudeError(
                    "warm_start.until can never be reached: the rewards return None for every answer. "
                    "Try them with `etude inspect`."
                )
            return float(result["accuracy"])

        def train() -> None:
            warm_start.imitate(self.policy, len(demonstrations), sample, settings, self.micro_batch_tokens, accuracy)

        if settings.cache:
            shown = digest([problem for problem, _ in demonstrations])
            form = sample(0).tokens, self.config.data.model_dump(exclude={"train", "eval"}), self.policy.dtype
            stop = (digest(checks), self.sampling, self.config.reward.use) if settings.until else None
            warm_start.cached(self.policy, repr((settings, shown, form, stop)), train)
        else:
            train()
        self.engine.sync(0)
        self.grader.take_metrics()
