"""The settings of test-time augmentation (TTA) and tiled inference."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tercel.config import DEFAULT_OVERLAP, make_range_error
from tercel.masks import Size

MAX_SCALE = 4
MIN_TILE_SIDE = 32


@dataclass(frozen=True)
class InferenceConfig:
    """An image is split into tiles, each tile is predicted at every scale and flip, and the results are merged."""

    scales: Sequence[float] = (1.0,)
    flip: bool = False
    slice_size: int | str | None = None
    """The tile size in original pixels: a side length, or width and height as "640x480". None disables tiling."""
    overlap: float = DEFAULT_OVERLAP
    """The minimum overlap of adjacent tiles, as a fraction of the tile size."""

    def __post_init__(self) -> None:
        scales = self.scales
        if np.ndim(scales) != 1 or not len(scales) or not all(0 < scale <= MAX_SCALE for scale in scales):
            expected = f"a list of values above 0 and at most {MAX_SCALE}, such as 0.75 1 1.25"
            raise make_range_error("scales", scales, expected)
        if not 0.05 <= self.overlap <= 0.75:
            raise make_range_error("overlap", self.overlap, "a fraction of the slice size, from 0.05 to 0.75")
        if self.is_tiled and min(self.tile_size) < MIN_TILE_SIDE:
            expected = f"at least {MIN_TILE_SIDE} pixels per side, such as 640 or 640x480"
            raise make_range_error("slice_size", self.slice_size, expected)

    @property
    def is_tiled(self) -> bool:
        return self.slice_size is not None

    @property
    def needs_full_resolution(self) -> bool:
        """Whether tiles or upscaled views are taken from the original image, which must then not be downscaled."""
        return self.is_tiled or max(self.scales) > 1

    @property
    def tile_size(self) -> Size:
        """The (height, width) of `slice_size`, or (0, 0) if it cannot be parsed."""
        match = re.fullmatch(r"(\d{1,9})(?:[xX×](\d{1,9}))?", str(self.slice_size))
        return (int(match[2] or match[1]), int(match[1])) if match else (0, 0)

    @property
    def augmentations(self) -> list[tuple[float, bool]]:
        """The (scale, is_flipped) pair of each augmented view."""
        return list(product(self.scales, (False, True) if self.flip else (False,)))
