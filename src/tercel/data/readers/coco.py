"""COCO JSON: official files, and the exports of Roboflow, CVAT, Label Studio and makesense."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, repeat
from operator import attrgetter, not_
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.data.annotations import NO_CLASS, AnnotationSource, AnnotationTable, ImageRecord, InstanceAnnotations
from tercel.data.diagnostics import PARSE_ERRORS, Diagnostics
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_stem, infer_split, infer_splits, normalize_class_name
from tercel.data.readers.base import INSTANCE_TASKS, ReadContext, build_sources, make_data_error
from tercel.data.readers.box_formats import MAX_COORDINATE
from tercel.data.readers.coco_boxes import resolve_boxes
from tercel.data.readers.collector import InstanceRecord, read_image_size
from tercel.data.readers.common import parse_declared_size
from tercel.data.readers.json_detection import find_json_files
from tercel.errors import TercelError, format_list
from tercel.utils.file_io import read_json

_RAW_NULL = msgspec.Raw(b"null")
_MISSING_BOX = (np.nan,) * 4
_SIZE_SAMPLE_COUNT = 50
_NON_INSTANCE_STEM = re.compile(r"captions|person_keypoints|panoptic|stuff|image_info")
# A list of polygons whose first polygon has at least 3 points. Such a shape is parsed lazily.
_match_valid_polygons = re.compile(rb"\[\s*+\[" + rb"[^],]*+," * 5).match
_match_empty_shape = re.compile(rb"null|\[\s*]").match
_search_rotation = re.compile(rb'"rotation"\s*:\s*(-?\d{1,3}(\.\d+)?)\s*[,}]').search


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None
    height: float | None = None
    width: float | None = None


class _Category(msgspec.Struct):
    id: int | str
    name: str | int | None = None
    supercategory: Any = None
    keypoints: Any = None


class _Annotation(msgspec.Struct, gc=False):
    """A COCO annotation without its `id`, which is unused and often 0 or duplicated."""

    image_id: int | str
    category_id: int | str | None = None
    bbox: tuple[float, ...] | None = None
    bbox_mode: int | float | str | None = None
    segmentation: msgspec.Raw = _RAW_NULL
    area: float | None = None
    iscrowd: bool | float | None = None
    attributes: msgspec.Raw = _RAW_NULL


class _CocoFile(msgspec.Struct):
    images: list[_Image] | None = None
    annotations: list[_Annotation] | None = None
    categories: list[_Category] = []
    info: Any = None


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    json_files = find_json_files(directory, "coco")
    json_files = [path for path in json_files if not _NON_INSTANCE_STEM.match(get_stem(path))] or json_files
    return build_sources("coco", INSTANCE_TASKS, _read_table, directory, json_files)


def _read_table(context: ReadContext, file_names: list[str]) -> AnnotationTable:
    directory = context.directory
    for file_name in find_json_files(directory, None):
        if infer_split(file_name):  # raise for a corrupt val.json, instead of silently omitting the split
            read_json(directory.get_path(file_name))
    coco_files = _parse_files(context, file_names)
    classes = _collect_classes(list(coco_files.values()), context.diagnostics)
    table = AnnotationTable([], list(classes), category_ids=_assign_unique_ids(classes))
    if any(category.keypoints for file in coco_files.values() for category in file.categories):
        context.diagnostics.notes.append("The categories declare keypoints, which are ignored; their boxes are read.")
    annotation_chunks = []
    for file_name in list(coco_files):
        file = coco_files.pop(file_name)
        table.is_label_studio |= isinstance(file.info, dict) and file.info.get("contributor") == "Label Studio"
        records = _create_image_records(directory, file_name, file.images or [])
        annotations = _read_annotations(context, file_name, file, records, table.classes)
        annotations = _resolve_crowd_flags(context, file_name, file, annotations)
        annotation_chunks.append(replace(annotations, image_indices=annotations.image_indices + len(table.records)))
        table.records += records
    table.annotations = InstanceAnnotations.concatenate(annotation_chunks)
    return table


def _parse_files(context: ReadContext, file_names: list[str]) -> dict[str, _CocoFile]:
    """Parse the files in `file_names`, training split first. Skip files that combine the per-split files."""
    splits = {infer_split(path) for path in file_names}
    if {"train", "val"} <= splits:
        redundant_names = [path for path in file_names if infer_split(path) in (None, "trainval")]
        context.diagnostics.add_warning("Annotation files that belong to no single split were skipped", redundant_names)
        file_names = [path for path in file_names if path not in redundant_names]
    file_names = sorted(file_names, key=lambda path: infer_split(path) != "train")
    files = {path: read_json(context.directory.get_path(path), _CocoFile) for path in file_names}
    for path, file in list(files.items()):
        if file.annotations is None and (infer_split(path) in (None, "test")) and len(files) > 1:
            context.diagnostics.add_warning("JSON files with no annotations were skipped", [path])
            del files[path]
        elif file.images is None or file.annotations is None:
            key = "images" if file.images is None else "annotations"
            raise make_data_error(context.directory.get_path(path), f"has no '{key}' list. Export it again as COCO.")
    return files


def _get_category_name(category: _Category) -> str:
    return normalize_class_name(category.id if category.name is None else category.name)


def _collect_classes(files: list[_CocoFile], diagnostics: Diagnostics) -> dict[str, int | str]:
    """Return the category id of each class name in `files`. If the splits' ids differ, the training ids are used."""
    category_ids: dict[str, int | str] = {}
    dropped_names = []
    for file in files:
        used_ids = {str(key) for key in set(_iterate_field(file.annotations or [], "category_id")) if key is not None}
        if not file.categories:
            file.categories = [_Category(int(key) if key.isdecimal() else key) for key in used_ids]
        parent_names = {str(category.supercategory) for category in file.categories}
        for category in sorted(file.categories, key=lambda category: (isinstance(category.id, str), category.id)):
            class_name = _get_category_name(category)
            if category.supercategory == "none" and class_name in parent_names and str(category.id) not in used_ids:
                dropped_names.append(class_name)
            else:
                category_ids.setdefault(class_name, category.id)
    diagnostics.add_repair("Roboflow's unused parent category was dropped", dict.fromkeys(dropped_names))
    return category_ids


