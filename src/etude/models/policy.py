"""A model that is being trained."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from etude.errors import EtudeError
from etude.images.tokens import images_of
from etude.models.adapters import network_of
from etude.models.compatibility import looks_ahead, why_unsupported
from etude.models.customisation import code_of, is_customised
from etude.models.hardware import to_device
from etude.models.image_encoder import ImageCache, ImageEncoder
from etude.models.image_text import vision_weights
from etude.models.loading import no_bars
from etude.models.processor import ImageProcessor
from etude.models.rotary import Rotary
from etude.models.rounding import round_into
from etude.types import State
from etude.utils.distributed import ProcessGroup


class Policy:
    """A model with an fp32 master copy of each trained weight. The model itself computes in `dtype`."""

    is_sharded = False

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        stop_ids: frozenset[int],
        context: int | None = None,
        trainable: bool = True,
        processes: ProcessGroup | None = None,
        runs: bool = True,
        decode: Callable[[list[int]], str] = str,
        images: tuple[ImageProcessor, ImageCache] | None = None,
    ) -> None:
        """A model that is only loaded to be saved never `runs`, so it is not probed. One that sees has `images`."""
        self.processes = processes or ProcessGroup()
        # Dropout stays off: the learner must see the distribution that was sampled from.
        self.model = model.eval()
        self.network = network_of(model)
        """The `transformers` model, with any adapter's layers inside it."""
        self.has_adapter = self.network is not self.model
        self.dtype = dtype
        self.device: torch.device = next(model.parameters()).device
        self.stop_ids = stop_ids
        self.context = context
        self.decode = decode
        """Turns tokens into text, special ones included, for finding stop strings."""
        self.trained: dict[str, nn.Parameter] = {}
        self.masters: dict[str, Tensor] = {}
        self._originals: dict[str, Tensor] = {}
        self._revision = 0
        self._take_masters(trainable)
        self.rotary = Rotary(self.network)
        self._tower = vision_weights(self.network) if images else []
        self.vision = ImageEncoder(self.network, *images, self._tower_stamp) if images else None
        self._code: object = None
        if runs:
            self._code = code_of(model)
            self._examine()
        if runs and self.why_unsupported and looks_ahead(self.network):
            raise EtudeError(f"{type(self.network).__name__} is not a causal language model: it sees later tokens.")

    def _take_masters(self, trainable: bool) -> None:
        for name, weight in self.model.named_parameters():
            if trainable and weight.requires_grad:
                self.trained[name] = weight
                is_fp32 = self.dtype == torch.float32
                self.masters[name] = weight if is_fp32 else weight.detach().float()
            # Buffers keep their type: rotary frequencies need fp32. So do 4-bit weights that are packed into floats.
            if weight.is_floating_point() and not hasattr(weight, "quant_state") and weight.dtype != self.dtype:
                rounded = round_into(torch.empty_like(weight, dtype=self.dtype), weight.data)
                # Beside trained weights, a frozen one is saved in fp32. It needs no copy if widening brings it back.
                is_widened = trainable and not self.has_adapter
                if name not in self.trained and not (is_widened and torch.equal(rounded.to(weight.dtype), weight)):
                    self._originals[name] = weight.data.cpu()
                weight.data = rounded

    def _examine(self) -> None:
        self._weights = list(self.network.parameters())
        is_wrapped = self.has_adapter and any(map(is_customised, (self.model, self.model.base_model)))
        self.outermost = self.model if is_wrapped else self.network
        """The module that the general path calls. peft's wrapper adds nothing to the network, unless customised."""
        self._why_unsupported = "its peft model has a hook" if is_wrapped else why_unsupported(self.network)

    def current_code(self) -> object:
        """A value that changes when a hook is added or a module replaced, as a callback may do at any step."""
        # A sharded model cannot be probed by one process alone, and FSDP has hooks of its own.
        if not self.is_sharded and (code := code_of(self.model)) != self._code:
            self._code = code
            self._examine()
        return self._code

    @property
    def why_unsupported(self) -> str | None:
        """Why this model takes the general path, or None on the fast one."""
        self.current_code()
        return self._why_unsupported

    def addresses(self) -> list[int]:
        return [weight.data_ptr() for weight in self._weights]

    def stamp(self) -> object:
        """A value that changes with the weights, even if a callback changes them, unless it writes into `.data`."""
        return self._revision, self.addresses(), [weight._version for weight in self._weights]

    def _tower_stamp(self) -> int:
        is_trained = any(weight.requires_grad for weight in self._tower)
        return hash((self._revision * is_trained, *((weight.data_ptr(), weight._version) for weight in self._tower)))

    def plain_inputs(self, rows: Sequence[list[int]]) -> AbstractContextManager[dict[str, Tensor]]:
        """The inputs of the model's own forward pass for these equally long sequences, to be used within this."""
        if self.vision and any(map(images_of, rows)):
            return self.vision.plain_inputs(rows)
        return nullcontext({"input_ids": to_device(np.array(rows), self.device)})

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        """Run `work`, which reads the model's weights. A sharded policy gathers them for it."""
        return work()

    def collect_gradients(self) -> None:
        """Add a backward pass's gradients to the masters'."""
        for name, master in self.masters.items():
            weight = self.trained[name]
            if weight is not master and weight.grad is not None:
                master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
                weight.grad = None

    def drop_gradients(self) -> None:
        for weight in (*self.trained.values(), *self.masters.values()):
            weight.grad = None

    def combine_gradients(self) -> float:
        """Add the processes' gradients up, and return the norm. A process may have had nothing to learn from.

        DistributedDataParallel would not do, because processes differ in their number of backward passes.
        """
        touched = self.processes.gather([master.grad is not None for master in self.masters.values()])
        grads = []
        for master, *anywhere in zip(self.masters.values(), *touched, strict=True):
            if any(anywhere):
                master.grad = torch.zeros_like(master) if master.grad is None else master.grad
                grads.append(master.grad)
        self.processes.all_reduce(grads)
        return float(torch.nn.utils.get_total_norm(grads))

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the model up to date with the masters."""
        self._revision += 1
        for name, master in self.masters.items() if self.dtype != torch.float32 else ():
            round_into(self.trained[name], master)

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._revision += 1
        for name, weight in weights.items():
            master = self.masters[name].copy_(weight)
            if not self.is_sharded and self.trained[name] is not master:
                round_into(self.trained[name], master)

    @torch.no_grad()
    def follow(self, other: "Policy") -> None:
        """Take the trained weights of another copy of this model."""
        self._revision += 1
        weights = dict(self.model.named_parameters())
        for name in other.masters:
            weights[name].copy_(other.whole_weight(name))

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the trained weights, for `using_weights`."""
        return {name: weight.detach().clone() for name, weight in self.trained.items()}

    def whole_weight(self, name: str) -> Tensor:
        return self.masters[name]

    def whole(self, state: State) -> State:
        """Gather this process's shards of tensors, keyed by weights' names, into whole ones in the main process."""
        return state

    def local_shard(self, state: State) -> State:
        return state

    def save(self, folder: str, exact: bool = True) -> None:
        """Save for plain `transformers` or `peft`: the fp32 masters if `exact`. Only the main process writes."""
        if self.processes.is_main:
            with self.using_weights(self._frozen_in_fp32() | self.masters) if exact else nullcontext():
                self._write(folder, None, exact)

    def _frozen_in_fp32(self) -> dict[str, Tensor]:
        """The frozen weights to save beside the masters. transformers loads all in the type of the first weight."""
        frozen = self.model.named_parameters() if self.masters and not self.has_adapter else ()
        return {
            name: self._originals.get(name, weight).float()
            for name, weight in frozen
            if name not in self.trained and weight.is_floating_point() and not hasattr(weight, "quant_state")
        }

    def _write(self, folder: str, weights: dict[str, Tensor] | None, exact: bool) -> None:
        # transformers refuses to save sampling defaults that it happily loads.
        defaults = getattr(self.network, "generation_config", None)
        if defaults and not defaults.do_sample and any((defaults.temperature, defaults.top_p, defaults.top_k)):
            defaults.temperature = defaults.top_p = defaults.top_k = None
        declared = getattr(defaults, "eos_token_id", None)
        declared = [declared] if isinstance(declared, int) else list(declared or ())
        if defaults and (added := sorted(self.stop_ids - {*declared})):  # So that it stops where it was trained to.
            defaults.eos_token_id = declared + added
        # peft would ask the hub whether the vocabulary has changed.
        options = {"save_embedding_layers": False} if self.has_adapter and (weights or not exact) else {}
        with no_bars():
            self.model.save_pretrained(folder, state_dict=weights, **options)

    @contextmanager
    def using_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Swap these values in for the trained weights, and for any others named, without copying either."""
        replaced = {name: weight for name, weight in self.model.named_parameters() if name in weights} | self.trained
        previous = {name: weight.data for name, weight in replaced.items()}
        try:
            for name, weight in replaced.items():
                weight.data = weights[name].data
            yield
        finally:
            for name, weight in replaced.items():
                weight.data = previous[name]

    def using_exact_weights(self) -> AbstractContextManager[None]:
        """Swap in the fp32 masters, and the frozen weights in the type that they came in."""
        return self.using_weights(self._originals | self.masters)

    def release(self) -> None:
        """Undo the change of type, for a caller who goes on using the model. Trained weights stay in fp32."""
        # An adapter may differ in type from its base; other weights must all agree.
        widen = bool(self.trained) and self.model is self.network
        for name, weight in self.model.named_parameters():
            value = self.masters.get(name, self._originals.get(name, weight)).data
            weight.data = value.to(self.device, torch.float32 if widen and value.is_floating_point() else None)
