"""Single-label selection: non-maximum suppression between classes that do not overlap in the training labels."""

from collections import Counter

import numpy as np
from hotcoco.mask import bbox_iou
from numpy.typing import NDArray

from tercel.data.split import Split
from tercel.evaluation.coco import xyxy_to_xywh
from tercel.evaluation.overlaps import Regions, find_overlaps
from tercel.models.spec import ModelSpec
from tercel.structures import Prediction

SAME_OBJECT_IOU = 0.7
"""Two detections with at least this box IoU are the same object, unless their masks differ."""
MIN_MASK_OVERLAP = 0.5
"""Masks differ if their intersection is below this fraction of the smaller mask, as for crossing objects."""
LABEL_OVERLAP_IOU = 0.6
"""The IoU at which two annotations overlap. Below `SAME_OBJECT_IOU`, since localization noise can raise an IoU."""
MIN_OVERLAP_FRACTION, MIN_SINGLE_OVERLAP_FRACTION = 0.02, 0.1
"""The minimum overlap count per object of the rarer class, for counts above 1 and of 1. Fewer are label errors."""
ALL_LABELS_PREFIX = "all_"
"""The name prefix of the exported outputs before label selection, which evaluation uses."""
_MAX_DENSE_COUNT = 256
"""Up to this many boxes, a dense IoU matrix is faster than the sparse search, whose setup takes milliseconds."""

ClassPairs = tuple[tuple[int, int], ...]


def find_overlapping_classes(split: Split) -> ClassPairs:
    """Return the sorted pairs of class indices whose annotations in `split` cover the same region."""
    annotations = split.annotations[~split.annotations.crowd & (split.annotations.labels >= 0)]
    regions = Regions.from_boxes(annotations.image_indices, annotations.boxes)
    rows, columns = _find_cross_class_pairs(regions, annotations.labels, LABEL_OVERLAP_IOU)
    overlap_counts = Counter(map(tuple, np.sort([annotations.labels[rows], annotations.labels[columns]], 0).T.tolist()))
    object_counts = np.bincount(annotations.labels)
    return tuple(
        pair
        for pair, count in sorted(overlap_counts.items())
        if count / object_counts[list(pair)].min()
        >= (MIN_OVERLAP_FRACTION if count > 1 else MIN_SINGLE_OVERLAP_FRACTION)
    )


def get_exempt_pairs(spec: ModelSpec, multi_label: bool | None = None) -> ClassPairs | None:
    """Return the class pairs that may label one object together, or None if any may.

    `multi_label=True` allows all pairs, and False no pair. None uses `spec.overlapping_classes`, or all if imported.
    """
    if multi_label or len(spec.classes) == 1:
        return None
    if multi_label is None:
        return None if spec.source else spec.overlapping_classes
    return ()


def select_labels(prediction: Prediction, spec: ModelSpec, multi_label: bool | None = None) -> Prediction:
    """Drop each detection that overlaps a kept detection of another class with a higher score.

    Detections of the same class are never compared, so the result does not depend on whether the model uses NMS.
    """
    if (exempt_pairs := get_exempt_pairs(spec, multi_label)) is None:
        return prediction
    regions = Regions.from_boxes(np.zeros(len(prediction), np.int64), prediction.boxes)
    rows, columns = _find_cross_class_pairs(regions, prediction.labels, SAME_OBJECT_IOU)
    labels, crops, is_kept = prediction.labels.tolist(), prediction.mask_crops, np.ones(len(prediction), bool)
    exempt_set = set(exempt_pairs)
    for index1, index2 in sorted(zip(rows.tolist(), columns.tolist(), strict=True)):  # indices are in score order
        if is_kept[index1] and tuple(sorted((labels[index1], labels[index2]))) not in exempt_set:
            is_kept[index2] &= crops is not None and _are_masks_disjoint(crops[index1] >= 0.5, crops[index2] >= 0.5)
    return prediction[is_kept]


def _find_cross_class_pairs(
    regions: Regions, labels: NDArray[np.int64], iou_threshold: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices i < j of `regions` with different `labels` and an IoU of at least `iou_threshold`."""
    if len(labels) <= _MAX_DENSE_COUNT:
        boxes = xyxy_to_xywh(regions.boxes)
        ious = np.reshape(bbox_iou(boxes, boxes, [False] * len(labels)), (len(labels),) * 2)
        rows, columns = np.nonzero((ious >= iou_threshold) & (regions.groups[:, None] == regions.groups))
    else:
        rows, columns, _ = find_overlaps(regions, regions, iou_threshold)
    is_selected = (rows < columns) & (labels[rows] != labels[columns])
    return rows[is_selected], columns[is_selected]


def _are_masks_disjoint(mask1: NDArray[np.bool_], mask2: NDArray[np.bool_]) -> bool:
    """Return whether the overlap of the (M, M) mask crops `mask1` and `mask2` is less than `MIN_MASK_OVERLAP`."""
    return bool((mask1 & mask2).sum() < MIN_MASK_OVERLAP * min(mask1.sum(), mask2.sum()))
