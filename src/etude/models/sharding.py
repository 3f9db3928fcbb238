"""A policy whose weights, gradients and optimiser state are split among processes, by FSDP2."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from etude.models.image_text import decoder_of, vision_weights
from etude.models.policy import Policy
from etude.models.recomputing import blocks_of
from etude.types import State
from etude.utils.distributed import ProcessGroup


class _Root(nn.Module):
    """FSDP's root module. The learner reads the output layer outside the model's forward pass, so this spans both."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class ShardedPolicy(Policy):
    """A policy whose masters are this process's shards. It takes a model on the CPU, and moves only those shards."""

    is_sharded = True

    def shard(self, device: torch.device) -> None:
        self.device = device
        mesh = init_device_mesh(device.type, (self.processes.size,))
        # Inputs keep their types: rotary tables may be fp32.
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        self._root = _Root(self.model)
        # Processes differ in how often they run a vision tower, so the root gathers it, and not each of its blocks.
        for module in [*blocks_of(decoder_of(self.network) if self.vision else self.network), self._root]:
            for weight in module.parameters():
                if not isinstance(weight, DTensor):
                    weight.data = weight.data.to(device, torch.float32 if weight.requires_grad else self.dtype)
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            assert isinstance(module, FSDPModule)
            # The loss is divided by the whole batch's counts already.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        self._shards: dict[str, Any] = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        self.trained = dict(self._shards)
        self.masters = {name: weight.detach().to_local() for name, weight in self._shards.items()}

    def _take_masters(self, trainable: bool) -> None:
        """Does nothing: `shard` makes the masters, one block at a time."""

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        def touching_tower() -> Tensor:
            """Every process must give gradients for the same weights, though it may have had no image."""
            tower = vision_weights(self.network) if self.vision and torch.is_grad_enabled() else ()
            return work() + 0 * sum(weight.flatten()[0].float() for weight in tower if weight.requires_grad)

        result: Tensor = self._root(touching_tower)
        return result

    def collect_gradients(self) -> None:
        for name, weight in self._shards.items():
            if weight.grad is not None:
                self.masters[name].grad = weight.grad.to_local()

    def combine_gradients(self) -> float:
        grads = [master.grad for master in self.masters.values() if master.grad is not None]
        self.model.zero_grad()
        return float(sum(self.processes.gather(float(torch.nn.utils.get_total_norm(grads)) ** 2)) ** 0.5)

    def refresh(self) -> None:
        """Each pass gathers its weights from the masters, so there is nothing to copy."""
        self._revision += 1

    def snapshot(self) -> dict[str, Tensor]:
        return {name: master.clone() for name, master in self.masters.items()}

    @contextmanager
    def using_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        previous = self.snapshot()
        try:
            self.load(weights)
            yield
        finally:
            self.load(previous)

    def whole_weight(self, name: str, shard: Tensor | None = None) -> Tensor:
        like = self._shards[name]
        local = self.masters[name] if shard is None else shard
        joined = DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        return joined.full_tensor()

    def whole(self, state: State) -> State:
        gathered: State = {}
        for key, value in state.items():
            if _is_shard(value):
                value = self.whole_weight(key.rpartition("/")[2], value)
            if self.processes.is_main:
                gathered[key] = value.cpu() if isinstance(value, Tensor) else value
        return gathered

    def local_shard(self, state: State) -> State:
        return {key: _rows(value, self.processes) if _is_shard(value) else value for key, value in state.items()}

    def save(self, folder: str, exact: bool = True) -> None:
        weights = {name: value for name, value in self.model.state_dict().items() if not isinstance(value, DTensor)}
        # An adapter is saved without its base.
        for name, weight in self._shards.items() if self.has_adapter else self.model.named_parameters():
            value = weight.detach().full_tensor()
            if self.processes.is_main:
                weights[name] = value.to("cpu", torch.float32 if exact else self.dtype)
        if self.processes.is_main:
            self._write(folder, weights, exact)

    def release(self) -> None:
        """Does nothing: the model stays sharded."""


def _is_shard(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _rows(tensor: Tensor, processes: ProcessGroup) -> Tensor:
    size = -(-len(tensor) // processes.size)
    return tensor[processes.rank * size : (processes.rank + 1) * size]
