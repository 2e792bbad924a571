"""Comparison of an exported model with its source network, on input shapes that differ from the traced ones."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from tercel.inference.config import InferenceConfig
from tercel.inference.exported_predictor import ExportedPredictor
from tercel.inference.predictor import Predictor
from tercel.models.spec import ModelSpec
from tercel.ops.boxes import box_iou
from tercel.structures import Prediction, Sample

MIN_AGREEMENT = 0.95
"""The minimum fraction of matching instances and pixels. Below 1, because rounding errors can change NMS results."""
SCORE_TOLERANCE, FIELD_TOLERANCE, MIN_IOU = 2e-3, 0.02, 0.98
TEST_SHAPES = (((240, 410), 1, 3), ((333, 250), 3, 1), ((97, 640), 1, 2))
"""The image size before the resize, the batch size, and the integer upscaling factor applied after the resize."""


def measure_agreement(
    source: Predictor, export: ExportedPredictor, images: Sequence[NDArray[np.uint8]]
) -> tuple[int, int]:
    """Return the number of instances and pixels on which `source` and `export` agree, and the number compared."""
    match_masks, max_count = [], source.spec.max_detections
    for batch in _iterate_batches(source, images):
        inputs = [source.preprocess_image(Sample(image=image)) for image in batch]
        outputs, sizes = export.run_session(batch), [image.template.size for image in inputs]
        instances = export.decode_instances({name: list(values) for name, values in outputs.items()}, None, max_count)
        predictions = instances.to_predictions([image.template for image in inputs], sizes)
        for index, expected in enumerate(source.run(inputs, None, max_count, InferenceConfig())):
            match_masks.append(_match_instances(expected, predictions[index], source.spec))
            if expected.label_map is not None:
                match_masks.append(expected.label_map == outputs["label_map"][index])
    return sum(int(mask.sum()) for mask in match_masks), sum(mask.size for mask in match_masks)


def _iterate_batches(source: Predictor, images: Sequence[NDArray[np.uint8]]) -> Iterator[list[NDArray[np.uint8]]]:
    """Yield `images` resized to each test shape. Upscaling repeats pixels, so that downscaling methods agree."""
    image_cycle = cycle(images)
    for size, batch_size, upscale_factor in TEST_SHAPES:
        inputs = [cv2.resize(image, source.get_input_size(size)[::-1]) for image in islice(image_cycle, batch_size)]
        yield [image.repeat(upscale_factor, 0).repeat(upscale_factor, 1) for image in inputs]


def _match_instances(expected: Prediction, actual: Prediction, spec: ModelSpec) -> NDArray[np.bool_]:
    """Return whether each instance of `expected` and `actual` has a match, skipping scores near the score cutoff."""
    threshold = spec.architecture.postprocessing.score_threshold
    cutoff = (expected.scores[-1] if len(expected) == spec.max_detections else threshold) + SCORE_TOLERANCE
    is_match = box_iou(torch.from_numpy(expected.boxes)[:, None], torch.from_numpy(actual.boxes)).numpy() >= MIN_IOU
    rows, columns = is_match.nonzero()
    for name in expected.instances.fields.keys() - {"boxes"}:
        errors = abs(expected.instances.fields[name][rows].astype(float) - actual.instances.fields[name][columns])
        tolerance = SCORE_TOLERANCE if name == "scores" else FIELD_TOLERANCE
        is_match[rows, columns] &= (errors <= tolerance).all(tuple(range(1, errors.ndim)))
    return np.concatenate([is_match[expected.scores > cutoff].any(1), is_match[:, actual.scores > cutoff].any(0)])
