"""Inference of the column layout of YOLO rows. A row can be a polygon, or a box followed by other values."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.config import YoloColumns
from tercel.data.readers.base import make_data_error
from tercel.data.readers.box_formats import convert_to_xyxy

Row = tuple[float, ...]
"""The values of a line after its class index."""

_MAX_ROW_COUNT = 300
_MAX_VERTEX_COUNT = 150
"""The vertex limit of the quadratic self-intersection test. Whole-body pose has 133 keypoints."""


def infer_columns(rows_per_file: Sequence[Sequence[Row]], has_kpt_shape: bool, file_name: str) -> YoloColumns:
    """Return the column layout of the rows with more than 4 values.

    Args:
        rows_per_file: The rows of each label file, in order of the file names.
        has_kpt_shape: Whether data.yaml declares keypoints.
        file_name: A label file, for error messages.

    Raises:
        DataError: If the layout is ambiguous.
    """
    rows_per_file = [long_rows for rows in rows_per_file if (long_rows := [row for row in rows if len(row) > 4])]
    rows = [row for rows in rows_per_file for row in rows]
    row_lengths = set(map(len, rows))
    if not rows:
        return "polygon"
    if has_kpt_shape and len(row_lengths) == 1:
        return "keypoints"
    if row_lengths == {5}:
        return _infer_sixth_column(rows_per_file, file_name)
    if len(row_lengths) == 1 and _has_visibility_flags(np.array(rows)):
        return "keypoints"
    if _has_track_ids(rows_per_file):
        return "track-id"
    rows = [row for row in rows if len(row) > 5]
    return _infer_from_geometry(rows[:: len(rows) // _MAX_ROW_COUNT + 1], len(row_lengths) == 1, file_name)


def _infer_sixth_column(rows_per_file: Sequence[Sequence[Row]], file_name: str) -> YoloColumns:
    values = np.array([row for rows in rows_per_file for row in rows])
    last_column = values[:, 4]
    if np.isin(last_column, (0, 1)).all() or ((last_column > 0) & (last_column <= 1)).all():
        outside_count = (~_is_inside_image(values[:, :4])).sum()
        is_shifted = outside_count >= max(3, 0.2 * len(values)) and _is_inside_image(values[:, 1:]).all()
        return "confidence-first" if is_shifted else "confidence"
    if _has_track_ids(rows_per_file):
        return "track-id"
    problem = f"has a sixth column in [{last_column.min():g}, {last_column.max():g}], which is not a confidence."
    remedy = "Pass --yolo-columns degrees or radians for a clockwise angle, or --yolo-columns track-id to ignore it."
    raise make_data_error(file_name, problem, remedy)


def _has_track_ids(rows_per_file: Sequence[Sequence[Row]]) -> bool:
    """Return whether the last column of `rows_per_file` holds track ids.

    Track ids are 1-based and unique per frame, and their boxes move little between frames.
    """
    frames = [{row[-1]: row for row in rows} for rows in rows_per_file]
    track_ids = {track_id for frame in frames for track_id in frame}
    if 1 not in track_ids or not all(track_id.is_integer() for track_id in track_ids):
        return False
    if any(len(frame) < len(rows) for frame, rows in zip(frames, rows_per_file, strict=True)):
        return False
    distances = [
        np.hypot(*np.subtract(frame1[track_id][:2], frame2[track_id][:2]))
        for frame1, frame2 in pairwise(frames)
        for track_id in frame1.keys() & frame2.keys()
    ]
    return max(track_ids) > 1 and len(distances) >= len(frames) / 2 and bool(np.median(distances) < 0.1)


def _has_visibility_flags(values: NDArray[Any]) -> bool:
    """Return whether every third column of `values` after the box is 0, 1 or 2, and at least one value is 2."""
    flags = values[:, 6::3]
    return values.shape[1] % 3 != 0 and bool(np.isin(flags, (0, 1, 2)).all() and (flags == 2).any())


def _infer_from_geometry(rows: Sequence[Row], has_fixed_length: bool, file_name: str) -> YoloColumns:
    """Infer the layout of `rows` by testing whether their first 4 values are a bounding box or polygon vertices."""
    vertices = [np.reshape(row[: len(row) // 2 * 2], (-1, 2)) for row in rows]
    if not has_fixed_length and np.mean([_starts_with_bounding_box(points) for points in vertices]) >= 0.9:
        return "box-polygon"
    point_sizes = [size for size in (2, 3) if (len(rows[0]) - 4) % size <= 1]  # a confidence may follow
    if not has_fixed_length or all(np.mean([_is_pose(row, size) for row in rows]) < 0.8 for size in point_sizes):
        return "polygon"
    polygon_fraction = np.mean([_is_plausible_polygon(points) for points in vertices])
    if polygon_fraction >= 0.9:
        return "polygon"
    # A thin triangle is indistinguishable from a box with one keypoint, so require 10 such rows.
    if polygon_fraction <= 0.5 and (len(rows[0]) > 6 or len(rows) >= 10):
        return "keypoints"
    problem = f"has rows of {len(rows[0]) + 1} columns that are valid both as a box with keypoints and as a polygon."
    remedy = "Pass --yolo-columns keypoints or polygon, or declare kpt_shape in data.yaml."
    raise make_data_error(file_name, problem, remedy)


def _is_inside_image(values: NDArray[Any]) -> Any:
    return (abs(convert_to_xyxy(values, "cxcywh") - 0.5) <= 0.52).all(-1)


def _starts_with_bounding_box(points: NDArray[Any]) -> bool:
    bounding_box = np.concatenate([points[2:].min(0), points[2:].max(0)])
    return len(points) >= 5 and np.allclose(convert_to_xyxy(points[:2].ravel(), "cxcywh"), bounding_box, atol=0.01)


def _is_pose(row: Row, point_size: int) -> bool:
    """Return whether `row` is a box in the image that contains most of its labeled keypoints."""
    box = np.array(row[:4])
    points = np.reshape(row[4 : len(row) - (len(row) - 4) % point_size], (-1, point_size))
    points = points[points[:, :2].any(1) & (points[:, :2] >= 0).all(1), :2]  # unlabeled points are 0 or -1
    is_inside = (abs(points - box[:2]) <= 0.65 * box[2:] + 0.005).all(1)
    return bool(_is_inside_image(box) and is_inside.sum() >= 0.75 * len(points))


def _is_plausible_polygon(points: NDArray[Any]) -> bool:
    """Return False if the polygon `points` self-intersects, or its second vertex (maybe a box size) is an outlier."""
    if len(points) == 4 and np.allclose(points[0] + points[2], points[1] + points[3], atol=0.002):
        return True  # an oriented box
    other_points = np.delete(points, 1, 0)
    other_points = other_points[other_points.any(1)] if other_points.any() else other_points
    if np.linalg.norm(other_points - points[1], axis=1).min() > 1.5 * np.linalg.norm(np.ptp(other_points, axis=0)):
        return False
    if len(points) > _MAX_VERTEX_COUNT:
        return True
    edges, offsets = np.roll(points, -1, 0) - points, points[None] - points[:, None]
    cross_products = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    is_crossing = cross_products * np.roll(cross_products, -1, 1) < -1e-18
    return not (is_crossing & is_crossing.T).any()
