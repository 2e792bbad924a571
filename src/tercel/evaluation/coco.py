"""COCO average precision and recall for boxes and masks, computed from sparse IoUs. The results equal pycocotools'."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.data.annotations import NO_CLASS, InstanceAnnotations
from tercel.data.split import Split
from tercel.evaluation.curves import RECALL_THRESHOLDS
from tercel.evaluation.overlaps import Regions, compute_group_ranks, find_overlaps, match_greedily
from tercel.tasks import BOXES

IouType = Literal["box", "mask"]
DEFAULT_MAX_DETECTIONS = 100
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_AREA_RANGES = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}


@dataclass(frozen=True)
class DetectionResults:
    """The N detections on the images of one split, as parallel arrays."""

    images: NDArray[np.int64]
    """Indices into the split."""
    labels: NDArray[np.int64]
    """Indices into the split's classes."""
    scores: NDArray[Any]
    boxes: NDArray[Any] | None
    """(N, 4) xyxy."""
    rles: Sequence[masks.Rle] | None


def get_max_detections(ground_truth: Split) -> int:
    """Return the detection limit per image: `DEFAULT_MAX_DETECTIONS`, unless a `ground_truth` image has more objects.

    The limit is then twice the maximum object count, so that false positives do not displace true positives.
    """
    max_count = ground_truth.max_object_count
    return 2 * max_count if max_count > DEFAULT_MAX_DETECTIONS else DEFAULT_MAX_DETECTIONS


def compute_areas(ground_truth: Split, with_masks: bool) -> Split:
    """Return `ground_truth` with every object's area set and, if `with_masks`, its polygons converted to RLEs."""
    objects = ground_truth.annotations
    if not with_masks and (objects.areas > 0).all():
        return ground_truth
    sizes = [ground_truth.records[index].size or (0, 0) for index in objects.image_indices.tolist()]
    if with_masks:
        pairs = zip(objects.shapes, sizes, strict=True)
        shapes = ((masks.to_rle(shape, size) if min(size) else None) or shape for shape, size in pairs)
        objects = replace(objects, shapes=np.fromiter(shapes, object, len(objects)))
    areas = np.array([objects.get_area(index, size) for index, size in enumerate(sizes)], float)
    return replace(ground_truth, annotations=replace(objects, areas=areas))


def compute_coco_scores(ground_truth: Split, results: DetectionResults, iou_type: IouType) -> dict[str, Any]:
    """Return the twelve standard metrics and each class's AP (None if undefined). Call `compute_areas` first."""
    evaluator = _CocoEvaluator(ground_truth, results, iou_type)
    precisions, recalls = {}, {}
    for area_key, area_range in _AREA_RANGES.items():
        precisions[area_key], recalls[area_key] = evaluator.evaluate(*area_range)
    all_area_precisions = precisions[""]
    metrics = {"AP": all_area_precisions, "AP50": all_area_precisions[0], "AP75": all_area_precisions[5]}
    metrics |= {f"AP{area_key}": precisions[area_key] for area_key in "sml"}
    metrics |= {f"AR{limit}": recalls[""][..., index] for index, limit in enumerate((1, 10, 100))}
    metrics |= {f"AR{area_key}": recalls[area_key][..., -1] for area_key in "sml"}
    per_class = {name: _compute_mean(all_area_precisions[:, label]) for label, name in enumerate(ground_truth.classes)}
    return {name: _compute_mean(values) for name, values in metrics.items()} | {"per_class": per_class}


def _compute_mean(values: NDArray[np.float64]) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def make_object_regions(
    ground_truth: Split, objects: InstanceAnnotations, groups: NDArray[np.int64], iou_type: IouType
) -> tuple[Regions, NDArray[np.bool_]]:
    """Return the regions and crowd flags of `objects`. For mask IoU, objects without a mask are flagged as crowds."""
    if iou_type == BOXES:
        return Regions.from_boxes(groups, objects.boxes), objects.crowd
    sizes = [ground_truth.records[image_index].size or (0, 0) for image_index in objects.image_indices.tolist()]
    rles = [objects.get_rle(index, size) for index, size in enumerate(sizes)]
    return Regions.from_masks(groups, rles), objects.crowd | ~objects.has_shape()


def make_detection_regions(results: DetectionResults, groups: NDArray[np.int64], iou_type: IouType) -> Regions:
    if iou_type == BOXES and results.boxes is not None:
        return Regions.from_boxes(groups, results.boxes)
    return Regions.from_masks(groups, results.rles or [])


