"""One split of a dataset, and the table that defines how the targets of each output type are detected and loaded."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.data.annotations import NO_CLASS, AnnotationTable, ImageRecord, InstanceAnnotations
from tercel.data.diagnostics import PARSE_ERRORS
from tercel.data.imaging import image_io
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.drawing import Color
from tercel.errors import DataError, format_count
from tercel.structures import FIELD_TYPES, Sample
from tercel.tasks import BOXES, MASKS, SEMANTIC, TASK_OUTPUTS, OutputType, Task
from tercel.utils.file_io import read_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Split(Sequence[Sample]):
    """A sequence of samples. An integer index decodes one image; a slice or a list of indices returns a subset."""

    root: Path
    task: Task
    classes: list[str]
    category_ids: list[int]
    colors: list[Color]
    records: list[ImageRecord]
    annotations: InstanceAnnotations
    pixel_mapping: PixelMapping = field(default_factory=PixelMapping)
    unusable: list[ImageRecord] = field(default_factory=list)
    """The images that were excluded because of an image or annotation error."""

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"Split({self.format_summary()})"

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        """The output types that the samples have targets for."""
        return TASK_OUTPUTS[self.task]

    def format_summary(self) -> str:
        suffix = f" with {format_count(self.object_count, 'object')}" if BOXES in self.output_types else ""
        return format_count(len(self), "image") + suffix

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            return self._load_sample(range(len(self))[key])
        indices = np.arange(len(self))[key]
        counts = np.diff(self._image_offsets)[indices]
        image_indices = np.repeat(np.arange(len(indices)), counts)
        row_offsets = self._image_offsets[indices] - (counts.cumsum() - counts)
        row_indices = np.arange(len(image_indices)) + row_offsets[image_indices]
        records = [self.records[index] for index in indices.tolist()]
        annotations = replace(self.annotations[row_indices], image_indices=image_indices)
        return replace(self, records=records, annotations=annotations, unusable=[])

    @cached_property
    def _image_offsets(self) -> NDArray[np.int64]:
        return self.annotations.get_image_offsets(len(self))

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The (height, width) of each image, with shape (N, 2)."""
        return np.array([record.size for record in self.records], np.int64).reshape(-1, 2)

    @property
    def is_from_python(self) -> bool:
        """Whether the samples come from a user's sequence, which may return different pixels on each access."""
        return any(record.load_sample for record in self.records[:1])

    @property
    def object_count(self) -> int:
        return int((self.annotations.labels != NO_CLASS).sum())

    @property
    def max_object_count(self) -> int:
        """The maximum number of instances in one image."""
        return int(np.diff(self._image_offsets).max(initial=0))

    def get_annotations(self, index: int) -> InstanceAnnotations:
        return self.annotations[self._image_offsets[index] : self._image_offsets[index + 1]]

    def read_image_bytes(self, index: int) -> bytes:
        """Return the encoded image at `index`."""
        record = self.records[index]
        return record.read_embedded_image() if record.read_embedded_image else read_bytes(self.root / record.name)

    def load_image(self, index: int) -> Sample:
        """Decode the image at `index` into a sample without targets."""
        record = self.records[index]
        if record.fetch_image:
            return Sample(image=record.fetch_image(self.pixel_mapping))
        path = self.root / record.name
        image = image_io.decode_image(self.read_image_bytes(index), path, self.pixel_mapping, math.inf)
        if image.shape[:2] != record.size:
            message = f"{path} changed size from {record.size} to {image.shape[:2]} after the dataset was opened."
            raise DataError(f"{message} Open the dataset again.", parameter="data", value=path)
        return Sample(image=image)

    def _load_sample(self, index: int) -> Sample:
        record, annotations = self.records[index], self.get_annotations(index)
        loaded_sample = record.load_sample(self.pixel_mapping) if record.load_sample else None
        if (sample := loaded_sample) is None:
            image, boxes = self.load_image(index).image, annotations.boxes.astype(np.float32)
            labels, crowd = annotations.labels.clip(min=0), annotations.crowd.copy()
            extras = {name: rows.astype(FIELD_TYPES[name].dtype) for name, rows in annotations.extra_fields.items()}
            sample = Sample(image=image, boxes=boxes, labels=labels, crowd=crowd, extra_fields=extras)
        targets: dict[str, Any] = {}
        for output_type, target_type in TARGET_TYPES.items():
            for name, load_target in target_type.loaders.items():
                if output_type not in self.output_types:
                    targets[name] = None
                elif loaded_sample is None:
                    targets[name] = load_target(record, annotations)
        return replace(sample, **targets)


class MissingMasksError(DataError):
    """Instance masks were requested from a dataset that has only boxes."""


@dataclass(frozen=True)
class TargetType:
    """The ground truth of one output type."""

    is_default: Callable[[AnnotationTable], bool]
    """Returns whether a table provides this output type when no task is requested."""
    error_message: str
    """The message if a task requires these targets and they are absent. `{root}` and `{task}` are substituted."""
    error_type: type[DataError] = DataError
    is_derivable: Callable[[InstanceAnnotations], bool] = lambda annotations: False
    """Returns whether the annotations of another task can provide these targets on request."""
    loaders: Mapping[str, Callable[[ImageRecord, InstanceAnnotations], Any]] = field(default_factory=dict)
    """The loader of each optional `Sample` attribute. The attribute is None in tasks without this output type."""


def _has_mostly_masks(table: AnnotationTable) -> bool:
    """Return whether at least half of the instances in `table` have a mask, estimated from at most 10,000."""
    has_shape = table.annotations[:: len(table.annotations) // 10_000 + 1].has_shape()
    return not table.is_semantic and bool(2 * has_shape.sum() >= max(len(has_shape), 1))


def _rasterize_masks(record: ImageRecord, annotations: InstanceAnnotations) -> NDArray[np.uint8]:
    """Return the box-aligned mask of each instance in `annotations`. The mask of a crowd region is all zeros."""
    crops = np.zeros((len(annotations), masks.MASK_CROP_SIZE, masks.MASK_CROP_SIZE), np.uint8)
    try:
        for index in np.flatnonzero(~annotations.crowd):
            crops[index] = masks.rasterize_crop(annotations.shapes[index], annotations.boxes[index])
    except PARSE_ERRORS as error:
        message = f"{record.annotation_file}: a mask of {record.name} is malformed ({error}). Fix the annotation."
        raise DataError(message, parameter="data", value=record.annotation_file) from None
    return crops


TARGET_TYPES: dict[OutputType, TargetType] = {
    BOXES: TargetType(
        lambda table: not table.is_semantic,
        "{root} contains class masks, so it does not support the task '{task}'. Use a deeplabv3 model.",
    ),
    MASKS: TargetType(
        _has_mostly_masks,
        "{root} has boxes but no masks, which the task '{task}' requires. Use a box model, such as fasterrcnn-r18.",
        MissingMasksError,
        is_derivable=lambda annotations: bool(annotations.has_shape().any()),
        loaders={"masks": _rasterize_masks},
    ),
    SEMANTIC: TargetType(
        lambda table: table.is_semantic,
        "{root} contains instances, not class masks, so it does not support the task '{task}'. Use a detector, or run "
        "`tercel convert --to masks`.",
        loaders={"label_map": lambda record, _: record.read_label_map() if record.read_label_map else None},
    ),
}
