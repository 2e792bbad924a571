"""The evaluator of semantic label maps: mIoU and pixel accuracy, from one confusion matrix over all images."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from tercel.data.split import Split
from tercel.data.transforms.functional import resize_label_map, scale_size
from tercel.evaluation.intervals import BootstrapSamples, Clusters, bootstrap_miou
from tercel.evaluation.output_evaluator import OutputEvaluator, ProcessContext, Scores
from tercel.masks import Size
from tercel.structures import Prediction
from tercel.tasks import SEMANTIC
from tercel.utils.concurrency import prefetch_map

_MAX_THUMBNAIL_SIDE = 400


class SemanticRecord(NamedTuple):
    """The sparse confusion matrix and the downscaled label maps of one image."""

    cell_indices: NDArray[np.int64]
    """The flat indices of the nonzero cells of the confusion matrix."""
    pixel_counts: NDArray[np.int64]
    thumbnail: bytes
    """A PNG of the ground-truth label map above the predicted label map."""
    checksum: int
    """The CRC-32 of the ground-truth label map, which detects later edits."""

    def decode_label_maps(self) -> list[NDArray[np.int16]]:
        """Return the downscaled ground-truth and predicted label maps."""
        stacked_maps = cv2.imdecode(np.frombuffer(self.thumbnail, np.uint8), cv2.IMREAD_UNCHANGED)
        return np.split(np.asarray(stacked_maps, np.int16) - 1, 2)


SemanticRecords = Mapping[int, SemanticRecord]


class ConfusionMatrix:
    """Pixel counts by ground-truth class (rows) and predicted class. The last column is for unknown classes."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.counts = np.zeros((len(classes), len(classes) + 1), np.int64)

    @classmethod
    def from_records(cls, classes: Sequence[str], records: SemanticRecords) -> "ConfusionMatrix":
        matrix = cls(classes)
        for record in records.values():
            matrix.counts.flat[record.cell_indices] += record.pixel_counts
        return matrix

    def add_pixels(self, gt_labels: NDArray[Any], predicted_labels: NDArray[Any]) -> None:
        """Count pixels. Negative `gt_labels` are ignored, and -1 in `predicted_labels` is an unknown class."""
        column_count = self.counts.shape[1]
        cell_indices = (gt_labels.astype(np.int32) * column_count + predicted_labels % column_count)[gt_labels >= 0]
        self.counts += np.bincount(cell_indices, minlength=self.counts.size).reshape(self.counts.shape)

    def compute_scores(self) -> dict[str, Any]:
        """Return mIoU, pixel accuracy and per-class IoU, which is None for a class without ground-truth pixels."""
        intersections, gt_areas = self.counts.diagonal(), self.counts.sum(1)
        unions = gt_areas + self.counts.sum(0)[:-1] - intersections
        ious = [float(intersections[label] / unions[label]) if area else None for label, area in enumerate(gt_areas)]
        defined_ious = [iou for iou in ious if iou is not None]
        miou = sum(defined_ious) / len(defined_ious) if defined_ious else None
        accuracy = float(intersections.sum() / gt_areas.sum()) if defined_ious else None
        return {"mIoU": miou, "pixAcc": accuracy, "per_class": dict(zip(self.classes, ious, strict=True))}


def count_class_pixels(ground_truth: Split, records: SemanticRecords) -> NDArray[np.float64]:
    """Return (3, images, classes) pixel counts: the intersections, the ground-truth areas and the predicted areas."""
    column_count = len(ground_truth.classes) + 1
    counts = np.zeros((3, len(ground_truth), column_count))
    for index, record in records.items():
        rows, columns = np.divmod(record.cell_indices, column_count)
        for area_counts, labels, weights in zip(counts, (rows, rows, columns), (rows == columns, 1, 1), strict=True):
            area_counts[index] = np.bincount(labels, record.pixel_counts * weights, column_count)
    return counts[..., :-1]


class SemanticEvaluator(OutputEvaluator[SemanticRecord]):
    """mIoU and pixel accuracy."""

    title, class_metric_title, primary_metric, secondary_metric = "mIoU", "IoU", "mIoU", "pixAcc"
    array_names = "cell_indices", "pixel_counts"

    def process(self, context: ProcessContext, image_index: int, prediction: Prediction) -> SemanticRecord:
        gt_map = _read_label_map(context.ground_truth, image_index)
        predicted_map = context.class_indices[prediction.label_map]
        matrix = ConfusionMatrix(context.ground_truth.classes)
        matrix.add_pixels(gt_map, predicted_map)
        cell_indices = np.flatnonzero(matrix.counts)
        size = scale_size(gt_map.shape, min(_MAX_THUMBNAIL_SIDE / max(gt_map.shape), 1))
        stacked_maps = np.vstack([resize_label_map(label_map, size) for label_map in (gt_map, predicted_map)])
        png = cv2.imencode(".png", (stacked_maps + 1).astype(np.min_scalar_type(len(matrix.classes))))[1].tobytes()
        return SemanticRecord(cell_indices, matrix.counts.flat[cell_indices], png, compute_checksum(gt_map))

    def evaluate(self, ground_truth: Split, records: SemanticRecords) -> Scores:
        return {SEMANTIC: ConfusionMatrix.from_records(ground_truth.classes, records).compute_scores()}

    def bootstrap(self, ground_truth: Split, records: SemanticRecords, clusters: Clusters) -> BootstrapSamples:
        return bootstrap_miou(count_class_pixels(ground_truth, records), clusters)

    def serialize_extras(self, record: SemanticRecord) -> list[Any]:
        return [record.thumbnail, record.checksum]

    def deserialize(self, arrays: Mapping[str, NDArray[Any]], extras: list[Any], image_size: Size) -> SemanticRecord:
        thumbnail, checksum = msgspec.convert(extras, tuple[bytes, int])
        return SemanticRecord(arrays["cell_indices"], arrays["pixel_counts"], thumbnail, checksum)

    def is_up_to_date(self, ground_truth: Split, records: SemanticRecords) -> bool:
        checksums = prefetch_map(lambda index: compute_checksum(_read_label_map(ground_truth, index)), records)
        return all(checksum == record.checksum for checksum, record in zip(checksums, records.values(), strict=True))


def _read_label_map(split: Split, image_index: int) -> NDArray[Any]:
    read_label_map = split.records[image_index].read_label_map
    assert read_label_map is not None
    return read_label_map()


def compute_checksum(label_map: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(label_map).data)
