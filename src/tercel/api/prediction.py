"""`tercel.predict`."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tercel.api.loading import load
from tercel.config import DEFAULT_OVERLAP, MAX_MEGAPIXELS
from tercel.errors import TercelError
from tercel.inference.config import InferenceConfig
from tercel.inference.model import Model
from tercel.inference.predictor import PreprocessedImage
from tercel.inference.source_files import SourceFinder
from tercel.inference.sources import MediaSource, find_sources
from tercel.inference.writers.prediction_writer import PredictionWriter
from tercel.models.base import Network
from tercel.utils.concurrency import prefetch_map
from tercel.utils.console import configure_logging, log, show_progress
from tercel.utils.file_io import StrPath


@dataclass(frozen=True)
class PredictionSummary:
    """The result of `predict`."""

    path: Path
    images: int
    """The image count, including each video frame and each page of a multi-page file."""
    objects: int
    threshold: float
    unreadable: list[str]
    """An error message for each input file that could not be read."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each other path under `sources` that is not an input, such as a label file or a drawing."""


def predict(
    model: StrPath | Network | Model,
    sources: Any,
    *,
    out: StrPath | None = None,
    format: str | Sequence[str] = (),
    threshold: float | None = None,
    multi_label: bool | None = None,
    scales: Sequence[float] = (1.0,),
    flip: bool = False,
    slice_size: int | str | None = None,
    overlap: float = DEFAULT_OVERLAP,
    max_megapixels: float = MAX_MEGAPIXELS,
    **settings: Any,
) -> PredictionSummary:
    """Predict on images, videos, directories, patterns and text files of paths, and write each `format` to `out`.

    Args:
        model: A run directory, a weights file, an exported file, a preset name, a `Model` or a network.
        sources: One source or a list of them. An image may also be an array or a PIL image.
        out: The output directory. Default: a new directory under predictions/.
        format: Any of drawn, coco, csv, yolo, labelme and masks. Default: drawn, and coco or masks.
        threshold: The minimum score. Default: the threshold selected on the validation split, else 0.5.
        multi_label: Keep every class predicted for an object. Default: only classes that overlap in the training data.
        scales: The scales of test-time augmentation.
        flip: Add a horizontal flip to test-time augmentation.
        slice_size: The tile size for large images, such as 640 or "640x480".
        overlap: The fraction by which adjacent tiles overlap.
        max_megapixels: The maximum image size. Larger images are rejected.
        **settings: The fields of `DeviceConfig`.
    """
    configure_logging()
    inference_config = InferenceConfig(scales, flip, slice_size, overlap)
    finder = SourceFinder()
    inputs = find_sources(sources, finder)
    loaded_model = load(model, **settings)
    threshold = loaded_model.resolve_threshold(threshold)
    reader = _SourceReader(loaded_model, inference_config, max_megapixels)
    # Invalid settings raise here, before `out` is created.
    predictions = loaded_model.run(reader.read_images(inputs), threshold, inference_config, multi_label)
    writer = PredictionWriter(loaded_model.spec, format, inputs, out)
    reader.keep_pixels = writer.needs_pixels
    finder.log_skipped()
    for message in finder.unreadable:
        reader.report_unreadable(message)
    total = sum(source.estimate_image_count() for source in inputs)
    with loaded_model.predictor.device_context.apply_process_settings(), show_progress("Predicting", total) as progress:
        pairs = ((reader.pending_sources.popleft(), prediction) for prediction in predictions)
        image_count, object_count = writer.write(pairs, progress)
    reasons = {os.fsencode(path).decode(errors="backslashreplace"): reason for path, reason in finder.skipped.items()}
    return PredictionSummary(writer.directory, image_count, object_count, threshold, reader.unreadable, reasons)


class _SourceReader:
    """Decode sources in threads, and record those that fail."""

    def __init__(self, model: Model, inference_config: InferenceConfig, max_megapixels: float) -> None:
        self.model, self.inference_config, self.max_megapixels = model, inference_config, max_megapixels
        self.keep_pixels = True
        self.pending_sources: deque[MediaSource] = deque()
        """The source of each image that was yielded and has no prediction yet."""
        self.unreadable: list[str] = []

    def report_unreadable(self, error: object) -> None:
        log.warning(str(error))
        self.unreadable.append(str(error))

    def read_images(self, sources: list[MediaSource]) -> Iterator[PreprocessedImage]:
        images = self._iterate_images(sources)
        for source, result in prefetch_map(self._preprocess_source, images, lambda source: source.nbytes):
            if isinstance(result, str):
                self.report_unreadable(result)
            else:
                self.pending_sources.append(source)
                yield result

    def _iterate_images(self, sources: list[MediaSource]) -> Iterator[MediaSource]:
        for source in sources:
            try:
                yield from source.iterate_images(self.max_megapixels)
            except TercelError as error:
                self.report_unreadable(error)

    def _preprocess_source(self, source: MediaSource) -> tuple[MediaSource, PreprocessedImage | str]:
        """Return `source` without its pixels, and the preprocessed image or an error message."""
        try:
            image = self.model.preprocess_source(source, self.inference_config, self.max_megapixels)
        except TercelError as error:
            return source, str(error) if source.image is None else f"Image {source.key}: {error}"
        return replace(source, image=None), image if self.keep_pixels else image.replace_template(image=None)