def _assign_unique_ids(classes: dict[str, int | str]) -> list[int]:
    """Return an integer id for each of `classes`. Non-numeric and duplicate ids are replaced by unused ones."""
    declared_ids = [int(raw_id) if str(raw_id).lstrip("-").isdecimal() else None for raw_id in classes.values()]
    unique_ids: dict[int, None] = {}
    max_id = max((category_id for category_id in declared_ids if category_id is not None), default=0)
    for category_id in declared_ids:
        if category_id is None or category_id in unique_ids:
            category_id = max_id = max_id + 1
        unique_ids[category_id] = None
    return list(unique_ids)


def _create_image_records(directory: DatasetDirectory, file_name: str, images: list[_Image]) -> list[ImageRecord]:
    splits, parse_size, records = infer_splits(file_name), cache(parse_declared_size), []
    for image in images:
        declared_path = image.file_name or image.coco_url or str(image.id)
        path, size = directory.index.find_file(declared_path, file_name), parse_size(image.height, image.width)
        records.append(ImageRecord(path or declared_path, file_name, size, image.id, splits, is_missing=not path))
    return records


def _iterate_field(rows: list[_Annotation], field_name: str) -> Iterator[Any]:
    """Iterate over `field_name` of `rows` without a Python-level loop, since there may be millions."""
    return map(attrgetter(field_name), rows)


def _map_ids_to_indices(rows: list[_Annotation], field_name: str, index_by_id: dict[Any, int]) -> NDArray[np.int64]:
    """Map each row's `field_name` through `index_by_id`, comparing as strings if needed. Unknown ids map to -1."""
    indices = np.fromiter(map(index_by_id.get, _iterate_field(rows, field_name), repeat(-1)), np.int64, len(rows))
    if len(unmatched := np.flatnonzero(indices < 0)):
        index_by_text = {str(key): index for key, index in index_by_id.items()}
        indices[unmatched] = [index_by_text.get(str(getattr(rows[i], field_name)), -1) for i in unmatched.tolist()]
    return indices


