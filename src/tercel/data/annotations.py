"""The result of an annotation reader: a list of image records, and their instances in columnar form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import is_not
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.config import DataConfig
from tercel.data.diagnostics import Diagnostics
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.drawing import Color
from tercel.masks import Rle, Size, measure_rle, parse_shape, to_rle
from tercel.structures import FIELD_TYPES, Instances, Sample
from tercel.tasks import Task

NO_CLASS = -1
"""The label of a region that is ignored for every class."""


@dataclass(slots=True, eq=False)
class ImageRecord:
    """The metadata of one image, without its pixels."""

    name: str
    """The path relative to the dataset's directory; for a missing image, as written in the annotation file."""
    annotation_file: str
    """The file that annotates the image."""
    size: Size | None = None
    """The size that the annotations refer to. After EXIF alignment, it is the upright image's size."""
    id: int | str | None = None
    splits: tuple[str, ...] = ()
    """Set by the readers of formats that declare splits."""
    is_normalized: bool = False
    """Whether coordinates are relative to `size`, and must be rescaled to the decoded image's size."""
    is_missing: bool = False
    image_error: str | None = None
    label_error: str | None = None
    read_embedded_image: Callable[[], bytes] | None = None
    """Returns the encoded image, if it is embedded in the annotation file."""
    read_label_map: Callable[[], NDArray[np.int16]] | None = None
    load_sample: Callable[[PixelMapping], Sample] | None = None
    """Returns the complete sample, if it comes from a Python sequence."""
    fetch_image: Callable[[PixelMapping], NDArray[np.uint8]] | None = None
    """Returns the image of a Python sequence's item, and raises if its digest differs from `digest`."""
    digest: bytes | None = None
    fingerprint: bytes = b""
    """Identifies the decoded content; see `compute_fingerprint`."""

    @property
    def error(self) -> str | None:
        return self.label_error or self.image_error


@dataclass(frozen=True, eq=False)
class InstanceAnnotations:
    """N instances in columnar form, sorted by image index."""

    image_indices: NDArray[np.int64]
    """(N,) indices into the image records."""
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    """Pascal VOC's flag: the instance is used in training and ignored in evaluation."""
    areas: NDArray[np.float64]
    """The annotated areas in pixels, or NaN."""
    shapes: NDArray[np.object_]
    """(N,) `Shape`s."""
    z_orders: NDArray[np.int64]
    """CVAT's z-order of each instance. In a label map, a higher value occludes a lower one."""
    extra_fields: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Other (N, ...) columns by their names in `FIELD_TYPES`, which become `Sample.extra_fields`."""

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, index: Any) -> "InstanceAnnotations":
        columns = {name: column[index] for name, column in vars(self).items() if name != "extra_fields"}
        extra_fields = {name: FIELD_TYPES[name].select(column, index) for name, column in self.extra_fields.items()}
        return InstanceAnnotations(**columns, extra_fields=extra_fields)

    @property
    def instances(self) -> Instances:
        """`boxes` and `extra_fields`, without a copy. Geometric transforms apply to these."""
        return Instances({"boxes": self.boxes, **self.extra_fields})

    def with_instances(self, instances: Instances) -> "InstanceAnnotations":
        """Return a copy with the `boxes` and `extra_fields` of `instances`."""
        extra_fields = dict(instances.fields)
        return replace(self, boxes=extra_fields.pop("boxes"), extra_fields=extra_fields)

    @classmethod
    def from_columns(
        cls, image_indices: Any, boxes: Any, labels: Any, crowd: Any, is_difficult: Any, areas: Any, shapes: Any
    ) -> "InstanceAnnotations":
        image_indices, labels = np.asarray(image_indices, np.int64), np.asarray(labels, np.int64)
        boxes, areas = np.asarray(boxes, np.float64).reshape(-1, 4), np.asarray(areas, np.float64)
        crowd, is_difficult = np.asarray(crowd, bool), np.asarray(is_difficult, bool)
        shapes, z_orders = np.fromiter(shapes, object, len(image_indices)), np.zeros(len(image_indices), np.int64)
        return cls(image_indices, boxes, labels, crowd, is_difficult, areas, shapes, z_orders)

    @classmethod
    def concatenate(cls, parts: Sequence["InstanceAnnotations"]) -> "InstanceAnnotations":
        """Concatenate `parts` and sort the result stably by image index."""
        parts = parts or [cls.from_columns(*[[]] * 7)]
        merged_table = parts[0]
        if len(parts) > 1:
            names = vars(merged_table).keys() - {"extra_fields"}
            columns: dict[str, Any] = {name: np.concatenate([vars(part)[name] for part in parts]) for name in names}
            merged_table = cls(**columns).with_instances(Instances.concatenate([part.instances for part in parts]))
        # Unique keys make the faster unstable sort stable.
        return merged_table[(merged_table.image_indices * len(merged_table) + np.arange(len(merged_table))).argsort()]

    def get_image_offsets(self, image_count: int) -> NDArray[np.int64]:
        """Return (image_count + 1,) offsets: the instances of image i are the rows offsets[i]:offsets[i + 1]."""
        return self.image_indices.searchsorted(np.arange(image_count + 1))

    def get_area(self, index: int, size: Size) -> float:
        """Return the annotated area of the instance `index`, else its mask area, else its box area."""
        if self.areas[index] > 0:
            return float(self.areas[index])
        rle = to_rle(self.shapes[index], size) if min(size) else None
        x1, y1, x2, y2 = self.boxes[index].tolist()
        return measure_rle(rle)[1] if rle else (x2 - x1) * (y2 - y1)

    def get_rle(self, index: int, size: Size) -> Rle:
        """Return the RLE mask of the instance `index` in an image of `size`, or of its box if it has no mask."""
        shape = parse_shape(self.shapes[index]) or [np.ravel(get_box_corners(self.boxes[index])).tolist()]
        return to_rle(shape, size) or {}

    def has_shape(self) -> NDArray[np.bool_]:
        return np.fromiter(map(is_not, self.shapes, repeat(None)), bool, len(self))


@dataclass(eq=False)
class AnnotationTable:
    records: list[ImageRecord]
    classes: list[str]
    annotations: InstanceAnnotations = field(default_factory=lambda: InstanceAnnotations.concatenate([]))
    category_ids: list[int] | None = None
    """The id of each class in the annotation files. Default: consecutive from 1."""
    colors: list[Color] | None = None
    """The color of each class in the mask files."""
    is_semantic: bool = False
    is_from_masks: bool = False
    """Whether the annotations are mask images, whose size determines their coordinate frame."""
    is_label_studio: bool = False
    """Label Studio's COCO export declares the stored size of EXIF-rotated images, and scales polygons by it."""
    pixel_mapping: PixelMapping = field(default_factory=PixelMapping)
    """Set after the images are inspected."""


@dataclass(frozen=True)
class AnnotationSource:
    """An annotation format that was detected in a dataset directory, and its reader."""

    format: str
    tasks: tuple[Task, ...]
    """The tasks that it supports, with its primary task first."""
    example_file: str
    """One of the source's files, for use in messages."""
    read: Callable[[DataConfig, Diagnostics], AnnotationTable]


def get_box_corners(box: Sequence[float]) -> list[list[float]]:
    x1, y1, x2, y2 = box
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]
