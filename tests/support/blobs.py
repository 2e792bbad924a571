"""A fake model that detects primary-color regions on black exactly, so that expected predictions are known."""

from dataclasses import replace

import cv2
import numpy as np
import torch

import tercel
from tercel.data.collate import collate
from tercel.inference.predictor import Predictor
from tercel.models.outputs import ModelOutput
from tercel.tasks import MASKS, SEMANTIC

PRESETS = {"detection": "fasterrcnn-tiny", "instance": "maskrcnn-tiny", "semantic": "deeplabv3-tiny"}
SCORE = 0.8


class BlobPredictor(Predictor):
    """Predicts each connected component of a color channel as an instance whose label is the channel index."""

    def get_input_size(self, size):
        return size

    def run_network(self, samples, threshold, limit):
        self.batch_sizes.append(len(samples))
        if SEMANTIC in self.spec.output_types:
            return ModelOutput(semantic_logits=collate(samples).images.float())
        shape = len(samples), limit
        boxes, scores, labels = torch.zeros(*shape, 4), torch.zeros(shape), torch.zeros(shape, dtype=torch.int64)
        crops = torch.zeros(*shape, 28, 28)
        for image_index, sample in enumerate(samples):
            for blob_index, (label, box, mask) in enumerate(
                find_blobs(sample.image) if (threshold or 0) < SCORE else ()
            ):
                index = image_index, blob_index
                boxes[index], scores[index], labels[index] = torch.tensor(box), SCORE, label
                crops[index] = torch.from_numpy(cv2.resize(mask.astype(np.float32), (28, 28)))
        instances = {"boxes": boxes, "scores": scores, "labels": labels}
        return ModelOutput(instances | ({"mask_crops": crops} if MASKS in self.spec.output_types else {}))


def find_blobs(image):
    """Yield the label, the xyxy box and the mask within that box of each connected component."""
    for label in range(3):
        id_count, id_map, stats, _ = cv2.connectedComponentsWithStats((image[..., label] > 127).astype(np.uint8))
        for blob_id, (x, y, width, height, _) in zip(range(1, id_count), stats[1:].tolist(), strict=True):
            yield label, [x, y, x + width, y + height], id_map[y : y + height, x : x + width] == blob_id


def create_blob_model(task, classes=("red", "green", "blue"), **spec_changes):
    model = tercel.Model(tercel.create_model(PRESETS[task], list(classes)), device="cpu")
    predictor = BlobPredictor(model.network, model.predictor.device_context)
    predictor.spec, predictor.batch_sizes = replace(predictor.spec, **spec_changes), []
    return tercel.Model(None, predictor=predictor)


def make_scene(seed, size=(96, 128), cell_size=32):
    """Return an image with an ellipse of random size and primary color in each cell of a grid."""
    rng, image = np.random.default_rng(seed), np.zeros((*size, 3), np.uint8)
    for top in range(0, size[0] - cell_size + 1, cell_size):
        for left in range(0, size[1] - cell_size + 1, cell_size):
            axes = rng.integers(cell_size // 8, cell_size // 2 - 1, 2)
            center = np.array([left, top]) + rng.integers(axes + 1, cell_size - axes - 1)
            color = np.eye(3)[rng.integers(3)] * 255
            cv2.ellipse(image, center.tolist(), axes.tolist(), 0, 0, 360, color.tolist(), -1)
    return image


def to_sorted_rows(labels, boxes):
    """Return rounded [label, x1, y1, x2, y2] rows, sorted so that two sets of instances can be compared."""
    return sorted(np.column_stack([labels, boxes]).astype(float).round().tolist())


def get_expected_rows(image):
    return sorted([label, *box] for label, box, _ in find_blobs(image))
