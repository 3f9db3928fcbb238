"""One agent, with its rewards and any tools."""

from collections.abc import Sequence

from etude.bench import Bench, Player
from etude.config import Config
from etude.console import note
from etude.environment import AnswerCollector, QuestionAnswer
from etude.evaluation import Play
from etude.models.source import ModelSource
from etude.rewards.grader import Grader
from etude.seeds import derive_seed
from etude.tools.engine import ToolEngine
from etude.tools.format import CallFormat
from etude.types import ACTOR, Allocator, Collector, Group, Problem, Sampling, rollouts_of


class Workbench(Bench):
    def __init__(
        self,
        config: Config,
        source: ModelSource,
        grader: Grader,
        trainable: bool = True,
        tools: CallFormat | None = None,
    ) -> None:
        player = self.player = Player(config, source, source.load(trainable))
        super().__init__(config, {ACTOR: player}, grader.context)
        self._grader = grader
        if tools:
            player.engine = ToolEngine(player.engine, tools, player.policy.context, config.tools.rounds, grader.context)
        player.introduce(config.model)
        if rule := grader.accuracy_rule():
            note(rule)

    def environment(self, sampling: Sampling, seed: int) -> QuestionAnswer:
        return QuestionAnswer(self.player.source.prompter, self._grader, sampling, seed)

    def collector(self, allocator: Allocator) -> Collector:
        environment = self.environment(self.sampling, derive_seed(self.config.seed, "train"))
        return AnswerCollector(allocator, environment, self.player.engine, self._grader)

    def playing(self, sampling: Sampling, seed: int, player: Player | None = None) -> Play:
        environment = self.environment(sampling, seed)

        def play(problems: Sequence[Problem], size: int) -> list[Group]:
            groups = environment.open(problems, size)
            self.player.engine.generate(rollouts_of(groups), sampling)
            environment.score(groups)
            self._grader.take_metrics()  # Not to be mixed into the next step's.
            return groups

        return play
