"""The two networks that give a problem's text a score."""

import copy
import math
import re
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from etude.images import Image, images_in, readable
from etude.models.hardware import choose_dtype
from etude.models.heads import Head, adam_state, restore_adam
from etude.types import State, Stateful

# Of a longer prompt, the end is read: that is where the question is.
MAX_CHARS, MAX_TOKENS = 8192, 1024
BUCKETS = 256
COLOUR_STEP = 32
CACHED = 100_000
BATCH_TOKENS = {"cpu": 1024}
LARGE_BATCH_TOKENS = 16_384
# The first features are the text's length and its logarithm.
SCALARS = 2

Loss = Callable[[Tensor], Tensor]
"""Maps the texts' scores to a loss."""


class Network(Stateful, Protocol):
    def scores(self, texts: Sequence[str]) -> Tensor:
        """A score for each text, on the CPU and without gradients. All are zero before any training."""

    def train(self, texts: Sequence[str], losses: Sequence[Loss]) -> None:
        """Take one optimiser step on each loss, in turn."""

    def new_head(self, rate: float, seed: int) -> "Network":
        """An untrained network that costs little beside this one."""


def hashed_counts(texts: Sequence[str]) -> Tensor:
    """An embedding that needs no model: counts of bytes, pairs of bytes and words, hashed into a few buckets."""
    rows = []
    for text in texts:
        data = readable(text)[-MAX_CHARS:].encode(errors="replace")
        codes = np.frombuffer(data, np.uint8).astype(np.int64)
        words = [zlib.crc32(word) for word in re.findall(rb"[a-z\x80-\xff]{3,}", data.lower())]
        words += [zlib.crc32(word.encode()) for image in images_in(text) for word in _image_words(image)]
        mixed = np.concatenate([(codes[:-1] * 257 + codes[1:]) * 2_654_435_761 >> 16, np.array(words, dtype=np.int64)])
        counts = np.bincount(codes % 128, minlength=128), np.bincount(mixed % BUCKETS, minlength=BUCKETS)
        rows.append(np.sqrt(np.concatenate(counts), dtype=np.float32))
    return torch.as_tensor(np.array(rows))


def _image_words(image: Image) -> list[str]:
    """Words that like images share, for their shape and each region's colour, and two that only this image has."""
    colours = np.frombuffer(image.sketch, np.uint8).reshape(-1, 3) // COLOUR_STEP
    shape = [round(2 * math.log2(side)) for side in image.size]
    return [image.digest[:8], image.digest[8:], str(shape), *map(str, enumerate(colours.tolist()))]


