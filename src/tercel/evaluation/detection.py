"""The evaluators of boxes and instance masks."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercel.data.split import Split
from tercel.evaluation.coco import DetectionResults, IouType, compute_areas, compute_coco_scores
from tercel.evaluation.curves import group_by_class
from tercel.evaluation.intervals import BootstrapSamples, Clusters, bootstrap_ap
from tercel.evaluation.matching import Matches
from tercel.evaluation.output_evaluator import OutputEvaluator, ProcessContext, Scores
from tercel.evaluation.threshold import ThresholdCurve
from tercel.evaluation.voc import compute_voc_scores
from tercel.masks import Rle, Size
from tercel.structures import Prediction
from tercel.tasks import BOXES, MASKS


class DetectionRecord(NamedTuple):
    """The detections of one image. `labels` are ground-truth class indices."""

    labels: NDArray[np.int64]
    scores: NDArray[Any]
    boxes: NDArray[Any]
    rles: list[Rle] | None = None


DetectionRecords = Mapping[int, DetectionRecord]


def concatenate_records(records: DetectionRecords) -> DetectionResults:
    """Return the detections of all `records`, in order of image index."""
    image_indices = sorted(records)
    labels, scores, boxes, rles = zip(*(records[index] for index in image_indices), strict=True)
    images, all_rles = np.repeat(image_indices, [*map(len, labels)]), None if rles[0] is None else [*chain(*rles)]
    return DetectionResults(images, np.concatenate(labels), np.concatenate(scores), np.concatenate(boxes), all_rles)


class _DetectionEvaluator(OutputEvaluator[DetectionRecord]):
    iou_type: IouType
    primary_metric, secondary_metric, array_names = "AP", "AP50", ("labels", "scores", "boxes")

    def process(self, context: ProcessContext, image_index: int, prediction: Prediction) -> DetectionRecord:
        labels, scores = context.class_indices[prediction.labels].astype(int), prediction.scores
        indices = np.flatnonzero(labels >= 0)
        if len(indices) > context.max_detections:  # Limit tiled predictions, so that the bootstrap matches COCO AP.
            order = indices[np.argsort(-scores[indices], kind="stable")]
            class_groups = group_by_class(order, prediction.labels, len(context.class_indices))
            indices = np.sort(np.concatenate([group[: context.max_detections] for group in class_groups]))
        rles = self._encode_masks(prediction, indices)
        return DetectionRecord(labels[indices], scores[indices], prediction.boxes[indices], rles)

    def _encode_masks(self, prediction: Prediction, indices: NDArray[np.int64]) -> list[Rle] | None:
        return None

    def prepare_ground_truth(self, ground_truth: Split) -> Split:
        return compute_areas(ground_truth, with_masks=self.iou_type == MASKS)

    def evaluate(self, ground_truth: Split, records: DetectionRecords) -> Scores:
        return self.evaluate_results(ground_truth, concatenate_records(records))

    def evaluate_results(self, ground_truth: Split, results: DetectionResults) -> Scores:
        return {self.iou_type: compute_coco_scores(ground_truth, results, self.iou_type)}

    def bootstrap(self, ground_truth: Split, records: DetectionRecords, clusters: Clusters) -> BootstrapSamples:
        return bootstrap_ap(Matches(ground_truth, concatenate_records(records), self.iou_type), clusters)

    def deserialize(self, arrays: Mapping[str, NDArray[Any]], extras: list[Any], image_size: Size) -> DetectionRecord:
        return DetectionRecord(arrays["labels"], arrays["scores"], arrays["boxes"])

    def has_targets(self, ground_truth: Split) -> bool:
        return ground_truth.object_count > 0


class BoxEvaluator(_DetectionEvaluator):
    """COCO and Pascal VOC metrics of boxes. It also selects the score threshold."""

    iou_type, title, class_metric_title = BOXES, "Box AP", "box AP"

    def evaluate_results(self, ground_truth: Split, results: DetectionResults) -> Scores:
        return super().evaluate_results(ground_truth, results) | {"voc": compute_voc_scores(ground_truth, results)}

    def find_best_threshold(self, ground_truth: Split, records: DetectionRecords) -> float | None:
        return ThresholdCurve(Matches(ground_truth, concatenate_records(records))).select_threshold()


class MaskEvaluator(_DetectionEvaluator):
    """COCO metrics of instance masks."""

    iou_type, title, class_metric_title = MASKS, "Mask AP", "mask AP"

    def _encode_masks(self, prediction: Prediction, indices: NDArray[np.int64]) -> list[Rle]:
        return prediction[indices].rles()

    def serialize_extras(self, record: DetectionRecord) -> list[Any]:
        return [rle["counts"] for rle in record.rles or ()]

    def deserialize(self, arrays: Mapping[str, NDArray[Any]], extras: list[Any], image_size: Size) -> DetectionRecord:
        rles: list[Rle] = [{"size": list(image_size), "counts": counts} for counts in extras]
        return super().deserialize(arrays, extras, image_size)._replace(rles=rles)
