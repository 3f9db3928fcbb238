"""A model that is being trained."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from etude.errors import EtudeError
from etude.models.fit import looks_ahead, misfit


class Policy:
    """The model computes in `dtype`. The true value of each trained weight is its fp32 master."""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        stop_ids: frozenset[int],
        context: int | None = None,
        trainable: bool = True,
    ) -> None:
        # Dropout stays off: the learner must see the distribution that was sampled from.
        self.model = model.eval()
        self.network = model.get_base_model() if hasattr(model, "get_base_model") else model
        """The `transformers` model, with any adapter's layers inside it."""
        self.dtype = dtype
        self.device: torch.device = next(model.parameters()).device
        self.stop_ids = stop_ids
        self.context = context
        self.trained: dict[str, nn.Parameter] = {
            name: weight for name, weight in model.named_parameters() if trainable and weight.requires_grad
        }
        self.masters: dict[str, Tensor] = {
            name: weight if dtype == torch.float32 else weight.detach().to(torch.float32, copy=True)
            for name, weight in self.trained.items()
        }
        self._originals: dict[str, Tensor] = {}
        # Buffers keep their type: rotary frequencies need fp32.
        for name, weight in model.named_parameters():
            if weight.is_floating_point() and weight.dtype != dtype:
                if name not in self.trained:
                    self._originals[name] = weight.data.cpu()
                weight.data = weight.data.to(dtype)
        self.misfit = misfit(self.network)
        """Why this model takes the general path, or None on the fast one."""
        if self.misfit and looks_ahead(self.network):
            raise EtudeError(f"{type(self.network).__name__} is not a causal language model: it sees later tokens.")

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the model up to date with the masters."""
        if self.dtype != torch.float32:
            torch._foreach_copy_(list(self.trained.values()), list(self.masters.values()))

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, master in self.masters.items():
            master.copy_(weights[name])
        self.refresh()

    @contextmanager
    def wearing(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Stand other values in for the trained weights, without copying either."""
        own = {name: weight.data for name, weight in self.trained.items()}
        try:
            for name, weight in self.trained.items():
                weight.data = weights[name].data
            yield
        finally:
            for name, weight in self.trained.items():
                weight.data = own[name]

    def release(self) -> None:
        """Undo the change of type, for a caller who goes on using the model. Trained weights stay in fp32."""
        # An adapter may differ in type from its base; other weights must all agree.
        widen = bool(self.trained) and self.model is self.network
        for name, weight in self.model.named_parameters():
            value = self.masters.get(name, self._originals.get(name, weight)).data
            weight.data = value.to(self.device, torch.float32 if widen and value.is_floating_point() else None)
