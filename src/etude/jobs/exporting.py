"""`etude export`: any of a run's kept weights, as a model that stands alone in transformers or llama.cpp."""

import copy
import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.config import Config, Settings, load_config
from etude.config.section import FROM_PYTHON
from etude.errors import EtudeError, explained
from etude.exporting.card import Card, Written, is_export
from etude.exporting.chat_template import RunPrompt, adds_start_token, as_taken, standalone_template
from etude.exporting.generation import generation_config
from etude.exporting.llama_cpp import SERVER, Converter, find_tool
from etude.exporting.ollama import modelfile
from etude.exporting.options import ExportOptions
from etude.jobs.export_check import QUESTION, Checker, note_other_prompt, sample_problem
from etude.jobs.hub import check_hub, push_folder
from etude.jobs.inputs import read_inputs
from etude.jobs.run_prompt import run_prompt
from etude.jobs.stored_models import StoredWeights, check_bases
from etude.runs.folder import RunFolder
from etude.runs.saved_models import CARD, RECORD, written_files
from etude.runs.stored import LEARNER, Stored
from etude.types import ACTOR, State
from etude.utils import plugins
from etude.utils.console import note
from etude.utils.files import read_record, replacing
from etude.utils.interrupts import interruptible

if TYPE_CHECKING:
    from etude.models.policy import Policy
    from etude.models.source import ModelSource

# These settings make the export, so its check may not have other ones.
FIXED = ("model", "tokenizer", "team.models", "team.policies", "data.system", "data.chat", "data.processor_args")


def export_job(
    path: str | Path,
    out: Path | None = None,
    dtype: str = "float32",
    merge: bool = False,
    model: str | None = None,
    *,
    format: str = "transformers",
    quantize: str | None = None,
    check: bool = True,
    changes: Settings | None = None,
    push: str | None = None,
    private: bool = True,
    token: str | None = None,
) -> Path:
    """Export the weights at `path`, and return the folder. If `path` is already an export, it is only uploaded.

    `changes` are flat settings for the check, such as the held-out data and rewards that were Python objects. With
    `check=False` nothing is scored. `push` names the hub's repository, to which the finished folder is uploaded.
    """
    options = ExportOptions(format, dtype, quantize and quantize.lower(), merge)
    if fixed := [key for key in changes or {} if key.startswith(FIXED)]:
        raise EtudeError(
            f"{fixed[0]} is part of what is exported. Only the check's data and rewards can be given here."
        )
    if push is not None:
        check_hub(push, token)
    folder = Path(path).expanduser().absolute()
    if not (folder / "manifest.json").exists() and is_export(folder):
        if not push or out or options != ExportOptions():
            raise EtudeError(f"{folder} is already an export, which takes only --push. Name a run to export again.")
    else:
        with explained(), interruptible(), plugins.loading_once():
            folder = _export(path, out, options, model, changes or {}, check, push)
    if push:
        try:
            note(f"It is uploaded to {push_folder(folder, push, private, token)}.")
        except EtudeError as error:
            raise EtudeError(f"{error} To try again, give that folder to `etude export` with --push.") from error
    return folder


