"""Precision, recall and F1 at each score threshold, over all classes, at IoU 0.5."""

import numpy as np

from tercel.evaluation.matching import Matches

CANDIDATE_THRESHOLDS = tuple(percent / 100 for percent in range(5, 96))
"""Models output few detections with scores under 0.05, and thresholds over 0.95 do not generalize."""
MIN_GT_COUNT, MIN_TRUE_POSITIVES, MIN_F1 = 20, 10, 0.25
"""Below these minimums, the F1 maximum is sampling noise."""
_F1_TOLERANCE = 5e-4


class ThresholdCurve:
    """Index i of each array describes the detections that score at least `scores[i]`. `scores` is descending."""

    def __init__(self, matches: Matches) -> None:
        order = matches.score_order[(matches.is_true_positive | (matches.gt_indices < 0))[matches.score_order]]
        scores = matches.results.scores[order].astype(float)
        last_indices = np.flatnonzero(np.diff(scores, append=-np.inf))
        true_positive_counts = matches.is_true_positive[order].cumsum()[last_indices]
        self.gt_count, self.scores = int(matches.gt_count_per_class.sum()), scores[last_indices]
        self.precision = true_positive_counts / (last_indices + 1)
        self.recall = true_positive_counts / max(self.gt_count, 1)
        self.f1 = 2 * true_positive_counts / (last_indices + 1 + self.gt_count)

    def maximize_f1(self) -> float | None:
        """Return the median of the `CANDIDATE_THRESHOLDS` with the highest F1, or None if F1 is 0 for all."""
        f1_scores = np.array([self.get_metrics(threshold)[2] for threshold in CANDIDATE_THRESHOLDS])
        indices = np.flatnonzero((f1_scores > 0) & (f1_scores >= f1_scores.max() - _F1_TOLERANCE))
        return CANDIDATE_THRESHOLDS[indices[len(indices) // 2]] if len(indices) else None

    def select_threshold(self) -> float | None:
        """Return the best-F1 threshold, or None unless `MIN_GT_COUNT`, `MIN_TRUE_POSITIVES` and `MIN_F1` are met."""
        if self.gt_count < MIN_GT_COUNT or (threshold := self.maximize_f1()) is None:
            return None
        _, recall, f1 = self.get_metrics(threshold)
        return threshold if round(recall * self.gt_count) >= MIN_TRUE_POSITIVES and f1 >= MIN_F1 else None

    def get_metrics(self, threshold: float) -> tuple[float, float, float]:
        """Return the precision, recall and F1 of the detections that score at least `threshold`."""
        index = int((self.scores >= threshold).sum()) - 1
        if index < 0:
            return 0, 0, 0
        return float(self.precision[index]), float(self.recall[index]), float(self.f1[index])
