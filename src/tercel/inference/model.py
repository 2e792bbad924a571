"""The public `Model` class, which predicts with a trained network."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, overload

import torch

from tercel.config import MAX_MEGAPIXELS, DeviceConfig, build_config, make_range_error
from tercel.data.imaging.image_io import load_rgb_image
from tercel.errors import CheckpointError, ConfigError, DataError, make_unknown_choice_error
from tercel.inference.config import InferenceConfig
from tercel.inference.predictor import Predictor, PreprocessedImage
from tercel.inference.single_label import select_labels
from tercel.inference.sources import MediaSource, copy_image, is_single_source, iterate_sources
from tercel.models.base import Network
from tercel.models.checkpoint import save_weights
from tercel.runtime.device import DeviceContext
from tercel.structures import Prediction, Sample
from tercel.tasks import Task
from tercel.utils.concurrency import prefetch_map
from tercel.utils.console import log
from tercel.utils.file_io import StrPath, create_directory


class Model:
    """A snapshot of a network, with its preprocessing.

    Args:
        network: The network to copy. Later changes to it affect neither predictions nor saved or exported weights.
        path: The file that the weights were loaded from.
        predictor: The predictor of an exported model, for which `network` is None.
        **settings: The fields of `DeviceConfig`.
    """

    def __init__(
        self, network: Network | None, path: Path | None = None, *, predictor: Predictor | None = None, **settings: Any
    ) -> None:
        if predictor is None:
            if network is None:
                raise ConfigError("`network` is None. Use tercel.load(path) to load a model.", parameter="network")
            predictor = Predictor(network, DeviceContext.from_config(build_config(DeviceConfig, settings)))
        self.network, self.predictor, self.spec = network, predictor, predictor.spec
        self.path = path
        """The file that the weights were loaded from."""
        self._snapshot = None if network is None else copy.deepcopy(network).cpu()  # the predictor's copy is fused

    def __repr__(self) -> str:
        return f"Model({self.spec.name}, {len(self.classes)} classes, on {self.predictor.device_context.device})"

    @property
    def classes(self) -> list[str]:
        return list(self.spec.classes)

    @property
    def task(self) -> Task:
        return self.spec.architecture.task

    @property
    def threshold(self) -> float:
        """The default score threshold of `predict` and `stream`."""
        return self.spec.default_threshold

    def save(self, path: StrPath) -> Path:
        """Write the weights used for prediction to a file that `tercel.load` and the command line accept.

        Args:
            path: The output file. Its parent directories are created.
        """
        state_dict = self._get_snapshot().state_dict()
        path = Path(path).expanduser()
        create_directory(path.parent)
        save_weights(path, self.spec, state_dict)
        return path

    def _get_snapshot(self) -> Network:
        """Return the unfused network as it was when this model was created."""
        if self.network is None or self._snapshot is None:
            message = f"{self.path} is an exported model, which has no weights to save. Copy the file instead."
            raise CheckpointError(message, parameter="model", value=self.path)
        current_state = self.network.state_dict()
        snapshot = self._snapshot.state_dict()
        if not all(key in current_state and torch.equal(current_state[key].cpu(), snapshot[key]) for key in snapshot):
            problem = "The network changed after this Model was created; using the earlier weights"
            remedy = "For the current weights, create a new Model: tercel.Model(model.network)."
            log.warning(f"{problem}, with which it predicts. {remedy}")
        return self._snapshot

    @overload
    def predict(
        self, image: list[Any], threshold: float | None = ..., *, multi_label: bool | None = ..., **views: Any
    ) -> list[Prediction]: ...
    @overload
    def predict(
        self, image: object, threshold: float | None = ..., *, multi_label: bool | None = ..., **views: Any
    ) -> Prediction: ...
    def predict(
        self, image: Any, threshold: float | None = None, *, multi_label: bool | None = None, **views: Any
    ) -> Any:
        """Predict on a path, a PIL image, or an RGB array or tensor. For a list or batch of images, return a list.

        Args:
            image: One image, or a list or batch of images.
            threshold: Instances must score above this. Default: `self.threshold`.
            multi_label: True keeps every class predicted for an object, and False only the highest-scoring class. By
                default, two classes are both kept only if they overlap in the training labels.
            **views: The test-time augmentation and tiling settings: `scales`, `flip`, `slice_size` and `overlap`.
        """
        config = _build_inference_config(views)
        with self.predictor.device_context.apply_process_settings(tune_allocator=False):
            if not is_single_source(image):
                sources = (item if item.is_video else _require_single_image(item) for item in iterate_sources(image))
                return list(self._stream_sources(sources, threshold, config, multi_label))
            if isinstance(image, str | PathLike):
                source = _require_single_image(MediaSource.from_path(Path(image).expanduser()))
            else:
                source = MediaSource(None, copy_image(image))
            return next(self.run([self.preprocess_source(source, config)], threshold, config, multi_label))

    def stream(
        self, images: Any, threshold: float | None = None, *, multi_label: bool | None = None, **views: Any
    ) -> Iterator[Prediction]:
        """Predict on a video, a multi-page file, a directory, a pattern or an iterable of images, in order.

        Files are prefetched in threads. An iterable may reuse one buffer: each image is copied as it is yielded.

        Args:
            images: A path, a glob pattern, or an iterable of paths and images.
            threshold: Instances must score above this. Default: `self.threshold`.
            multi_label: Whether an object may have several labels, as in `predict`.
            **views: The test-time augmentation and tiling settings, as in `predict`.
        """
        return self._stream_sources(iterate_sources(images), threshold, _build_inference_config(views), multi_label)

    def _stream_sources(
        self, sources: Iterable[MediaSource], threshold: float | None, views: InferenceConfig, multi_label: bool | None
    ) -> Iterator[Prediction]:
        images = (image for source in sources for image in source.iterate_images())
        inputs = prefetch_map(partial(self.preprocess_source, views=views), images, lambda image: image.nbytes)
        return self.run(inputs, threshold, views, multi_label)

    def preprocess_source(
        self, source: MediaSource, views: InferenceConfig, max_megapixels: float = MAX_MEGAPIXELS
    ) -> PreprocessedImage:
        pixels = load_rgb_image(
            source.path if source.image is None else source.image, self.spec.pixel_mapping, max_megapixels
        )
        image = self.predictor.preprocess_image(Sample(image=pixels), None, views)
        return image.replace_template(path=source.path, frame=source.frame)

    def resolve_threshold(self, threshold: float | None) -> float:
        if threshold is not None and not 0 <= threshold <= 1:
            raise make_range_error("threshold", threshold, "between 0 and 1")
        return self.threshold if threshold is None else threshold

    def run(
        self,
        images: Iterable[PreprocessedImage],
        threshold: float | None,
        views: InferenceConfig,
        multi_label: bool | None = None,
    ) -> Iterator[Prediction]:
        predictions = self.predictor.run(images, self.resolve_threshold(threshold), self.spec.max_detections, views)
        return (select_labels(prediction, self.spec, multi_label) for prediction in predictions)


def copy_model(model: Model, **settings: Any) -> Model:
    """Return a model with the weights that `model` predicts with. `settings` are the fields of `DeviceConfig`."""
    return Model(copy.deepcopy(model._get_snapshot()), model.path, **settings)


def _require_single_image(source: MediaSource) -> MediaSource:
    if source.path and (source.has_frames or source.path.is_dir()):
        message = f"{source.path} contains multiple images. Use model.stream, which yields a prediction for each."
        raise DataError(message, parameter="image", value=source.path)
    return source


def _build_inference_config(settings: dict[str, Any]) -> InferenceConfig:
    field_names = [field.name for field in fields(InferenceConfig)]
    if unknown_name := next((name for name in settings if name not in field_names), None):
        raise make_unknown_choice_error("setting", unknown_name, ["threshold", "multi_label", *field_names])
    return InferenceConfig(**settings)