def _export(
    path: str | Path,
    out: Path | None,
    options: ExportOptions,
    base: str | None,
    changes: Settings,
    check: bool,
    push: str | None,
) -> Path:
    stored = Stored.at(path)
    run, converter = stored.folder, Converter.find(options) if options.is_gguf else None
    if converter and check:
        find_tool(SERVER)
    weights = StoredWeights.of(stored, prefer_checkpoint=bool(base))
    weights.check_saved()
    saved = weights.saved_model
    states = {} if saved else stored.states()
    step = read_record(saved / RECORD)["step"] if saved else states["tally"]["step"]
    suffix = f"-{options.precision}-gguf" if converter else ""
    target = (out or run.path / f"export-{step:06d}{suffix}").expanduser().resolve()
    _check_empty(target)
    if better := stored.better_model():
        note(better)
    config = load_config(run.settings())
    read_inputs(run.settings() | changes)  # A mistyped setting is refused even if no check will use it.
    sources = _sources(weights, _policy_names(saved, states), base)
    if converter:
        for source in sources.values():
            converter.check_supports(source, config.trust_remote_code)
    prompt = run_prompt(run, config, next(iter(sources.values())).prompter.tokenizer, changes)
    checker = Checker(path, config, changes, base)
    run_score = checker.score_run() if check else None
    title = (push or run.path.name).rpartition("/")[2]
    writer = _Writer(run, config, options, prompt, converter, title, is_shared=bool(push))
    with _writing(target) as partial:
        folders = {name: partial if name == ACTOR else partial / name for name in sources}
        written = {name: writer.write(sources[name], states.get(LEARNER + name), folders[name]) for name in sources}
        result = checker.check(run_score, folders, options, prompt) if run_score else None
        Card(title, config, options, prompt, step, run.read_metrics(), written, result, push).write(partial)
    note(f"The model of step {step} is in {target}.{_advice(prompt, config, written)}")
    if result:
        note(result.summary())
    if result and (failure := result.failure()):
        remedy = "" if options.precision == "float32" else " Export it with more bits."
        raise EtudeError(f"{failure}{remedy} Its files are kept{', but were not uploaded' * bool(push)}.")
    return target


@contextmanager
def _writing(target: Path) -> Iterator[Path]:
    """Yields a path to write the export at, which becomes `target` only when it is whole."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            yield partial
            _check_empty(target)  # A check may take long enough for files to arrive.
    except Exception as error:  # safetensors and tokenizers raise kinds of their own.
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise EtudeError(
            f"The disk is full, so nothing was written to {target}. Make room, or change --out."
        ) from error


def _check_empty(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise EtudeError(f"{target} exists, and what it holds would be lost. Choose another --out.")


def _advice(prompt: RunPrompt, config: Config, written: Mapping[str, Written]) -> str:
    parts = ["system prompt"] * (prompt.system is not None) + ["worked turns"] * bool(prompt.worked_turns)
    text = f" Its chat template holds the run's {' and '.join(parts)}." if parts else ""
    if any(model.is_adapter for model in written.values()):
        text += " It is an adapter, which needs its base model and peft; --merge writes a whole model."
    return text + f" Callers must give its stop strings, as its {CARD} shows." * bool(config.rollout.stop)


def _policy_names(saved: Path | None, states: dict[str, Any]) -> list[str]:
    if not saved:
        return [part.removeprefix(LEARNER) for part in states if part.startswith(LEARNER)]
    roles = sorted({Path(file).parent.name for file in written_files(saved) if file.endswith(".safetensors")})
    return [ACTOR] if "" in roles else roles


def _sources(weights: StoredWeights, names: list[str], base: str | None) -> dict[str, "ModelSource"]:
    """Each policy's model, to be loaded in fp32, so that an adapter is folded in before anything is rounded."""
    from etude.models.source import ModelSource

    settings = {key: value for key, value in weights.stored.folder.settings().items() if not key.startswith("engine.")}
    settings |= weights.model_settings(settings, lambda: names, base)
    if str(settings.get("model")).startswith(FROM_PYTHON):
        raise EtudeError("This run's model was a Python object, and it has saved none. Name its base with --model.")
    settings |= {"device": "cpu", "optim.dtype": "float32", "engine.use": "local"}
    models = settings.get("team.models") or [settings["model"]] * len(names)
    configs = [load_config(settings | {"model": model}) for model in models]
    sources = [ModelSource(config.model, config.tokenizer, config) for config in configs]
    check_bases(weights.stored.folder, sources)
    return dict(zip(names, sources, strict=True))


