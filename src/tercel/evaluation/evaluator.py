"""`DatasetEvaluator`, and the table of evaluators by output type to which it delegates."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tercel.data.split import Split
from tercel.evaluation import serialization
from tercel.evaluation.coco import DetectionResults, compute_areas, get_max_detections
from tercel.evaluation.detection import BoxEvaluator, MaskEvaluator
from tercel.evaluation.intervals import BootstrapSamples, Clusters
from tercel.evaluation.output_evaluator import OutputEvaluator, ProcessContext
from tercel.evaluation.output_evaluator import Scores as Scores
from tercel.evaluation.semantic import SemanticEvaluator
from tercel.structures import Prediction
from tercel.tasks import BOXES, MASKS, SEMANTIC, TASK_OUTPUTS, OutputType

EVALUATORS: dict[OutputType, OutputEvaluator[Any]] = {
    BOXES: BoxEvaluator(),
    MASKS: MaskEvaluator(),
    SEMANTIC: SemanticEvaluator(),
}
WITHOUT_LEAKS = "without_leaks"


def _get_evaluators(split: Split) -> dict[OutputType, OutputEvaluator[Any]]:
    return {key: EVALUATORS[key] for key in TASK_OUTPUTS[split.task] if key in EVALUATORS}


class DatasetEvaluator:
    """Evaluates predictions against `ground_truth`. The model's `classes` are matched to its classes by name."""

    def __init__(self, ground_truth: Split, classes: Sequence[str]) -> None:
        self.ground_truth, self.evaluators = ground_truth, _get_evaluators(ground_truth)
        labels_by_name = {name: label for label, name in enumerate(ground_truth.classes)}
        class_indices = np.array([labels_by_name.get(name, -1) for name in classes], np.int16)
        self._context = ProcessContext(ground_truth, class_indices, get_max_detections(ground_truth))
        self.records: serialization.Records = {}
        """Records by image index and output type. Ranks merge theirs with `|=`."""
        self.leaked_indices: list[int] = []
        """The indices of the images that are duplicates or near-duplicates of the model's training images."""

    def process(self, image_index: int, prediction: Prediction) -> None:
        """Record the `prediction` of the image at `image_index`. Thread-safe."""
        inputs = self._context, image_index, prediction
        self.records[image_index] = {key: evaluator.process(*inputs) for key, evaluator in self.evaluators.items()}

    def get_records(self, output_type: OutputType) -> dict[int, Any]:
        """Return the records of `output_type`, by image index."""
        return {index: records[output_type] for index, records in self.records.items()}

    def select_images(self, image_indices: Sequence[int]) -> "DatasetEvaluator":
        """Return an evaluator of the images at `image_indices`, in that order."""
        subset = DatasetEvaluator(self.ground_truth[list(image_indices)], self.ground_truth.classes)
        subset.records = dict(enumerate(self.records[index] for index in image_indices))
        subset.leaked_indices = np.flatnonzero(np.isin(image_indices, self.leaked_indices)).tolist()
        return subset

    @cached_property
    def prepared_ground_truth(self) -> Split:
        """`ground_truth` with the derived values that metrics need, such as object areas."""
        ground_truth = self.ground_truth
        for evaluator in reversed(self.evaluators.values()):  # Masks precede boxes, which reuse the mask areas.
            ground_truth = evaluator.prepare_ground_truth(ground_truth)
        return ground_truth

    def evaluate(self) -> Scores:
        """Return all metrics. With `leaked_indices`, "without_leaks" has image counts and leak-free metrics."""
        scores: Scores = {}
        for output_type, evaluator in self.evaluators.items():
            scores |= evaluator.evaluate(self.prepared_ground_truth, self.get_records(output_type))
        if self.leaked_indices:
            indices = sorted(self.records.keys() - set(self.leaked_indices))
            image_counts = {"images": len(indices), "leaked_images": len(self.leaked_indices)}
            scores[WITHOUT_LEAKS] = image_counts | (self.select_images(indices).evaluate() if indices else {})
        return scores

    def _get_evaluator_records(self) -> list[tuple[OutputEvaluator[Any], dict[int, Any]]]:
        return [(evaluator, self.get_records(output_type)) for output_type, evaluator in self.evaluators.items()]

    def bootstrap(self, clusters: Clusters) -> dict[OutputType, BootstrapSamples]:
        """Return the bootstrap samples of each output type's primary metric, resampling `clusters`."""
        pairs = self._get_evaluator_records()
        samples = (evaluator.bootstrap(self.ground_truth, records, clusters) for evaluator, records in pairs)
        return dict(zip(self.evaluators, samples, strict=True))

    def find_best_threshold(self) -> float | None:
        """Return the score threshold with the best F1, or None if no output type selects one."""
        pairs = self._get_evaluator_records()
        thresholds = (evaluator.find_best_threshold(self.ground_truth, records) for evaluator, records in pairs)
        return next((threshold for threshold in thresholds if threshold is not None), None)

    def has_targets(self) -> bool:
        return any(evaluator.has_targets(self.ground_truth) for evaluator in self.evaluators.values())

    def is_up_to_date(self) -> bool:
        """Return False if the records depend on annotations that were edited after `process`."""
        pairs = self._get_evaluator_records()
        return all(evaluator.is_up_to_date(self.ground_truth, records) for evaluator, records in pairs)

    def save(self, path: Path) -> None:
        """Write the records to `path`, so that a report does not have to repeat inference."""
        serialization.write_records(path, self.ground_truth, self.evaluators, self.records, self.leaked_indices)

    @classmethod
    def load(cls, path: Path, split: Split) -> "DatasetEvaluator | None":
        """Load the file that `save` wrote to `path`. Return None unless all saved images are in `split`, unchanged."""
        if (saved_records := serialization.read_records(path, split, _get_evaluators(split))) is None:
            return None
        ground_truth, records, leaked_indices = saved_records
        evaluator = cls(ground_truth, split.classes)
        evaluator.records, evaluator.leaked_indices = records, leaked_indices
        return evaluator


