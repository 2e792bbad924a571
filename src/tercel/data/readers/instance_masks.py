"""Instance masks, in which each object has a distinct value. 0 is background; 255 is void, as in VOC."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.diagnostics import Diagnostics
from tercel.data.files import cache
from tercel.data.files.directory import DatasetDirectory
from tercel.data.readers import class_masks
from tercel.data.readers.base import INSTANCE_TASKS, MaskPair, ReadContext, build_sources, make_data_error
from tercel.data.readers.collector import AnnotationCollector, InstanceRecord
from tercel.data.readers.common import NO_MASK_MESSAGE, create_records, read_object_classes, resolve_pairs
from tercel.data.readers.mask_files import check_single_page_image, read_mask_values
from tercel.data.readers.mask_pairs import find_mask_pairs, get_additional_masks
from tercel.errors import DataError, TercelError
from tercel.tasks import MASKS, SEMANTIC, Task


class InstanceMask(msgspec.Struct, frozen=True, array_like=True):
    """The RLE of each instance in one mask file, by pixel value."""

    size: masks.Size
    shapes: dict[int, dict[str, Any]]
    is_lossy: bool
    page_count: int


def find_sources(directory: DatasetDirectory, task: Task | None) -> list[AnnotationSource]:
    pairs = find_mask_pairs(directory, MASKS, task)
    return build_sources("masks", INSTANCE_TASKS, _read_table, directory, pairs)


def read_instances(
    context: ReadContext,
    records: list[ImageRecord],
    make_instances: Callable[[ImageRecord, InstanceMask], list[InstanceRecord]],
) -> AnnotationCollector:
    """Encode the mask file of each of `records` as RLE, and collect the results of `make_instances`."""
    directory = context.directory

    def encode_mask(file_name: str) -> InstanceMask:
        values, properties = read_mask_values(directory.get_path(file_name), context.config.max_megapixels)
        shapes = {} if properties["is_lossy"] else masks.encode_id_map(values)
        return InstanceMask(values.shape, shapes, properties["is_lossy"], properties["page_count"])

    def read_image_instances(instance_mask: InstanceMask | TercelError, record: ImageRecord) -> list[InstanceRecord]:
        if isinstance(instance_mask, TercelError):
            raise instance_mask
        if instance_mask.is_lossy:
            raise make_data_error(record.annotation_file, "is a JPEG, which changes pixel values. Export masks as PNG.")
        if instance_mask.page_count > 1:
            check_single_page_image(directory, record)
        record.size = instance_mask.size
        return make_instances(record, instance_mask)

    mask_names = [record.annotation_file for record in records]
    collector = AnnotationCollector(context.diagnostics)
    title = "Reading instance masks"
    results = cache.map_files_cached(title, directory.root, mask_names, encode_mask, InstanceMask, cache.hash_file)
    for record, instance_mask in zip(records, results, strict=True):
        collector.add_image(record, partial(read_image_instances, instance_mask))
    return collector


def _read_table(context: ReadContext, pairs: list[MaskPair]) -> AnnotationTable:
    directory, config = context.directory, context.config
    # VOC and CVAT store each object's class in a second mask.
    instance_files = {mask for _, mask in pairs}
    class_pairs = [pair for pair in find_mask_pairs(directory, SEMANTIC, None) if pair[1] not in instance_files]
    semantic_table = AnnotationTable([], [])
    if class_pairs:
        semantic_table = class_masks.read_class_masks(replace(context, diagnostics=Diagnostics()), class_pairs)
    label_errors = {record.name: record.label_error for record in semantic_table.records if record.label_error}
    map_readers = {record.name: record.read_label_map for record in semantic_table.records if record.read_label_map}
    classes, classes_file = read_object_classes(directory)
    class_name = classes[0] if len(classes) == 1 else ""

    def make_instances(record: ImageRecord, instance_mask: InstanceMask) -> list[InstanceRecord]:
        if record.name in label_errors:
            raise DataError(str(label_errors[record.name]), parameter="data", value=record.annotation_file)
        # 255 is an object if it is the only value, or if the instance ids reach 254.
        default_void = 255 if len(instance_mask.shapes) > 1 and 254 not in instance_mask.shapes else None
        void_value = default_void if config.ignore is None else config.ignore
        shapes = [shape for value, shape in instance_mask.shapes.items() if value != void_value]
        for path in get_additional_masks(directory, record.annotation_file):
            values, properties = read_mask_values(path, config.max_megapixels)
            if properties["is_lossy"] or values.shape != instance_mask.size:
                problem = f"is a JPEG, or its size {values.shape} differs from that of {record.annotation_file}."
                raise make_data_error(path, problem, "Export it again as PNG.")
            shapes += masks.encode_id_map(values).values()
        if record.name not in map_readers:
            return [InstanceRecord.from_mask(class_name, shape) for shape in shapes]
        label_map, class_names = map_readers[record.name](), semantic_table.classes
        return [InstanceRecord.from_mask(_get_majority_class(label_map, shape, class_names), shape) for shape in shapes]

    records = create_records(pairs)
    collector = read_instances(context, records, make_instances)
    table = collector.build_table(classes if map_readers else [], classes_file)
    if len(classes) > 1 and not map_readers:
        directory.mark_skipped([classes_file], "Class lists for instance masks that have no class masks")
    note = "Each value in the masks is read as one object (--task semantic reads them as classes)."
    context.diagnostics.notes.append(note)
    context.diagnostics.add_warning(NO_MASK_MESSAGE, resolve_pairs(directory, records))
    table.is_from_masks = True
    return table


def _get_majority_class(label_map: NDArray[np.int16], shape: masks.Rle, classes: list[str]) -> str | None:
    """Return the most frequent class of `label_map` within `shape`, or None if all of its pixels are void."""
    labels = label_map[masks.decode_rle(shape) > 0]
    return classes[np.bincount(labels[labels >= 0]).argmax()] if (labels >= 0).any() else None