@dataclass(frozen=True)
class _Writer:
    """Writes one policy's files."""

    run: RunFolder
    config: Config
    options: ExportOptions
    prompt: RunPrompt
    converter: Converter | None
    title: str
    is_shared: bool
    """Whether the export will be uploaded, so that it may name no folder of this machine."""

    def write(self, source: "ModelSource", state: State | None, folder: Path) -> Written:
        weights = folder / "weights" if self.converter else folder
        policy = self._rounded(source, state)
        source.export(policy, weights)
        stop_ids, is_adapter = policy.stop_ids, policy.has_adapter
        del policy  # The converter needs its memory.
        tokenizer, sampling = self._write_template(source, weights), self.config.eval_sampling
        generation_config(sampling, stop_ids, tokenizer, self.prompt.opening).save_pretrained(weights)
        (weights / CARD).unlink(missing_ok=True)  # peft's card names the base's folder.
        if not self.converter:
            return Written(is_adapter, source.prompter.sees)
        first = source.prompter.encode(sample_problem(self.prompt))[0]
        adds_start = adds_start_token(tokenizer) and first == tokenizer.bos_token_id
        files = self.converter.write(source, weights, folder, self.title, sampling, adds_start)
        stops = [source.prompter.verbatim([token]) for token in sorted(stop_ids) if source.prompter.is_special(token)]
        text = modelfile(files, tokenizer, self.prompt, sampling, stops)
        (folder / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
        return Written(is_adapter, source.prompter.sees, files)

    def _rounded(self, source: "ModelSource", state: State | None) -> "Policy":
        """The trained model in the export's type, with its adapter merged unless that can stay one."""
        import torch

        from etude.models.adapters import merged
        from etude.models.policy import Policy
        from etude.models.rounding import dither_for_fp16

        policy, changes_base = self._trained(source, state)
        model, home = policy.model, source.home
        if not policy.has_adapter:
            if self.options.merge:
                note("This model is saved whole, so there is no adapter to merge.")
        elif (
            self.options.merge or self.converter or changes_base or not home or (self.is_shared and Path(home).exists())
        ):
            model = merged(model)
        else:
            model.active_peft_config.base_model_name_or_path = home
        if self.options.dtype == "float16":
            for weight in model.parameters():
                dither_for_fp16(weight.data)
        return Policy(model, getattr(torch, self.options.dtype), policy.stop_ids, trainable=False, runs=False)

    def _trained(self, source: "ModelSource", state: State | None) -> tuple["Policy", bool]:
        """The policy with the checkpoint's weights, and whether its base is no longer what the base's name loads."""
        from etude.learner.learner import saved_weights
        from etude.training.state import check_fit

        policy = source.load_dequantized()
        if not state:
            return policy, False
        # A caller may have frozen weights, which the checkpoint then lacks, or trained some beside an adapter.
        weights, changes_base = saved_weights(state), _is_changed_base(self.run, source)
        for name, weight in policy.model.named_parameters():
            if name in weights and name not in policy.masters:
                weight.data, changes_base = weights.pop(name), True
        was_object = str(self.config.model).startswith(FROM_PYTHON)
        frozen = policy.masters if was_object and not policy.has_adapter else {}
        policy.load(check_fit(frozen | weights, policy, "The checkpoint"))
        return policy, changes_base

    def _write_template(self, source: "ModelSource", folder: Path) -> Any:
        """Save the tokenizer again with the run's prompt in its chat template, and return it."""
        prompter = source.prompter
        tokenizer = copy.copy(prompter.tokenizer)
        tokenizer.chat_template = standalone_template(tokenizer, self.prompt, bool(self.converter))
        tokenizer.save_pretrained(folder)
        with suppress(Exception):  # A template may raise anything. The run's prompts were then of another form.
            question = as_taken(tokenizer, [{"role": "user", "content": QUESTION}])
            text = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
            note_other_prompt("The export's chat template", prompter.encode_text(text), prompter, self.prompt)
        return tokenizer


def _is_changed_base(run: RunFolder, source: "ModelSource") -> bool:
    """Whether the run saves its own models merged. Its copy of a base that it only quantised or borrowed is not."""
    home = Path(source.home or "")
    return home.is_relative_to(run.origin) and not (source.quantized_by or (home / RECORD).exists())
