"""Validate boxes, repair them in memory, and record each repair."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.data.annotations import AnnotationTable, ImageRecord, InstanceAnnotations
from tercel.data.diagnostics import Diagnostics
from tercel.data.files.paths import get_parent
from tercel.errors import DataError, format_list
from tercel.structures import CoordinateTransform

MIN_OUT_OF_BOUNDS_COUNT = 3
"""The minimum number of out-of-bounds boxes that indicates a different coordinate convention."""

Points = NDArray[np.float64]


def repair_boxes(
    table: AnnotationTable, diagnostics: Diagnostics, axis_order: str | None = None
) -> InstanceAnnotations:
    """Return the annotations of usable images, with corners sorted, boxes clipped and empty boxes removed.

    If `axis_order` (see `DataConfig`) is None, boxes that are in bounds only with swapped axes raise `DataError`.
    """
    records, annotations = table.records, table.annotations
    is_usable = np.array([not record.error for record in records], bool)
    annotations = annotations if is_usable.all() else annotations[is_usable[annotations.image_indices]]
    if axis_order == "yx":
        annotations = _swap_axes(annotations)
    image_indices = annotations.image_indices

    def format_locations(selection: Any) -> Iterator[str]:
        for record in (records[index] for index in image_indices[selection]):
            yield record.annotation_file if record.id is None else f"{record.annotation_file} ({record.name})"

    limits = np.array([record.size or (0, 0) for record in records], float).reshape(-1, 2)[image_indices, ::-1]
    first_corners, second_corners = annotations.boxes[:, :2], annotations.boxes[:, 2:]
    minima, maxima = np.minimum(first_corners, second_corners), np.maximum(first_corners, second_corners)
    if axis_order is None:
        _check_axis_order(records, image_indices, maxima, limits)
    clipped_boxes = np.concatenate([minima.clip(0, limits), maxima.clip(0, limits)], 1)
    box_sizes = clipped_boxes[:, 2:] - clipped_boxes[:, :2]
    is_nonempty = (box_sizes > 1e-3).all(1)
    is_outside = box_sizes.prod(1) < (maxima - minima).prod(1) / 2
    if is_outside.sum() >= MIN_OUT_OF_BOUNDS_COUNT and is_outside.mean() > 0.15:
        locations = list(dict.fromkeys(format_locations(is_outside)))
        problem = f"{is_outside.sum():,} of {len(is_outside):,} boxes lie mostly outside their images"
        message = f"{problem}, as in {format_list(locations, 3)}. {_format_likely_cause(minima, maxima, limits)}"
        raise DataError(message, parameter="data", value=records[image_indices[is_outside][0]].annotation_file)
    if len(annotations) and 0 < maxima.max() <= 1.5 and limits.min() > 16:
        path = records[image_indices[0]].annotation_file
        message = f"Every box in {path} lies within the first pixel, so its coordinates are likely fractions of the"
        raise DataError(f"{message} image size. Multiply them by the width and height.", parameter="data", value=path)
    is_reversed = (first_corners > second_corners).any(1)
    is_clipped = ((minima < -0.05) | (maxima > limits + 0.05)).any(1)  # Annotation tools round to two decimals.
    diagnostics.add_repair("Boxes with reversed corners were reordered", format_locations(is_reversed))
    diagnostics.add_repair("Boxes that exceed their image were clipped", format_locations(is_clipped & is_nonempty))
    diagnostics.add_repair("Boxes with no area inside their image were dropped", format_locations(~is_nonempty))
    annotations = replace(annotations, boxes=clipped_boxes)
    return annotations if is_nonempty.all() else annotations[is_nonempty]


def _swap_axes(annotations: InstanceAnnotations) -> InstanceAnnotations:
    """Swap x and y in every instance field and polygon. RLEs are unchanged, as their size defines their axes."""
    shapes = annotations.shapes.copy()
    for index, shape in enumerate(map(masks.parse_shape, shapes)):
        if isinstance(shape, list):
            shapes[index] = [np.reshape(polygon, (-1, 2))[:, ::-1].ravel().tolist() for polygon in shape]
    instances = annotations.instances.transform(CoordinateTransform(transpose=True))
    return replace(annotations, shapes=shapes).with_instances(instances)


def _check_axis_order(records: list[ImageRecord], image_indices: NDArray[Any], maxima: Points, limits: Points) -> None:
    """Raise `DataError` if boxes exceed their images but fit with swapped axes, overall or in one file or directory.

    `maxima` is the (N, 2) bottom right corner of each box, and `limits` the (N, 2) width and height of its image.
    """
    is_outside = (maxima > 1.02 * limits + 2).any(1)
    if not is_outside.any():
        return
    source_paths = [
        record.annotation_file if record.id is not None else get_parent(record.annotation_file) for record in records
    ]
    source_ids = np.unique(source_paths, return_inverse=True)[1][image_indices]
    is_normalized = np.array([record.is_normalized for record in records])[image_indices]
    outside_by_hypothesis = {
        "x and y swapped. Pass --axis-order yx if all labels are transposed, --exif-frame raw if they were drawn on "
        "rotated images": (maxima[:, ::-1] > limits + 2).any(1),
        "x divided by the image height and y by the width. Normalize x by the width and y by the height": (
            ~is_normalized | (maxima / limits * limits[:, ::-1] > limits + 2).any(1)
        ),
    }
    for hypothesis, is_still_outside in outside_by_hypothesis.items():
        for group_ids in (np.zeros_like(source_ids), source_ids):
            box_counts, outside_counts = np.bincount(group_ids), np.bincount(group_ids, is_outside)
            is_swapped = (outside_counts >= MIN_OUT_OF_BOUNDS_COUNT) & (outside_counts >= 0.05 * box_counts)
            is_swapped &= np.bincount(group_ids, is_still_outside) <= outside_counts // 10
            if len(indices := image_indices[is_outside & is_swapped[group_ids]]):
                paths = format_list(list(dict.fromkeys(records[index].annotation_file for index in indices)), 3)
                message = f"{len(indices):,} boxes in {paths} exceed their images, but fit with {hypothesis}"
                raise DataError(f"{message}, or pass --axis-order xy to clip them.", parameter="axis_order", value=None)


def _format_likely_cause(minima: Points, maxima: Points, limits: Points) -> str:
    """Return the cause and remedy for boxes with corners `minima` and `maxima` that exceed the image `limits`."""
    if (maxima[:, ::-1] <= limits + 2).all():
        return "They fit with x and y swapped: pass --axis-order yx, or --exif-frame raw for rotated images."
    if ((maxima - minima <= limits + 2) & (maxima - minima > minima)).all():
        return "The last two values may be a corner (pass --box-format xyxy), or the images were resized."
    return "The images were likely resized after annotation: use the original images, or rescale the annotations."