def _read_bboxes(rows: list[_Annotation]) -> NDArray[np.float64]:
    """Return the (N, 4) raw bbox values of `rows`, with NaN where they are missing or invalid."""
    raw_boxes = [box if box and len(box) == 4 else _MISSING_BOX for box in _iterate_field(rows, "bbox")]
    boxes = np.fromiter(chain.from_iterable(raw_boxes), float, 4 * len(rows)).reshape(-1, 4)
    boxes[np.flatnonzero(abs(boxes) >= MAX_COORDINATE) // 4] = np.nan
    return boxes


def _get_image_sizes(
    directory: DatasetDirectory, records: list[ImageRecord], image_indices: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the width and height (or NaN) of `records` at `image_indices`. Decode a sample if all are unknown."""
    sizes = [record.size or (np.nan, np.nan) for record in records]
    if not any(record.size for record in records):
        for index in range(0, len(records), len(records) // _SIZE_SAMPLE_COUNT + 1):
            with suppress(TercelError):  # reported by the image checks
                if not records[index].is_missing:
                    sizes[index] = read_image_size(directory, replace(records[index]))
    return np.array([*sizes, (np.nan, np.nan)], float)[image_indices, ::-1]  # an unknown image has index -1


def _read_annotations(
    context: ReadContext, path: str, file: _CocoFile, records: list[ImageRecord], classes: list[str]
) -> InstanceAnnotations:
    diagnostics = context.diagnostics
    rows = file.annotations or []
    index_by_image_id = {record.id: index for index, record in enumerate(records)}
    if len(index_by_image_id) < len(records):
        duplicate_ids = [record.id for index, record in enumerate(records) if index_by_image_id[record.id] != index]
        raise make_data_error(path, f"has images with the same id: {format_list(duplicate_ids)}. Make the ids unique.")
    class_indices = {class_name: index for index, class_name in enumerate(classes)}
    labels = {category.id: class_indices.get(_get_category_name(category), NO_CLASS) for category in file.categories}
    category_names = {category.id: _get_category_name(category) for category in file.categories}
    for category in file.categories:
        class_name, last_name = _get_category_name(category), category_names[category.id]
        if class_name != last_name and class_name in class_indices:
            problem = f"is ambiguous: the categories '{class_name}' and '{last_name}' have the same id {category.id}."
            raise make_data_error(path, problem, "Make the ids unique.")
    image_indices = _map_ids_to_indices(rows, "image_id", index_by_image_id)
    boxes, row_labels = _read_bboxes(rows), _map_ids_to_indices(rows, "category_id", labels)
    crowd, difficult = np.fromiter(_iterate_field(rows, "iscrowd"), bool, len(rows)), np.zeros(len(rows))
    areas, shapes = np.fromiter(_iterate_field(rows, "area"), float, len(rows)), _iterate_field(rows, "segmentation")
    annotations = InstanceAnnotations.from_columns(image_indices, boxes, row_labels, crowd, difficult, areas, shapes)
    has_image = annotations.image_indices >= 0
    locations = [path] * int((~has_image).sum())
    diagnostics.add_repair("Annotations of images that the file does not list were dropped", locations)
    bad_rows = np.flatnonzero(np.fromiter(map(not_, map(_match_valid_polygons, annotations.shapes)), bool, len(rows)))
    is_empty = np.fromiter(map(bool, map(_match_empty_shape, annotations.shapes[bad_rows])), bool, len(bad_rows))
    annotations.shapes[bad_rows[is_empty]] = None
    get_image_sizes = partial(_get_image_sizes, context.directory, records, annotations.image_indices)
    bbox_modes = list(_iterate_field(rows, "bbox_mode"))
    resolve_boxes(annotations, bbox_modes, get_image_sizes, context.config.box_format, path, diagnostics)
    needs_repair = np.isnan(annotations.boxes[:, 0]) | (annotations.labels < 0)
    needs_repair[bad_rows[~is_empty]] = True
    for index in np.flatnonzero(has_image & needs_repair).tolist():
        record = records[annotations.image_indices[index]]
        try:
            _repair_annotation(annotations, index, rows[index], record, diagnostics)
        except PARSE_ERRORS as error:
            record.label_error = f"{path}: annotation {index + 1}, of {record.name}, is malformed: {error}. Fix it."
    if _is_from_cvat(file):
        _rotate_boxes(annotations, rows)
    is_valid = has_image & ~np.isnan(annotations.boxes[:, 0]) & (annotations.labels >= 0)
    return annotations if is_valid.all() else annotations[is_valid]


def _repair_annotation(
    annotations: InstanceAnnotations, index: int, row: _Annotation, record: ImageRecord, diagnostics: Diagnostics
) -> None:
    """Validate and repair `annotations[index]` in place. A missing bbox is computed from the segmentation."""
    locations = [f"{record.annotation_file} ({record.name})"]
    if annotations.labels[index] < 0:
        raise ValueError(f"its category_id {row.category_id} is not among the file's categories")
    if row.bbox and np.isnan(annotations.boxes[index]).any():
        raise ValueError(f"its bbox {list(row.bbox)} is not a valid [x, y, width, height]")
    shape = annotations.shapes[index] = masks.parse_shape(annotations.shapes[index])
    if isinstance(shape, dict):
        shape = annotations.shapes[index] = masks.validate_rle(shape, record.size)
    elif shape is None and re.search(rb"\d", row.segmentation):
        diagnostics.add_repair("Polygons with fewer than 3 points were dropped, and their boxes kept", locations)
    if not row.bbox:
        if shape is None:
            diagnostics.add_repair("Annotations with neither a box nor a mask were dropped", locations)
        elif isinstance(shape, dict):
            annotations.boxes[index] = masks.measure_rle(shape)[0]
        else:
            points = np.concatenate(shape).astype(float).reshape(-1, 2)
            annotations.boxes[index] = [*points.min(0), *points.max(0)]


def _resolve_crowd_flags(
    context: ReadContext, file_name: str, file: _CocoFile, annotations: InstanceAnnotations
) -> InstanceAnnotations:
    """Apply the `crowds` setting. By default, clear iscrowd in CVAT exports, which set it on every brush mask."""
    config = context.config
    if config.crowds == "ignore" or not annotations.crowd.any():
        return annotations
    if config.crowds == "objects" or _is_from_cvat(file):
        message = "Masks with iscrowd=1 were read as objects, since CVAT sets it on all brush masks"
        locations = [] if config.crowds else [file_name] * int(annotations.crowd.sum())
        context.diagnostics.add_repair(f"{message} (else --crowds ignore)", locations)
        return replace(annotations, crowd=np.zeros_like(annotations.crowd))
    if annotations.crowd.all():
        problem = "has iscrowd=1 in every annotation. That marks ignore regions, so no object remains."
        remedy = "Pass --crowds objects if they are single objects."
        raise make_data_error(context.directory.get_path(file_name), problem, remedy)
    return annotations


def _is_from_cvat(file: _CocoFile) -> bool:
    """Return whether `file` has CVAT's empty `info` block or its `occluded` or `rotation` attributes."""
    empty_info = dict.fromkeys(("contributor", "date_created", "description", "url", "version", "year"), "")
    rows = (file.annotations or [])[:100]
    return file.info == empty_info or any(re.search(rb'"(occluded|rotation)"', row.attributes) for row in rows)


def _rotate_boxes(annotations: InstanceAnnotations, rows: list[_Annotation]) -> None:
    """Apply CVAT's `rotation` attribute in place. CVAT writes the bbox before rotation."""
    for index, row in enumerate(rows):
        may_be_rotated = row.attributes is not _RAW_NULL and annotations.shapes[index] is None
        angle_match = may_be_rotated and _search_rotation(row.attributes)
        if angle_match and float(angle_match[1]) % 360 and (abs(annotations.boxes[index]) < MAX_COORDINATE / 2).all():
            instance = InstanceRecord.from_rectangle("", annotations.boxes[index].tolist(), float(angle_match[1]))
            annotations.boxes[index], annotations.shapes[index] = instance.box, instance.shape
            annotations.areas[index] = np.nan
