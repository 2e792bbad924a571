"""Interpolated precision at COCO's 101 recall thresholds. The mean of such a curve is the average precision."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.evaluation.overlaps import Indices

RECALL_THRESHOLDS = np.linspace(0, 1, 101)


def compute_precision_curves(
    true_positive_counts: NDArray[Any], detection_counts: NDArray[Any], gt_counts: NDArray[Any]
) -> NDArray[np.float64]:
    """Return (B, 101) curves for B rankings, from (B, K) cumulative counts at K true positives and (B,) `gt_counts`."""
    shape = len(gt_counts), true_positive_counts.shape[1] + 1
    precision, recall = np.zeros(shape), np.full(shape, 1.5)
    np.divide(true_positive_counts, np.maximum(detection_counts, 1), out=precision[:, :-1])
    np.divide(true_positive_counts, np.maximum(gt_counts, 1)[:, None], out=recall[:, :-1])
    precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    offsets = 2 * np.arange(len(gt_counts))[:, None]  # Disjoint ranges let one `searchsorted` call cover all rows.
    return precision.ravel()[(recall + offsets).ravel().searchsorted(RECALL_THRESHOLDS + offsets)]


def group_by_class(indices: Indices, labels: Indices, class_count: int) -> list[Indices]:
    """Split `indices` into one array per class of `labels[indices]`, preserving their order."""
    indices = indices[labels[indices].argsort(kind="stable")]
    return np.split(indices, labels[indices].searchsorted(np.arange(1, class_count)))


def compute_class_curves(
    order: Indices, labels: Indices, is_true_positive: NDArray[np.bool_], gt_counts: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return (classes, 101) curves of the detections at the indices `order`. A class without objects has zeros."""
    curves = np.zeros((len(gt_counts), len(RECALL_THRESHOLDS)))
    for label, indices in enumerate(group_by_class(order, labels, len(gt_counts))):
        ranks = np.flatnonzero(is_true_positive[indices])[None] + 1
        curves[label] = compute_precision_curves(np.arange(ranks.size)[None] + 1, ranks, gt_counts[label, None])[0]
    return curves
