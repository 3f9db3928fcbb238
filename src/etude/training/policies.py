"""A run's loaded policies, each with its worker, and the runners that play them."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from etude.algorithms.credit import credit
from etude.config import Config
from etude.config.section import AUTO
from etude.engines.vllm.truncation import is_truncated
from etude.envs.world import World
from etude.learner.averaging import WeightAverage
from etude.learner.learner import Learner, joined
from etude.models.hardware import drop_finished_runs
from etude.models.policy import Policy
from etude.models.source import ModelSource
from etude.protocols import Objective
from etude.rewards.grader import Grade, Grader
from etude.rewards.shared import SharedGrader
from etude.rewards.types import Attempt, Context
from etude.rewards.verdicts import NO_REWARDS, RIGHT, Verdicts
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.runner import Grading, Runner
from etude.rollout.verdicts import EpisodeVerdicts
from etude.runs.one_reply import one_reply_text
from etude.training.demonstrations import conversation_samples
from etude.training.evaluation import CHUNK, CPU_CHUNK, Play, measure
from etude.training.planning import loaded_workloads
from etude.training.serving import open_server
from etude.training.unscored import nothing_scored
from etude.training.worker import PolicyWorker
from etude.types import ACTOR, Group, Problem, Rollout, Row, Sample, Sampling, Update, rollouts_of
from etude.utils.console import note
from etude.utils.interrupts import uninterrupted
from etude.utils.seeds import derive_seed

# A CPU evaluates so many times fewer problems at once if they have images, so that it still shows its progress.
IMAGE_COST = 4


class Policies:
    def __init__(self, config: Config, sources: Mapping[str, ModelSource], world: World, trainable: bool) -> None:
        """`sources` has each policy's model. Policies that have the same one share its frozen weights."""
        self.config, self._world, grader = config, world, world.grader
        self.context = grader.context if grader else Context()
        self.panel = grader.panel if grader else NO_REWARDS
        self.verdicts = self.make_verdicts(config.eval.reward, config.eval.threshold)
        """Decides which replies accuracy counts as right."""
        self._explanation: str | None = None
        drop_finished_runs()
        policies: dict[str, Policy] = {}
        for source in dict.fromkeys(sources.values()):
            names = [name for name, other in sources.items() if other is source]
            policies.update(zip(names, source.load_copies(len(names), trainable), strict=True))
        self.processes = next(iter(policies.values())).processes
        workloads = loaded_workloads(config, {source: policies[name] for name, source in sources.items()})
        self._server = None
        if config.engine.is_vllm:
            first = next(iter(sources.values()))
            self._server = self.processes.register(open_server(config, first, [*policies.values()], workloads[first]))
        self.workers = {
            name: PolicyWorker(config, name, source, policies[name], workloads[source], self._server)
            for name, source in sources.items()
        }
        """Each policy's worker, by the policy's name."""
        for worker in {worker.source: worker for worker in self.workers.values()}.values():
            worker.introduce(worker.source.name)
        self.sampling = config.sampling
        self._grader: Grader | SharedGrader | None = grader
        if grader and self.processes.size > 1:
            self._grader = SharedGrader(grader, self.processes, config.seed)

    def begin(self) -> None:
        """Bring every process, and any server, to the main process's weights."""
        if self._server:
            self.processes.run_on_all(self._server.connect)
        for worker in self.workers.values():
            if self.processes.size > 1 and worker.source.is_callers:
                worker.load(worker.weights())
            worker.sync()
            worker.check_server()

    def add_learners(self, objective: Objective) -> None:
        for worker in self.workers.values():
            worker.add_learner(objective)

    @property
    def learners(self) -> dict[str, Learner]:
        return {name: worker.learner for name, worker in self.workers.items() if worker.learner}

    def update(self, samples: Sequence[Sample]) -> Update:
        for worker in self.workers.values():
            worker.rest()
        return joined({name: learner.update(_of_policy(samples, name)) for name, learner in self.learners.items()})

    def average(self, is_noisy: bool) -> None:
        """Add the step just made to the weights' average. With optim.average=auto, that begins at a noisy step."""
        wanted = self.config.optim.average
        for learner in self.learners.values():
            if (is_noisy or learner.average.steps) if wanted == AUTO else wanted:
                learner.average.add_step()

    @property
    def has_average(self) -> bool:
        return bool(self._averages())

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it, the policies have their averaged weights. No write may be reading their own."""
        with ExitStack() as stack:
            with uninterrupted():
                stack.callback(self._swap_average)
                self._swap_average()
            yield

    def _swap_average(self) -> None:
        with uninterrupted():
            for worker, average in self._averages():
                average.swap()
                worker.sync()

    def adopt_average(self) -> None:
        for _, average in self._averages():
            average.adopt()

    def _averages(self) -> list[tuple[PolicyWorker, WeightAverage]]:
        return [(self.workers[name], each.average) for name, each in self.learners.items() if each.average.steps]

    def total_logprob(self, samples: Sequence[Sample]) -> float:
        return sum(worker.total_logprob(_of_policy(samples, name)) for name, worker in self.workers.items())

    def loss(self, samples: Sequence[Sample]) -> float:
        """The cross-entropy of the samples' trained tokens, in nats a token."""
        return -self.total_logprob(samples) / sum(sum(sample.mask) for sample in samples)

    def conversations(self, problems: Sequence[Problem]) -> list[Sample]:
        """Samples of all the replies in these rows, for a run that has no reward."""
        source, column = self.workers[ACTOR].source, self.config.imitation.column
        return [
            s for problem in problems for s in conversation_samples(problem, column, source.prompter, source.context)
        ]

    def undo_cuts(self, groups: Sequence[Group]) -> None:
        """Give a server's rollouts the log-probabilities before top-k, top-p and min-p, as the other engines do."""
        if not (self._server and is_truncated(self.sampling)):
            return
        # A sample shares its rollout's list of log-probabilities, so changing one changes the other.
        samples = [sample for sample in credit(groups, Objective()) if sample.logprobs]
        for name, worker in self.workers.items():
            worker.undo_cuts(_of_policy(samples, name), self.sampling)
        for rollout in rollouts_of(groups):
            if rollout.moves:
                rollout.logprobs = [logprob for move in rollout.moves for logprob in move.rollouts[0].logprobs]

    def reference_gaps(self, samples: Sequence[Sample]) -> dict[Rollout | None, float]:
        """Each rollout's sampled log-probability minus the reference model's, which estimates its KL."""
        gaps: dict[Rollout | None, float] = defaultdict(float)
        for name, learner in self.learners.items():
            of_policy = [sample for sample in _of_policy(samples, name) if sample.logprobs]
            for sample, reference in zip(of_policy, learner.reference_logprobs(of_policy), strict=True):
                gaps[sample.rollout] += sum(sample.logprobs) - reference
        return gaps

    def sync(self) -> None:
        for worker in self.workers.values():
            worker.sync()

    def take_logged(self) -> Row:
        """The mean of what rewards and tools have logged since the last call."""
        return self._world.grader.take_metrics() if self._world.grader else {}

    def training_runner(self) -> Runner:
        team = self.config.team
        branching = team.continuation if team.use and team.method == "at-grpo" else None
        seed = (self.config.seed, "team") if team.use else (derive_seed(self.config.seed, "train"),)
        return self.runner(
            replace(self.sampling, trains=True, distinct=bool(self.config.rollout.distinct)), seed, branching
        )

    def runner(
        self,
        sampling: Sampling,
        seed: tuple[int | str, ...],
        branching: str | None = None,
        everywhere: PolicyWorker | None = None,
    ) -> Runner:
        """A runner that samples so. The worker `everywhere`, if given, takes every role."""
        world, spec, players = self._world, self._world.spec(), {}
        for index, role in enumerate(spec.roles):
            swapped = spec.roles[(index + self.config.team.swap) % len(spec.roles)]
            name = ACTOR if list(self.workers) == [ACTOR] else swapped
            worker, is_remote = everywhere or self.workers[name], bool(self.config.engine.url and self._server)
            prompter, context = worker.source.prompter, worker.policy.context
            is_local = self.processes.size == 1 and not self._server
            players[role] = Player(name, prompter, worker.engine, context, world.tools, is_remote, is_local)
        budget = sampling.max_tokens if world.tools else None  # As in TRL, tools' results count toward the limit.
        discount = self.config.team.discount if branching and self.config.team.credit == "return" else None
        rules = Rules(spec, players, branching, budget, discount)
        grading = Grading(self._grade, not world.pays, self.panel) if world.grader else None
        return Runner(rules, sampling, seed, grading)

    def _grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        if self._world.tools and attempts:
            calls = [sum(message["role"] == "tool" for message in attempt.earlier) for attempt in attempts]
            self.context.metrics["tool_calls"].extend(calls)
        assert self._grader
        return self._grader.grade(attempts)

    def set_verdicts(self, groups: Sequence[Group]) -> None:
        """Set each rollout's `correct` to the verdict that accuracy counts.

        It replaces the verdict that training saw, which depends neither on `eval`'s settings nor on earlier batches.
        """
        self.verdicts.mark(groups)
        if (explanation := self.verdicts.explanation()) and explanation != self._explanation:
            self._explanation = explanation
            note(explanation)

    def make_verdicts(self, named: str | None = None, threshold: float = RIGHT) -> Verdicts:
        if self._world.pays:
            return EpisodeVerdicts(self.panel, self._world.spec(), named, threshold)
        return Verdicts(self.panel, named, threshold)

    def playing(self, sampling: Sampling, seed: int, everywhere: PolicyWorker | None = None) -> Play:
        """A function that plays whole episodes, with no move chosen by reward. `everywhere` is as for `runner`."""
        # A warm start is measured as a team whatever the method, so that the controls can share it.
        in_roles = partial(self._world.roles, alone=everywhere is None and self.config.team.method == "single")
        with in_roles():
            runner = self.runner(sampling, (seed,), everywhere=everywhere)

        def play(problems: Sequence[Problem], size: int) -> list[Group]:
            with in_roles():
                groups = finish(runner.run(problems, size)).groups
            self.take_logged()  # Not to be mixed into the next step's.
            return groups

        return play

    def alone(self, worker: PolicyWorker, config: Config) -> Self:
        """One of the policies as the only one, for a run with other settings."""
        alone = copy.copy(self)
        alone.config, alone.workers, alone.context = config, {ACTOR: worker}, Context()
        return alone

    def evaluate(self, problems: Sequence[Problem], attempts: list[Row] | None = None) -> Row:
        settings, sampling = self.config.eval, self.config.eval_sampling
        play = self.playing(sampling, derive_seed(self.config.seed, "eval"))
        on_cpu = not self._server and all(worker.policy.device.type == "cpu" for worker in self.workers.values())
        chunk = CPU_CHUNK * self.processes.size if on_cpu else CHUNK
        chunk = max(1, chunk // IMAGE_COST) if on_cpu and any(problem.images for problem in problems) else chunk
        result = measure(problems, settings.samples, play, self.set_verdicts, chunk, attempts)
        if self.config.only_imitates and (samples := self.conversations(problems)):
            del result["reward/none"]
            result |= {"reward": None, "loss": self.loss(samples)}
        return result | {"temperature": sampling.temperature} | self.verdicts.metrics

    def evaluate_alone(self, problems: Sequence[Problem], rows: Sequence[Row] = ()) -> Row:
        """Evaluate as a job of its own. `rows` are the metrics of the run whose weights these are."""
        self.verdicts.recall(rows[-1] if rows else {})
        attempts: list[Row] = []
        result = self.evaluate(problems, attempts)
        self.check_scored(result, attempts, "to the held-out problems")
        if finding := one_reply_text(result):
            note(finding)
        return result

    def check_scored(self, figures: Row, attempts: Sequence[Row], where: str) -> None:
        if figures["reward"] is None and "loss" not in figures:
            raise nothing_scored(list(self.panel.weights), attempts[0]["failure"] if attempts else None, where)

    def export(self, folder: Path) -> None:
        for name, worker in self.workers.items():
            worker.export(folder if list(self.workers) == [ACTOR] else folder / name)

    def close(self) -> None:
        if self._server:
            self._server.close(self.processes.is_main)
        for worker in self.workers.values():
            if worker.source.is_callers:
                worker.policy.release()


def _of_policy(samples: Sequence[Sample], name: str) -> list[Sample]:
    return [sample for sample in samples if sample.policy == name]
