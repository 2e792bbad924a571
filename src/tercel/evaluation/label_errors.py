"""Detection of likely annotation errors: labels that contradict a model's confident predictions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from tercel.data.split import Split
from tercel.evaluation.matching import MATCH_IOU, Matches
from tercel.evaluation.overlaps import Regions, find_overlaps
from tercel.evaluation.semantic import ConfusionMatrix, SemanticRecords
from tercel.evaluation.threshold import ThresholdCurve

LIKELY_ERROR_THRESHOLD = 0.5
"""The minimum `suspicion` of an issue that the report marks as likely."""
_MAX_REGIONS, _MIN_SUSPICION, _TIGHT_IOU = 200, 0.1, 0.7
_RELIABLE_F1, _RELIABLE_TIGHT_FRACTION = 0.6, 0.7
_MISSING_LABEL_WEIGHT = 0.8
"""A missing label causes only a false positive. The other issue types also cause a false negative."""

IssueType = Literal["missing", "wrong class", "badly placed"]
_ISSUE_TYPES: tuple[IssueType, ...] = ("missing", "wrong class", "badly placed")
_MISSING, _WRONG_CLASS, _MISLOCALIZED = range(len(_ISSUE_TYPES))


@dataclass(frozen=True)
class LabelCandidate:
    """A class name and an xyxy box, from either the annotations or the model."""

    name: str
    box: list[float]
    score: float | None = None

    @classmethod
    def from_box(cls, name: str, box: NDArray[Any], score: float | None = None) -> "LabelCandidate":
        return cls(name, [round(value, 2) for value in box.tolist()], score)


@dataclass(frozen=True)
class LabelIssue:
    """A disagreement between the annotations and the model in the image at index `image`."""

    kind: IssueType
    suspicion: float
    """A ranking score in [0, 1]. It is not a probability."""
    image: int
    label: LabelCandidate | None
    predicted: LabelCandidate


def find_object_label_issues(matches: Matches, curve: ThresholdCurve) -> list[LabelIssue]:
    """Return up to max(1000, half the object count) issues, by descending suspicion.

    A maximum F1 of `curve` below `_RELIABLE_F1` reduces every suspicion. A low IoU of the true positives in `matches`
    reduces the suspicion of localization issues.
    """
    if (threshold := curve.maximize_f1()) is None:
        return []
    *_, issue_types, suspicions = columns = _find_candidate_issues(matches, _normalize_scores(matches, threshold))
    suspicions *= min(curve.f1.max() / _RELIABLE_F1, 1)
    is_confident = matches.is_true_positive & (matches.results.scores >= threshold)
    has_high_iou = matches.find_max_overlaps(matches.is_same_class)[1][is_confident] >= _TIGHT_IOU
    suspicions[issue_types == _MISLOCALIZED] *= min(has_high_iou.mean() / _RELIABLE_TIGHT_FRACTION, 1) ** 2
    order = np.argsort(-suspicions, kind="stable")[: (suspicions >= _MIN_SUSPICION).sum()]
    rows = list(zip(*(column[order].tolist() for column in columns), strict=True))
    return list(islice(_deduplicate_issues(matches, rows), max(len(matches.objects) // 2, 1000)))


def _normalize_scores(matches: Matches, threshold: float) -> NDArray[np.float64]:
    """Calibrate the scores in `matches` by their odds ratio to `threshold` and their quantile among true positives."""
    scores = matches.results.scores.astype(float)
    true_positive_scores = np.sort(scores[matches.is_true_positive])
    odds = scores * (1 - threshold) / np.maximum((1 - scores) * threshold, 1e-9)
    return (2 * odds / (1 + odds) + true_positive_scores.searchsorted(scores) / len(true_positive_scores)) / 3


def _find_candidate_issues(matches: Matches, confidences: NDArray[np.float64]) -> list[NDArray[Any]]:
    """Return candidate label errors in `matches` as arrays: detection index, object index or -1, type and score."""
    detections, objects, ious = matches.pair_detections, matches.pair_objects, matches.pair_ious
    max_ious = np.zeros(len(confidences))
    np.maximum.at(max_ious, detections, ious)
    is_matched_pair, is_unmatched = matches.gt_indices[detections] == objects, matches.gt_indices[detections] < 0
    is_wrong_class = is_unmatched & ~matches.is_same_class & (ious >= MATCH_IOU)
    is_mislocalized = (is_unmatched | is_matched_pair) & matches.is_same_class & (ious < _TIGHT_IOU)
    class_weights = np.interp(ious, [MATCH_IOU, _TIGHT_IOU], [0.6, 1])
    weights = np.where(is_wrong_class, class_weights, np.interp(ious, [0.1, 0.2], [0.8, 1]))
    weights[max_ious[detections] > np.maximum(ious, MATCH_IOU)] /= 2  # The detection overlaps another object more.
    suspicions = _compute_disagreement(matches, confidences[detections], is_matched_pair) * weights
    pairs = np.flatnonzero((is_wrong_class | is_mislocalized) & matches.is_counted[objects])
    pair_columns = detections, objects, np.where(is_wrong_class, _WRONG_CLASS, _MISLOCALIZED), suspicions

    indices = np.flatnonzero(matches.gt_indices < 0)
    suspicions = _MISSING_LABEL_WEIGHT * confidences[indices] * np.interp(max_ious[indices], [0.15, MATCH_IOU], [1, 0])
    missing_columns = indices, np.full_like(indices, -1), np.full_like(indices, _MISSING), suspicions
    return [np.append(column1[pairs], column2) for column1, column2 in zip(pair_columns, missing_columns, strict=True)]


def _compute_disagreement(
    matches: Matches, confidences: NDArray[np.float64], is_matched: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return each pair's label-error score from `confidences`, reduced by the confidence of the object's match."""
    object_indices, support = matches.pair_objects, np.zeros(len(matches.objects))
    iou_weights = np.interp(matches.pair_ious[is_matched], [MATCH_IOU, _TIGHT_IOU], [0.3, 1])
    np.maximum.at(support, object_indices[is_matched], confidences[is_matched] * iou_weights)
    # A false negative is stronger evidence in a class with a higher recall.
    tp_counts = np.bincount(matches.results.labels[matches.is_true_positive], minlength=len(matches.gt_count_per_class))
    recalls = (tp_counts / matches.gt_count_per_class.clip(1))[matches.objects.labels[object_indices]]
    return confidences ** (1 - 0.6 * recalls) * (1 - support[object_indices] / confidences.clip(min=1e-9)).clip(min=0)