class _CocoEvaluator:
    """Holds the detections within the limit, sorted by class and descending score, and their overlapping objects."""

    def __init__(self, ground_truth: Split, results: DetectionResults, iou_type: IouType) -> None:
        self.class_count = class_count = len(ground_truth.classes)
        self.objects = objects = expand_class_agnostic_regions(ground_truth.annotations, class_count)
        object_groups = objects.image_indices * class_count + objects.labels
        object_regions, self.is_crowd = make_object_regions(ground_truth, objects, object_groups, iou_type)
        regions = make_detection_regions(results, results.images * class_count + results.labels, iou_type)
        # Equal scores are ranked by image id, as in pycocotools.
        image_ids: list[Any] = [record.id for record in ground_truth.records]
        has_integer_ids = all(isinstance(image_id, int) for image_id in image_ids)
        images = np.argsort(image_ids, kind="stable").argsort()[results.images] if has_integer_ids else results.images
        order = np.lexsort((images, -results.scores, results.labels))
        ranks = compute_group_ranks(regions.groups, results.scores)
        order = order[ranks[order] < get_max_detections(ground_truth)]
        self.labels, self.ranks = results.labels[order], ranks[order]
        # pycocotools takes a detection's area from its box if it has one, even when it scores masks.
        self.areas = (regions.areas if results.boxes is None else xyxy_to_xywh(results.boxes)[:, 2:].prod(1))[order]
        positions = np.full(len(ranks), -1)
        positions[order] = np.arange(len(order))
        rows, columns, ious = find_overlaps(regions, object_regions, IOU_THRESHOLDS[0], self.is_crowd)
        self.pairs: list[Any] = [values[positions[rows] >= 0] for values in (positions[rows], columns, ious)]

    def evaluate(self, min_area: float, max_area: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the (IoUs, classes) AP, and the (IoUs, classes, 3) recall at 1, 10 and all detections per image.

        Both are NaN for a class with no object whose area is in [`min_area`, `max_area`].
        """
        objects = self.objects
        is_ignored = self.is_crowd | objects.difficult | (objects.areas < min_area) | (objects.areas > max_area)
        gt_counts = np.bincount(objects.labels[~is_ignored], minlength=self.class_count)
        is_in_range = (self.areas >= min_area) & (self.areas <= max_area)
        rows, columns, ious = self.pairs
        order = np.lexsort((-columns, -ious, is_ignored[columns], rows))
        class_starts = self.labels.searchsorted(np.arange(self.class_count + 1))
        precisions = np.full((len(IOU_THRESHOLDS), self.class_count), np.nan)
        recalls = np.full((*precisions.shape, 3), np.nan)
        for index, threshold in enumerate(IOU_THRESHOLDS):
            order = order[ious[order] >= threshold]
            matched_indices = match_greedily(rows[order], columns[order], self.is_crowd, len(self.labels))
            is_true_positive = np.append(~is_ignored, False)[matched_indices]
            is_scored = is_true_positive | ((matched_indices < 0) & is_in_range)
            for label in np.flatnonzero(gt_counts).tolist():
                span = slice(*class_starts[label : label + 2])
                precisions[index, label] = _compute_ap(is_true_positive[span][is_scored[span]], gt_counts[label])
            labels, ranks = self.labels[is_true_positive], self.ranks[is_true_positive]
            counts = [np.bincount(labels[ranks < limit], minlength=self.class_count) for limit in (1, 10, np.inf)]
            recalls[index] = np.stack(counts, 1) / np.where(gt_counts, gt_counts, np.nan)[:, None]
        return precisions, recalls


def _compute_ap(is_true_positive: NDArray[np.bool_], gt_count: int) -> float:
    """Return the 101-point interpolated AP of `is_true_positive`, in descending score order, for `gt_count` objects."""
    positions = np.flatnonzero(is_true_positive)
    true_positive_counts = np.arange(1, len(positions) + 1)
    envelope = np.maximum.accumulate(np.append(true_positive_counts / (positions + 1), 0)[::-1])[::-1]
    return envelope[(true_positive_counts / gt_count).searchsorted(RECALL_THRESHOLDS)].sum() / len(RECALL_THRESHOLDS)


def xyxy_to_xywh(boxes: NDArray[Any]) -> NDArray[np.float64]:
    boxes = boxes.astype(float)
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)


def expand_class_agnostic_regions(objects: InstanceAnnotations, class_count: int) -> InstanceAnnotations:
    """Replace each of `objects` labeled `NO_CLASS` with `class_count` copies, one per class."""
    is_class_agnostic = objects.labels == NO_CLASS
    copies = objects[np.repeat(np.flatnonzero(is_class_agnostic), class_count)]
    copies.labels[:] = np.tile(np.arange(class_count), is_class_agnostic.sum())
    return InstanceAnnotations.concatenate([objects[~is_class_agnostic], copies])
