"""The interface between the engine and a model.

A pass has two parts. `forward` computes what every token needs. `finish` completes only the rows that get logits, so
the host can choose those rows while the device runs `forward`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..card import ActorCard
from ..forward_batch import AttentionLayout, ForwardBatch


class ModelOutput(NamedTuple):
    features: Tensor  # [rows, width]. Logits are affine in the features, so guidance can mix features instead.
    hidden: Tensor | None  # [rows, layers, width]: `card.hidden_layers`, then any extra layers that rules need.


class Model(Protocol):
    card: ActorCard
    capturable: bool  # Whether `forward`, `finish` and `compute_logits` can be replayed as CUDA graphs.
    cache_bytes_per_token: int
    activation_bytes_per_token: int  # An upper estimate of what a pass allocates.

    def allocate_cache(self, scratch_slots: int, cache_slots: int) -> None:
        """Allocate the slots for keys and values. Called before any pass, and with zeros to free them."""

    def copy_cache(self, source: int, target: int, length: int) -> None:
        """Copy the keys and values of `length` cache slots, between passes."""

    def forward(self, batch: ForwardBatch) -> tuple[Tensor, ...]:
        """Return the states that `finish` takes, each with one row for each token."""

    def finish(self, states: Sequence[Tensor], layout: AttentionLayout, with_hidden: bool) -> ModelOutput:
        """Complete some rows of the states that `forward` has just returned. The layout counts only those rows."""

    def compute_logits(self, features: Tensor) -> Tensor: ...

    def embed(self, ids: Tensor) -> Tensor:
        """Return the tokens' embeddings, [..., card.width], for the critic."""


class CanvasModel(Model, Protocol):
    """A model whose card has a `canvas_length`, and may have a `sliding_window`."""

    def allocate_window_cache(self, scratch_slots: int, cache_slots: int) -> None:
        """`allocate_cache` for the sliding layers."""

    def copy_window_cache(self, source: int, target: int, length: int) -> None:
        """`copy_cache` for the sliding layers."""

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        """Return [rows, card.width] for `ForwardBatch.conditioning`, from [rows, card.vocab_size]."""
