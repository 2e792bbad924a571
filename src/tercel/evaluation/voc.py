"""Pascal VOC's average precision at IoU 0.5, as the devkit computes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.data.annotations import InstanceAnnotations
from tercel.data.split import Split
from tercel.evaluation.coco import DetectionResults, expand_class_agnostic_regions, make_detection_regions
from tercel.evaluation.overlaps import Regions, find_overlaps
from tercel.tasks import BOXES


def compute_voc_scores(ground_truth: Split, results: DetectionResults) -> dict[str, Any]:
    """Return AP2007, the mean precision at 11 recalls, and AP2012, the area under the curve; overall and per class."""
    class_count = len(ground_truth.classes)
    objects = expand_class_agnostic_regions(ground_truth.annotations, class_count)
    is_ignored = objects.difficult | objects.crowd
    gt_indices = _find_best_objects(objects, results, class_count)
    order = np.lexsort((-results.scores, results.labels))
    order = order[~np.append(is_ignored, False)[gt_indices[order]]]
    is_true_positive = np.zeros(len(order), bool)
    is_true_positive[np.unique(gt_indices[order], return_index=True)[1]] = True  # Later matches are duplicates.
    is_true_positive &= gt_indices[order] >= 0
    gt_counts = np.bincount(objects.labels[~is_ignored], minlength=class_count)
    class_outcomes = np.split(is_true_positive, results.labels[order].searchsorted(np.arange(1, class_count)))
    per_class = dict(zip(ground_truth.classes, map(_compute_voc_ap, class_outcomes, gt_counts), strict=False))
    class_scores = [scores for scores in per_class.values() if scores]
    keys = ("AP2007", "AP2012")
    means = {key: float(np.mean([scores[key] for scores in class_scores])) if class_scores else None for key in keys}
    return means | {"per_class": per_class}


def _find_best_objects(objects: InstanceAnnotations, results: DetectionResults, class_count: int) -> NDArray[np.int64]:
    """Return, per detection in `results`, the index of the best same-class match in `objects`, or -1 if IoU < 0.5."""
    detection_regions = make_detection_regions(results, results.images * class_count + results.labels, BOXES)
    object_regions = Regions.from_boxes(objects.image_indices * class_count + objects.labels, objects.boxes)
    rows, columns, ious = find_overlaps(detection_regions, object_regions, min_iou=0.5)
    order = np.lexsort((columns, -ious, rows))
    matched_rows, first_positions = np.unique(rows[order], return_index=True)
    gt_indices = np.full(len(results.scores), -1)
    gt_indices[matched_rows] = columns[order[first_positions]]
    return gt_indices


def _compute_voc_ap(is_true_positive: NDArray[np.bool_], gt_count: int) -> dict[str, float] | None:
    if not gt_count:
        return None
    true_positive_counts = is_true_positive.cumsum()
    precision = np.maximum.accumulate((true_positive_counts / np.arange(1, len(true_positive_counts) + 1))[::-1])[::-1]
    sampled_precision = np.append(precision, 0)[(10 * true_positive_counts).searchsorted(np.arange(11) * gt_count)]
    return {"AP2007": float(sampled_precision.mean()), "AP2012": float(precision[is_true_positive].sum() / gt_count)}
