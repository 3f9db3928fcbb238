"""Runs the vision tower, once for each image, and keeps what it gives.

The model's own forward pass runs on the image alone, and is stopped where it would call its language model. What it
was about to pass on is all that the fast path needs, so no family's tower, projector or positions are written again.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from etude.errors import EtudeError
from etude.images import Image
from etude.images.tokens import IMAGE_KEYS, ImageToken
from etude.models.customisation import using_forwards
from etude.models.hardware import to_device
from etude.models.image_inputs import ImageInputs, ImageTokens, Indices, image_tokens
from etude.models.image_text import attends_within_images, decoder_of, vision_weights
from etude.models.processor import ImageProcessor, Inputs
from etude.models.recomputing import recomputing
from etude.models.tower_attention import tower_attention

# What a language model may be given beside its embeddings, for the fast path to do as the model does.
KNOWN_ARGUMENTS = {"inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks", "deepstack_visual_embeds"}


@dataclass(frozen=True)
class Encoded:
    """An image as `ImageInputs` describes it, with a row for each of its tokens."""

    features_ndw: Tensor
    skews_3n: Indices | None
    jumps: Indices
    ahead: Indices | None


class ImageCache(LRUCache[Hashable, Encoded]):
    """The latest encoded images, on the host."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, lambda encoded: encoded.features_ndw.nbytes)


class _Stopped(BaseException):
    """Carries the language model's arguments out of the forward pass."""


def _stop(**arguments: Any) -> None:
    raise _Stopped(arguments)


