"""`etude eval` and `etude audit`: the jobs that load a model and leave it as it is."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from etude.config import Config, Settings
from etude.config.sources import override
from etude.errors import EtudeError, explained
from etude.jobs.branching import branch_settings, starting_checkpoint
from etude.jobs.identity import JUDGING, code_changes, described, judging_code, users_code
from etude.jobs.inputs import Inputs, read_inputs
from etude.jobs.preflight import preflight
from etude.jobs.stored_models import StoredWeights, check_bases, keep_dtypes, roles_in
from etude.runs.folder import RunFolder
from etude.runs.stored import Stored, names_a_checkpoint
from etude.runs.tables import text_table
from etude.runs.upgrade import settings_in
from etude.training.evaluation import subset
from etude.types import Problem, Row
from etude.utils import plugins
from etude.utils.console import note
from etude.utils.cores import sharing_cores

if TYPE_CHECKING:
    from etude.training.policies import Policies

AUDIT_LEGEND = """\
Bias and error are relative to the full gradient of the same batch. An unbiased design's bias is about its standard
error. Efficiency is noise × tokens with every rollout finished, over the same with the design; above 1 is better."""


def evaluate_job(source_name: str | Path | None, changes: Settings) -> Row:
    with plugins.loading_once(), frozen_policies(source_name, changes, "data.eval") as (policies, held_out, inputs):
        rows = []
        if source_name and Path(source_name).is_dir():
            rows = (folder := Stored.at(source_name).folder).read_metrics()
            _note_edits(folder, inputs, changes)
        return policies.evaluate_alone(subset(held_out, policies.config.eval.problems), rows)


def _note_edits(folder: RunFolder, inputs: Inputs, changes: Settings) -> None:
    """Name the code that scores otherwise than it did in the run, unless the command itself gave other code."""
    code = {
        place: piece for place, piece in users_code(inputs, JUDGING).items() if place.rpartition(".")[0] not in changes
    }
    for place, parts in code_changes(code, folder.manifest()["fingerprints"]["code"]).items():
        note(f"Since the run was trained, {described(code[place], parts)}. These figures are by the code as it is now.")


def audit_job(source_name: str | None, changes: Settings, practice: int, batches: int, replays: int) -> Row:
    def check(config: Config) -> None:
        if config.has_environment:
            raise EtudeError(
                "An audit takes questions, with or without tools, so it does not take team.use or environment.use, "
                "or an agent."
            )
        config.allocation.check_budget(config.rollout.max_tokens)
        if config.rollout.problems < 2:
            raise EtudeError("An audit compares the groups of a batch, so rollout.problems must be at least 2.")

    with frozen_policies(source_name, changes, "data.train", check) as (policies, bank, inputs):
        from etude.jobs.auditing import run_audit

        return run_audit(policies, inputs.source, bank, practice, batches, replays)


def audit_text(result: Row) -> str:
    rows = [
        {
            "Design": row["design"],
            "Tokens": f"{row['tokens']:.0%}",
            "Bias": f"{row['bias']:.4f}",
            "Standard error": f"{row['bias_standard_error']:.4f}",
            "Biased": "yes" if row["biased"] else "no",
            "Mean squared error": f"{row['mse']:.3f}",
            "Efficiency": "(biased)" if row["biased"] else f"{row['efficiency']:.2f}",
        }
        for row in result["designs"]
    ]
    facts = (
        f"Rewards differ in {result['informative_groups']} of {result['groups']} groups. "
        f"The predictor's skill is {result['predictor_skill']:.2f}, where 0 is none and 1 is perfect."
    )
    if not all(row["biased"] for row in result["designs"][2:4]):
        facts += (
            "\nA design without pair weights is biased, but here by too little to see. "
            "More --replays or a lower allocation.budget bring it out."
        )
    return "\n\n".join([text_table(rows), AUDIT_LEGEND, f"{facts}\n{result['verdict']}"])


@contextmanager
def frozen_policies(
    source_name: str | Path | None,
    changes: Settings,
    key: str,
    check: Callable[[Config], None] | None = None,
    base: str | None = None,
) -> Iterator[tuple["Policies", list[Problem], Inputs]]:
    """A run's model at some checkpoint, or a configuration's at step 0, and the problems that `key` names.

    With the training data, the model is ready for gradients. `base` names the run's base model, if that has moved.
    """
    gradients = key == "data.train"
    is_stored = source_name and (Path(source_name).is_dir() or names_a_checkpoint(source_name))
    stored = Stored.at(source_name) if source_name and is_stored else None
    names_model = not changes.keys().isdisjoint(("model", "team.models"))
    # A merged model would give the gradient of every weight, and not of the adapter that was trained.
    weights = (
        StoredWeights.of(stored, prefer_checkpoint=gradients or bool(base)) if stored and not names_model else None
    )
    settings = stored.folder.settings() if stored else settings_in(source_name)
    if gradients and (settings | changes).get("allocation.use") in (None, "auto", "full", "dynamic", "vip"):
        changes = changes | {"allocation.use": "pair"}  # An audit takes PAIR's settings, whichever allocator trains.
    settings = _settings(settings, changes, weights, base)
    inputs = read_inputs(settings if stored else branch_settings(settings))
    if check:
        check(inputs.config)
    problems = inputs.required(key)
    at_step_0 = not (stored or names_model)
    if at_step_0 and (origin := starting_checkpoint(inputs.config.start_from)):
        weights = StoredWeights(origin, saved_model=None)
    demonstrations, checks = inputs.warm_start_data(None) if at_step_0 else ([], [])
    checkpoint = weights.stored if weights and not weights.saved_model else None
    with explained(), preflight(inputs, demonstrations, problems, checks) as cleared, sharing_cores():
        problems, checks = cleared.sets

        from etude.training.state import load_checkpoint_weights
        from etude.training.warm_start import warm_up

        if weights:
            check_bases(weights.stored.folder, cleared.sources)
        if weights and stored:
            keep_dtypes(stored.folder, cleared.sources)
        with closing(cleared.load(bool(gradients or checkpoint or demonstrations))) as policies:
            if checkpoint:
                load_checkpoint_weights(policies, checkpoint)
            if demonstrations:
                warm_up(policies, demonstrations, checks, judging_code(users_code(inputs)))
            yield policies, problems, inputs


def _settings(settings: Settings, changes: Settings, weights: StoredWeights | None, base: str | None) -> Settings:
    """The settings with the command's changes, made to load `weights` and to sample in this process."""
    if weights and changes.get("team.policies") not in (None, settings.get("team.policies", "shared")):
        raise EtudeError("team.policies is how this run was trained, and cannot change here.")
    if asked := [key for key in changes if key.startswith("engine.")]:
        raise EtudeError(f"{asked[0]} is for training. This command samples in its own process.")
    settings = {key: value for key, value in settings.items() if not key.startswith("engine.")}
    if "model" in changes:
        settings |= {"team.models": []}
    if weights:
        settings |= weights.model_settings(settings, partial(roles_in, override(settings, changes)), base)
    return override(settings, changes)
