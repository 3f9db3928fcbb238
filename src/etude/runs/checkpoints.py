"""Checkpoints: a folder for each step, with tensors in safetensors and the rest in JSON."""

import json
from pathlib import Path

import xxhash

from etude.console import note
from etude.errors import EtudeError, brief
from etude.files import checksum, discard, replacing, unused_name
from etude.types import State

TENSORS, VALUES = "tensors.safetensors", "state.json"
CHECKSUMS = "checksums"


def steps(folder: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    numbers = (path.name.removeprefix("step-") for path in folder.glob("step-*"))
    return sorted(int(number) for number in numbers if number.isdecimal() and _path(folder, int(number)).is_dir())


def _path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}"


def save(folder: Path, step: int, states: dict[str, State], keep: int, new_weights: bool = False) -> Path:
    """Write a step's checkpoint. `new_weights` says that the tensors have changed since this step was last saved."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file
    from torch import Tensor

    tensors = {
        f"{part}/{key}": value.detach().contiguous()
        for part, state in states.items()
        for key, value in state.items()
        if isinstance(value, Tensor)
    }
    values = {part: {k: v for k, v in state.items() if not isinstance(v, Tensor)} for part, state in states.items()}
    target = _path(folder, step)
    if target.exists() and not new_weights:
        # The step's tensors are there already; only its evaluation has been added.
        with replacing(target / VALUES) as partial:
            _write_values(partial, values, _read_values(target)[1] or checksum(target / TENSORS))
        return target
    with replacing(target) as partial:
        partial.mkdir(parents=True)
        try:
            save_file(tensors, partial / TENSORS)
        except SafetensorError as error:
            raise EtudeError(f"Cannot write the checkpoint {target} ({brief(error)})") from error
        _write_values(partial / VALUES, values, checksum(partial / TENSORS))
    for old in steps(folder)[:-keep]:
        _delete(_path(folder, old))
    return target


def _delete(checkpoint: Path) -> None:
    """Delete a checkpoint's own files. Any that the user put beside them stay, in a folder of another name."""
    if all(file.name in (TENSORS, VALUES) or file.name.startswith(".") for file in checkpoint.iterdir()):
        return discard(checkpoint)
    rest = checkpoint.replace(unused_name(checkpoint.with_name(f"your-files-{checkpoint.name}")))
    for name in (TENSORS, VALUES):
        (rest / name).unlink(missing_ok=True)
    note(f"{checkpoint} is past checkpoint.keep. The files that you added to it are in {rest}.")


def abandon(folder: Path, step: int) -> None:
    path = _path(folder, step)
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
    if (states := _read(_path(folder, step))) is None:
        raise EtudeError(f"The checkpoint {_path(folder, step)} is damaged.")
    return states


def _read(path: Path) -> dict[str, State] | None:
    """None if it is damaged."""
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
        if (states := _read(_path(folder, step))) is None:
            damaged.append(_path(folder, step))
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
