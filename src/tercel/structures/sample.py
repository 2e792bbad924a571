"""One decoded image with its annotations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.masks import Size
from tercel.structures.fields import Array
from tercel.structures.instances import InstancesMixin

IGNORE_INDEX = -1
"""The label of pixels that are excluded from both the loss and evaluation."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample(InstancesMixin):
    """One decoded image with its targets. Splits yield samples, and transforms map a sample to a sample."""

    image: NDArray[np.uint8]
    """(H, W, 3) RGB pixels."""
    boxes: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    """(N, 4) xyxy boxes in pixels."""
    labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """(N,) 0-based indices into the list of classes."""
    crowd: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    """(N,) flags of crowd regions, which training treats as neither foreground nor background."""
    masks: NDArray[np.uint8] | None = None
    """(N, 112, 112) binary masks, each aligned to its box. An all-zero mask means that the instance has none."""
    label_map: NDArray[np.int16] | None = None
    """(H, W) class indices, or -1 (`IGNORE_INDEX`) for void pixels."""
    extra_fields: Mapping[str, Array] = field(default_factory=dict)
    """Other per-instance arrays, by their names in `FIELD_TYPES`."""

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]

    def keep(self, which: NDArray[Any]) -> Sample:
        """Return a copy with a subset of the instances, in every per-instance field.

        Args:
            which: A boolean mask of shape (N,), or an array of indices.
        """
        return self.with_instances(self.instances.select(which))
