"""What a run is trained on: its data, its models' weights and the user's code, and what has changed in them."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from etude.jobs.inputs import Inputs
from etude.rewards.functions import function_name
from etude.types import Row
from etude.utils import plugins
from etude.utils.fingerprints.code import Fingerprinter, Parts, changed_names, changed_parts
from etude.utils.fingerprints.source import Source

if TYPE_CHECKING:
    from etude.models.source import ModelSource

# The settings that name code which decides what is learned, each with its word in messages.
CODE = {
    "reward.use": "reward",
    "environment.use": "environment",
    "team.use": "environment",
    "agent.use": "agent",
    "tools.use": "tool",
    "objective.use": "objective",
    "curriculum.use": "curriculum",
    "allocation.use": "allocation",
}
JUDGING = ("reward", "environment", "agent", "tool")
NAMED_PARTS = 5


@dataclass(frozen=True)
class Code:
    kind: str
    name: str
    fingerprinter: Fingerprinter
    parts: Parts
    """The fingerprints from before any of the code was called."""

    def __str__(self) -> str:
        return f"the {self.kind} '{self.name}'"


def users_code(inputs: Inputs, kinds: Collection[str] = CODE.values()) -> dict[str, Code]:
    """The user's code, by its place in the settings. This loads it, so `plugins.loading_once` should be in force."""
    found: dict[str, Code] = {}
    sources: dict[str, Source] = {}
    for place, kind, entry in _entries(inputs):
        if kind not in kinds:
            continue
        if isinstance(entry, str):
            if not plugins.is_reference(reference := plugins.reward_reference(entry) if kind == "reward" else entry):
                continue
            entry = plugins.load(reference, kind, {}, "function" if kind in ("reward", "agent", "tool") else "class")
        # An environment without `step` offers its methods as tools.
        has_tools = (
            kind == "environment"
            and (inspect.isclass(entry) or isinstance(entry, Mapping))
            and not hasattr(entry, "step")
        )
        fingerprinter = Fingerprinter(entry, kind == "tool" or has_tools, sources)
        found[place] = Code(kind, function_name(entry), fingerprinter, fingerprinter.parts())
    return found


def _entries(inputs: Inputs) -> Iterator[tuple[str, str, Any]]:
    for key, kind in CODE.items():
        given = inputs.source(key)
        for number, entry in enumerate(given if isinstance(given, list) else [given] * (given is not None)):
            yield f"{key}.{number}", kind, entry
    for name, entry in inputs.source_rewards().items():
        yield f"data.{name}.reward", "reward", entry


def judging_code(code: Mapping[str, Code]) -> list[Parts]:
    """The fingerprints of the code that plays and scores an episode."""
    return [piece.parts for piece in code.values() if piece.kind in JUDGING]


def code_changes(code: Mapping[str, Code], stored: Mapping[str, Parts]) -> dict[str, list[str]]:
    """For each piece of code that has changed, the names of the parts that have. Its own body has no name."""
    names = {place: changed_names(stored.get(place, {}), piece.parts) for place, piece in code.items()}
    return {place: changed for place, changed in names.items() if changed}


def described(piece: Code, parts: Sequence[str]) -> str:
    named = ", ".join([f"`{name}`" for name in parts if name][:NAMED_PARTS])
    return f"the code of {piece} has changed" + (f", in {'itself and ' * ('' in parts)}{named}" if named else "")


def mended(code: Mapping[str, Code], changes: Mapping[str, list[str]], failure: str) -> list[str]:
    """The places whose changes may be repairs: to the code that `failure` blames, or to helpers that it shares."""
    named = [
        place for place, piece in code.items() if re.search(rf"(?<!\w){re.escape(piece.name)}(?![\w/]|\.py)", failure)
    ]
    # Some failures are of no one function, as when every reward returns None.
    blamed = named or [
        place for place, piece in code.items() if re.search(rf"\b{piece.kind}s?\b(?![.\w]\w| ')", failure)
    ]
    repaired = {name for place in blamed for name in changes.get(place, ()) if name}
    return [place for place, parts in changes.items() if place in blamed or repaired.issuperset(parts)]


def without_state(code: Mapping[str, Code], stored: Mapping[str, Parts]) -> dict[str, Parts]:
    """The stored fingerprints, less the parts that have changed while the code ran, such as a cache or a counter."""
    state = {place: changed_parts(piece.parts, piece.fingerprinter.parts()) for place, piece in code.items()}
    return {
        place: {path: hashes for path, hashes in parts.items() if path not in state.get(place, ())}
        for place, parts in stored.items()
    }


def model_fingerprints(inputs: Inputs, sources: Sequence["ModelSource"]) -> Row:
    """Digests of the models: `weights` by what each is of, and `bases` for the files that the run's adapters need."""
    from etude.utils.fingerprints.weights import files_digest, weights_digest

    weights: dict[str, str] = {}
    for number, source in enumerate(sources, 1):
        whose = "the model" if len(sources) == 1 else f"model {number}"
        weights |= {f"the {part} of {whose}": digest for part, digest in source.fingerprints().items()}
    others = {"the teacher": inputs.source("objective.teacher")} | {
        f"the reward model in {place}": entry
        for place, kind, entry in _entries(inputs)
        if _is_reward_model(kind, entry)
    }
    for whose, model in others.items():
        if model is not None:
            digest = files_digest(model) if isinstance(model, str) else weights_digest(model.named_parameters())
            weights[f"the weights of {whose}"] = digest
    return {"weights": weights, "bases": [source.base_digest() for source in sources if source.will_have_adapter]}


def _is_reward_model(kind: str, entry: Any) -> bool:
    return (
        kind == "reward"
        and isinstance(entry, str)
        and "/" in entry
        and not plugins.is_reference(plugins.reward_reference(entry))
    )
