"""Fusion of the instances detected in several views of an image: augmented copies, or overlapping tiles.

Two detections match if they have the same class, come from different views, and overlap within the region that both
views cover. Thus the fragments of an instance are joined, while instances that one view separates remain separate.

Boxes and view bounds are compared in signed form, (-x1, -y1, x2, y2), in which every side increases outwards.
"""

from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np

from tercel.structures import Instances, Prediction
from tercel.structures.fields import Array

MATCH_IOU = 0.5
MIN_RELATIVE_SCORE = 0.5
"""A fragment extends an instance's box only if it has at least this fraction of the instance's highest score."""
SIDE_SIGNS = np.array([-1, -1, 1, 1], np.float32)
"""Multiplication by this converts xyxy to signed form, and back."""

Match = tuple[float, int, int]
"""The IoU of two detections, and their indices in the concatenation of all views."""


def merge_instances(
    template: Prediction, views: Sequence[Instances], bounds: Array, margin: Array, average_scores: bool = False
) -> Prediction:
    """Return `template` with one instance per group of matching detections, sorted by descending score.

    Boxes and mask crops are score-weighted means. Other fields come from the group's highest-scoring detection.

    Args:
        template: Provides the image size and the attributes that are not per-instance.
        views: The detections of each of V views, in image coordinates.
        bounds: (V, 4) signed bounds of the views. A side on the image border is infinite.
        margin: (4,) distances from a bound within which a box may be truncated.
        average_scores: Average a group's scores over all V views instead of taking their maximum.
    """
    detections = Instances.concatenate(views)
    boxes, scores = detections.fields["boxes"], detections.fields["scores"]
    view_indices = np.repeat(np.arange(len(views)), [*map(len, views)])
    group_ids = _group_matches(_find_matches(views, bounds), view_indices.tolist(), scores.tolist())
    order = np.lexsort((-scores, group_ids))
    fields = dict(detections.select(order[np.unique(group_ids[order], return_index=True)[1]]).fields)
    fused_boxes = _fuse_boxes(boxes, scores, group_ids, bounds[view_indices] - margin)
    fields["boxes"] = fused_boxes.clip(0, template.size[::-1] * 2).astype(np.float32)
    if average_scores:
        fields["scores"] = _reduce_groups(np.add, scores, group_ids) / len(views)
    if (crops := detections.fields.get("mask_crops")) is not None:
        for group_id, indices in enumerate(np.split(group_ids.argsort(kind="stable"), np.bincount(group_ids).cumsum())):
            if len(indices) > 1:
                fragments = crops[indices], boxes[indices], scores[indices], bounds[view_indices[indices]]
                fields["mask_crops"][group_id] = _blend_mask_crops(*fragments, fields["boxes"][group_id])
    return template.with_instances(Instances(fields).select(np.argsort(-fields["scores"], kind="stable")))


def find_overlapping_views(view_index: int, bounds: Array) -> list[int]:
    """Return the indices of the other views whose signed `bounds` intersect those of `view_index`."""
    intersections = np.minimum(bounds, bounds[view_index])
    is_overlapping = (intersections[:, :2] + intersections[:, 2:] > 0).all(1)
    return [index for index in np.flatnonzero(is_overlapping).tolist() if index != view_index]


def _find_matches(views: Sequence[Instances], bounds: Array) -> Iterator[Match]:
    """Yield each pair of same-class detections whose IoU, within their views' common region, exceeds `MATCH_IOU`."""
    offsets = np.cumsum([0, *map(len, views)])
    for index, view in enumerate(views):
        for other_index in (candidate for candidate in find_overlapping_views(index, bounds) if candidate > index):
            other_view, common_bounds = views[other_index], np.minimum(bounds[index], bounds[other_index])
            boxes1, boxes2 = (np.minimum(v.fields["boxes"] * SIDE_SIGNS, common_bounds) for v in (view, other_view))
            areas1, areas2 = _compute_areas(boxes1), _compute_areas(boxes2)
            valid1, valid2 = np.flatnonzero(areas1), np.flatnonzero(areas2)
            indices1, indices2 = (view.fields["labels"][valid1, None] == other_view.fields["labels"][valid2]).nonzero()
            indices1, indices2 = valid1[indices1], valid2[indices2]
            intersections = _compute_areas(np.minimum(boxes1[indices1], boxes2[indices2]))
            ious = intersections / (areas1[indices1] + areas2[indices2] - intersections)
            candidates = ious, indices1 + offsets[index], indices2 + offsets[other_index]
            yield from zip(*(values[ious > MATCH_IOU].tolist() for values in candidates), strict=True)


