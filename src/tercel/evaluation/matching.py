"""The matching of detections to ground-truth objects, shared by threshold selection, bootstrap and error analysis."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tercel.data.annotations import NO_CLASS
from tercel.data.split import Split
from tercel.evaluation.coco import DetectionResults, IouType, make_detection_regions, make_object_regions
from tercel.evaluation.overlaps import Indices, find_overlaps, match_greedily
from tercel.tasks import BOXES

MATCH_IOU = 0.5
BACKGROUND_IOU = 0.1
"""A detection whose IoU with every object is lower is a background error."""


class Matches:
    """The P overlapping pairs of the N detections in `results`, sorted by image, and the M `ground_truth` objects."""

    def __init__(self, ground_truth: Split, results: DetectionResults, iou_type: IouType = BOXES) -> None:
        assert results.boxes is not None
        self.ground_truth, self.results, self.boxes = ground_truth, results, results.boxes
        self.objects = objects = ground_truth.annotations
        object_regions, self.is_crowd = make_object_regions(ground_truth, objects, objects.image_indices, iou_type)
        self.is_counted = ~(self.is_crowd | objects.difficult)
        """(M,) objects that count towards recall. A detection that matches any other object is ignored."""
        self.score_order = np.argsort(-results.scores, kind="stable")
        regions = make_detection_regions(results, results.images, iou_type)
        rows, columns, ious = find_overlaps(regions, object_regions, BACKGROUND_IOU, self.is_crowd)
        order = np.lexsort((-columns, -ious, ~self.is_counted[columns], self.score_order.argsort()[rows]))
        self.pair_detections, self.pair_objects, self.pair_ious = rows[order], columns[order], ious[order]
        """(P,) the detection index, object index and IoU of each pair, by descending detection score."""
        gt_labels = objects.labels[self.pair_objects]
        self.is_same_class = (gt_labels == results.labels[self.pair_detections]) | (gt_labels == NO_CLASS)
        """(P,) pairs whose detection has the object's class."""

    def match_pairs(self, is_eligible: NDArray[np.bool_], min_iou: float = MATCH_IOU) -> Indices:
        """Return each detection's object index, or -1, after COCO's greedy matching of the pairs in `is_eligible`."""
        is_selected = is_eligible & (self.pair_ious >= min_iou)
        rows, columns = self.pair_detections[is_selected], self.pair_objects[is_selected]
        return match_greedily(rows, columns, self.is_crowd, len(self.score_order))

    def classify_detections(self, gt_indices: Indices) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the true-positive mask and the ignored mask of detections that matched `gt_indices`."""
        is_true_positive = np.append(self.is_counted, False)[gt_indices]
        return is_true_positive, (gt_indices >= 0) & ~is_true_positive

    @cached_property
    def gt_indices(self) -> Indices:
        """(N,) the index of the same-class object that each detection matches at `MATCH_IOU`, or -1."""
        return self.match_pairs(self.is_same_class)

    @cached_property
    def is_true_positive(self) -> NDArray[np.bool_]:
        return self.classify_detections(self.gt_indices)[0]

    @cached_property
    def gt_count_per_class(self) -> NDArray[np.int64]:
        """The number of ground-truth objects of each class for which `is_counted` is true."""
        return np.bincount(self.objects.labels[self.is_counted], minlength=len(self.ground_truth.classes))

    def find_max_overlaps(self, is_eligible: NDArray[np.bool_]) -> tuple[Indices, NDArray[np.float64]]:
        """Return each detection's highest-IoU counted object among the pairs in `is_eligible`, or -1, and that IoU."""
        pair_indices = np.flatnonzero(is_eligible & self.is_counted[self.pair_objects])
        rows, first_positions = np.unique(self.pair_detections[pair_indices], return_index=True)
        gt_indices, ious = np.full(len(self.score_order), -1), np.zeros(len(self.score_order))
        best_pairs = pair_indices[first_positions]
        gt_indices[rows], ious[rows] = self.pair_objects[best_pairs], self.pair_ious[best_pairs]
        return gt_indices, ious
