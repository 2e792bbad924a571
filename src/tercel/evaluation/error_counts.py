"""The errors of a detector at one score threshold. The confusion matrix and the counts by type share one matching."""

import numpy as np
from numpy.typing import NDArray

from tercel.evaluation.breakdown import CLASS, DUPLICATE, ERROR_TYPES, MISSED, ErrorBreakdown


class ErrorCounts:
    """Classifies the N detections that score at least `threshold`, and the M ground-truth objects."""

    def __init__(self, breakdown: ErrorBreakdown, threshold: float) -> None:
        self.breakdown, self.matches = breakdown, breakdown.matches
        matches = self.matches
        self.is_kept = matches.results.scores >= threshold
        self.is_true_positive = self.is_kept & matches.is_true_positive
        self.is_false_positive = self.is_kept & (matches.gt_indices < 0)
        self.is_false_negative = matches.is_counted.copy()
        self.is_false_negative[matches.gt_indices[self.is_true_positive]] = False
        is_candidate = self.is_false_positive[matches.pair_detections] & self.is_false_negative[matches.pair_objects]
        self.misclassified_gt_indices = matches.match_pairs(is_candidate)
        """(N,) the false negative of another class that each false positive overlaps, or -1."""
        self.is_misclassified = self.misclassified_gt_indices >= 0
        self.is_missed = self.is_false_negative.copy()
        """(M,) objects with no detection of any class."""
        self.is_missed[self.misclassified_gt_indices[self.is_misclassified]] = False

    def compute_confusion_matrix(self) -> NDArray[np.int64]:
        """Return (C + 1, C + 1) counts. Rows are labels, columns are predictions, and index C is the background."""
        matches, class_count = self.matches, len(self.matches.ground_truth.classes)
        is_scored = self.is_true_positive | self.is_false_positive
        gt_indices = np.where(matches.is_true_positive, matches.gt_indices, self.misclassified_gt_indices)[is_scored]
        gt_labels = np.append(matches.objects.labels, class_count)[gt_indices]
        counts = np.zeros((class_count + 1, class_count + 1), np.int64)
        np.add.at(counts, (gt_labels, matches.results.labels[is_scored]), 1)
        counts[:-1, -1] = np.bincount(matches.objects.labels[self.is_missed], minlength=class_count)
        return counts

    def count_by_type(self) -> dict[str, int]:
        """Return the error count of each of `ERROR_TYPES`, consistent with the confusion matrix.

        "class" is the matrix's off-diagonal total, "missed" is its last column, and the other types sum to its last
        row. Unlike in TIDE, a second detection of an object is a duplicate even if its class is wrong.
        """
        error_types = np.where(self.breakdown.error_types == CLASS, DUPLICATE, self.breakdown.error_types)
        error_types[self.is_misclassified] = CLASS
        counts = np.bincount(error_types[self.is_false_positive], minlength=len(ERROR_TYPES))
        counts[MISSED] = self.is_missed.sum()
        return dict(zip(ERROR_TYPES, counts.tolist(), strict=True))
