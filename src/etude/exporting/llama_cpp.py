"""llama.cpp's own converter and quantiser, which write a GGUF file."""

import errno
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.errors import EtudeError
from etude.exporting.options import GGUF_TYPES, ExportOptions
from etude.types import Sampling
from etude.utils.files import read_record
from etude.utils.secrets.variables import child_variables

if TYPE_CHECKING:
    from etude.models.source import ModelSource

MODEL_FILE, PROJECTOR_FILE = "model.gguf", "mmproj.gguf"
VARIABLE = "ETUDE_LLAMA_CPP"
CONVERTER, QUANTIZER, SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
# The converter reads some families' vocabularies from this file, which transformers no longer saves.
SENTENCEPIECE_FILE = "tokenizer.model"
FULL_DISK_BYTES = 1 << 20
NEEDED = ("HF_HOME", "HF_HUB_OFFLINE", "GGML_*", "CUDA*", "HIP_*", "ROCR_*")


def find_tool(name: str) -> Path:
    """Look in the folder that ETUDE_LLAMA_CPP names, or else in this Python's environment and on the PATH."""
    if named := os.environ.get(VARIABLE):
        folders, where = [Path(named, part).expanduser() for part in ("", "bin", "build/bin")], f"{VARIABLE}={named}"
    else:
        folders, where = [*map(Path, (sysconfig.get_path("scripts"), *os.get_exec_path()))], "the PATH"
    if found := next((folder / name for folder in folders if os.path.isfile(folder / name)), None):
        return found.resolve()
    raise EtudeError(
        f"A GGUF export needs llama.cpp's {name}, which is not in {where}. `make llama` installs it, or set "
        f"{VARIABLE} to a built checkout of llama.cpp. See docs/exporting.md#installing-llamacpp."
    )


@dataclass(frozen=True)
class Converter:
    options: ExportOptions
    script: Path
    quantizer: Path | None

    @classmethod
    def find(cls, options: ExportOptions) -> "Converter":
        return cls(options, find_tool(CONVERTER), find_tool(QUANTIZER) if options.quantize else None)

    def check_supports(self, source: "ModelSource", trust_remote_code: bool) -> None:
        """Convert the vocabulary alone, which shows a family or a tokenizer that llama.cpp lacks."""
        from etude.models.loading import load_model_config

        skeleton = source.skeleton()
        config = skeleton.config if skeleton else load_model_config(str(source.home), trust_remote_code)
        config.architectures = config.architectures or [type(skeleton).__name__]
        vars(config).pop("quantization_config", None)
        with tempfile.TemporaryDirectory() as name:
            config.save_pretrained(folder := Path(name))
            source.prompter.tokenizer.save_pretrained(folder)
            _copy_sentencepiece(source, folder)
            what = f"convert this model ({config.architectures[0]}, of the family '{config.model_type}')"
            self._convert(folder, folder / MODEL_FILE, what, "--vocab-only")
            if source.processor:
                source.processor.save(folder)
                self._convert(folder, folder / PROJECTOR_FILE, f"{what} for images", "--mmproj", "--dry-run")

    def write(
        self, source: "ModelSource", weights: Path, folder: Path, name: str, sampling: Sampling, adds_start: bool
    ) -> list[str]:
        """Convert the transformers model in `weights`, which is then deleted, and return the new files' names.

        `adds_start` says whether llama.cpp is to begin each prompt with the start token.
        """
        _copy_sentencepiece(source, weights)
        settings = read_record(file := weights / "tokenizer_config.json") | {"add_bos_token": adds_start}
        file.write_text(json.dumps(settings), encoding="utf-8")
        # llama.cpp takes these as its defaults.
        defaults = {"temp": float(sampling.temperature), "top_p": float(sampling.top_p), "top_k": sampling.top_k}
        defaults |= {"min_p": float(sampling.min_p), "penalty_repeat": 1.0}
        entries: dict[str, Any] = {f"general.sampling.{key}": value for key, value in defaults.items()}
        (metadata := weights / "metadata.json").write_text(json.dumps(entries | {"general.name": name}))
        whole = folder / ("whole.gguf" if self.quantizer else MODEL_FILE)
        flags = "--outtype", GGUF_TYPES[self.options.dtype], "--metadata", metadata
        self._convert(weights, whole, "convert the model", *flags)
        if source.processor:
            self._convert(weights, folder / PROJECTOR_FILE, "convert the vision tower", *flags, "--mmproj")
        shutil.rmtree(weights)
        if self.quantizer:
            _run([self.quantizer, whole, folder / MODEL_FILE, str(self.options.quantize)], folder, "quantise the model")
            whole.unlink()
        return [MODEL_FILE, PROJECTOR_FILE] if source.processor else [MODEL_FILE]

    def _convert(self, weights: Path, file: Path, what: str, *flags: str | Path) -> None:
        _run([sys.executable, self.script, weights, "--outfile", file, *flags], file.parent, what)


def _copy_sentencepiece(source: "ModelSource", folder: Path) -> None:
    from transformers.utils import cached_file

    for home in filter(None, (source.prompter.tokenizer.name_or_path, source.home)):
        found = None
        with suppress(OSError, ValueError):
            found = cached_file(home, SENTENCEPIECE_FILE)
        if found:
            shutil.copyfile(found, folder / SENTENCEPIECE_FILE)
            return


def _run(words: list[str | Path], folder: Path, what: str) -> None:
    """Run a tool that writes in `folder`. `what` completes the sentence 'llama.cpp cannot'."""
    result = subprocess.run(
        words,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=child_variables(*NEEDED),
        text=True,
        errors="replace",
    )
    if not result.returncode:
        return
    if shutil.disk_usage(folder).free < FULL_DISK_BYTES:  # The tools' own messages do not always say so.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    cause = last_error(result.stdout) or f"status {result.returncode}"
    advice = " Install Etude's `gguf` extra." if "No module named" in cause else ""
    raise EtudeError(f"llama.cpp cannot {what}: {cause}.{advice}")


def last_error(output: str) -> str:
    """The line of a tool's output that best says why it failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower() and "exiting" not in line]
    return "".join((errors or lines)[-1:]).removeprefix("ERROR:hf-to-gguf:").rstrip(".")[:400]
