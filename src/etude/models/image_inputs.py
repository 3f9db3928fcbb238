"""The images in one pass of the language model: their embeddings, positions and attention."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.images.tokens import IMAGE_KEYS, ImageToken
from etude.models.hardware import to_device

Indices = NDArray[np.int64]
ImageTokens = Mapping[int, ImageToken]
"""Image tokens by their value, which is all that an array keeps of them."""


@dataclass(frozen=True)
class ImageInputs:
    places: Indices
    """The places of the pass's image tokens."""
    features_ndw: Tensor
    """Each one's embedding and then, for Qwen3-VL's DeepStack, what is added to it after each of the first layers."""
    skews_3n: Indices | None
    """For Qwen's M-RoPE: how far each one's time, row and column lie from the position that text would have there."""
    jumps: Indices
    """For M-RoPE, each one's change to the positions of all later tokens. Only an image's last token has any."""
    ahead: Indices | None
    """For Gemma 3, how many later tokens each attends to: the rest of its tile."""

    def embedded(self, embeddings: Tensor) -> Tensor:
        """The pass's token embeddings, with the images' in their places."""
        places = to_device(self.places, embeddings.device)
        return embeddings.index_copy(0, places, self.features_ndw[:, 0].to(embeddings.dtype))

    def decoder_arguments(self, embeddings: Tensor) -> dict[str, Any]:
        arguments: dict[str, Any] = {"inputs_embeds": self.embedded(embeddings)[None]}
        if deep := self.features_ndw.unbind(1)[1:]:
            is_image = to_device(self.spread(1, len(embeddings)), embeddings.device, torch.bool)
            arguments |= {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": list(deep)}
        return arguments

    def horizons(self, positions: Indices) -> Indices | None:
        """The last position that each token of the pass attends to, or None if that is its own."""
        return None if self.ahead is None else positions + self.spread(self.ahead, len(positions))

    def spread(self, values: Indices | int, count: int) -> Indices:
        """A value for each of the pass's `count` tokens: these in the images' places, and 0 for text."""
        everywhere = np.zeros(count, dtype=np.int64)
        everywhere[self.places] = values
        return everywhere


ReadImages = Callable[[Indices, ImageTokens], ImageInputs | None]
"""Gives the inputs for the images among a pass's tokens, or None if there are none."""


def image_tokens(tokens: Iterable[int]) -> dict[int, ImageToken]:
    return {token: token for token in tokens if isinstance(token, ImageToken)}


def without_images(keys: Indices) -> Indices:
    """Ids that the embedding layer can look up. An image token gets 0, since its embedding is replaced."""
    return np.where(keys < IMAGE_KEYS, keys, 0)


def rotary_positions(
    images: ImageInputs | None, positions: Indices, parents: Indices, shifts: Indices, first: int = 0
) -> Indices:
    """The rotary positions of a tree's nodes from `first` on: [nodes], or [3, nodes] with an image under M-RoPE.

    There an image takes only as many positions as its longer side has tokens, so what follows is shifted. `shifts`
    has the shift after each node, and the root's last. It is filled in for these nodes.
    """
    count = len(positions)
    jumps = images.spread(images.jumps, count) if images else np.zeros(count, dtype=np.int64)
    starts = np.flatnonzero(parents[1:] != np.arange(first, first + count - 1)) + 1
    for start, stop in pairwise([0, *starts.tolist(), count]):
        shifts[first + start : first + stop] = shifts[parents[start]] + jumps[start:stop].cumsum()
    rotary: Indices = positions + shifts[parents]
    if images and images.skews_3n is not None:
        rotary = np.tile(rotary, (3, 1))
        rotary[:, images.places] += images.skews_3n
    return rotary
