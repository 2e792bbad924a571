"""The AP50 lost to each error type, as defined by TIDE (Bolya et al., arXiv 2008.08115)."""

import numpy as np
from numpy.typing import NDArray

from tercel.evaluation.curves import compute_class_curves
from tercel.evaluation.matching import MATCH_IOU, Matches

ERROR_TYPES = ("class", "location", "both", "duplicate", "background", "missed")
CLASS, LOCATION, BOTH, DUPLICATE, BACKGROUND, MISSED = range(len(ERROR_TYPES))
CORRECT = -1


class ErrorBreakdown:
    """Assigns an error type to each false positive, and measures the AP50 after fixing one type at a time."""

    def __init__(self, matches: Matches) -> None:
        self.matches = matches
        same_class_gt, same_class_ious = matches.find_max_overlaps(matches.is_same_class)
        other_class_gt, other_class_ious = matches.find_max_overlaps(~matches.is_same_class)
        is_location, is_class = (same_class_gt >= 0) & (same_class_ious <= MATCH_IOU), other_class_ious >= MATCH_IOU
        conditions = [matches.is_true_positive, is_location, is_class, same_class_gt >= 0, other_class_gt >= 0]
        self.error_types = types = np.select(conditions, [CORRECT, LOCATION, CLASS, DUPLICATE, BOTH], BACKGROUND)
        """(N,) the error type of each detection."""
        self._is_scored = matches.is_true_positive | (matches.gt_indices < 0)
        self._target_indices = np.select([types == LOCATION, types == CLASS], [same_class_gt, other_class_gt], -1)
        self.is_missed = matches.is_counted.copy()
        """(M,) objects without a true positive, a class error or a location error."""
        self.is_missed[matches.gt_indices[matches.is_true_positive]] = False
        candidates = matches.score_order[np.append(self.is_missed, False)[self._target_indices[matches.score_order]]]
        recoverable_indices, first_positions = np.unique(self._target_indices[candidates], return_index=True)
        self._fixable_indices = candidates[first_positions]  # the top-scoring detection of each recoverable object
        self.is_missed[recoverable_indices] = False

    def get_curves_after_fix(self, error_type: int | None) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return each class's precision-recall curve and object count with `error_type` fixed; None fixes no error."""
        matches, gt_labels, gt_counts = self.matches, self.matches.objects.labels, self.matches.gt_count_per_class
        labels, is_true_positive = matches.results.labels.copy(), matches.is_true_positive.copy()
        is_kept = self._is_scored & (self.error_types != error_type)
        fixed_indices = self._fixable_indices[self.error_types[self._fixable_indices] == error_type]
        is_kept[fixed_indices] = is_true_positive[fixed_indices] = True
        labels[fixed_indices] = gt_labels[self._target_indices[fixed_indices]]
        if error_type == MISSED:
            gt_counts = gt_counts - np.bincount(gt_labels[self.is_missed], minlength=len(gt_counts))
        order = matches.score_order[is_kept[matches.score_order]]
        return compute_class_curves(order, labels, is_true_positive, gt_counts), gt_counts

    def _compute_ap_after_fix(self, error_type: int | None) -> float:
        curves, gt_counts = self.get_curves_after_fix(error_type)
        return float(curves[gt_counts > 0].mean()) if gt_counts.any() else 1.0

    def compute_ap_gains(self) -> dict[str, float]:
        """Return the AP50 gained by fixing each error type alone. As in COCO, classes without objects are excluded."""
        baseline = self._compute_ap_after_fix(None)
        return {name: max(self._compute_ap_after_fix(index) - baseline, 0.0) for index, name in enumerate(ERROR_TYPES)}
