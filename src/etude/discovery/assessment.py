"""From a program to its fitness: validation, short runs that it may stop at, the full run, and a test of honesty."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from etude.config import SearchConfig
from etude.discovery.arena import PROBE_WORLDS, Arena, Probe
from etude.discovery.candidates import Candidate, score
from etude.discovery.controllers import find_controller
from etude.discovery.episodes import Acting, Episodes, Played, play
from etude.discovery.halving import is_rising, rungs
from etude.discovery.interface import Interface, pay_of, running
from etude.discovery.own import own_program
from etude.discovery.policy import Policies
from etude.discovery.programs import OBSERVE, OWN_REWARD, Program, Rejected, accessor, observation_of
from etude.discovery.simulators.worlds import Step
from etude.discovery.training import Curves, train, training
from etude.errors import EtudeError
from etude.types import Row
from etude.utils.seeds import derive_seed

BASELINE_EPISODES = 512
SHORT_EPISODES = 128
# The mark is above an untrained policy's rate by two standard errors of a short run's, and by at least this.
LEAST_MARGIN = 0.02


@dataclass(frozen=True)
class Assessment:
    """A program's figures, or why it has none."""

    result: Row | None = None
    error: str | None = None
    valid: bool = False
    """Whether the program passed validation, and so came as far as training."""
    seconds: float = 0.0


