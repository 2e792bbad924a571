"""CUDA graph replay of a network's prediction, which removes the overhead of launching its kernels from Python."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch

from tercel.models.base import Network
from tercel.models.outputs import ModelOutput
from tercel.runtime.cuda_graph import CudaGraphRecorder
from tercel.structures import Batch

MAX_GRAPH_COUNT, MAX_OUTPUT_BYTES = 32, 1 << 30
EAGER_CALL_COUNT = 2
"""The number of eager calls with one input shape before it is captured. A capture takes as long as several calls."""
THRESHOLD_STEP = 0.25
"""A graph's score threshold is a multiple of this, so that arbitrary thresholds share a few graphs."""


class _CapturedGraph:
    def __init__(self, predict_fn: Callable[[Batch], ModelOutput], batch: Batch, recorder: CudaGraphRecorder) -> None:
        self._inputs = batch.map(torch.clone)

        def compute_outputs() -> None:
            self.outputs = predict_fn(self._inputs).get_tensors()

        recorder.warm_up(compute_outputs)
        self._replay = recorder.capture(compute_outputs)

    def __call__(self, batch: Batch) -> ModelOutput:
        self._inputs.images.copy_(batch.images)
        self._inputs.sizes.copy_(batch.sizes)
        self._replay()
        return ModelOutput.from_tensors({name: tensor.clone() for name, tensor in self.outputs.items()})


class InferenceGraphs:
    """A thread-safe cache of one network's CUDA graphs. Once it is full, new input shapes run eagerly."""

    def __init__(self, recorder: CudaGraphRecorder) -> None:
        self._recorder, self._lock = recorder, threading.Lock()
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _CapturedGraph] = {}

    def predict(self, network: Network, batch: Batch, threshold: float | None, limit: int) -> ModelOutput:
        """Return `network.predict(batch, threshold, limit)`.

        The graph uses `threshold` rounded down, and the exact value is applied to its output. The result is the same,
        because NMS and `limit` never remove an instance in favor of one with a lower score.
        """
        graph_threshold = threshold and math.floor(threshold / THRESHOLD_STEP) * THRESHOLD_STEP
        predict_fn = partial(network.predict, threshold=graph_threshold, limit=limit)
        graph_key = batch.images.shape, graph_threshold, limit
        with self._lock:
            if graph_key not in self._graphs and self._has_capacity():
                self._call_counts[graph_key] += 1
                if self._call_counts[graph_key] > EAGER_CALL_COUNT:
                    self._graphs[graph_key] = _CapturedGraph(predict_fn, batch, self._recorder)
            output = self._graphs.get(graph_key, predict_fn)(batch)
        if not threshold or (scores := output.instances.get("scores")) is None:
            return output
        return replace(output, instances=output.instances | {"scores": scores * (scores > threshold)})

    def _has_capacity(self) -> bool:
        output_bytes = sum(tensor.nbytes for graph in self._graphs.values() for tensor in graph.outputs.values())
        return len(self._graphs) < MAX_GRAPH_COUNT and output_bytes < MAX_OUTPUT_BYTES
