"""Prediction and evaluation of a whole split, for both validation during training and `tercel eval`."""

from collections.abc import Sequence
from typing import Any

from tercel.data.deduplication.provenance import Provenance
from tercel.data.sample_cache import ResizedSampleCache
from tercel.data.split import Split
from tercel.distributed.context import DistributedContext
from tercel.evaluation.coco import get_max_detections
from tercel.evaluation.evaluator import DatasetEvaluator
from tercel.inference.config import InferenceConfig
from tercel.inference.predictor import Predictor
from tercel.structures import Sample
from tercel.utils.concurrency import prefetch_map
from tercel.utils.console import show_progress


class _UnlabeledSamples(Sequence[Sample]):
    """The images of `split`, as samples without training targets."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: Any) -> Any:
        return self._split.load_image(index)


class EvaluationLoop:
    """Evaluates predictors with the same input size on `split`, and caches up to `cache_gb` of resized images."""

    def __init__(self, split: Split, cache_gb: float = 0) -> None:
        self.split, self._cache_gb = split, cache_gb
        self._samples: Sequence[Sample] = _UnlabeledSamples(split)
        self._cache: ResizedSampleCache | None = None
        self._leaked_indices: dict[Provenance, list[int]] = {}
        for index in range(min(len(split), 8) if split.is_from_python else 0):
            split.load_image(index)  # rejects random transforms before the first epoch

    def run(
        self, predictor: Predictor, views: InferenceConfig | None = None, distributed: DistributedContext | None = None
    ) -> DatasetEvaluator:
        """Return an evaluator with the results. Images are sharded over the ranks, and only rank 0 gets all results."""
        split, views, distributed = self.split, views or InferenceConfig(), distributed or DistributedContext()
        sizes = [(height, width) for height, width in split.sizes.tolist()]
        indices = sorted(range(len(split)), key=lambda index: predictor.get_padded_input_size(sizes[index]))
        indices = indices[distributed.rank :: distributed.world_size]
        if self._cache is None:  # a lookup table, because a bound method would keep the predictor's weights in memory
            input_sizes = {size: predictor.get_input_size(size) for size in set(sizes)}
            self._cache = ResizedSampleCache(self._samples, input_sizes.__getitem__, self._cache_gb, min_area_ratio=0)
        samples = self._samples if views.needs_full_resolution else self._cache

        evaluator = DatasetEvaluator(split, predictor.spec.classes)
        if provenance := predictor.spec.provenance:
            if provenance not in self._leaked_indices:
                self._leaked_indices[provenance] = provenance.find_leaked_images(split.records)
            evaluator.leaked_indices = self._leaked_indices[provenance]
        images = prefetch_map(lambda index: predictor.preprocess_image(samples[index], sizes[index], views), indices)
        predictions = predictor.run(images, None, get_max_detections(split), views)
        with show_progress("Scoring", len(indices)) as advance_progress:
            for _ in prefetch_map(lambda pair: evaluator.process(*pair), zip(indices, predictions, strict=True)):
                advance_progress()
        for records in distributed.gather_object(evaluator.records):
            evaluator.records |= records
        return evaluator
