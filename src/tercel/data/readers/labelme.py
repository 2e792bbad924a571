"""LabelMe and X-AnyLabeling JSON: one file per image, which may embed the image."""

import base64
import binascii
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tercel import masks
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_stem, is_image, normalize_class_name
from tercel.data.imaging import image_io
from tercel.data.readers import common
from tercel.data.readers.base import INSTANCE_TASKS, ReadContext, build_sources, make_data_error
from tercel.data.readers.collector import AnnotationCollector, InstanceRecord, merge_groups
from tercel.data.readers.json_detection import find_json_files
from tercel.data.readers.occlusion import subtract_occluders
from tercel.utils.file_io import read_json

_BACKGROUND_LABEL = "_background_"


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    labelme_files = find_json_files(directory, "labelme")
    if not labelme_files:
        return []
    corrupt_files = [name for name in find_json_files(directory, None) if directory.index.has_stem(get_stem(name))]
    sources = build_sources("labelme", INSTANCE_TASKS, _read_table, directory, sorted(labelme_files + corrupt_files))
    return [replace(source, example_file=labelme_files[0]) for source in sources]


def _read_table(context: ReadContext, file_names: list[str]) -> AnnotationTable:
    collector = AnnotationCollector(context.diagnostics)
    for file_name in file_names:
        collector.add_image(ImageRecord(file_name, file_name), partial(_read_file, context))
    unlabeled_images = common.resolve_pairs(context.directory, collector.records)
    context.diagnostics.add_warning("Images with no LabelMe file were skipped", unlabeled_images)
    return collector.build_table(*common.read_object_classes(context.directory))


def _read_file(context: ReadContext, record: ImageRecord) -> list[InstanceRecord]:
    directory = context.directory
    document = read_json(directory.get_path(record.annotation_file), dict[str, Any])
    declared_path = str(document.get("imagePath") or "")
    image_paths = [declared_path] if is_image(declared_path) else []
    # imagePath is stale if both files were renamed, so it takes precedence only if the stems match.
    stem = get_stem(record.annotation_file)
    preferred_paths = image_paths if get_stem(declared_path.replace("\\", "/")) == stem else []
    common.locate_image(record, directory, *preferred_paths, stem, *image_paths)
    if record.is_missing and document.get("imageData"):
        record.name, record.is_missing = record.annotation_file, False
        record.read_embedded_image = partial(_read_embedded_image, directory.get_path(record.annotation_file))
    record.size = common.parse_declared_size(document.get("imageHeight"), document.get("imageWidth"))
    instances = [(_parse_shape(shape, record), shape.get("group_id")) for shape in document["shapes"]]
    locations = (record.annotation_file for instance, _ in instances if instance is None)
    context.diagnostics.add_repair(common.NO_AREA_MESSAGE, locations)
    layers = [(instance, group) for instance, group in instances if instance]
    layers = subtract_occluders(context, layers, lambda name: name == _BACKGROUND_LABEL, True, record)
    return merge_groups(layers, record.size)


def _read_embedded_image(path: Path) -> bytes:
    try:
        return base64.b64decode(read_json(path)["imageData"])
    except (binascii.Error, TypeError, ValueError):
        raise make_data_error(path, "has corrupt imageData. Put the image in the same directory.") from None


def _parse_shape(shape: dict[str, Any], record: ImageRecord) -> InstanceRecord | None:
    """Parse `shape`, including `difficult` (a key in X-AnyLabeling, a flag in LabelMe). None if it has no area."""
    instance = _parse_geometry(shape, record)
    flags = shape["flags"] if isinstance(shape.get("flags"), dict) else {}
    is_difficult = str(shape.get("difficult") or flags.get("difficult")).lower() in ("true", "1")
    return instance and replace(instance, difficult=is_difficult)


def _parse_geometry(shape: dict[str, Any], record: ImageRecord) -> InstanceRecord | None:
    label = normalize_class_name(shape.get("label"))
    class_name, shape_type = None if label == "__ignore__" else label, shape.get("shape_type") or "polygon"
    points = np.asarray(shape["points"], float).reshape(-1, 2)
    if shape_type in ("rectangle", "cuboid"):
        return InstanceRecord(class_name, [*points.min(0), *points.max(0)])
    if shape_type == "circle":
        return InstanceRecord.from_ellipse(class_name, points[0], [math.dist(points[0], points[1])] * 2)
    if shape_type == "ellipse" and len(points) == 4:  # the corners of its rotated bounding box
        radii = [math.dist(points[0], points[1]) / 2, math.dist(points[0], points[3]) / 2]
        dx, dy = points[1] - points[0]
        return InstanceRecord.from_ellipse(class_name, points.mean(0), radii, math.degrees(math.atan2(dy, dx)))
    if shape_type == "mask":
        if record.size is None:
            raise KeyError("imageHeight")
        pixels = image_io.decode_image(base64.b64decode(shape["mask"]), record.annotation_file)[..., 0] > 0
        left, top = (int(value) for value in points.min(0))
        return InstanceRecord.from_mask(class_name, masks.encode_patch((pixels, left, top), record.size))
    if shape_type in ("polygon", "quadrilateral", "oriented_rectangle", "rotation"):
        return InstanceRecord.from_polygon(class_name, points) if len(points) >= 3 else None
    if shape_type in ("point", "points", "line", "linestrip"):
        return None
    problem = f"has the unsupported shape_type {shape_type!r} with {len(points)} points."
    raise make_data_error(record.annotation_file, problem, "Redraw it as a polygon.")
