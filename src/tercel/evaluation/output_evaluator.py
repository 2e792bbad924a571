"""The interface that evaluates one output type. `evaluator.EVALUATORS` maps each output type to its implementation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tercel.data.split import Split
from tercel.evaluation.intervals import BootstrapSamples, Clusters
from tercel.masks import Size
from tercel.structures import Prediction

Scores = dict[str, Any]
"""Metrics by output type, plus "voc" for boxes and "without_leaks" (see `DatasetEvaluator.evaluate`)."""
Record = TypeVar("Record")


class ProcessContext(NamedTuple):
    """The inputs of `OutputEvaluator.process` that are the same for every image."""

    ground_truth: Split
    class_indices: NDArray[np.int16]
    """The ground-truth class index of each of the model's classes, or -1."""
    max_detections: int


class OutputEvaluator(ABC, Generic[Record]):
    """Reduces each prediction to a small, picklable `Record`, and computes metrics from the records by image index."""

    title: str
    """The display name of the primary metric."""
    class_metric_title: str
    """The display name of the values in `per_class`."""
    primary_metric: str
    """The key of the metric that selects the best checkpoint."""
    secondary_metric: str
    """The key of the other metric in one-line summaries."""
    array_names: tuple[str, ...]
    """The record's array attributes, which have equal lengths. Output types that share a name share the saved array."""

    @abstractmethod
    def process(self, context: ProcessContext, image_index: int, prediction: Prediction) -> Record:
        """Return the record of `prediction` for the image at `image_index`. Must be thread-safe."""

    def prepare_ground_truth(self, ground_truth: Split) -> Split:
        """Return `ground_truth` with the derived values that `evaluate` needs. All output types share the result."""
        return ground_truth

    @abstractmethod
    def evaluate(self, ground_truth: Split, records: Mapping[int, Record]) -> Scores:
        """Return the metrics of `records` against `ground_truth`, keyed by output type."""

    @abstractmethod
    def bootstrap(self, ground_truth: Split, records: Mapping[int, Record], clusters: Clusters) -> BootstrapSamples:
        """Return the primary metric on the split and on each bootstrap resample of `clusters`."""

    def serialize_extras(self, record: Record) -> list[Any]:
        """Return the JSON values of `record` outside `array_names`. At most one output type per task has extras."""
        return []

    @abstractmethod
    def deserialize(self, arrays: Mapping[str, NDArray[Any]], extras: list[Any], image_size: Size) -> Record:
        """Rebuild a record from its `arrays`, by name, and `extras`, the result of `serialize_extras`."""

    def find_best_threshold(self, ground_truth: Split, records: Mapping[int, Record]) -> float | None:
        """Return the score threshold for inference, or None if this output type does not select one."""
        return None

    def has_targets(self, ground_truth: Split) -> bool:
        """Return whether `ground_truth` has any annotation to evaluate against."""
        return True

    def is_up_to_date(self, ground_truth: Split, records: Mapping[int, Record]) -> bool:
        """Return False if `records` depend on annotations that have changed since `process`."""
        return True