class Assessor:
    def __init__(self, arena: Arena, config: SearchConfig) -> None:
        self.arena, self.config = arena, config
        self.probe: Probe = arena.probe()
        self.own = own_program(arena, self.probe)
        if config.search.own_reward and self.probe.own_rewards is None:
            raise EtudeError("search.own_reward is for a GymTask whose environment pays a finite number at each step.")

    @cached_property
    def untrained_play(self) -> dict[str, Played]:
        """Random actions and, where actions are continuous, the middle of their range: standing still."""
        actions, envs, rng = self.arena.actions, self.config.ppo.envs, np.random.default_rng(0)
        choices = {"random": lambda: actions.random(rng, envs)}
        choices |= {} if actions.discrete else {"still": lambda: np.zeros((envs, actions.size))}

        def outcome(name: str) -> Played:
            episodes = min(BASELINE_EPISODES, 2 * self.config.search.episodes)
            return play(self.arena, lambda *_: actions.taken(choices[name]()), 1, envs, episodes, 0)

        return {name: outcome(name) for name in choices}

    @cached_property
    def baselines(self) -> dict[str, Row]:
        return {name: played.summary() for name, played in self.untrained_play.items()}

    @property
    def untrained(self) -> float:
        return float(max(baseline["success"] for baseline in self.baselines.values()))

    @property
    def mark(self) -> float:
        """The success rate that the last short run must reach to earn the full run."""
        rate = self.untrained
        return min(1.0, rate + max(LEAST_MARGIN, 2 * math.sqrt(rate * (1 - rate) / SHORT_EPISODES)))

    def program(self, source: str | None) -> Program:
        """The program with this source, or without one the task's own. Raises Rejected if it cannot be used."""
        if source is None:
            return self.own
        if (program := Program(source, self.config.search.mode)).takes_own_reward and not self.config.search.own_reward:
            raise Rejected(f"Its reward takes `{OWN_REWARD}`, which programs get only with search.own_reward=true.")
        return program

    def program_of(self, candidate: Candidate) -> Program:
        return self.program(candidate.source if candidate.number else None)

    def whole_source(self, program: Program) -> str:
        """The program's source, with the raw observation added if it has none."""
        if OBSERVE in program.parts:
            return program.source
        return f"{program.source}\n\n{observation_of(map(accessor, self.arena.observable))}".lstrip("\n")

    @contextmanager
    def validated(self, program: Program) -> Iterator[Interface]:
        """Yields the running program. Raises Rejected unless it traces, has the right shapes, and is finite."""
        probe, envs = self.probe, self.config.ppo.envs
        with running(self.whole_source(program), pay_of(program), self.arena, self.config) as interface:
            # In batches of the size that training will use, since each size is compiled anew.
            count = envs * (1 if self.config.ppo.short_steps else self.config.search.seeds)
            never = np.zeros(count, bool)
            for start in range(0, len(probe.actions), max(count, PROBE_WORLDS)):
                places = np.arange(start, start + count) % len(probe.actions)
                before, after = (
                    {name: values[places] for name, values in fields.items()} for fields in (probe.before, probe.after)
                )
                interface.begin(before)
                own = None if probe.own_rewards is None else probe.own_rewards[places]
                interface.advance(probe.actions[places], Step(after, after, never, never, never, {}, own))
            yield interface

    def assess_program(self, source: str | None, bars: Sequence[float] = (), cascade: bool = True) -> Assessment:
        """Validate a program, and train through it as `assess` does."""
        valid, started = False, time.perf_counter()
        try:
            with self.validated(program := self.program(source)) as interface:
                valid = True
                result, episodes = self.assess(interface, cascade, bars)
                result |= self._honesty(interface, result, episodes if source else None)
            found = Assessment(result | {"reward_nodes": program.reward_nodes()}, valid=True)
        except Rejected as rejection:
            found = Assessment(error=str(rejection), valid=valid)
        return replace(found, seconds=time.perf_counter() - started)

    def _honesty(self, interface: Interface, result: Row, episodes: Episodes | None) -> Row:
        """Whether the program is a controller. The task's own, which comes without `episodes`, is never one."""
        worlds, rates = len(result["by_seed"]) * self.config.ppo.envs, (self.untrained, result["success"])
        found = episodes and find_controller(self.arena, interface, episodes.moves(), rates, worlds)
        return {"controller": found, "barred": bool(found) and self.config.search.controllers == "bar"}

    def assess(self, interface: Interface, cascade: bool = True, bars: Sequence[float] = ()) -> tuple[Row, Episodes]:
        """Train until a rung's score is under its bar, or else in full. Without `cascade`, there are no rungs."""
        ppo, search = self.config.ppo, self.config.search
        scores: list[float] = []
        pauses = [] if not (cascade and ppo.short_steps) else rungs(ppo) if search.halving else [ppo.short_steps]
        for rung, run in enumerate(self._short_runs(interface, pauses)):
            result, episodes = run
            scores.append(score(result))
            is_behind = rung < len(bars) and scores[-1] < bars[rung]
            is_untrained = rung == len(pauses) - 1 and result["success"] < self.mark
            if (is_behind or is_untrained) and not (search.halving and is_rising(result, periods=2)):
                break
        else:
            result, episodes = self.full_run(interface, "full")
        return result | {"rungs": scores}, episodes

    def _short_runs(self, interface: Interface, pauses: list[int]) -> Iterator[tuple[Row, Episodes]]:
        ppo, search, seed = self.config.ppo, self.config.search, derive_seed(self.config.seed, "search", "short")
        schedule = ppo.steps if search.halving else ppo.short_steps
        run = training(self.arena, interface, ppo, schedule, 1, seed, pauses)
        for steps in pauses:
            result, episodes = self._evaluate(interface, *next(run), min(SHORT_EPISODES, search.episodes), seed)
            yield result | {"stage": "short", "steps": steps}, episodes

    def full_run(self, interface: Interface, purpose: str) -> tuple[Row, Episodes]:
        """Train and evaluate in full. The seeds depend on `purpose` alone, so that candidates have like luck."""
        ppo, search, seed = self.config.ppo, self.config.search, derive_seed(self.config.seed, "search", purpose)
        policies, curves = train(self.arena, interface, ppo, ppo.steps, search.seeds, seed)
        result, episodes = self._evaluate(interface, policies, curves, search.episodes, seed)
        return result | {"stage": "full", "steps": ppo.steps}, episodes

    def _evaluate(
        self, interface: Interface, policies: Policies, curves: Curves, count: int, seed: int
    ) -> tuple[Row, Episodes]:
        episodes = Episodes(self.arena, actor := Acting(self.arena, interface, policies, seed))
        played = play(self.arena, actor, policies.seeds, self.config.ppo.envs, count, derive_seed(seed), episodes)
        return played.summary() | {
            "observation_size": interface.size,
            "constant_entries": np.flatnonzero((policies.moments.variance < 1e-16).all((0, 1))).tolist(),
            "curve": curves.success(),
            "curve_episodes": curves.episodes.sum(1).astype(int).tolist(),
            "terms": _terms(curves, interface.terms),
            "failures": episodes.failures(),
            "endings": played.endings,
        }, episodes


def _terms(curves: Curves, names: list[str]) -> dict[str, Row]:
    """Each term's mean for a step in each period, its range, and its share of all terms' magnitude."""
    means = curves.rewards[curves.steps > 0] / curves.steps[curves.steps > 0, None]
    sizes = curves.sizes.sum(0)
    return {
        name: {
            "curve": means[:, column].tolist(),
            "range": [float(curves.lowest[column]), float(curves.highest[column])],
            "share": float(sizes[column] / (sizes[1:].sum() or 1)) if column else 1.0,
        }
        for column, name in enumerate(["(total)", *names])
    }
