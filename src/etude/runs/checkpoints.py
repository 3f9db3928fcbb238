"""Checkpoints: a folder for each step, with tensors in safetensors and the rest in JSON."""

import json
import traceback
from pathlib import Path

import xxhash

from etude.errors import EtudeError, brief
from etude.runs import saved_models
from etude.types import State
from etude.utils.console import note
from etude.utils.files import checksum, discard, replacing, unused_name

TENSORS, VALUES = "tensors.safetensors", "state.json"
CHECKSUMS = "checksums"


def steps(folder: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    numbers = (path.name.removeprefix("step-") for path in folder.glob("step-*"))
    return sorted(int(number) for number in numbers if number.isdecimal() and path_of(folder, int(number)).is_dir())


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}"


def split(states: dict[str, State]) -> tuple[State, dict[str, State]]:
    """The parts' tensors, keyed by part and name, and a copy of their other values."""
    from torch import Tensor

    tensors = {f"{part}/{k}": v for part, state in states.items() for k, v in state.items() if isinstance(v, Tensor)}
    values = {part: {k: v for k, v in state.items() if not isinstance(v, Tensor)} for part, state in states.items()}
    return tensors, json.loads(json.dumps(values))


def save(
    folder: Path, step: int, tensors: State, values: dict[str, State], keep: int, model: Path | None = None
) -> None:
    """Write a step's checkpoint. `model` is a folder whose files become a part of it."""
    with replacing(target := path_of(folder, step)) as partial:
        if model:
            model.rename(partial)
        partial.mkdir(parents=True, exist_ok=True)
        write_tensors(partial / TENSORS, tensors, step, target)
        _write_values(partial / VALUES, values, checksum(partial / TENSORS))
    for old in steps(folder)[:-keep]:
        _delete(path_of(folder, old))


def save_values(checkpoint: Path, values: dict[str, State]) -> None:
    """Bring a checkpoint up to date whose tensors have not changed, as when its step has since been evaluated."""
    with replacing(checkpoint / VALUES) as partial:
        _write_values(partial, values, _read_values(checkpoint)[1] or checksum(checkpoint / TENSORS))


def write_tensors(file: Path, tensors: State, step: int, name: Path) -> None:
    """Write the tensors and empty their dict, so that not even an error, which gives `name`, holds their memory."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file({key: value.detach().contiguous() for key, value in tensors.items()}, file, {"step": str(step)})
    except SafetensorError as error:
        traceback.clear_frames(error.__traceback__)
        raise EtudeError(f"Cannot write {name} ({brief(error)}). Make room, and the same command resumes.") from error
    finally:
        tensors.clear()


def _delete(checkpoint: Path) -> None:
    """Delete a checkpoint's own files. Any that the user put beside them stay, in a folder of another name."""
    saved_models.withdraw(checkpoint)
    if all(file.name in (TENSORS, VALUES) or file.name.startswith(".") for file in checkpoint.iterdir()):
        return discard(checkpoint)
    rest = checkpoint.replace(unused_name(checkpoint.with_name(f"your-files-{checkpoint.name}")))
    for name in (TENSORS, VALUES):
        (rest / name).unlink(missing_ok=True)
    note(f"{checkpoint} is past checkpoint.keep. The files that you added to it are in {rest}.")


def abandon(folder: Path, step: int) -> None:
    path = path_of(folder, step)
    path.replace(unused_name(path.with_name(f"abandoned-{path.name}")))


def _write_values(file: Path, values: dict[str, State], tensors_checksum: str) -> None:
    """Write the JSON values with the checksums in the same file, so that one rename replaces both."""
    checksums = {TENSORS: tensors_checksum, VALUES: xxhash.xxh3_64_hexdigest(json.dumps(values).encode())}
    file.write_text(json.dumps(values | {CHECKSUMS: checksums}), encoding="utf-8")


def _read_values(checkpoint: Path) -> tuple[dict[str, State], str | None]:
    """The values, and the checksum of the tensors if one was recorded."""
    values = json.loads((checkpoint / VALUES).read_text(encoding="utf-8"))
    checksums = values.pop(CHECKSUMS, {})
    if checksums and checksums.get(VALUES) != xxhash.xxh3_64_hexdigest(json.dumps(values).encode()):
        raise ValueError("wrong checksum")
    return values, checksums.get(TENSORS)


def load(folder: Path, step: int) -> dict[str, State]:
    if (states := _read(path_of(folder, step))) is None:
        raise EtudeError(f"The checkpoint {path_of(folder, step)} is damaged.")
    return states


def _read(path: Path) -> dict[str, State] | None:
    """A checkpoint's states, or None if it is damaged."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        states, of_tensors = _read_values(path)
        if of_tensors and of_tensors != checksum(path / TENSORS):
            return None
        tensors = load_file(path / TENSORS)
    except (FileNotFoundError, ValueError, SafetensorError):
        return None
    for name, tensor in tensors.items():
        part, _, key = name.partition("/")
        states[part][key] = tensor
    return states


def load_latest(folder: Path) -> dict[str, State] | None:
    """The newest checkpoint that can be read. Newer, damaged ones are renamed, not deleted."""
    damaged: list[Path] = []
    for step in reversed(steps(folder)):
        if (states := _read(path_of(folder, step))) is None:
            damaged.append(path_of(folder, step))
            continue
        for path in damaged:
            note(f"The checkpoint {path} is damaged, so step {step}'s is used.")
            path.replace(unused_name(path.with_name(f"damaged-{path.name}")))
        return states
    if damaged:
        raise EtudeError(
            f"The checkpoint {damaged[0]} is damaged, and no older one is whole. Choose another `out` to start afresh."
        )
    return None
