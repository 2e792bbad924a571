"""Evaluators populated with simulated predictions, for testing metrics and reports without a network."""

import io
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from tercel.config import DataConfig
from tercel.data.annotations import ImageRecord, InstanceAnnotations, get_box_corners
from tercel.data.dataset import Dataset
from tercel.data.deduplication.fingerprint import compute_fingerprint
from tercel.data.split import Split
from tercel.drawing import get_color
from tercel.evaluation.evaluator import DatasetEvaluator
from tercel.structures import Prediction

SIZE = 240, 320
_JPEG_BUFFER = io.BytesIO()
Image.radial_gradient("L").resize(SIZE[::-1]).save(_JPEG_BUFFER, "JPEG")


@cache
def make_fingerprint(seed):
    return compute_fingerprint(np.random.default_rng(seed).integers(256, size=(64, 64), dtype=np.uint8))


def _make_split(task, classes, image_count, annotations, size=SIZE):
    options, labels = {"read_embedded_image": _JPEG_BUFFER.getvalue}, range(len(classes))
    records = [
        ImageRecord(f"{index}.jpg", "labels", size, id=index, fingerprint=make_fingerprint(index), **options)
        for index in range(image_count)
    ]
    return Split(Path("simulated"), task, list(classes), list(labels), [*map(get_color, labels)], records, annotations)


def _make_random_boxes(rng, box_count):
    corners = rng.uniform(0, 150, (box_count, 2))
    return np.hstack([corners, corners + rng.uniform(15, 90, (box_count, 2))])


def make_evaluator(classes, targets, predictions, task="detection", crowd_probability=0):
    """Return an evaluator for each image's `targets` (boxes, labels) and `predictions` (boxes, labels, scores)."""
    boxes, labels = map(np.concatenate, zip(*targets, strict=True))
    image_indices = np.repeat(np.arange(len(targets)), [len(image_boxes) for image_boxes, _ in targets])
    shapes = [[np.ravel(get_box_corners(box)).tolist()] if task == "instance" else None for box in boxes]
    is_crowd, is_difficult = np.random.default_rng(0).random((2, len(boxes))) < crowd_probability
    areas = np.full(len(boxes), np.nan)
    annotations = InstanceAnnotations.from_columns(image_indices, boxes, labels, is_crowd, is_difficult, areas, shapes)
    evaluator = DatasetEvaluator(_make_split(task, classes, len(targets), annotations), classes)
    for index, (boxes, labels, scores) in enumerate(predictions):
        fields = {"boxes": np.float32(boxes).reshape(-1, 4), "labels": np.int64(labels), "scores": np.float32(scores)}
        crops = np.ones((len(labels), 8, 8), np.float32) if task == "instance" else None
        evaluator.process(index, Prediction(size=SIZE, classes=classes, mask_crops=crops, **fields))
    return evaluator


def simulate_objects(rng, image_count, classes="abc", max_objects=6, max_false_positives=3, noise=1.0, **options):
    """Return the evaluator of a simulated detector. The noise level varies by image, so errors are correlated."""
    targets, predictions = [], []
    for _ in range(image_count):
        object_count, image_noise = rng.integers(max_objects + 1), rng.uniform(0.3, 1.7) * noise
        false_positive_count = rng.integers(max_false_positives + 1)
        boxes, labels = _make_random_boxes(rng, object_count), rng.integers(len(classes), size=object_count)
        indices = rng.permutation(np.arange(object_count).repeat(2))[: round(object_count * 1.3)]
        box_sizes = np.tile(boxes[indices, 2:] - boxes[indices, :2], 2)
        noisy_boxes = boxes[indices] + rng.normal(0, 0.06 * image_noise, box_sizes.shape) * box_sizes
        is_relabeled = rng.random(len(indices)) < 0.1
        noisy_labels = np.where(is_relabeled, rng.integers(len(classes), size=len(indices)), labels[indices])
        targets.append((boxes, labels))
        predictions.append(
            (
                np.vstack([noisy_boxes, _make_random_boxes(rng, false_positive_count)]),
                np.append(noisy_labels, rng.integers(len(classes), size=false_positive_count)),
                np.append(rng.beta(4, 1 + image_noise, len(indices)), rng.beta(2, 4, false_positive_count)),
            )
        )
    return make_evaluator(list(classes), targets, predictions, **options)


def simulate_label_maps(rng, image_count, classes="abcd", grid_size=6, size=SIZE):
    """Return the evaluator of a simulated semantic segmenter, on label maps of `grid_size` × `grid_size` cells."""
    split = _make_split("semantic", classes, image_count, InstanceAnnotations.concatenate([]), size)
    evaluator = DatasetEvaluator(split, list(classes))
    cell_indices = np.ix_(*(np.arange(side) * grid_size // side for side in size))
    for index, record in enumerate(split.records):
        gt_grid = rng.choice(len(classes), (grid_size, grid_size), p=rng.dirichlet(np.ones(len(classes))))
        is_relabeled = rng.random(gt_grid.shape) < rng.uniform(0, 0.4)
        predicted_grid = np.where(is_relabeled, rng.integers(len(classes), size=gt_grid.shape), gt_grid)
        record.read_label_map = lambda gt_grid=gt_grid: gt_grid.astype(np.int16)[cell_indices]
        evaluator.process(index, Prediction(size=size, classes=list(classes), label_map=predicted_grid[cell_indices]))
    return evaluator


def make_dataset(evaluator):
    return Dataset.read({"val": evaluator.ground_truth}, DataConfig())
