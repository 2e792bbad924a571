"""Subtraction of background shapes and ignore regions from the objects below them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.config import MAX_MEGAPIXELS
from tercel.data.annotations import ImageRecord, get_box_corners
from tercel.data.readers.base import ReadContext
from tercel.data.readers.collector import InstanceRecord, read_image_size

Layer = tuple[InstanceRecord, Any]
"""An instance and its group id."""
LabelPredicate = Callable[[str | None], bool]


def subtract_occluders(
    context: ReadContext, layers: Sequence[Layer], is_background: LabelPredicate, clip_boxes: bool, record: ImageRecord
) -> list[Layer]:
    """Return `layers` without its background shapes, each object reduced to its visible pixels.

    Args:
        layers: (instance, group id) pairs from bottom to top. An instance whose `name` is None is an ignore region.
        is_background: Returns whether a class name marks background.
        clip_boxes: Whether a box below a background shape becomes a mask. Ignore regions never clip boxes.
        context: The files to read the image from, and the diagnostics that receive fully covered objects.
        record: The image. Its size is read if the labels do not declare it.
    """
    occluders = [(i, shape) for i, (shape, _) in enumerate(layers) if shape.name is None or is_background(shape.name)]
    visible_layers = []
    for index, (instance, group_id) in enumerate(layers):
        if is_background(instance.name):
            continue
        overlapping = [occluder for i, occluder in occluders if i > index and _is_overlapping(instance, occluder)]
        overlapping = [occluder for occluder in overlapping if instance.name or occluder.name]
        if record.is_missing or not any(instance.shape or (clip_boxes and occluder.name) for occluder in overlapping):
            visible_layers.append((instance, group_id))
        elif remainder := _subtract_shapes(instance, overlapping, read_image_size(context.directory, record)):
            visible_layers.append((remainder, group_id))
        else:
            message = "Shapes fully covered by background or an ignore region were skipped"
            context.diagnostics.add_repair(message, [record.annotation_file])
    return visible_layers


def _subtract_shapes(
    instance: InstanceRecord, occluders: list[InstanceRecord], size: masks.Size
) -> InstanceRecord | None:
    full_mask = _rasterize_instance(instance, size)
    visible_mask = full_mask.copy()
    for occluder in occluders:
        visible_mask &= ~_rasterize_instance(occluder, size)
    if np.array_equal(visible_mask, full_mask):
        return instance
    rle = masks.encode_patch((visible_mask, 0, 0), size)
    return replace(instance, box=masks.measure_rle(rle)[0], shape=rle) if visible_mask.any() else None


def _is_overlapping(instance1: InstanceRecord, instance2: InstanceRecord) -> bool:
    return bool((np.maximum(instance1.box, instance2.box)[:2] < np.minimum(instance1.box, instance2.box)[2:]).all())


def _rasterize_instance(instance: InstanceRecord, size: masks.Size) -> NDArray[np.bool_]:
    if math.prod(size) > MAX_MEGAPIXELS * 1e6:
        raise ValueError(f"the declared size {size[1]}×{size[0]} exceeds {MAX_MEGAPIXELS} megapixels")
    shape = instance.shape or [np.ravel(get_box_corners(instance.box)).tolist()]
    return masks.decode_rle(masks.to_rle(shape, size) or {}) > 0
