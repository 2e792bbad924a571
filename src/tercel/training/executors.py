"""Execution of a training step's stages: eagerly, or as CUDA graphs."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from tercel.runtime.cuda_graph import CudaGraphRecorder, GraphFunction
from tercel.structures import IGNORE_INDEX, Batch
from tercel.structures.fields import FIELD_TYPES

MAX_SHAPES = 16
MAX_PADDING_RATIO = 1.15
"""The maximum ratio of a cached shape's pixel count to that of a batch that reuses it."""
PADDING_BUDGET_PIXELS = 5e7
"""If padding does not affect the results, batches also reuse larger shapes, until this many pixels have been padded
since the last new shape. A new shape is expensive, because cuDNN plans every layer again."""
MIN_INSTANCE_COUNT = 32


class StepStages(NamedTuple):
    """The stages of a training step, in order. `all_reduce` always runs outside CUDA graphs."""

    forward: Callable[[Batch], None]
    all_reduce: GraphFunction
    backward: GraphFunction
    update: GraphFunction


class EagerExecutor:
    """Runs the `StepStages` of a training step eagerly, without CUDA graphs."""

    def __init__(self, stages: StepStages, device: torch.device) -> None:
        self._stages, self._device = stages, device

    def run_forward_backward(self, batch: Batch) -> None:
        self._stages.forward(batch.to(self._device, non_blocking=self._device.type == "cuda"))
        self._stages.all_reduce()
        self._stages.backward()

    def run_update(self) -> None:
        self._stages.update()

    def reset(self) -> None:
        """Discard the executor's cached state. Call this when the code path of a `StepStages` stage changes."""


class BatchShape(NamedTuple):
    """The dimensions and tensor names of a padded batch."""

    batch_size: int
    tensor_names: tuple[str, ...]
    height: int
    width: int
    instance_count: int

    @classmethod
    def from_batch(cls, batch: Batch) -> "BatchShape":
        height, width = batch.images.shape[2:]
        return cls(len(batch), tuple(sorted(batch.get_tensors())), height, width, batch.boxes.shape[1])

    def contains(self, other: "BatchShape") -> bool:
        return self[:2] == other[:2] and all(map(operator.ge, self[2:], other[2:]))

    @property
    def pixel_count(self) -> int:
        return self.height * self.width


@dataclass
class _GraphSequence:
    functions: list[GraphFunction]
    is_warm: bool = False
    graphs: list[GraphFunction] | None = None


class CudaGraphExecutor(EagerExecutor):
    """Runs a training step as CUDA graphs in one memory pool: two per batch shape, and one for the weight update.

    A shape's first step runs eagerly as its warm-up, and its second is captured, so no state needs restoring.
    `is_padding_invariant` is true for networks without BatchNorm in training mode, whose statistics include padding.
    """

    def __init__(
        self, stages: StepStages, device: torch.device, recorder: CudaGraphRecorder, is_padding_invariant: bool = False
    ) -> None:
        super().__init__(stages, device)
        self._padding_budget, self._padded_pixels = PADDING_BUDGET_PIXELS * is_padding_invariant, 0
        self._recorder, self._update_sequence = recorder, _GraphSequence([stages.update])
        self._cache: dict[BatchShape, tuple[Batch, _GraphSequence]] = {}

    def run_forward_backward(self, batch: Batch) -> None:
        batch = batch.to(self._device, non_blocking=True)
        shape = self._select_shape(BatchShape.from_batch(batch))
        if shape not in self._cache:
            inputs = _allocate_static_inputs(batch, shape)
            self._cache[shape] = inputs, _GraphSequence([partial(self._stages.forward, inputs), self._stages.backward])
        inputs, sequence = self._cache[shape]
        _copy_to_static_inputs(batch, inputs)
        self._run_sequence(sequence)

    def run_update(self) -> None:
        self._run_sequence(self._update_sequence)

    def reset(self) -> None:
        self._cache.clear()
        self.release_graphs()

    def release_graphs(self) -> None:
        """Free the graphs' memory. Each is captured again on its next use, which costs about one eager step."""
        self._recorder.synchronize()
        for sequence in (self._update_sequence, *(sequence for _, sequence in self._cache.values())):
            sequence.graphs = None
        self._recorder.release()

    def _run_sequence(self, sequence: _GraphSequence) -> None:
        if not sequence.is_warm:
            if self._recorder.is_memory_low():  # Eager allocations in addition to the pool double the peak memory.
                self.release_graphs()
            calls: list[GraphFunction] = [partial(self._recorder.warm_up, function) for function in sequence.functions]
        else:
            calls = sequence.graphs = sequence.graphs or [*map(self._recorder.capture, sequence.functions)]
        calls[0]()
        for call in calls[1:]:
            self._stages.all_reduce()
            call()
        sequence.is_warm = True

    def _select_shape(self, min_shape: BatchShape) -> BatchShape:
        """Return a cached shape close to `min_shape`, or else a new one. At `MAX_SHAPES`, enlarge the nearest shape."""
        candidates = [shape for shape in self._cache if shape[:2] == min_shape[:2]]
        containing_shapes = (shape for shape in candidates if shape.contains(min_shape))
        best_shape = min(containing_shapes, key=lambda shape: shape.pixel_count, default=None)
        is_full = len(candidates) >= MAX_SHAPES
        if best_shape and (is_full or best_shape.pixel_count <= min_shape.pixel_count * MAX_PADDING_RATIO):
            return best_shape
        if best_shape:
            self._padded_pixels += best_shape.batch_size * (best_shape.pixel_count - min_shape.pixel_count)
            if self._padded_pixels < self._padding_budget:
                return best_shape
        self._padded_pixels = 0
        min_shape = min_shape._replace(instance_count=max(min_shape.instance_count, MIN_INSTANCE_COUNT))
        unions = {shape: BatchShape._make(map(max, shape, min_shape)) for shape in candidates}
        base_shape = min(unions, key=lambda shape: unions[shape].pixel_count, default=None)
        max_pixel_count = min(min_shape.pixel_count, (base_shape or min_shape).pixel_count) * MAX_PADDING_RATIO
        if base_shape and (is_full or unions[base_shape].pixel_count <= max_pixel_count):
            self.release_graphs()  # The pool's blocks would be too small for the merged shape.
            del self._cache[base_shape]
            return unions[base_shape]
        return min_shape


def _allocate_static_inputs(batch: Batch, shape: BatchShape) -> Batch:
    """Return a zeroed `Batch` with the tensor names and dtypes of `batch`, and the padded dimensions of `shape`."""
    batch_size, _, height, width, instance_count = shape
    sizes = {"images": (height, width, 3), "label_map": (height, width), "sizes": (2,)}
    tensors = {
        name: tensor.new_zeros(batch_size, *sizes.get(name, (instance_count, *tensor.shape[2:])))
        for name, tensor in batch.get_tensors().items()
    }
    return Batch.from_tensors(tensors | {"images": tensors["images"].permute(0, 3, 1, 2)})


def _copy_to_static_inputs(batch: Batch, inputs: Batch) -> None:
    """Copy `batch` into `inputs`. Stale pixels and masks remain, since networks mask by `sizes` and `valid`."""
    targets = inputs.get_tensors()
    for name, source in batch.get_tensors().items():
        if source.shape != targets[name].shape and name not in ("images", "masks"):
            padding_value = IGNORE_INDEX if name == "label_map" else 0
            targets[name].fill_(FIELD_TYPES[name].fill_value if name in FIELD_TYPES else padding_value)
        targets[name][tuple(map(slice, source.shape))].copy_(source)
