"""COCO panoptic labels: a PNG of segment ids per image, and a JSON file that lists each segment's category."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.file_index import FileIndex
from tercel.data.files.paths import get_stem, infer_splits, normalize_class_name
from tercel.data.readers import coco
from tercel.data.readers.base import INSTANCE_TASKS, ReadContext, build_sources
from tercel.data.readers.class_mapping import ClassMapping
from tercel.data.readers.collector import InstanceRecord
from tercel.data.readers.instance_masks import InstanceMask, read_instances
from tercel.data.readers.mask_files import GRAY, MaskSummary, read_mask_values, summarize_masks, unpack_color
from tercel.errors import TercelError
from tercel.structures import IGNORE_INDEX
from tercel.utils.file_io import read_json

_PROBE_BYTES = 1 << 16


class _Segment(msgspec.Struct):
    id: int
    category_id: int
    iscrowd: bool = False


class _Annotation(msgspec.Struct):
    image_id: int | str
    file_name: str
    segments_info: list[_Segment]


class _Image(msgspec.Struct):
    id: int | str
    file_name: str


class _Category(msgspec.Struct):
    id: int
    name: str
    isthing: bool = True


class _PanopticFile(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass
class _PanopticLabels:
    records: list[ImageRecord]
    segments: dict[ImageRecord, dict[int, tuple[str, bool]]]
    """The class name and crowd flag of each pixel value, for each valid record."""
    categories: dict[str, _Category]


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    """Return the panoptic sources, and reserve their files. Call this before the COCO reader's `find_sources`."""
    files = [file_name for file_name in directory.find_label_files(".json") if _is_panoptic(directory, file_name)]
    directory.reserved.update(files)
    has_instances = bool(files and coco.find_sources(directory))
    if not files or (has_instances and not any(file_name.lower().endswith(".png") for file_name in directory.images)):
        return []
    sources = build_sources("coco", ("semantic",), _read_semantic, directory, files)
    return sources + build_sources("coco", INSTANCE_TASKS, _read_instances, directory, [] if has_instances else files)


def _is_panoptic(directory: DatasetDirectory, file_name: str) -> bool:
    """Search both ends of the file `file_name` for panoptic keys, since the image list may fill its first bytes."""
    content = directory.read_head(file_name, _PROBE_BYTES)
    if len(content) == _PROBE_BYTES:
        with suppress(OSError), (directory.root / file_name).open("rb") as file:
            file.seek(-_PROBE_BYTES, os.SEEK_END)
            content += file.read()
    return b'"segments_info"' in content and b'"categories"' in content


def _read_labels(context: ReadContext, json_files: list[str]) -> _PanopticLabels:
    directory = context.directory
    files = {name: read_json(directory.get_path(name), _PanopticFile) for name in json_files}
    png_index = FileIndex([name for name in directory.images if name.lower().endswith(".png")])
    masks = {
        name: [png_index.find_file(f"{get_stem(name)}/{annotation.file_name}", name) for annotation in file.annotations]
        for name, file in files.items()
    }
    mask_names = sorted({mask for file_masks in masks.values() for mask in file_masks if mask})
    mask_summaries = summarize_masks(directory, mask_names, context.config.max_megapixels)
    summaries = dict(zip(mask_names, mask_summaries, strict=True))
    image_index = FileIndex([name for name in directory.images if name not in summaries])
    labels = _PanopticLabels([], {}, {})
    for name, file in files.items():
        class_names = {category.id: normalize_class_name(category.name) for category in file.categories}
        categories = {normalize_class_name(category.name): category for category in file.categories}
        labels.categories = categories | labels.categories
        file_names = {str(image.id): image.file_name for image in file.images}
        for annotation, mask in zip(file.annotations, masks[name], strict=True):
            file_name = file_names.get(str(annotation.image_id), get_stem(annotation.file_name))
            image = image_index.find_file(file_name, name)
            record = ImageRecord(image or file_name, mask or name, None, annotation.image_id, infer_splits(name))
            record.is_missing = image is None
            labels.records.append(record)
            if mask is None:
                record.label_error = f"{name} references the panoptic mask {annotation.file_name}, which is missing."
            elif isinstance(summary := summaries[mask], TercelError):
                record.label_error = str(summary)
            else:
                try:
                    record.size, labels.segments[record] = summary.size, _map_segments(summary, annotation, class_names)
                except KeyError as error:
                    record.label_error = f"{mask} has the segment or category id {error}, which {name} does not list."
    return labels


def _map_segments(
    summary: MaskSummary, annotation: _Annotation, class_names: dict[int, str]
) -> dict[int, tuple[str, bool]]:
    """Return the (class name, crowd flag) of each pixel value in `summary`.

    A segment id is R + 256 G + 65536 B, or the value itself in a single-channel mask. Id 0 is void.
    """
    segments = {segment.id: segment for segment in annotation.segments_info}
    classes_by_value = {}
    for value in summary.counts:
        if summary.is_color or summary.palette:
            segment_id = int.from_bytes(unpack_color(summary.palette[value] if summary.palette else value), "little")
        else:  # an RGB mask with only gray pixels is decoded as one channel
            segment_id = value * GRAY if value * GRAY in segments else value
        if segment_id or 0 in segments:
            classes_by_value[value] = class_names[segments[segment_id].category_id], segments[segment_id].iscrowd
    return classes_by_value


def _read_semantic(context: ReadContext, json_files: list[str]) -> AnnotationTable:
    labels = _read_labels(context, json_files)
    classes = sorted(labels.categories, key=lambda class_name: labels.categories[class_name].id)
    class_indices = {class_name: index for index, class_name in enumerate(classes)}
    for record, segments in labels.segments.items():
        value_labels = {value: class_indices[class_name] for value, (class_name, _) in segments.items()}
        mask_path = context.directory.get_path(record.annotation_file)
        record.read_label_map = partial(_read_label_map, mask_path, value_labels)
    category_ids = [labels.categories[class_name].id for class_name in classes]
    if len(set(category_ids)) < len(classes):
        category_ids = list(range(len(classes)))
    return AnnotationTable(labels.records, classes, category_ids=category_ids, is_semantic=True, is_from_masks=True)


def _read_label_map(path: Path, value_labels: dict[int, int]) -> NDArray[np.int16]:
    indices = ClassMapping(dict.fromkeys(value_labels or [0], ""), frozenset()).map_to_labels(read_mask_values(path)[0])
    return np.array([*value_labels.values(), IGNORE_INDEX], np.int16)[indices]


def _read_instances(context: ReadContext, json_files: list[str]) -> AnnotationTable:
    labels = _read_labels(context, json_files)
    thing_ids = {class_name: category.id for class_name, category in labels.categories.items() if category.isthing}

    def make_instances(record: ImageRecord, instance_mask: InstanceMask) -> list[InstanceRecord]:
        return [
            replace(InstanceRecord.from_mask(class_name, instance_mask.shapes[value]), crowd=is_crowd)
            for value, (class_name, is_crowd) in labels.segments[record].items()
            if class_name in thing_ids and value in instance_mask.shapes
        ]

    classes = sorted(thing_ids, key=thing_ids.__getitem__)
    table = read_instances(context, list(labels.segments), make_instances).build_table(classes)
    table.records += [record for record in labels.records if record not in labels.segments]
    table.category_ids = sorted(thing_ids.values()) if len(set(thing_ids.values())) == len(thing_ids) else None
    table.is_from_masks = True
    return table
