"""Samples padded to a common shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """B samples, padded at the bottom and right to a common size (H, W), and to S instances each."""

    images: Tensor
    """(B, 3, H, W) uint8, channels last."""
    sizes: Tensor
    """(B, 2) heights and widths before padding."""
    boxes: Tensor
    """(B, S, 4) xyxy boxes in pixels."""
    labels: Tensor
    """(B, S) class indices."""
    valid: Tensor
    """(B, S) flags of the instances to train on. False for padding, crowd regions and empty boxes."""
    crowd: Tensor
    """(B, S) flags of crowd regions, which the loss ignores."""
    masks: Tensor | None = None
    """(B, S, 112, 112) uint8 masks, each aligned to its box."""
    label_map: Tensor | None = None
    """(B, H, W) int16 class indices, and -1 for void pixels and padding."""
    extra_fields: Mapping[str, Tensor] = field(default_factory=dict)
    """Other (B, S, ...) per-instance tensors, by their names in `FIELD_TYPES`."""

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Batch:
        """Build a batch from `tensors` by name, as `get_tensors` returns them."""
        attributes = {item.name: tensors[item.name] for item in fields(cls) if item.name in tensors}
        extra_fields = {name: tensor for name, tensor in tensors.items() if name not in attributes}
        return cls(**attributes, extra_fields=extra_fields)

    def __len__(self) -> int:
        return len(self.images)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return every tensor by name, including `extra_fields`."""
        attributes = {name: value for name, value in vars(self).items() if name != "extra_fields" and value is not None}
        return attributes | dict(self.extra_fields)

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Return a batch with a function applied to every tensor.

        Args:
            function: Maps a tensor to a tensor.
        """
        return Batch.from_tensors({name: function(value) for name, value in self.get_tensors().items()})

    def __getitem__(self, index: slice) -> Batch:
        return self.map(lambda tensor: tensor[index])

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """Return the batch on another device.

        Args:
            device: The target device.
            non_blocking: Whether to copy asynchronously, as in `torch.Tensor.to`.
        """
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))
