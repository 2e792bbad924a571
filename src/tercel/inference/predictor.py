"""The predictor that all model families share: preprocessing, batching, augmentation and tiling."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from tercel.data.collate import collate, get_padded_size
from tercel.data.transforms import functional
from tercel.inference import tiling, tta
from tercel.inference.config import InferenceConfig
from tercel.inference.cuda_graphs import InferenceGraphs
from tercel.inference.streaming import map_in_batches
from tercel.masks import Size
from tercel.models.base import Network
from tercel.models.outputs import ModelOutput
from tercel.models.passes.fuse import fuse_network, prepare_conv_weights
from tercel.ops.backend import has_triton
from tercel.runtime.cuda_graph import CudaGraphRecorder
from tercel.runtime.device import DeviceContext, is_out_of_memory
from tercel.structures import Prediction, Sample
from tercel.structures.fields import Array
from tercel.tasks import BOXES, SEMANTIC, OutputType
from tercel.utils.concurrency import prefetch_map

MAX_BATCH_SIZE = 16


class Merger(NamedTuple):
    """The functions that combine one output type over augmented views and over tiles."""

    predict_augmented: Callable[[list[Prediction], tta.AugmentedBatch], list[Prediction]]
    merge_tiles: Callable[[Prediction, Iterable[Prediction], Array], Prediction]


MERGERS: dict[OutputType, Merger] = {
    BOXES: Merger(tta.predict_mean_instances, tiling.merge_tile_instances),
    SEMANTIC: Merger(tta.predict_mean_label_maps, tiling.merge_tile_label_maps),
}
"""Masks and other per-instance fields need no entry, because they are merged with their boxes."""


@dataclass(frozen=True)
class PreprocessedImage:
    """A resized network input, and an empty `Prediction` with the metadata of the original image."""

    sample: Sample
    template: Prediction

    @property
    def nbytes(self) -> int:
        return max(self.sample.image.nbytes, 0 if self.template.image is None else self.template.image.nbytes)

    def replace_template(self, **fields: Any) -> "PreprocessedImage":
        return PreprocessedImage(self.sample, replace(self.template, **fields))


class Predictor:
    """Runs a fused copy of a network, which later training does not affect.

    A subclass for another runtime sets `spec` and `device_context`, and overrides `run_network`.
    """

    def __init__(self, network: Network, device_context: DeviceContext) -> None:
        self.spec, self.device_context, device = network.spec, device_context, device_context.device
        self.network = fuse_network(network, device_context.dtype).to(device)
        prepare_conv_weights(self.network)
        self.graphs = InferenceGraphs(CudaGraphRecorder(device)) if has_triton(device) else None

    def get_input_size(self, size: Size) -> Size:
        """Return the size to which an image of `size` is resized."""
        return functional.get_resized_size(self.spec.framing, size)

    def get_padded_input_size(self, size: Size) -> Size:
        """Return the size of an image of `size` after resizing and padding."""
        return get_padded_size(self.get_input_size(size), size_divisibility=self.spec.framing.size_divisibility)

    def preprocess_image(
        self, sample: Sample, size: Size | None = None, views: InferenceConfig | None = None
    ) -> PreprocessedImage:
        """Resize `sample` for the network, unless `views` needs its full resolution. This method is thread-safe.

        `size` is the original image size, if `sample` is already downscaled.
        """
        image, size = None if size else sample.image, size or sample.size
        template = Prediction(size=size, classes=self.spec.classes, colours=self.spec.colours, image=image)
        input_size = sample.size if views and views.needs_full_resolution else self.get_input_size(size)
        return PreprocessedImage(functional.resize(Sample(image=sample.image), input_size), template)

    def run(
        self, images: Iterable[PreprocessedImage], threshold: float | None, limit: int, views: InferenceConfig
    ) -> Iterator[Prediction]:
        """Yield one prediction per image, in order, with at most `limit` instances per image or tile.

        Only images with the same padded size are batched together, so that no result depends on other images.
        """
        if views.is_tiled:
            return (self._predict_tiled(image, threshold, limit, views) for image in images)
        return map_in_batches(
            partial(self._predict_batch, threshold=threshold, limit=limit, views=views),
            images,
            get_key=lambda image: self.get_padded_input_size(image.template.size),
            get_batch_size=lambda size: self._get_batch_size(functional.scale_size(size, max(views.scales))),
            get_nbytes=lambda image: image.nbytes,
        )

    def run_network(self, samples: list[Sample], threshold: float | None, limit: int) -> ModelOutput:
        """Pad `samples` into one batch and return the network's output for it."""
        device = self.device_context.device
        pin_memory = device.type == "cuda"
        batch = collate(samples, pin_memory, self.spec.framing.size_divisibility).to(device, pin_memory)
        predict_fn = partial(self.graphs.predict, self.network) if self.graphs else self.network.predict
        with self.device_context.autocast():
            return predict_fn(batch, threshold, limit)

    def _get_batch_size(self, padded_size: Size) -> int:
        """Return the batch size for images of `padded_size`, limiting the pixels per batch to bound memory use."""
        max_pixels = 2**19 if self.device_context.device.type == "cpu" else 2**23 // (1 + len(self.spec.classes) // 50)
        return min(max(max_pixels // (padded_size[0] * padded_size[1]), 1), MAX_BATCH_SIZE)

    def _get_mergers(self) -> list[Merger]:
        return [MERGERS[output_type] for output_type in self.spec.output_types if output_type in MERGERS]

    def _predict_tiled(
        self, image: PreprocessedImage, threshold: float | None, limit: int, views: InferenceConfig
    ) -> Prediction:
        if image.sample.size != image.template.size:
            raise ValueError(f"Tiling requires `image` at full size {image.template.size}; got {image.sample.size}.")
        windows = tiling.compute_tile_windows(image.template.size, views.tile_size, views.overlap)
        tile_views, tile_nbytes = replace(views, slice_size=None), 3 * int(windows[0, 0, 2:].prod())

        def crop_tile(window: list[int]) -> PreprocessedImage:
            tile = Sample(image=image.sample.image[window[1] : window[3], window[0] : window[2]].copy())
            return self.preprocess_image(tile, tile.size, tile_views)

        tiles = prefetch_map(crop_tile, windows.reshape(-1, 4).tolist(), lambda _: tile_nbytes)
        results: Iterable[Prediction] = self.run(tiles, threshold, min(limit, self.spec.max_detections), tile_views)
        prediction, mergers = image.template, self._get_mergers()
        results = list(results) if len(mergers) > 1 else results
        for merger in mergers:
            prediction = merger.merge_tiles(prediction, results, windows)
        return prediction

    @torch.inference_mode()
    def _predict_batch(
        self, images: list[PreprocessedImage], threshold: float | None, limit: int, views: InferenceConfig
    ) -> list[Prediction]:
        """Predict on `images` in one batch, or individually if the device runs out of memory."""
        predictions, samples = [image.template for image in images], [image.sample for image in images]
        input_sizes = [self.get_input_size(prediction.size) for prediction in predictions]
        batch = tta.AugmentedBatch(self.run_network, samples, input_sizes, views.augmentations, threshold, limit)
        try:
            if views.augmentations == [(1, False)]:
                return next(output.to_predictions(predictions, sizes) for output, sizes, _ in batch.run_views())
            for merger in self._get_mergers():
                predictions = merger.predict_augmented(predictions, batch)
            return predictions
        except RuntimeError as error:
            if not is_out_of_memory(error) or len(images) == 1:
                raise
        return [self._predict_batch([image], threshold, limit, views)[0] for image in images]
