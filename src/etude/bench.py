"""Loaded policies with their engines: what training, warm start and evaluation all work on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude import warm_start
from etude.config import Config
from etude.console import note
from etude.engines import make_engine
from etude.errors import EtudeError
from etude.evaluation import Play, measure, subset
from etude.inputs import digest
from etude.models.hardware import batch_tokens, reuse_freed_memory
from etude.models.policy import Policy
from etude.models.source import ModelSource
from etude.rewards.types import Context
from etude.seeds import derive_seed
from etude.types import ACTOR, Allocator, Collector, Problem, Sampling

Demonstrations = Sequence[tuple[Problem, str]]


class Player:
    def __init__(self, config: Config, source: ModelSource, policy: Policy) -> None:
        self.source = source
        self.policy = policy
        cache_tokens, micro_tokens = batch_tokens(policy.network, holds_logits=bool(policy.misfit))
        self.micro_batch_tokens = config.optim.micro_batch_tokens or micro_tokens
        self.engine = make_engine(policy, config.rollout.batch_tokens or cache_tokens)
        if policy.device.type == "cpu":
            reuse_freed_memory()

    def introduce(self, name: str | None) -> None:
        policy = self.policy
        note(f"{name} on {policy.device}, in {str(policy.dtype).removeprefix('torch.')}.")
        if policy.misfit:
            note(f"This model takes the general path, which is slower, because {policy.misfit}.")


class Bench:
    """A subclass says how problems are played: by one agent, or by a team."""

    def __init__(self, config: Config, players: Mapping[str, Player], context: Context) -> None:
        self.config = config
        self.players = players
        """By the name of their policy."""
        self.context = context
        rollout = config.rollout
        self.sampling = Sampling(rollout.max_tokens, rollout.temperature, rollout.top_p, rollout.top_k)

    def collector(self, allocator: Allocator) -> Collector:
        raise NotImplementedError

    def playing(self, sampling: Sampling, seed: int, player: Player | None = None) -> Play:
        """Whole attempts, with nothing chosen by reward. `player`, if given, takes every role."""
        raise NotImplementedError

    def warm_up(self, demonstrations: Demonstrations, checks: list[Problem]) -> None:
        """Policies of one model start alike, so only the first of them is trained."""
        trained: dict[ModelSource, Player] = {}
        for player in self.players.values():
            if (first := trained.setdefault(player.source, player)) is player:
                self._imitate(player, demonstrations, subset(checks, self.config.warm_start.check_problems))
            else:
                player.policy.load(first.policy.masters)
            player.engine.sync(0)

    def evaluate(self, problems: Sequence[Problem]) -> dict[str, Any]:
        settings = self.config.eval
        usual = self.sampling.temperature if settings.samples > 1 else 0.0
        sampling = replace(
            self.sampling,
            temperature=usual if settings.temperature is None else settings.temperature,
            max_tokens=settings.max_tokens or self.sampling.max_tokens,
        )
        play = self.playing(sampling, derive_seed(self.config.seed, "eval"))
        return measure(problems, settings.samples, play) | {"temperature": sampling.temperature}

    def export(self, folder: Path) -> None:
        for name, player in self.players.items():
            player.source.export(player.policy, folder if list(self.players) == [ACTOR] else folder / name)

    def close(self) -> None:
        for player in self.players.values():
            if player.source.is_callers:
                player.policy.release()

    def _imitate(self, player: Player, demonstrations: Demonstrations, checks: list[Problem]) -> None:
        config, settings, policy = self.config, self.config.warm_start, player.policy

        def sample(index: int) -> Any:
            return warm_start.demonstration(*demonstrations[index], player.source.prompter, policy.context)

        def accuracy() -> float:
            player.engine.sync(0)
            result = measure(checks, 1, self.playing(self.sampling, derive_seed(settings.seed, "warm start"), player))
            if result["reward"] is None:
                raise EtudeError(
                    "warm_start.until can never be reached: the rewards return None for every answer. "
                    "Try them with `etude inspect`."
                )
            return float(result["accuracy"])

        def train() -> None:
            warm_start.imitate(policy, len(demonstrations), sample, settings, player.micro_batch_tokens, accuracy)

        if not settings.cache:
            return train()
        shown = digest([problem for problem, _ in demonstrations])
        form = sample(0).tokens, config.data.model_dump(exclude={"train", "eval"}), policy.dtype
        judge = (config.team.use, config.team.turns) if config.team.use else config.reward.use
        stop = (digest(checks), self.sampling, judge) if settings.until else None
        warm_start.cached(policy, repr((settings, shown, form, stop)), train)
