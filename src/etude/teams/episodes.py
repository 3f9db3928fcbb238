"""Episodes that advance in lockstep, so that each role's sampling is one batch."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from etude.allocation.full import Full
from etude.seeds import derive_seed
from etude.teams.protocol import Outcome
from etude.teams.referee import Referee
from etude.types import Allocator, Engine, Group, Problem, Rollout, Sampling

if TYPE_CHECKING:
    from etude.models.prompts import Prompter


@dataclass(frozen=True)
class Seat:
    """The policy that plays a role."""

    policy: str
    prompter: "Prompter"
    engine: Engine


@dataclass(eq=False)
class Episode:
    problem: Problem
    state: Any
    seed: int
    nodes: list[Group] = field(default_factory=list)
    """The candidates for each move."""
    chosen: list[Rollout] = field(default_factory=list)
    done: bool = False
    success: bool = False

    def as_rollout(self) -> Rollout:
        """Its moves' mean reward, since a sum would pay for dragging on, and 1 more for success."""
        moves = self.chosen
        return Rollout(
            moves[0].prompt,
            self.seed,
            tokens=[token for move in moves for token in move.tokens],
            logprobs=[logprob for move in moves for logprob in move.logprobs],
            finish="stop" if all(move.finish == "stop" for move in moves) else "length",
            text="\n".join(f"{node.labels['role']}: {move.text}" for node, move in zip(self.nodes, moves, strict=True)),
            reward=self.success + statistics.fmean(move.reward or 0.0 for move in moves),
            correct=self.success,
            moves=self.nodes,
        )


class Wave:
    """One role's move in every running episode. To an allocator it is a batch of questions like any other."""

    def __init__(self, team: "Team", episodes: list[Episode], role: str, turn: int) -> None:
        self.sampling = team.sampling
        self._referee, self._seat = team.referee, team.seats[role]
        self._episodes = episodes
        self._role, self._turn = role, turn
        self._owners: dict[Group, Episode] = {}
        self.outcomes: dict[Rollout, Outcome] = {}

    def draw(self, count: int) -> list[Problem]:
        return [episode.problem for episode in self._episodes]

    def open(self, problems: Sequence[Problem], size: int) -> list[Group]:
        prompter = self._seat.prompter
        prompts = self._referee.prompts([(episode.problem, episode.state) for episode in self._episodes], self._role)
        encoded: dict[tuple[int, str], list[int]] = {}
        for episode, prompt in zip(self._episodes, prompts, strict=True):
            if (key := (id(episode.problem), repr(prompt))) not in encoded:
                encoded[key] = prompter.encode(replace(episode.problem, prompt=prompter.defused(prompt)))
            seeds = (derive_seed(episode.seed, len(episode.nodes), index) for index in range(size))
            node = Group(episode.problem, [Rollout(encoded[key], seed) for seed in seeds], self._seat.policy)
            node.follows = bool(episode.nodes)
            node.labels = {"turn": self._turn, "role": self._role, "prompt": prompt}
            self._owners[node] = episode
        return list(self._owners)

    def score(self, groups: Sequence[Group]) -> None:
        finished = [(self._owners[node], rollout) for node in groups for rollout in node.rollouts if rollout.finish]
        if cramped := [episode for episode, rollout in finished if not rollout.tokens]:
            self._referee.warn_once(
                f"The prompt of '{self._role}' in turn {self._turn} of {cramped[0].problem.place} fills the model's "
                "context, so its replies are empty. Shorten the prompts, or lower team.turns. This is said only once."
            )
        texts = self._seat.prompter.decode([rollout.reply for _, rollout in finished])
        distinct = list(dict.fromkeys(zip((episode for episode, _ in finished), texts, strict=True)))
        moves = [(episode.problem, episode.state, text) for episode, text in distinct]
        outcomes = dict(zip(distinct, self._referee.step(moves, self._role), strict=True))
        for (episode, rollout), text in zip(finished, texts, strict=True):
            outcome = self.outcomes[rollout] = outcomes[episode, text]
            rollout.text, rollout.reward, rollout.correct = text, self._referee.reward(outcome), outcome.success
            rollout.details = {"team": outcome.team, "local": outcome.local}


@dataclass(frozen=True)
class Team:
    referee: Referee
    seats: Mapping[str, Seat]
    sampling: Sampling
    turns: int

    def play(
        self,
        problems: Sequence[Problem],
        seeds: Sequence[int],
        allocators: Mapping[str, Allocator] | None = None,
        greedy: bool = False,
        after_wave: Callable[[Allocator], None] = lambda _: None,
    ) -> list[Episode]:
        """An episode for each problem. A role without an allocator gives one reply, and nothing branches."""
        episodes = list(map(Episode, problems, self.referee.start(problems), seeds))
        for turn in range(1, self.turns + 1):
            for role in self.referee.roles:
                if not (running := [episode for episode in episodes if not episode.done]):
                    return episodes
                wave, allocator = Wave(self, running, role, turn), (allocators or {}).get(role) or Full(1, 1)
                nodes = allocator.collect(wave.draw, wave, self.seats[role].engine)
                after_wave(allocator)
                for episode, node in zip(running, nodes, strict=True):
                    # The first candidate is always finished, so it is a fair draw from the policy.
                    scored = [rollout for rollout in node.rollouts if rollout.reward is not None]
                    chosen = max(scored, key=lambda rollout: rollout.reward or 0.0) if greedy else node.rollouts[0]
                    outcome = wave.outcomes[chosen]
                    episode.nodes.append(node)
                    episode.chosen.append(chosen)
                    episode.state, episode.done, episode.success = outcome.state, outcome.done, outcome.success
        return episodes

    def play_apart(self, problems: Sequence[Problem], size: int, seeds: Sequence[int]) -> list[list[Episode]]:
        """`size` whole episodes of each problem."""
        repeated = [problem for problem in problems for _ in range(size)]
        episodes = self.play(repeated, [derive_seed(seed, index) for seed in seeds for index in range(size)])
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]


def as_group(episodes: Sequence[Episode]) -> Group:
    """Whole episodes of one problem, to be compared with each other."""
    return Group(episodes[0].problem, [episode.as_rollout() for episode in episodes])
