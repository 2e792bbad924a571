"""Accumulation of training metrics on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tercel.runtime.device import DeviceContext


class MetricAccumulator:
    """Weighted sums of any number of named scalars.

    `sums` holds the total weight, then each metric's sum. It grows on first use, which always precedes CUDA graph
    capture, because the first step of each batch shape runs eagerly.
    """

    def __init__(self, device_context: DeviceContext) -> None:
        self._distributed, self._names = device_context.distributed, ["loss"]
        self.sums = torch.zeros(2, device=device_context.device)

    def add_metrics(self, metrics: dict[str, Tensor], weight: Tensor) -> None:
        """Add `metrics` with the scalar `weight`, unless any of them is non-finite."""
        values = torch.stack([torch.ones_like(weight), *metrics.values()])
        self._names, self.sums = list(metrics), grow_buffer(self.sums, len(values))
        self.sums[: len(values)] += torch.where(values.isfinite().all(), values * weight, 0)

    def read_means(self) -> dict[str, float]:
        """Return each metric's mean over all ranks since the last read, and reset. This synchronizes the device."""
        # A rank whose first step ran out of memory has not sized its buffer yet.
        self.sums = grow_buffer(self.sums, *self._distributed.all_reduce_max(len(self.sums)))
        self._distributed.all_reduce_sum(self.sums)
        weight, *sums = self.sums.tolist()
        self.sums.zero_()
        return {name: total / weight if weight else torch.nan for name, total in zip(self._names, sums, strict=False)}

    def load_sums(self, sums: Tensor) -> None:
        """Restore `sums` from a checkpoint. Format 1 padded them with zeros to 32 entries."""
        self.sums = grow_buffer(self.sums, len(sums))
        self.sums.copy_(grow_buffer(sums, len(self.sums)))


def grow_buffer(buffer: Tensor, min_length: int) -> Tensor:
    """Return the 1-D `buffer` itself if it has at least `min_length` entries, or else a zero-padded copy."""
    return buffer if len(buffer) >= min_length else F.pad(buffer, (0, min_length - len(buffer)))