def score_results(ground_truth: Split, results: DetectionResults) -> Scores:
    """Evaluate `results` against `ground_truth`: box metrics if it has boxes, and mask metrics if it has masks."""
    ground_truth = compute_areas(ground_truth, with_masks=results.rles is not None)
    box_scores = {} if results.boxes is None else BoxEvaluator().evaluate_results(ground_truth, results)
    return box_scores | ({} if results.rles is None else MaskEvaluator().evaluate_results(ground_truth, results))


def get_primary_score(scores: Scores, output_type: OutputType) -> float | None:
    """Return the primary metric of `output_type` in `scores`."""
    return scores[output_type][EVALUATORS[output_type].primary_metric]


def get_primary_metric(scores: Scores) -> float:
    """Return the mean of the output types' primary metrics in `scores`, which selects the best checkpoint."""
    metrics = [get_primary_score(scores, output_type) or 0.0 for output_type in EVALUATORS if output_type in scores]
    return sum(metrics) / len(metrics)


def format_summary(scores: Scores) -> str:
    """Return the primary and secondary metric of each output type in `scores` as one line."""
    parts = []
    for output_type in (key for key in EVALUATORS if key in scores):
        names = EVALUATORS[output_type].primary_metric, EVALUATORS[output_type].secondary_metric
        parts.append(" ".join([output_type, *(f"{name} {format_score(scores[output_type][name])}" for name in names)]))
    return ", ".join(parts)


def describe_leaks(scores: Scores) -> str:
    """Format `scores["without_leaks"]`, the metrics that exclude duplicates of training images, as a string."""
    leak_free = scores[WITHOUT_LEAKS]
    leaked_count, image_count = leak_free["leaked_images"], leak_free["leaked_images"] + leak_free["images"]
    text = f"Duplicates or near-duplicates of training images: {leaked_count:,} of the {image_count:,} scored."
    return f"{text} Without them: {format_summary(leak_free)}." if leak_free["images"] else text


def format_score(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.3f}"
