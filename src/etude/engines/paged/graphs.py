"""Replays a decoding step as CUDA graphs, so that launching kernels costs little.

No graph holds the cache's address or a sequence's length, so the cache can grow, or be freed for the update, and each
batch size is captured once. With the paged attention kernel, a step is one graph. It is cut into pieces at each use of
a recurrent state, and at each attention where there is no kernel, and those run between the pieces without a graph.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from etude.engines.paged.attention import PagedAttention
from etude.engines.paged.layouts import Decode
from etude.models import recurrence
from etude.models.attention import Layout
from etude.models.customisation import has_custom_code
from etude.models.hardware import empty_cache
from etude.models.image_inputs import ImageInputs

# These families decode without reading a value on the host. A mixture of experts reads its routing there.
FAMILIES = {"llama", "mistral", "ministral3", "qwen2", "qwen3", "qwen3_vl_text", "qwen3_5_text"}
FAMILIES |= {"qwen2_vl_text", "qwen2_5_vl_text", "gemma3_text", "phi", "phi3"}

EagerCall = Callable[..., Tensor]
"""A call to a decoding step's layout, with tensors that have a row for each token."""


def can_capture(model: Any) -> bool:
    """Whether CUDA graphs can run the model's decoding step. They would skip the Python in a user's hooks."""
    is_stock = not has_custom_code(model.modules())
    # bitsandbytes' 8-bit layers ask the device for each input's outliers.
    reads_values = any(type(module).__name__ == "Linear8bitLt" for module in model.modules())
    return model.config.get_text_config().model_type in FAMILIES and is_stock and not reads_values


def graph_rows(rows: int) -> int:
    """The batch size of the graphs that serve `rows`: a few sizes serve all."""
    return max(8, 1 << (rows - 1).bit_length()) if rows <= 64 else -(-rows // 64) * 64


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which could destroy an earlier engine's graphs, and so break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class GraphBreak:
    """A graph break: `call` runs between two pieces. The first fills `inputs`, and the second reads `output`."""

    call: EagerCall
    inputs: list[Tensor]
    output: Tensor


class DecodeGraphs:
    """A decoding step's graphs, which hold the weights' addresses. During a capture, this is the model's layout."""

    images: ImageInputs | None = None

    def __init__(
        self, forward: Callable[[Layout], Tensor], device: torch.device, max_rows: int, kernel: PagedAttention | None
    ) -> None:
        self._kernel = kernel
        self._forward, self._device, self._max_rows = forward, device, graph_rows(max_rows)
        self._inputs = torch.zeros(3, self._max_rows, dtype=torch.long, device=device)
        self._buffers: dict[tuple[Any, ...], Tensor] = {}
        """The graph breaks' inputs and outputs, which all layers and batch sizes share."""
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._steps: dict[int, tuple[list[torch.cuda.CUDAGraph], list[GraphBreak], Tensor]] = {}
        self._pieces: list[torch.cuda.CUDAGraph] = []
        self._breaks: list[GraphBreak] = []

    def __call__(self, layout: Decode) -> Tensor:
        rows = len(layout.tokens)
        # The rows beyond keep earlier tokens, whose results nothing reads.
        self._inputs[:, :rows] = torch.stack([layout.tokens, layout.positions, layout.rotary_positions])
        if (size := graph_rows(rows)) not in self._steps:
            self._capture(size)
        pieces, breaks, hidden = self._steps[size]
        own = cache(lambda buffer: buffer[:rows])
        for piece, after in zip(pieces, breaks, strict=False):
            piece.replay()
            own(after.output).copy_(after.call(layout, *map(own, after.inputs)))
        pieces[-1].replay()
        return hidden[:rows]

    def _capture(self, size: int) -> None:
        self.tokens, self.positions, self.rotary_positions = self._inputs[:, :size]
        self._pieces, self._breaks = [], []
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            self._forward(self)  # Libraries set themselves up on first use, which cannot be captured.
            empty_cache(self._device)  # A capture can neither use the blocks that torch keeps, nor free them.
            with _no_collection():
                self._begin_piece()
                try:
                    hidden = self._forward(self)
                finally:
                    self._pieces[-1].capture_end()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self._steps[size] = self._pieces, self._breaks, hidden

    def _begin_piece(self) -> None:
        self._pieces.append(piece := torch.cuda.CUDAGraph())
        # In the default mode, another thread's use of the GPU would break the capture.
        piece.capture_begin(self._pool, capture_error_mode="thread_local")

    def _buffer(self, place: int, like: Tensor, shape: Sequence[int]) -> Tensor:
        if (key := (place, like.dtype, *shape)) not in self._buffers:
            self._buffers[key] = like.new_zeros(self._max_rows, *shape)
        return self._buffers[key]

    def _break(self, call: EagerCall, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """Cut the graph here, to run `call`. Its output has the first input's type, and this shape for each token."""
        held = [self._buffer(place, part, part.shape[1:]) for place, part in enumerate(inputs)]
        for buffer, part in zip(held, inputs, strict=True):
            buffer[: len(part)] = part
        output = self._buffer(-1, inputs[0], shape)
        if self._pieces:
            self._pieces[-1].capture_end()
            self._breaks.append(GraphBreak(call, held, output))
            self._begin_piece()
        return output[: len(inputs[0])]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if self._kernel:
            return self._kernel(self.positions, layer, query, key, value, scale, window)

        def call(step: Decode, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return step.attend(layer, query, key, value, scale, window)

        return self._break(call, (query, key, value), (query.shape[1], value.shape[2]))

    def convolve(self, layer: int, inputs: Tensor, weights_kc: Tensor) -> Tensor:
        return (self._break(lambda step, own: step.shift(layer, own), [inputs], weights_kc.shape) * weights_kc).sum(1)

    def recur(self, layer: int, delta: recurrence.DeltaInputs, rule: Callable[..., Any]) -> Tensor:
        def update(*parts: Tensor) -> Tensor:
            heads, width = delta.value.shape[1:]
            return self._break(lambda step, *own: step.update(layer, *own), parts, (heads, 2, width))

        return recurrence.step(delta, update)
