"""Inference of the format of COCO's bbox. Conversion scripts often write xyxy or cxcywh instead of xywh."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.config import BoxFormat
from tercel.data.annotations import InstanceAnnotations
from tercel.data.diagnostics import PARSE_ERRORS, Diagnostics
from tercel.data.readers.box_formats import FORMAT_DESCRIPTIONS, convert_to_xyxy, infer_box_format
from tercel.data.repairs import MIN_OUT_OF_BOUNDS_COUNT
from tercel.masks import Shape

_FORMATS = tuple(FORMAT_DESCRIPTIONS)
_UNKNOWN, _XYWH, _XYXY = -1, _FORMATS.index("xywh"), _FORMATS.index("xyxy")
_SAMPLE_SIZE = 200


def resolve_boxes(
    annotations: InstanceAnnotations,
    bbox_modes: Sequence[Any],
    get_image_sizes: Callable[[], NDArray[Any]],
    box_format: BoxFormat | None,
    file_name: str,
    diagnostics: Diagnostics,
) -> None:
    """Convert `annotations.boxes` in place from their raw values to xyxy.

    The segmentation takes precedence, then `area`, then `bbox_mode`, then the image bounds. A merged file may mix
    formats, so each annotation is converted by its per-annotation evidence, if any.

    Args:
        annotations: The annotations of one file. A box is NaN if it is missing.
        bbox_modes: Detectron2's `bbox_mode` of each annotation, or None.
        get_image_sizes: Returns the (N, 2) width and height of each annotation's image, NaN if unknown.
        box_format: The user's setting, which overrides all evidence.
        file_name: The file name, for messages.
        diagnostics: Receives a repair for each format other than xywh.
    """
    raw_boxes = annotations.boxes
    has_xywh_area = np.isclose(annotations.areas, raw_boxes[:, 2] * raw_boxes[:, 3], rtol=0.002)
    format_ids = np.full(len(raw_boxes), _FORMATS.index(box_format or "xywh"))
    if box_format is None:
        votes = _match_segmentations(raw_boxes, annotations.shapes)
        for fallback in (_match_areas(annotations, has_xywh_area), _match_bbox_modes(raw_boxes, bbox_modes)):
            votes = np.where(votes == _UNKNOWN, fallback, votes)
        if (votes != _UNKNOWN).any():
            format_ids = np.where(votes == _UNKNOWN, np.bincount(votes[votes != _UNKNOWN]).argmax(), votes)
        elif len(raw_boxes):
            image_sizes = get_image_sizes()
            is_known = ~np.isnan(raw_boxes[:, 0] + image_sizes[:, 0])
            inferred_format = infer_box_format(raw_boxes[is_known], image_sizes[is_known], "xywh", file_name)
            if inferred_format == "xyxy" and has_xywh_area.mean() > 0.5:
                infer_box_format(raw_boxes[is_known], image_sizes[is_known], "xywh", file_name, is_declared=True)
            format_ids[:] = _FORMATS.index(inferred_format)
    for format_id in np.flatnonzero(np.bincount(format_ids)).tolist():
        format_name, is_selected = _FORMATS[format_id], format_ids == format_id
        raw_boxes[is_selected] = convert_to_xyxy(raw_boxes[is_selected], format_name)
        if format_name in ("xyxy", "yxyx"):  # the area was computed from the misread box
            annotations.areas[is_selected & has_xywh_area] = np.nan
        if format_id != _XYWH and box_format is None:
            description = FORMAT_DESCRIPTIONS[format_name]
            message = f"Boxes were read as {description}, not as COCO's xywh (--box-format overrides this)"
            diagnostics.add_repair(message, [file_name] * int(is_selected.sum()))


def _is_systematic(vote_count: int, total_count: int) -> bool:
    """Return whether `vote_count` of `total_count` annotations exceeds the threshold for chance matches."""
    return vote_count > 0 and vote_count >= max(min(MIN_OUT_OF_BOUNDS_COUNT, total_count / 2), 0.05 * total_count)


def _match_segmentations(raw_boxes: NDArray[Any], shapes: NDArray[np.object_]) -> NDArray[np.int64]:
    """Return the index of the format in which each of `raw_boxes` encloses its entry in `shapes`.

    The xywh format is verified on a sample only.
    """
    votes = np.full(len(raw_boxes), _UNKNOWN)
    indices = np.flatnonzero(np.fromiter((shape is not None for shape in shapes), bool, len(shapes)))
    sample_indices = indices[:: len(indices) // _SAMPLE_SIZE + 1]
    sample_votes = _match_bounding_boxes(raw_boxes[sample_indices], shapes[sample_indices])
    if _is_systematic(int((sample_votes > _XYWH).sum()), len(sample_indices)):
        votes[indices] = _match_bounding_boxes(raw_boxes[indices], shapes[indices])
    elif 2 * (sample_votes == _XYWH).sum() > len(sample_indices):
        votes[indices] = _XYWH
    return votes


def _match_bounding_boxes(raw_boxes: NDArray[Any], shapes: NDArray[np.object_]) -> NDArray[np.int64]:
    shape_boxes = np.reshape([_compute_bounding_box(shape) for shape in shapes], (-1, 4))
    errors = np.stack([abs(convert_to_xyxy(raw_boxes, box_format) - shape_boxes).max(1) for box_format in _FORMATS], 1)
    is_match = errors <= 1 + 0.05 * (shape_boxes[:, 2:] - shape_boxes[:, :2]).max(1, keepdims=True)
    best_formats = np.where(is_match, errors, np.inf).argmin(1)
    return np.where(is_match[:, _XYWH], _XYWH, np.where(is_match.any(1), best_formats, _UNKNOWN))


def _compute_bounding_box(shape: Shape) -> list[float]:
    """Return the xyxy box of `shape`, or NaN if it is empty or malformed, which the reader reports later."""
    try:
        parsed_shape = masks.parse_shape(shape)
        if isinstance(parsed_shape, dict):
            return masks.measure_rle(masks.validate_rle(parsed_shape, None))[0]
        points = np.concatenate(parsed_shape or []).astype(float).reshape(-1, 2)
        return [*points.min(0), *points.max(0)]
    except PARSE_ERRORS:
        return [np.nan] * 4


def _match_areas(annotations: InstanceAnnotations, has_xywh_area: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the box format index that each `area` in `annotations` implies.

    All indices are `_UNKNOWN` unless the count of xyxy matches passes `_is_systematic`.
    """
    sizes = annotations.boxes[:, 2:] - annotations.boxes[:, :2]
    has_xyxy_area = np.isclose(annotations.areas, sizes.prod(1), rtol=0.002, atol=0.5)
    has_xyxy_area |= annotations.areas == (sizes + 1).prod(1)  # inclusive pixel indices
    has_xyxy_area &= (sizes > 0).all(1) & ~has_xywh_area
    if not _is_systematic(int(has_xyxy_area.sum()), int((annotations.areas > 0).sum())):
        return np.full(len(sizes), _UNKNOWN)
    return np.select([has_xyxy_area, has_xywh_area], [_XYXY, _XYWH], _UNKNOWN)


def _match_bbox_modes(raw_boxes: NDArray[Any], bbox_modes: Sequence[Any]) -> NDArray[np.int64]:
    """Return the box format index of each of `bbox_modes`. XYXY_ABS is ignored for reversed `raw_boxes`."""
    corner_modes = {mode for mode in set(bbox_modes) if re.search(r"(?i)^0(\.0)?$|xyxy", str(mode))}
    if not corner_modes:
        return np.full(len(raw_boxes), _UNKNOWN)
    is_xyxy = np.array([mode in corner_modes for mode in bbox_modes])
    if (raw_boxes[is_xyxy, 2:] < raw_boxes[is_xyxy, :2]).any(1).mean() > 0.05:
        return np.full(len(raw_boxes), _UNKNOWN)
    return np.select([is_xyxy, [mode is not None for mode in bbox_modes]], [_XYXY, _XYWH], _UNKNOWN)
