"""The interface between the scheduler and the code that runs a model."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from etude.engines.prefix_tree import PrefixTree
from etude.models.image_inputs import ImageTokens
from etude.models.packing import Indices

Passes = Generator[tuple[Tensor, Tensor], Tensor, None]
"""A batch's steps. Each yields its last hidden states and logits, and is sent the tokens chosen from them."""


@dataclass(frozen=True)
class ForwardBatch:
    """The prefix tree's new nodes, which a backend is to run. Each row of the batch gives one vector of logits."""

    tree: PrefixTree
    first: int
    """The number of the first new node."""
    outputs_sb: Indices
    """The nodes whose logits are wanted, as [steps, rows]. Only the first step's keys are known."""
    decoding: int
    """The number of rows, at the front, that add one token to a row of the last batch. The others end prompts."""
    trains: bool
    """Whether an update may follow."""
    image_tokens: ImageTokens = field(default_factory=dict)
    """The image tokens among the new nodes."""


class Backend(Protocol):
    """A backend runs the model and owns the KV cache of the tree's nodes. It measures its room in tokens."""

    device: torch.device
    capacity: int
    page: int
    """The number of tokens that are allocated together."""
    max_rows: int
    max_burst: int
    """The most steps in a burst, which is a run of decoding steps with no sync with the host."""
    keeps_outputs: bool
    """Whether the backend can give the logits of a node that it ran earlier. If not, that token is run again."""

    @property
    def used(self) -> int: ...

    @property
    def is_large(self) -> bool:
        """Whether the cache holds enough to be worth pruning before it is full."""

    def clear(self) -> None:
        """Drop every node, and take up the model's weights as they are now."""

    def release(self) -> bool:
        """Free the memory that the update does not need. Returns whether that dropped the nodes."""

    def allow(self, length: int) -> None:
        """Settle `capacity` for a call to the engine, so that it holds at least one sequence of this length."""

    def cost(self, parents: list[int], steps: int) -> int:
        """The room that `steps` new tokens under each of these nodes would take."""

    def size(self, lineage: Indices) -> int:
        """The room that these nodes take."""

    def keep(self, lineage: Indices, numbers: Indices) -> None:
        """Drop every node outside `lineage`. `numbers` has each old node's new number."""

    def hold(self, node: int) -> None:
        """Keep what a sequence needs to go on later from this node, which is an output of the last batch."""

    def resumable(self, tree: PrefixTree, node: int) -> int:
        """The node, or its nearest ancestor, from which a sequence can go on."""

    def run(self, batch: ForwardBatch) -> Passes: ...
