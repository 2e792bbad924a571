"""Statistical comparison of the interpretations of a results file's ids, by agreement with the ground truth."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tercel.data.split import Split
from tercel.errors import DataError
from tercel.evaluation.overlaps import Indices, Regions, compute_group_ranks, find_overlaps, match_greedily
from tercel.structures.fields import Array

MIN_GAIN_TO_OVERRIDE = 3
"""The minimum increase in agreeing detections that justifies reinterpreting valid ids."""
_MIN_AGREEMENT = 0.2
_MIN_STANDARD_DEVIATIONS = 3


def make_results_error(path: Path, message: str) -> DataError:
    return DataError(message, parameter="predictions", value=path)


@dataclass(frozen=True)
class Agreement:
    """The (N,) mask of the detections that agree with the ground truth, out of `tested_count` tested detections."""

    agrees: NDArray[np.bool_]
    tested_count: int

    @property
    def count(self) -> int:
        return int(self.agrees.sum())

    @property
    def fraction(self) -> float:
        return self.count / max(self.tested_count, 1)

    def is_better_than(self, other: "Agreement", min_gain: int = 1) -> bool:
        """Return whether significantly more detections agree than in `other`, by McNemar's test.

        A smaller sample passes if it loses no agreeing detection, and gains `min_gain` and half of `tested_count`.
        """
        gain_count, loss_count = int((self.agrees & ~other.agrees).sum()), int((other.agrees & ~self.agrees).sum())
        is_significant = gain_count - loss_count > _MIN_STANDARD_DEVIATIONS * (gain_count + loss_count) ** 0.5
        is_unanimous = loss_count == 0 and gain_count >= min_gain and 2 * gain_count >= self.tested_count
        return self.fraction >= _MIN_AGREEMENT and (is_significant or is_unanimous)


def locate_detections(ground_truth: Split, images: Indices, boxes: Array, scores: Array) -> tuple[Indices, Agreement]:
    """Return each detection's class-agnostic match in `ground_truth` at IoU 0.5, or -1, and the `Agreement`.

    In an image with K objects, only the top K detections by `scores` are tested; the rest match mostly by chance.
    A detection whose index in `images` is -1 is skipped.
    """
    objects = ground_truth.annotations
    rank_limits = np.append(np.bincount(objects.image_indices, minlength=len(ground_truth)).clip(min=1), 0)
    tested_indices = np.flatnonzero(compute_group_ranks(images, scores) < rank_limits[images])
    detections = Regions.from_boxes(images[tested_indices], boxes[tested_indices])
    rows, columns, ious = find_overlaps(detections, Regions.from_boxes(objects.image_indices, objects.boxes), 0.5)
    rows = tested_indices[rows]
    order = np.lexsort((-ious, rows, -scores[rows]))
    gt_indices = match_greedily(rows[order], columns[order], np.zeros(len(objects), bool), len(scores))
    return gt_indices, Agreement(gt_indices >= 0, len(tested_indices))


def find_misassigned_images(ground_truth: Split, images: Indices, boxes: Array, scores: Array) -> list[tuple[int, int]]:
    """Return (assigned, matching) image index pairs, if most sampled images' `boxes` match another image; else []."""
    objects, ranks = ground_truth.annotations, compute_group_ranks(images, scores)
    object_counts = np.bincount(objects.image_indices)
    sampled_images = np.unique(images[(images >= 0) & (ranks >= 1)])[:20].tolist()
    object_regions, pairs = Regions.from_boxes(np.zeros(len(objects), int), objects.boxes), []
    for image_index in sampled_images:
        top_boxes = boxes[(images == image_index) & (ranks < 10)]
        regions = Regions.from_boxes(np.zeros(len(top_boxes), int), top_boxes)
        _, columns, _ = find_overlaps(regions, object_regions, 0.75)
        match_counts = np.bincount(objects.image_indices[np.unique(columns)], minlength=len(object_counts))
        is_match = (match_counts >= 2) & (match_counts >= 0.7 * object_counts.clip(max=10))
        if is_match.any() and (matching_index := int((match_counts * is_match).argmax())) != image_index:
            pairs.append((image_index, matching_index))
    return pairs if len(pairs) >= max(len(sampled_images) / 2, 2) else []
