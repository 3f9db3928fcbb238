"""What the scheduler asks of the code that runs a model."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from etude.engines.prefix_tree import PrefixTree
from etude.models.packing import Indices

Passes = Generator[tuple[Tensor, Tensor], Tensor, None]
"""It yields a step's last hidden states and logits, and is sent the tokens that were chosen from them."""


@dataclass(frozen=True)
class ForwardBatch:
    """The tree's new nodes, which a backend is to run."""

    tree: PrefixTree
    first: int
    """The number of the first new node."""
    outputs_sb: Indices
    """The nodes whose logits are wanted, as [steps, rows]. Only the first step's keys are known."""
    decoding: int
    """So many of the first rows add one token to a row of the last batch. The others end prompts."""
    trains: bool
    """Whether an update may follow."""


class Backend(Protocol):
    """A backend holds what each of the tree's nodes has computed, and measures its room in tokens."""

    device: torch.device
    capacity: int
    page: int
    """The tokens that are allocated together."""
    max_rows: int
    max_burst: int
    """The most steps that it runs before the host sees their tokens."""
    keeps_outputs: bool
    """Whether it can give the logits of a node that it ran earlier. If not, that token is run again."""

    @property
    def used(self) -> int: ...

    @property
    def is_large(self) -> bool:
        """Whether it holds enough to be worth pruning before it is full."""

    def clear(self) -> None:
        """Drop every node, and take up the model's weights as they are now."""

    def release(self) -> bool:
        """Free what the update does not need. Returns whether the nodes went with it."""

    def allow(self, length: int) -> None:
        """Settle `capacity` for a call. It must hold one sequence of this length."""

    def cost(self, parents: list[int], steps: int) -> int:
        """The room that so many tokens under each of these nodes would take."""

    def size(self, lineage: Indices) -> int:
        """The room that these nodes take."""

    def keep(self, lineage: Indices, numbers: Indices) -> None:
        """Drop all other nodes. `numbers` has the nodes' new numbers."""

    def hold(self, node: int) -> None:
        """A sequence may later go on from this output of the last batch."""

    def resumable(self, tree: PrefixTree, node: int) -> int:
        """The node, or its nearest ancestor, from which a sequence can go on."""

    def run(self, batch: ForwardBatch) -> Passes: ...
