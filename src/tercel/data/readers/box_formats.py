"""Conversion of box values to xyxy, and inference of their format from the image bounds."""

from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tercel.config import BoxFormat
from tercel.data.readers.base import make_data_error
from tercel.data.repairs import MIN_OUT_OF_BOUNDS_COUNT

FORMAT_DESCRIPTIONS = {
    "xywh": "xywh (top left corner and size)",
    "xyxy": "xyxy (two corners)",
    "cxcywh": "cxcywh (center and size)",
    "yxhw": "yxhw (row before column)",
    "yxyx": "yxyx (two corners, row before column)",
}
MAX_COORDINATE = 1e7
"""A coordinate of larger magnitude is invalid."""


def convert_to_xyxy(values: NDArray[Any], box_format: str) -> NDArray[np.float64]:
    """Convert (..., 4) `values` in `box_format`, a key of `FORMAT_DESCRIPTIONS`, to xyxy."""
    values = values[..., [1, 0, 3, 2]] if box_format.startswith("y") else values
    xy, size_or_corner = values[..., :2], values[..., 2:]
    if box_format == "cxcywh":
        return np.concatenate([xy - size_or_corner / 2, xy + size_or_corner / 2], -1)
    return np.concatenate([xy, size_or_corner if box_format in ("xyxy", "yxyx") else xy + size_or_corner], -1)


def infer_box_format(
    values: NDArray[Any], image_sizes: NDArray[Any], default: BoxFormat, file_name: str, is_declared: bool = False
) -> BoxFormat:
    """Return `default`, unless boxes exceed their images in that format and all fit in another.

    Args:
        values: (N, 4) raw box values, in pixels.
        image_sizes: (N, 2) width and height of each box's image.
        default: The format that the file type specifies.
        file_name: The label file, for the error message.
        is_declared: Whether other fields of the file agree with `default`.

    Raises:
        DataError: If another format fits, but the evidence is not conclusive.
    """
    default_boxes = convert_to_xyxy(values, default)
    invalid_count = _count_invalid_boxes(default_boxes, image_sizes, 0.1)
    # Boxes that fit the transposed image are handled by the EXIF orientation and axis order checks.
    if invalid_count < MIN_OUT_OF_BOUNDS_COUNT or not _count_invalid_boxes(default_boxes, image_sizes[:, ::-1], 0):
        return default
    boxes_by_format = {name: convert_to_xyxy(values, name) for name in get_args(BoxFormat)}
    invalid_counts = {name: _count_invalid_boxes(boxes, image_sizes, 0) for name, boxes in boxes_by_format.items()}
    candidates: list[BoxFormat] = [name for name, count in invalid_counts.items() if count <= invalid_count // 20]
    if not candidates:
        return default
    if len(candidates) == 1 and not is_declared:
        # Ordered corners in every box, or boxes clipped exactly to the border, do not occur by chance.
        boxes = boxes_by_format[candidates[0]]
        is_clipped = (abs(boxes - np.concatenate([0 * image_sizes, image_sizes], 1)) <= 0.5).any(1)
        if candidates == ["xyxy"] or len(np.unique(boxes[is_clipped], axis=0)) >= max(10, invalid_count / 10):
            return candidates[0]
    alternatives = " and as ".join(FORMAT_DESCRIPTIONS[name] for name in candidates)
    problem = f"has {invalid_count:,} of {len(values):,} boxes that are invalid as {FORMAT_DESCRIPTIONS[default]},"
    remedy = f"Pass --box-format {' or '.join(candidates)}, or --box-format {default} to repair them in that format."
    raise make_data_error(file_name, f"{problem} but valid as {alternatives}.", remedy)


def _count_invalid_boxes(boxes: NDArray[Any], image_sizes: NDArray[Any], tolerance: float) -> int:
    """Count the `boxes` that are reversed or exceed `image_sizes` by over 2 pixels and `tolerance` times their size."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    margins = np.maximum(2, tolerance * sizes)
    return int(((sizes < 0) | (boxes[:, :2] < -margins) | (boxes[:, 2:] > image_sizes + margins)).any(1).sum())
