"""COCO's results format: a JSON list with one object per detection.

Tercel adds `file_name` and `category_name` to each object. They take precedence over the ids, so that results
match annotations of any format, regardless of its image and class numbering.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tercel import masks
from tercel.data.dataset import Dataset
from tercel.data.diagnostics import PARSE_ERRORS
from tercel.data.split import Split
from tercel.evaluation.category_ids import map_categories
from tercel.evaluation.coco import DetectionResults, xyxy_to_xywh
from tercel.evaluation.evidence import make_results_error
from tercel.evaluation.image_ids import ImageMapper
from tercel.structures import Prediction
from tercel.tasks import MASKS, TASK_OUTPUTS
from tercel.utils.file_io import read_json


class CocoResult(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    image_id: int | str
    file_name: str | None = None
    frame: int | None = None
    category_id: int | str
    category_name: str | None = None
    score: float
    bbox: list[float] | None = None
    segmentation: Any = None


def to_results(
    prediction: Prediction, image_id: int | str, file_name: str, category_ids: Sequence[int], frame: int | None = None
) -> Iterator[CocoResult]:
    """Yield one result per detection of `prediction`."""
    boxes = xyxy_to_xywh(prediction.boxes).round(3)
    rles: Sequence[Any] = prediction.rles() or [None] * len(prediction)
    scores = [round(score, 7) for score in prediction.scores.tolist()]
    make_result = partial(CocoResult, image_id=image_id, file_name=file_name, frame=frame)
    for label, score, box, rle in zip(prediction.labels, scores, boxes.tolist(), rles, strict=True):
        category_id, class_name = category_ids[label], prediction.classes[label]
        yield make_result(category_id=category_id, category_name=class_name, score=score, bbox=box, segmentation=rle)


def read_results(
    path: Path, dataset: Dataset, split: str | None = None, infer_ids: bool = True
) -> tuple[str, DetectionResults]:
    """Return the name of the split that the results in `path` belong to, and the results.

    With `infer_ids`, the split and the numbering of images and classes are checked against the ground truth's boxes.
    """
    results: list[CocoResult] = read_json(path, list[CocoResult])
    scores, boxes = np.array([result.score for result in results], float), _parse_boxes(path, results)
    bounds = np.reshape([_compute_bbox(result.segmentation) for result in results], (-1, 4)) if boxes is None else boxes
    image_keys = [(result.file_name, str(result.image_id)) for result in results]
    mapping = ImageMapper(path, dataset, image_keys, bounds, scores).select_mapping(split, infer_ids)
    ground_truth = dataset[mapping.split_name]
    category_keys = [(result.category_name, str(result.category_id)) for result in results]
    labels = map_categories(path, ground_truth, category_keys, mapping.gt_indices, infer_ids)
    kept_indices = np.flatnonzero((labels >= 0) & (mapping.images >= 0))
    images, boxes = mapping.images[kept_indices], None if boxes is None else boxes[kept_indices]
    rles = _parse_rles(path, [results[index] for index in kept_indices.tolist()], images, ground_truth)
    return mapping.split_name, DetectionResults(images, labels[kept_indices], scores[kept_indices], boxes, rles)


def _compute_bbox(segmentation: Any) -> list[float]:
    """Return the xyxy box of `segmentation` (RLE or polygons); empty if invalid, which `_parse_rles` reports."""
    with suppress(*PARSE_ERRORS):
        if isinstance(segmentation, dict):
            return masks.measure_rle(masks.validate_rle(segmentation, None))[0]
        points = np.concatenate(list(masks.parse_shape(segmentation) or ()), dtype=float).reshape(-1, 2)
        return [*points.min(0), *points.max(0)]
    return [0, 0, 0, 0]


def _parse_boxes(path: Path, results: list[CocoResult]) -> np.ndarray | None:
    if results and all(result.segmentation and not result.bbox for result in results):
        return None
    for result_number, result in enumerate(results, 1):
        if len(result.bbox or ()) != 4:
            message = f"{path}: result {result_number} requires a bbox of [x, y, width, height]; got {result.bbox}."
            raise make_results_error(path, message)
    boxes = np.reshape([result.bbox for result in results], (-1, 4))
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)


def _parse_rles(path: Path, items: list[CocoResult], images: np.ndarray, ground_truth: Split) -> list[masks.Rle] | None:
    if not items:
        return [] if MASKS in TASK_OUTPUTS[ground_truth.task] else None
    has_masks = any(result.segmentation for result in items)
    if not has_masks or (not ground_truth.annotations.has_shape().any() and items[0].bbox):
        return None
    rles = []
    for result, image_index in zip(items, images, strict=True):
        size = ground_truth.records[image_index].size
        try:
            shape = result.segmentation
            shape = shape if isinstance(shape, dict) else masks.to_rle(shape, size or (0, 0))
            rles.append(masks.validate_rle(shape or {"size": size, "counts": []}, size))
        except PARSE_ERRORS as error:
            message = f"{path}: a segmentation of image_id {result.image_id} is malformed: {error}. Fix or remove it."
            raise make_results_error(path, message) from None
    return rles
