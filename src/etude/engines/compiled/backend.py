"""The backend for a CPU's compiled kernels. It saves its activations, so that the update need not compute them."""

import numpy as np
import torch
from torch import Tensor

from etude.engines.backend import ForwardBatch, Passes
from etude.engines.compiled.buffers import ActivationBuffer
from etude.engines.compiled.stack import CompiledStack
from etude.engines.kernels import product
from etude.engines.prefix_tree import PrefixTree
from etude.models.image_inputs import without_images
from etude.models.memory import IDLE_CACHE_BYTES, MAX_ROWS
from etude.models.packing import Indices
from etude.models.policy import Policy


class CompiledBackend:
    """A backend that caches `capacity` tokens, and saves some tokens' activations and logits for the update."""

    page, max_burst, keeps_outputs = 1, 1, True

    def __init__(
        self, policy: Policy, stack: CompiledStack, capacity: int, saved_tokens: int, saved_logits: int
    ) -> None:
        self.stack, self._policy, self.device, self.max_rows = stack, policy, policy.device, MAX_ROWS
        self._head = policy.network.get_output_embeddings()
        self._addresses = policy.addresses()
        self.activations = ActivationBuffer(saved_tokens, stack.saved_width)
        self.logits = ActivationBuffer(saved_logits, self._head.out_features)
        self.capacity, self.states = capacity, stack.states(0)
        self.used = 0

    @property
    def has_own_weights(self) -> bool:
        """Whether the policy has its own weights in place, and not others, such as the KL term's reference."""
        return self._policy.addresses() == self._addresses

    @property
    def is_large(self) -> bool:
        return self.used * self.states.node_bytes > IDLE_CACHE_BYTES

    def clear(self) -> None:
        if self.is_large:
            self.states = self.stack.states(self.states.capacity)
        self.used = 0
        self.activations.clear()
        self.logits.clear()
        self.stack.fused.sync()
        self.stack.bind()
        self._addresses = self._policy.addresses()

    def release(self) -> bool:
        return False

    def allow(self, length: int) -> None:
        self.capacity = max(self.capacity, length)

    def cost(self, parents: list[int], steps: int) -> int:
        return len(parents) * steps

    def size(self, lineage: Indices) -> int:
        return len(lineage)

    def keep(self, lineage: Indices, numbers: Indices) -> None:
        before, self.states, self.used = self.states, self.stack.states(self.states.capacity), len(lineage)
        self.states.parents[: self.used] = numbers[before.parents[lineage]]
        self.states.positions[: self.used] = before.positions[lineage]
        self.states.copy_from(before, lineage, np.arange(self.used))
        self.activations.renumber(numbers)
        self.logits.renumber(numbers)

    def hold(self, node: int) -> None:
        """Does nothing: a sequence can go on from any node."""

    def resumable(self, tree: PrefixTree, node: int) -> int:
        return node

    def run(self, batch: ForwardBatch) -> Passes:
        tree, new, outputs = batch.tree, slice(batch.first, len(batch.tree)), batch.outputs_sb[0]
        if nodes := range(new.start, new.stop):
            self._reserve(new.stop)
            self.states.parents[new], self.states.positions[new] = tree.parents[new], tree.positions[new]
            if batch.trains:
                self.activations.take(nodes)
            keys, vision = tree.keys(new), self._policy.vision
            images = vision.inputs(keys, batch.image_tokens) if vision else None
            embedded = self.stack.fused.embed(torch.from_numpy(without_images(keys)), images)
            self.stack.run(self.states, np.arange(new.start, new.stop), embedded, self.activations.addresses(nodes))
            self.used = new.stop
        hidden = self.stack.normalise(torch.from_numpy(self.states.hidden.numpy()[outputs]))
        logits = self.head(hidden)
        if batch.trains:
            self.logits.take(listed := outputs.tolist())
            self.logits.write(self.logits.rows(listed), logits)
        yield hidden, logits

    def _reserve(self, needed: int) -> None:
        """Grow the states to hold `needed` nodes. They start small, since ulimit may limit the address space."""
        if needed > self.states.capacity:
            size = self.capacity
            while size // 2 >= needed:  # So that the old states and their copy never hold more than `capacity`.
                size //= 2
            before, self.states = self.states, self.stack.states(size)
            self.states.copy_first(before, self.used)

    def head(self, hidden: Tensor) -> Tensor:
        logits = product(hidden, self._head.weight)
        return logits if self._head.bias is None else logits.add_(self._head.bias)
