"""An export's generation settings: those with which the run was evaluated."""

from collections.abc import Collection
from typing import Any

from etude.types import Messages, Sampling


def generation_config(sampling: Sampling, stop_ids: Collection[int], tokenizer: Any, opening: Messages) -> Any:
    """A `GenerationConfig` without the base model's defaults, such as a repetition penalty, which no run uses.

    With `stop_strings`, `generate` would fail unless its caller also passed the tokenizer. So they are under `etude`,
    for `etude chat` and `etude serve`, with the messages that the run's prompts began with.
    """
    from transformers import GenerationConfig

    cuts = {"top_p": sampling.top_p, "top_k": sampling.top_k, "min_p": sampling.min_p or None}
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=sorted(stop_ids) or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        max_new_tokens=sampling.max_tokens,
        do_sample=bool(sampling.temperature),
        etude={"stop": list(sampling.stop), "opening": opening},
        **({"temperature": sampling.temperature} | cuts if sampling.temperature else {}),
    )