class ImageEncoder:
    def __init__(self, network: Any, processor: ImageProcessor, cache: ImageCache, stamp: Callable[[], int]) -> None:
        """`stamp` changes with the tower's weights. Policies that share a frozen tower share its cached images."""
        self._network, self.processor, self._cache, self._stamp = network, processor, cache, stamp
        self._last_stamp: int | None = None

    def inputs(self, keys: Indices, known: ImageTokens, recomputes: bool = False) -> ImageInputs | None:
        """The images among a pass's tokens. `recomputes` asks for gradient checkpointing inside a trained tower."""
        places = np.flatnonzero(keys >= IMAGE_KEYS)
        if not len(places):
            return None
        tokens, stamp = [known[key] for key in keys[places].tolist()], self._stamp()
        if self._last_stamp not in (None, stamp):
            self._cache.clear()
        self._last_stamp = stamp
        counts = {token.image: token.count for token in tokens}
        images = [self._encoded(image, count, stamp) for image, count in counts.items()]
        starts = dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
        rows = np.array([starts[token.image] + token.index for token in tokens])
        device = self._network.get_input_embeddings().weight.device
        features = [to_device(encoded.features_ndw, device) for encoded in images]
        if torch.is_grad_enabled() and (trained := [w for w in vision_weights(self._network) if w.requires_grad]):
            features = [
                _Recomputed.apply(partial(self._features, image, recomputes), values, *trained)
                for image, values in zip(counts, features, strict=True)
            ]

        def joined(name: str) -> Any:
            parts = [getattr(encoded, name) for encoded in images]
            return None if parts[0] is None else np.concatenate(parts, -1)[..., rows]

        features_ndw = torch.cat(features).index_select(0, to_device(rows, device))
        return ImageInputs(places, features_ndw, joined("skews_3n"), joined("jumps"), joined("ahead"))

    @contextmanager
    def plain_inputs(self, rows: Sequence[list[int]]) -> Iterator[Inputs]:
        """For the general path: the model's own inputs for these equally long sequences, to be used within this."""
        if not self._takes_features:
            yield self._on_device(self.processor.plain_inputs(rows))
            return
        tokens = [token for row in rows for token in row if isinstance(token, ImageToken)]
        images, inner = self.inputs(np.array(tokens), image_tokens(tokens)), self._network.base_model
        assert images
        features = BaseModelOutputWithPooling(pooler_output=[images.features_ndw[:, 0]])
        unread = dict.fromkeys(("pixel_values", "mm_token_type_ids"), torch.empty(0))
        # `generate` reads the method's signature.
        inner.get_image_features = wraps(inner.get_image_features)(lambda *_, **__: features)
        try:
            yield self._on_device(self.processor.plain_inputs(rows, unread))
        finally:
            del inner.get_image_features

    @property
    def _takes_features(self) -> bool:
        """Whether the model's own forward pass can be given cached images. Gemma 4 has no faster path."""
        return bool(self._network.config.model_type == "gemma4")

    def _on_device(self, inputs: Inputs) -> Inputs:
        like = self._network.get_input_embeddings().weight
        return {
            name: to_device(value, like.device, like.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }

    def _encoded(self, image: Image, count: int, stamp: int) -> Encoded:
        if (encoded := self._cache.get((stamp, image.digest))) is None:
            with torch.no_grad(), tower_attention(self._network.get_input_embeddings().weight):
                encoded = self._describe(*self._run(image))
            with suppress(ValueError):  # It is larger than the whole cache.
                self._cache[stamp, image.digest] = encoded
        if len(encoded.features_ndw) != count:
            raise EtudeError(
                f"'{self.processor.name}' makes {len(encoded.features_ndw)} tokens of an image, and the model that "
                f"sampled made {count}. They need the same image processor."
            )
        return encoded

    def _run(self, image: Image) -> tuple[Indices, dict[str, Any]]:
        """The places of an image's placeholders in a prompt of its own, and the language model's arguments for that."""
        inputs, inner = self.processor.inputs([image]), self._network.base_model
        places = np.flatnonzero(inputs["input_ids"][0].numpy() == self.processor.placeholder)
        if attends_within_images(self._network.config):
            inputs.pop("token_type_ids", None)  # The model would only make a mask of them, and layouts have their own.
        try:
            with using_forwards({decoder_of(self._network): _stop}):
                self._network(**self._on_device(inputs), use_cache=False)
        except _Stopped as stopped:
            return places, stopped.args[0]
        finally:
            if hasattr(inner, "rope_deltas"):  # Qwen would apply this image's to its next `generate`.
                inner.rope_deltas = None
        raise self._unsupported("it never calls its language model")

    def _features(self, image: Image, recomputes: bool) -> Tensor:
        with recomputing(self._network) if recomputes else nullcontext():
            return _features_in(*self._run(image))

    def _describe(self, places: Indices, arguments: dict[str, Any]) -> Encoded:
        features, skews, jumps, ahead = _features_in(places, arguments).cpu(), None, np.zeros_like(places), None
        if self._takes_features:
            return Encoded(features, skews, jumps, ahead)
        if unknown := [n for n, value in arguments.items() if isinstance(value, Tensor) and n not in KNOWN_ARGUMENTS]:
            raise self._unsupported(f"its language model takes {unknown[0]}")
        if (positions := arguments.get("position_ids")) is not None and positions.ndim == 3:
            skews = positions[-3:, 0].cpu().numpy()[:, places] - places
            jumps[-1] = (skews + places).max() - places[-1]
        if attends_within_images(self._network.config):
            lasts = places[np.append(np.diff(places) > 1, True)]
            ahead = lasts[np.searchsorted(lasts, places)] - places
        elif _looks_ahead(arguments.get("attention_mask")):
            raise self._unsupported("its tokens attend to later ones")
        return Encoded(features, skews, jumps, ahead)

    def _unsupported(self, reason: str) -> EtudeError:
        return EtudeError(f"Etude cannot show images to '{self.processor.name}', because {reason}.")


def _features_in(places: Indices, arguments: dict[str, Any]) -> Tensor:
    embeddings = arguments["inputs_embeds"][0]
    deep = arguments.get("deepstack_visual_embeds") or ()
    return torch.stack([embeddings[to_device(places, embeddings.device)], *deep], 1)


def _looks_ahead(mask: Any) -> bool:
    if isinstance(mask, dict):
        return any(map(_looks_ahead, mask.values()))
    if not (isinstance(mask, Tensor) and mask.ndim == 4):
        return False
    return bool((mask == 0 if mask.is_floating_point() else mask).triu(1).any())


class _Recomputed(torch.autograd.Function):
    """A trained tower's cached features. The backward pass runs it again, and so holds one image's activations."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], features: Tensor, *weights: nn.Parameter) -> Tensor:
        ctx.run, ctx.weights = run, weights
        return features.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            features = ctx.run()
        return None, None, *torch.autograd.grad(features, ctx.weights, grad_outputs, allow_unused=True)