class TextEncoder:
    """Embeds a text as the mean of a language model's last hidden states."""

    def __init__(self, model: Any, tokenizer: Any, context: int | None) -> None:
        self.model = model.eval()
        self._tokenizer = tokenizer
        self._limit = min(MAX_TOKENS, context or MAX_TOKENS, tokenizer.model_max_length)
        tokenizer.truncation_side = "left"

    def batches(self, texts: Sequence[str], alone: bool = False) -> list[tuple[list[int], list[list[int]]]]:
        """Batches of the texts' indices and token ids, with texts of like length together, or each `alone`."""
        tails = [text[-MAX_CHARS:] for text in texts]
        ids = [row or [0] for row in self._tokenizer(tails, truncation=True, max_length=self._limit)["input_ids"]]
        order = sorted(range(len(ids)), key=lambda place: -len(ids[place]))
        tokens, batches = 0 if alone else BATCH_TOKENS.get(self.model.device.type, LARGE_BATCH_TOKENS), []
        while order:
            count = max(1, tokens // len(ids[order[0]]))
            batches.append((order[:count], [ids[place] for place in order[:count]]))
            del order[:count]
        return batches

    def __call__(self, ids: list[list[int]]) -> Tensor:
        device, width = self.model.device, max(map(len, ids))
        tokens = torch.tensor([row + row[-1:] * (width - len(row)) for row in ids], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in ids], device=device)
        use_bf16 = device.type == "cuda" and choose_dtype("auto", device) == torch.bfloat16
        with torch.autocast("cuda", torch.bfloat16, enabled=use_bf16):
            hidden: Tensor = self.model(input_ids=tokens, attention_mask=mask)[0]
        return (hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        # Alone, a text's embedding does not depend on what was cached, so a resumed run equals an unbroken one.
        batches = self.batches(texts, alone=self.model.device.type == "cpu")
        order = torch.tensor([place for places, _ in batches for place in places])
        return torch.cat([self(ids) for _, ids in batches]).cpu()[order.argsort()]


class Features:
    """Gives texts' lengths and embeddings, and caches those of the latest texts."""

    def __init__(self, embed: Callable[[Sequence[str]], Tensor]) -> None:
        self._embed = embed
        self._cache: OrderedDict[str, np.ndarray] = OrderedDict()

    def __call__(self, texts: Sequence[str]) -> Tensor:
        if new := [text for text in dict.fromkeys(texts) if text not in self._cache]:
            for text, embedding in zip(new, self._embed(new).numpy(), strict=True):
                self._cache[text] = np.concatenate([[len(text), math.log1p(len(text))], embedding], dtype=np.float32)
        features = torch.as_tensor(np.array([self._cache[text] for text in texts]))
        for text in texts:
            self._cache.move_to_end(text)
        while len(self._cache) > CACHED:
            self._cache.popitem(last=False)
        return features


class EmbeddingHead:
    """A small trained head on fixed features of the text."""

    def __init__(self, embed: Callable[[Sequence[str]], Tensor], rate: float, seed: int) -> None:
        self.features = Features(embed)
        self._head = Head(1, SCALARS, rate, seed)

    def new_head(self, rate: float, seed: int) -> Network:
        """The new head shares these features, so that no text is embedded twice."""
        head = copy.copy(self)
        head._head = Head(1, SCALARS, rate, seed)
        return head

    @torch.no_grad()
    def scores(self, texts: Sequence[str]) -> Tensor:
        return self._head(self.features(texts))[:, 0] if self._head.built else torch.zeros(len(texts))

    def train(self, texts: Sequence[str], losses: Sequence[Loss]) -> None:
        features = self.features(texts)
        if not self._head.built:
            self._head.standardise(features)
        for loss in losses:
            self._head.descend(loss(self._head(features)[:, 0]))

    def state(self) -> State:
        return self._head.state()

    def restore(self, state: State) -> None:
        self._head.restore(state)


class WholeModel:
    """A language model with a scalar output, every weight of which is trained."""

    def __init__(self, encoder: TextEncoder, rate: float) -> None:
        self._encoder = encoder
        with torch.no_grad():
            self._output = torch.zeros_like(encoder([[0]])[0]).requires_grad_()
        self._weights = {"output": self._output} | dict(encoder.model.requires_grad_().named_parameters("model"))
        # The output starts at zero, and at the body's rate would stay there.
        groups = [{"params": [self._output], "lr": max(rate, 0.3 / len(self._output))}]
        groups.append({"params": list(encoder.model.parameters())})
        self._adam = torch.optim.AdamW(groups, rate, weight_decay=0.0, fused=True)

    def new_head(self, rate: float, seed: int) -> Network:
        return EmbeddingHead(hashed_counts, rate, seed)

    def _scores(self, ids: list[list[int]]) -> Tensor:
        pooled = self._encoder(ids)
        return torch.nn.functional.layer_norm(pooled, pooled.shape[1:]) @ self._output

    @torch.no_grad()
    def scores(self, texts: Sequence[str]) -> Tensor:
        scores = torch.zeros(len(texts))
        for places, ids in self._encoder.batches(texts) if self._adam.state else ():
            scores[places] = self._scores(ids).cpu()
        return scores

    def train(self, texts: Sequence[str], losses: Sequence[Loss]) -> None:
        """A loss couples all the texts, so its gradient by score is found first, then backpropagated batch by batch."""
        for loss in losses:
            scores = self.scores(texts).requires_grad_()
            [score_grads] = torch.autograd.grad(loss(scores), scores)
            for places, ids in self._encoder.batches(texts):
                self._scores(ids).backward(score_grads[places].to(self._output.device))
            torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0)
            self._adam.step()
            self._adam.zero_grad()

    def state(self) -> State:
        return adam_state(self._adam, self._weights, "model")

    def restore(self, state: State) -> None:
        restore_adam(self._adam, self._weights, "model", state)
