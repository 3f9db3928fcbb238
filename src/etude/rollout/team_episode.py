"""A team's episode, and AT-GRPO: trying each of a move's candidates in a fork of the environment."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from etude.protocols import Env, Step
from etude.rollout.conversation import Conversation
from etude.rollout.driver import Play, together
from etude.rollout.episode import Episode
from etude.runs.metrics import batch_metrics
from etude.types import Group, Rollout, Row
from etude.utils import plugins

# The metrics that each role has, by their names for the whole batch.
ROLE_METRICS = {"reward": "reward", "reward/team": "team", "reward/local": "local"} | {
    name: name for name in ("length", "truncated", "entropy", "informative")
}


class TeamEpisode(Episode):
    """Roles move in turn. Each move is one reply to a prompt of its own, chosen from one or more candidates."""

    has_observations = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._chosen: dict[Group, int] = {}
        """For each move, the place of the candidate that the episode went on from."""
        self.lookahead_tokens = 0
        """The tokens that were sampled only to find what candidates lead to."""

    def open(self, size: int = 1) -> Group:
        move, turn = super().open(size), len(self.steps) // len(self.spec.roles) + 1
        move.labels = {"turn": turn, "role": self.role, "prompt": self._prompt or self.problem.prompt}
        return move

    def move(self) -> Play[None]:
        """Finish the open move's candidates, pay each what its step earns, and go on from one."""
        move, player = self.moves[-1], self._player
        # Candidate 0 is finished even if the allocator left it out, so that the episode has a fair draw to go on from.
        finished = [each for each in move.rollouts if each.weight or each.finish or each is move.rollouts[0]]
        yield from self._generate(finished)
        replies = {each.text: Conversation(player, each).read() for each in finished}  # Equal replies share a step.
        envs = (yield from self._forks(self.env, len(replies))) if len(replies) > 1 else [self.env]
        steps = yield from self._try(envs, list(replies.values()))
        by_text = dict(zip(replies, zip(envs, steps, strict=True), strict=True))
        outcomes = {each: by_text[each.text] for each in finished}
        later = yield from self._later_rewards(outcomes)
        for each, (_, step) in outcomes.items():
            each.reward, each.success, each.details = step.reward + later.get(each, 0), step.success, dict(step.details)
        chosen = max(finished, key=lambda each: each.reward or 0.0) if self.rules.branching == "greedy" else finished[0]
        self._chosen[move] = move.rollouts.index(chosen)
        self.env, step = outcomes[chosen]
        self._take(step)
        yield from self._end_move(chosen)

    def _forks(self, env: Any, count: int) -> Play[list[Any]]:
        forks: list[Any] = yield [self._call("fork", plugins.method(env, Env, "fork"))] * count
        self.unclosed += [fork for fork in forks if plugins.overrides(fork, Env, "close")]
        return forks

    def _later_rewards(self, outcomes: Mapping[Rollout, tuple[Any, Step]]) -> Play[dict[Rollout, float]]:
        """With a discount, play each candidate's episode to its end once, and return what its later moves earn."""
        discount, made = self.rules.discount, len(self.steps) + 1
        if discount is None or made >= self.spec.max_moves:
            return {}
        rules = replace(self.rules, branching=None, discount=None)
        trials = {
            each: TeamEpisode(rules, self.problem, self.problem_index, each.seed, {})
            for each, (_, step) in outcomes.items()
            if not step.done
        }
        yield from together([trial._play_on(self, each, *outcomes[each]) for each, trial in trials.items()])
        self.lookahead_tokens += sum(len(move.rollouts[0].tokens) for trial in trials.values() for move in trial.moves)
        return {
            each: sum(discount**ahead * step.reward for ahead, step in enumerate(trial.steps[made:], 1))
            for each, trial in trials.items()
        }

    def _play_on(self, parent: Episode, candidate: Rollout, env: Any, step: Step) -> Play[None]:
        """Go on from one of the parent's candidates, in a fork of the `env` that answered it, with one reply a move."""
        self.steps, self.unclosed = [*parent.steps, step], parent.unclosed
        [self.env] = yield from self._forks(env, 1)
        yield from self._end_move(candidate)
        if not self.done:
            self.open()
            yield from self.play()

    def sum_up(self) -> Rollout:
        whole = super().sum_up()
        whole.text = "\n".join(f"{move.labels['role']}: {move.rollouts[0].text}" for move in self.moves)
        return whole

    def _details(self) -> Row:
        return {}  # A step's details are about one role's move.

    def transcript(self, reports_success: bool) -> Row:
        moves = [
            move.labels
            | {
                "policy": move.policy,
                "chosen": self._chosen.get(move, 0),
                "candidates": [
                    each.details | {"text": each.text, "reward": each.reward, "finish": each.finish}
                    for each in move.rollouts
                ],
            }
            for move in self.moves
        ]
        return {"place": self.problem.place, "success": self.success if reports_success else None, "moves": moves}


def team_metrics(episodes: Sequence[TeamEpisode], reports_success: bool) -> Row:
    """The share of episodes that were solved, their mean length in turns, and each role's own figures."""
    rules, moves = episodes[0].rules, [move for episode in episodes for move in episode.moves]
    row: Row = {
        "accuracy": statistics.fmean(episode.success for episode in episodes) if reports_success else None,
        "turns": statistics.fmean(episode.moves[-1].labels["turn"] for episode in episodes),
    }
    wanted = [name for name in ROLE_METRICS if rules.branching or name != "informative"]
    for role in rules.spec.roles:
        of_role = batch_metrics([move for move in moves if move.labels["role"] == role])
        row |= {f"role/{role}/{ROLE_METRICS[name]}": of_role.get(name) for name in wanted}
    return row