def _deduplicate_issues(matches: Matches, rows: list[tuple[Any, ...]]) -> Iterator[LabelIssue]:
    """Yield an issue for the first of `rows` that refers to each detection, object and unlabeled region."""
    results, objects, classes = matches.results, matches.objects, matches.ground_truth.classes
    row_detections = np.unique(np.array([row[0] for row in rows], np.int64))
    regions = Regions.from_boxes(results.images[row_detections], matches.boxes[row_detections])
    overlaps_by_index: defaultdict[int, list[int]] = defaultdict(list)
    for index1, index2 in row_detections[np.column_stack(find_overlaps(regions, regions, MATCH_IOU)[:2])].tolist():
        overlaps_by_index[index1].append(index2)
    used_detections, used_gt_indices = set[int](), set[int]()
    for detection, gt_index, issue_type, suspicion in rows:
        if detection in used_detections or gt_index in used_gt_indices:
            continue
        if gt_index < 0 and not used_detections.isdisjoint(overlaps_by_index[detection]):
            continue
        used_detections.add(detection)
        label = None
        if gt_index >= 0:
            used_gt_indices.add(gt_index)
            label = LabelCandidate.from_box(classes[objects.labels[gt_index]], objects.boxes[gt_index])
        score = round(float(results.scores[detection]), 4)
        predicted_label = LabelCandidate.from_box(classes[results.labels[detection]], matches.boxes[detection], score)
        image_index = int(results.images[detection])
        yield LabelIssue(_ISSUE_TYPES[issue_type], round(suspicion, 4), image_index, label, predicted_label)


def find_region_label_issues(ground_truth: Split, records: SemanticRecords) -> list[LabelIssue]:
    """Return an issue for each large misclassified region in `records` whose class pair is rarely confused."""
    counts, candidates = ConfusionMatrix.from_records(ground_truth.classes, records).counts, []
    for image_index, record in records.items():
        rows, columns = np.divmod(record.cell_indices, counts.shape[1])
        pixel_counts, correct_counts = record.pixel_counts, np.append(counts.diagonal(), 0)
        other_errors = counts[rows, columns] - pixel_counts + 1  # the same confusion in all other images
        reliability = correct_counts[columns] / (correct_counts[columns] + 10 * other_errors)
        reliability = reliability * (correct_counts[rows] + 1) / (correct_counts[rows] + 1 + other_errors)
        weights = reliability * (pixel_counts / (pixel_counts + 0.02 * pixel_counts.sum()))
        for index in np.flatnonzero((weights >= _MIN_SUSPICION) & (rows != columns)):
            candidates.append((weights[index].item(), image_index, rows[index].item(), columns[index].item()))
    issues = (_locate_region(ground_truth, records, *row) for row in sorted(candidates, reverse=True)[:_MAX_REGIONS])
    kept_issues = (issue for issue in issues if issue and issue.suspicion >= _MIN_SUSPICION)
    return sorted(kept_issues, key=lambda issue: -issue.suspicion)


def _locate_region(
    ground_truth: Split, records: SemanticRecords, weight: float, image_index: int, gt_label: int, predicted_label: int
) -> LabelIssue | None:
    """Return the issue for the largest connected region of `gt_label` that is predicted as `predicted_label`."""
    gt_map, predicted_map = records[image_index].decode_label_maps()
    mask = ((gt_map == gt_label) & (predicted_map == predicted_label)).astype(np.uint8)
    opened_mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((max(mask.shape) // 100 * 2 + 1,) * 2, np.uint8))
    if not opened_mask.any():  # Thin regions along a boundary are model errors.
        return None
    components = cv2.connectedComponentsWithStats(opened_mask)[2][1:]
    x, y, width, height, area = components[components[:, 4].argmax()].tolist()
    box = np.tile(ground_truth.sizes[image_index][::-1] / mask.shape[::-1], 2) * [x, y, x + width, y + height]
    candidates = (LabelCandidate.from_box(ground_truth.classes[label], box) for label in (gt_label, predicted_label))
    return LabelIssue("wrong class", round(weight * (area / int(mask.sum())) ** 0.5, 4), image_index, *candidates)