def _compute_areas(signed_boxes: Array) -> Array:
    return np.maximum(signed_boxes[:, :2] + signed_boxes[:, 2:], 0).prod(1)


def _group_matches(matches: Iterable[Match], view_indices: list[int], scores: list[float]) -> Array:
    """Return each detection's group id, joining `matches` greedily. A group has at most one detection per view."""
    groups = [{view_index: index} for index, view_index in enumerate(view_indices)]
    for _, index1, index2 in sorted(matches, key=lambda match: -match[0] * min(scores[match[1]], scores[match[2]])):
        if groups[index1].keys().isdisjoint(groups[index2]):
            merged_group = groups[index1] | groups[index2]
            for index in merged_group.values():
                groups[index] = merged_group
    return np.unique([min(group.values()) for group in groups], return_inverse=True)[1]


def _reduce_groups(operation: np.ufunc, values: Array, group_ids: Array) -> Array:
    """Reduce the rows of `values` with `operation`, to one row per group id."""
    order = group_ids.argsort(kind="stable")
    return operation.reduceat(values[order], np.flatnonzero(np.diff(group_ids[order], prepend=-1)))


def _fuse_boxes(boxes: Array, scores: Array, group_ids: Array, bounds: Array) -> Array:
    """Fuse `boxes` by `group_ids`: each side is the `scores`-weighted mean of untruncated sides, else the outermost."""
    sides = boxes * SIDE_SIGNS.astype(float)
    is_confident = scores >= MIN_RELATIVE_SCORE * _reduce_groups(np.maximum, scores, group_ids)[group_ids]
    outer_sides = _reduce_groups(np.maximum, np.where(is_confident[:, None], sides, -np.inf), group_ids)
    is_visible = outer_sides[group_ids] < bounds
    weights = scores[:, None].astype(float) * (is_visible & np.roll(is_visible, 1, 1) & np.roll(is_visible, -1, 1))
    side_sums, weight_sums = (_reduce_groups(np.add, values, group_ids) for values in (sides * weights, weights))
    return np.divide(side_sums, weight_sums, out=outer_sides, where=weight_sums > 0) * SIDE_SIGNS + 0.0  # avoids -0.0


def _blend_mask_crops(crops: Array, boxes: Array, scores: Array, bounds: Array, fused_box: Array) -> Array:
    """Average (N, M, M) `crops` over `fused_box`, weighted by `scores` and by each cell's distance inside `bounds`."""
    crop_size, box_size = crops.shape[1], fused_box[2:] - fused_box[:2]
    centers = fused_box[:2] + (np.arange(crop_size, dtype=np.float32)[:, None] + 0.5) / crop_size * box_size
    distances = np.minimum(centers + bounds[:, None, :2], bounds[:, None, 2:] - centers).clip(1e-6, box_size + 1)
    weights = scores[:, None, None] * distances[:, :, None, 1] * distances[:, None, :, 0]
    grids = (centers - boxes[:, None, :2]) / np.maximum(boxes[:, None, 2:] - boxes[:, None, :2], 1e-3) * crop_size - 0.5
    xy_maps = [(np.tile(grid[:, 0], (crop_size, 1)), grid[:, 1:].repeat(crop_size, 1)) for grid in grids]
    resampled_crops = [cv2.remap(crop, x, y, cv2.INTER_LINEAR) for crop, (x, y) in zip(crops, xy_maps, strict=True)]
    return (weights * resampled_crops).sum(0) / weights.sum(0)
