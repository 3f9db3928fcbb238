"""The check of an export: it and the run's own weights answer the same held-out problems."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Config, Settings
from etude.errors import EtudeError
from etude.exporting.chat_template import RunPrompt
from etude.exporting.options import ExportOptions
from etude.exporting.scores import Check, Outcome, Score
from etude.jobs.frozen import frozen_policies
from etude.runs.stored import Stored
from etude.training.evaluation import CHUNK, CPU_CHUNK, measure, subset
from etude.types import ACTOR, Group, Problem
from etude.utils.console import hushed, note
from etude.utils.seeds import derive_seed

if TYPE_CHECKING:
    from etude.models.prompts import Prompter
    from etude.training.policies import Policies

# The check takes at most so many problems of each held-out set, unless the command gives eval.problems.
PROBLEMS = 512
# llama.cpp is given so many rollouts at a time, so that its progress shows.
SERVED_CHUNK = 32
QUESTION = "What is 1 + 1?"


@dataclass(frozen=True)
class Checker:
    path: str | Path
    """The run, checkpoint or best/ that is exported."""
    config: Config
    changes: Settings
    """The command's settings, such as data and rewards that the run cannot find again."""
    base: str | None
    """The base model, if the command names it."""

    def score_run(self) -> Score | None:
        """The run's own score, or None if it cannot be measured, which a note then explains."""
        note("Scoring the run's weights on held-out problems, to check the export against them.")
        try:
            with self._loaded({}, self.base) as (policies, problems):
                return self._score(policies, problems)
        except EtudeError as error:
            if self.changes:  # The caller has asked for this check.
                raise
            note(f"The export will not be checked. {error}")
            return None

    def check(self, run: Score, folders: Mapping[str, Path], options: ExportOptions, prompt: RunPrompt) -> Check:
        """Score the export, which has a folder for each policy."""
        export = self._score_gguf(folders, prompt) if options.is_gguf else self._score_folders(folders, options, prompt)
        check = Check(export, run)
        if check.fallen:
            note("The export scores below the run, so the untrained model is scored too.")
            began_with = {"model": self.base or self.config.model, "team.models": self.config.team.models}
            with suppress(EtudeError), self._loaded(began_with) as (policies, problems):
                check = replace(check, base=self._score(policies, problems))
        return check

    def _score_folders(self, folders: Mapping[str, Path], options: ExportOptions, prompt: RunPrompt) -> Score:
        from etude.jobs.stored_models import roles_in
        from etude.models.hardware import choose_device

        roles = [] if ACTOR in folders else roles_in(Stored.at(self.path).folder.settings() | self.changes)
        settings: Settings = {"model": str(next(iter(folders.values()))), "tokenizer": None}
        settings |= {
            "team.models": [str(folders[role]) for role in roles],
            "optim.lora_rank": 0,
            "optim.quantize": None,
        }
        # It computes in its own type, as in plain transformers, wherever that is no harder than in the run's.
        if choose_device(self.changes.get("device") or self.config.device).type == "cpu":
            settings["optim.dtype"] = "auto" if options.dtype == "bfloat16" else "float32"
        elif options.dtype == "float16":
            settings["optim.dtype"] = "float16"
        with self._loaded(settings | ({"data.chat": False} if prompt.is_plain else {})) as (policies, problems):
            return self._score(policies, problems)

    def _score_gguf(self, folders: Mapping[str, Path], prompt: RunPrompt) -> Score:
        from etude.exporting.llama_server import LlamaEngine, LlamaServer

        with self._loaded({}, self.base) as (policies, problems), ExitStack() as servers:
            for name, worker in policies.workers.items():
                server = servers.enter_context(closing(LlamaServer(folders[name])))
                server.wait_until_ready()
                prompter = worker.source.prompter
                worker.engine = LlamaEngine(server, worker.policy, prompter)
                served = server.chat_prompt([{"role": "user", "content": QUESTION}])
                if not self.config.is_played:  # Its prompter may be offering tools.
                    note_other_prompt("llama.cpp's chat API", served, prompter, prompt)
            return self._score(policies, problems, is_served=True)

    @contextmanager
    def _loaded(self, model: Settings, base: str | None = None) -> Iterator[tuple["Policies", list[Problem]]]:
        """The policies that `model` names, or else the run's, with the check's problems."""
        with ExitStack() as stack:
            with hushed(True):
                loading = frozen_policies(self.path, self.changes | model, "data.eval", base=base)
                policies, problems, _ = stack.enter_context(loading)
            problems = subset(problems, policies.config.eval.problems)
            yield policies, problems if "eval.problems" in self.changes else subset(problems, PROBLEMS)

    def _score(self, policies: "Policies", problems: Sequence[Problem], is_served: bool = False) -> Score:
        """Evaluate as the run did, and keep each problem's outcomes. A model that `is_served` gives no loss."""
        config, outcomes = policies.config, list[list[Outcome]]()
        policies.verdicts.recall(next(reversed(Stored.at(self.path).folder.read_metrics()), {}))
        playing = policies.playing(config.eval_sampling, derive_seed(config.seed, "eval"))

        def play(some: Sequence[Problem], size: int) -> list[Group]:
            policies.set_verdicts(groups := playing(some, size))
            outcomes.extend([Outcome.of(rollout) for rollout in group.rollouts] for group in groups)
            return groups

        on_cpu = all(worker.policy.device.type == "cpu" for worker in policies.workers.values())
        chunk = SERVED_CHUNK if is_served else CPU_CHUNK if on_cpu else CHUNK
        figures = measure(problems, config.eval.samples, play, policies.set_verdicts, chunk)
        if config.only_imitates:
            samples = [] if is_served else policies.conversations(problems)
            figures |= {"reward": None, "loss": policies.loss(samples) if samples else None}
        policies.check_scored(figures, [], "to the held-out problems")
        return Score(figures, outcomes)


def note_other_prompt(who: str, tokens: list[int], prompter: "Prompter", prompt: RunPrompt) -> None:
    """Warn if `tokens`, which `who` made of `QUESTION` alone, are not those that the run would have given the model."""
    from etude.models.packing import shared_length

    if tokens != (own := prompter.encode(sample_problem(prompt))):
        start = shared_length(tokens, own)
        theirs, ours = (prompter.tokenizer.convert_ids_to_tokens(ids[start : start + 8]) for ids in (tokens, own))
        note(f"{who} prompts otherwise than the run did: from token {start} on it has {theirs}, and not {ours}.")


def sample_problem(prompt: RunPrompt) -> Problem:
    """`QUESTION`, as the run would have asked it."""
    is_text = prompt.is_plain and not prompt.worked_turns
    asked = QUESTION if is_text else [*prompt.opening, {"role": "user", "content": QUESTION}]
    return Problem(asked, None, {"system": prompt.system}, "a sample question")
