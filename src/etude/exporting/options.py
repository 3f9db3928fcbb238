"""The form in which a model is exported."""

from dataclasses import dataclass

from etude.errors import EtudeError, suggestion

FORMATS = ("transformers", "gguf")
GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
# The types of llama-quantize that need no importance matrix.
QUANTIZATIONS = (
    *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)


@dataclass(frozen=True)
class ExportOptions:
    format: str = "transformers"
    dtype: str = "float32"
    quantize: str | None = None
    merge: bool = False

    def __post_init__(self) -> None:
        _check_choice("format", self.format, FORMATS)
        _check_choice("type", self.dtype, tuple(GGUF_TYPES))
        if self.quantize is None:
            return
        _check_choice("quantisation", self.quantize, QUANTIZATIONS)
        if not self.is_gguf:
            raise EtudeError("--quantize is for GGUF. Add --format gguf.")
        if self.dtype != "float32":
            raise EtudeError("--quantize starts from the exact weights, so it takes no --dtype.")

    @property
    def is_gguf(self) -> bool:
        return self.format == "gguf"

    @property
    def precision(self) -> str:
        return self.quantize or self.dtype


def _check_choice(kind: str, given: str, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise EtudeError(f"The {kind} '{given}' is not one of: {', '.join(choices)}.{suggestion(str(given), choices)}")
