"""Geometric transforms that apply to a sample's image, label map and every instance field together."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tercel.config import ResizeConfig
from tercel.masks import Size
from tercel.structures import IGNORE_INDEX, CoordinateTransform, Instances, Sample

DEFAULT_SIZE_DIVISIBILITY = 32
MAX_UNRESIZED_SIDE = 2048
"""In the resize mode "crop", the maximum side length in pixels. Larger images are downscaled to it."""
FILL_VALUE = 114
MIN_VISIBLE_FRACTION = 0.25
"""A crop that retains a smaller fraction of a box's area marks the instance as a crowd region."""


def round_to_multiple(length: float, divisor: int = DEFAULT_SIZE_DIVISIBILITY) -> int:
    """Return the positive multiple of `divisor` that is nearest to `length`."""
    return max(round(length / divisor), 1) * divisor


def scale_size(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def get_max_long_side(short_side: int) -> int:
    """Return the upper limit of the long side of an image that is resized to `short_side`."""
    return short_side * 5 // 3


def get_resized_size(resize_config: ResizeConfig, size: Size, side: int | None = None) -> Size:
    """Return the network's input size for an image of `size`. `side` overrides `resize_config.size`."""
    side = side or resize_config.size
    if resize_config.mode == "stretch":
        return side, side
    if resize_config.mode == "fit":
        return scale_size(size, min(side / min(size), get_max_long_side(side) / max(size)))
    return scale_size(size, min(1, max(MAX_UNRESIZED_SIDE, side) / max(size)))


def resize_label_map(label_map: NDArray[Any], size: Size) -> NDArray[Any]:
    """Resize `label_map` to `size` by nearest neighbor, also above 32,767 px, where INTER_NEAREST_EXACT overflows."""
    if label_map.shape == size:
        return label_map.copy()
    lengths = zip(label_map.shape, size, strict=True)
    rows, columns = (np.arange(1, 2 * target, 2) * source // (2 * target) for source, target in lengths)
    if size[0] < len(label_map):  # Gathering columns is slower, so do it on the array with fewer rows.
        return label_map[rows].take(columns, 1)
    return label_map.take(columns, 1)[rows]


def resize(sample: Sample, size: Size) -> Sample:
    """Resize `sample` to `size` (height, width)."""
    if size == sample.size:
        return sample
    transform = CoordinateTransform.from_resize(sample.size, size)
    # Bilinear interpolation aliases at scale factors below 0.5.
    interpolation = cv2.INTER_AREA if max(transform.scale) < 0.5 else cv2.INTER_LINEAR
    image = cv2.resize(sample.image, size[::-1], interpolation=interpolation)
    label_map = None if sample.label_map is None else resize_label_map(sample.label_map, size)
    return sample.with_instances(sample.instances.transform(transform), image=image, label_map=label_map)


def horizontal_flip(sample: Sample) -> Sample:
    """Flip `sample` horizontally."""
    instances = sample.instances.transform(CoordinateTransform.from_horizontal_flip(sample.size[1]))
    label_map = None if sample.label_map is None else sample.label_map[:, ::-1]
    return sample.with_instances(instances, image=cv2.flip(sample.image, 1), label_map=label_map)


def crop(sample: Sample, top: int, left: int, size: Size) -> Sample:
    """Crop `sample` to `size` at (`top`, `left`). A truncated box becomes the bounding box of its cropped mask."""
    window = np.s_[top : top + size[0], left : left + size[1]]
    instances, visible_fraction = sample.instances.crop(top, left, size)
    crowd = instances.fields["crowd"] | (visible_fraction < MIN_VISIBLE_FRACTION)
    instances = Instances({**instances.fields, "crowd": crowd})
    label_map = None if sample.label_map is None else sample.label_map[window]
    return sample.with_instances(instances, image=sample.image[window], label_map=label_map)


def paste_samples(tiles: Sequence[tuple[Sample, int, int]], size: Size) -> Sample:
    """Paste (sample, top, left) `tiles` in order on a gray image of `size`, and concatenate their instances."""
    first_sample, tile_instances = tiles[0][0], []
    image = np.full((*size, 3), FILL_VALUE, np.uint8)
    label_map = None if first_sample.label_map is None else np.full(size, IGNORE_INDEX, np.int16)
    for sample, top, left in tiles:
        window = np.s_[top : top + sample.size[0], left : left + sample.size[1]]
        image[window] = sample.image
        if label_map is not None and sample.label_map is not None:
            label_map[window] = sample.label_map
        tile_instances.append(sample.instances.transform(CoordinateTransform(offset=(left, top))))
    return first_sample.with_instances(Instances.concatenate(tile_instances), image=image, label_map=label_map)


def blend_samples(sample: Sample, overlay: Sample, alpha: float) -> Sample:
    """Apply mixup: blend `overlay` with weight `alpha` into the top left of `sample`, cropped to `sample.size`."""
    height, width = np.minimum(sample.size, overlay.size).tolist()
    mixed_sample = paste_samples([(sample, 0, 0), (crop(overlay, 0, 0, (height, width)), 0, 0)], sample.size)
    background, foreground = sample.image[:height, :width], mixed_sample.image[:height, :width]
    foreground[:] = cv2.addWeighted(background, 1 - alpha, foreground, alpha, 0)
    return mixed_sample
