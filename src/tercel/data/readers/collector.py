"""Incremental construction of an `AnnotationTable` from the shapes that annotation tools write."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tercel.data.annotations import NO_CLASS, AnnotationTable, ImageRecord, InstanceAnnotations, get_box_corners
from tercel.data.diagnostics import PARSE_ERRORS, Diagnostics
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import normalize_class_name
from tercel.data.imaging import image_io
from tercel.data.readers.box_formats import MAX_COORDINATE
from tercel.errors import TercelError
from tercel.masks import Shape, Size, measure_rle, merge_shapes, parse_shape
from tercel.utils.file_io import read_bytes


@dataclass(frozen=True, slots=True)
class InstanceRecord:
    """One annotated instance, before it is added to the columns of an `AnnotationTable`."""

    name: str | None
    """The class name. None marks an ignore region."""
    box: Sequence[float]
    shape: Shape = None
    crowd: bool = False
    difficult: bool = False
    z_order: int = 0

    def __post_init__(self) -> None:
        if len(self.box) != 4 or not all(abs(coordinate) < MAX_COORDINATE for coordinate in self.box):
            raise ValueError(f"{[*map(float, self.box)]} is not a valid box of 4 values within ±{MAX_COORDINATE:g}")
        if self.name is not None:
            object.__setattr__(self, "name", normalize_class_name(self.name))

    @classmethod
    def from_polygon(cls, class_name: str | None, points: Any) -> "InstanceRecord":
        """Create an instance from (K, 2) `points`. Fewer than 3 points yield a box without a mask."""
        points = np.asarray(points, float).reshape(-1, 2)
        return cls(class_name, [*points.min(0), *points.max(0)], parse_shape([points.ravel().tolist()]))

    @classmethod
    def from_ellipse(
        cls, class_name: str | None, center: Sequence[float], radii: Sequence[float], degrees: float = 0
    ) -> "InstanceRecord":
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        points = np.stack([np.cos(angles), np.sin(angles)], 1) * radii + center
        return cls.from_rotated_polygon(class_name, points, center, degrees)

    @classmethod
    def from_rectangle(
        cls, class_name: str | None, box: Sequence[float], degrees: float, pivot: Any = None
    ) -> "InstanceRecord":
        """Create a box, or a polygon if it is rotated by `degrees` about `pivot` (default: the box center)."""
        if not degrees % 360:
            return cls(class_name, box)
        pivot = np.reshape(box, (2, 2)).mean(0) if pivot is None else pivot
        return cls.from_rotated_polygon(class_name, get_box_corners(box), pivot, degrees)

    @classmethod
    def from_rotated_polygon(cls, class_name: str | None, points: Any, pivot: Any, degrees: float) -> "InstanceRecord":
        """Create a polygon from `points` rotated clockwise by `degrees` about `pivot`, in image coordinates."""
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        return cls.from_polygon(class_name, (np.asarray(points) - pivot) @ [[cos, sin], [-sin, cos]] + pivot)

    @classmethod
    def from_mask(cls, class_name: str | None, rle: dict[str, Any]) -> "InstanceRecord":
        return cls(class_name, measure_rle(rle)[0], rle)


def read_image_size(directory: DatasetDirectory, record: ImageRecord) -> Size:
    """Return `record.size`, after setting it from the image if the labels do not declare it."""
    if record.size is None:
        read_embedded = record.read_embedded_image
        content = read_embedded() if read_embedded else read_bytes(directory.get_path(record.name))
        record.size = image_io.decode_image(content, record.name).shape[:2]
    return record.size


def merge_groups(instances: Sequence[tuple[InstanceRecord, Any]], size: Size | None) -> list[InstanceRecord]:
    """Merge the (instance, group id) pairs that have the same class and group id. A group id of None never merges."""
    groups: dict[Any, list[InstanceRecord]] = {}
    for index, (instance, group_id) in enumerate(instances):
        groups.setdefault(index if group_id is None else (instance.name, group_id), []).append(instance)
    merged_instances = []
    for first_part, *other_parts in groups.values():
        if other_parts:
            parts = [first_part, *other_parts]
            points = np.reshape([part.box for part in parts], (-1, 2))
            shapes = [part.shape or [np.ravel(get_box_corners(part.box)).tolist()] for part in parts]
            shape = merge_shapes(shapes, size or (0, 0)) if any(part.shape for part in parts) else None
            z_order = max(part.z_order for part in parts)
            first_part = replace(first_part, box=[*points.min(0), *points.max(0)], shape=shape, z_order=z_order)
        merged_instances.append(first_part)
    return merged_instances


class AnnotationCollector:
    """Builder of an `AnnotationTable`, one image at a time."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self.diagnostics = diagnostics
        self.records: list[ImageRecord] = []
        self._rows: list[tuple[int, InstanceRecord]] = []

    def add_image(self, record: ImageRecord, read_instances: Callable[[ImageRecord], Sequence[InstanceRecord]]) -> None:
        """Add `record` with the result of `read_instances`. If that raises, set `record.label_error`."""
        try:
            self._rows += [(len(self.records), instance) for instance in read_instances(record)]
        except TercelError as error:
            record.label_error = str(error)
        except PARSE_ERRORS as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            record.label_error = f"{record.annotation_file} has malformed labels for {record.name}: {reason}. Fix them."
        self.records.append(record)

    def count_classes(self) -> Counter[str]:
        return Counter(instance.name for _, instance in self._rows if instance.name is not None)

    def build_table(self, declared_classes: Sequence[str] = (), classes_file: str = "") -> AnnotationTable:
        """Build the table. Its classes are `declared_classes` in order, followed by the undeclared ones, sorted."""
        class_counts, declared_classes = self.count_classes(), [*map(normalize_class_name, declared_classes)]
        undeclared_classes = sorted(class_counts.keys() - set(declared_classes))
        if declared_classes:
            locations = (f"'{class_name}' with {class_counts[class_name]} objects" for class_name in undeclared_classes)
            self.diagnostics.add_warning(f"Classes that {classes_file} does not list were added", locations)
        classes = list(dict.fromkeys([*declared_classes, *undeclared_classes]))
        class_indices: dict[str | None, int] = {class_name: index for index, class_name in enumerate(classes)}
        instances = [instance for _, instance in self._rows]
        image_indices, areas = [image_index for image_index, _ in self._rows], np.full(len(instances), np.nan)
        boxes, shapes = [instance.box for instance in instances], [instance.shape for instance in instances]
        labels = [class_indices.get(instance.name, NO_CLASS) for instance in instances]
        crowd = [instance.crowd or instance.name is None for instance in instances]
        difficult = [instance.difficult for instance in instances]
        annotations = InstanceAnnotations.from_columns(image_indices, boxes, labels, crowd, difficult, areas, shapes)
        z_orders = np.array([instance.z_order for instance in instances], np.int64)
        return AnnotationTable(self.records, classes, replace(annotations, z_orders=z_orders))
