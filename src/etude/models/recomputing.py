"""Gradient checkpointing: each block keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.models.attention import IMPLEMENTATION, our_attention
from etude.models.customisation import using_forwards


def blocks_of(model: nn.Module) -> list[nn.Module]:
    named = getattr(model, "_no_split_modules", None) or ()
    blocks: list[nn.Module] = []
    for child in model.children():
        is_block = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in named
        blocks += [child] if is_block else blocks_of(child)
    return blocks


@contextmanager
def recomputing(model: Any, around: Callable[[], AbstractContextManager[None]] = nullcontext) -> Iterator[None]:
    """Checkpoint every block. `transformers`' switch needs training mode, and would recompute with plain attention.

    `around` makes a context that the forward pass runs in, and that a block therefore runs in again.
    """

    @contextmanager
    def as_before(block: nn.Module, packed: bool) -> Iterator[None]:
        with around(), our_attention(model.config, block, fuse_norms=True) if packed else nullcontext():
            yield

    def run(block: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        packed = model.config.get_text_config()._attn_implementation == IMPLEMENTATION
        work, again = partial(forward, **options), as_before(block, packed)
        return checkpoint(work, *arguments, use_reentrant=False, context_fn=lambda: (nullcontext(), again))

    with using_forwards({block: partial(run, block, block.forward) for block in blocks_of(model)}):
        yield
