"""The result of a network's forward pass in training."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Losses:
    """The scalar results of one forward pass in training."""

    losses: dict[str, Tensor]
    """The loss terms by name. They have gradients."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """The training metrics by name. They have no gradients."""
    counts: dict[str, Tensor] = field(default_factory=dict)
    """The normalizer of each loss before clamping to at least 1, for combining losses over ranks and micro-batches."""

    def __or__(self, other: Losses) -> Losses:
        return Losses(self.losses | other.losses, self.metrics | other.metrics, self.counts | other.counts)

    @property
    def total(self) -> Tensor:
        """The sum of `losses`."""
        first_loss, *other_losses = self.losses.values()
        return sum(other_losses, first_loss)

    def named(self) -> dict[str, Tensor]:
        """Return the total as "loss", then each loss and metric, detached for logging."""
        return {name: value.detach() for name, value in ({"loss": self.total} | self.losses | self.metrics).items()}
