"""The Semantic Boundaries Dataset, alone or merged with Pascal VOC as `pascal_aug`.

SBD's train and val splits both overlap VOC's val split. If VOC is present, the training split is both SBD splits and
VOC's train split, excluding VOC's val split, which is used for validation.
"""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.diagnostics import Diagnostics
from tercel.data.files import cache
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_stem
from tercel.data.readers import class_masks, voc
from tercel.data.readers.base import INSTANCE_TASKS, ReadContext, build_sources, make_data_error
from tercel.data.readers.class_mapping import ClassMapping
from tercel.data.readers.collector import AnnotationCollector, InstanceRecord
from tercel.data.readers.common import locate_image
from tercel.data.readers.mask_files import DEFAULT_PROPERTIES, MaskSummary, summarize_mask
from tercel.errors import TercelError, require_extra
from tercel.utils.file_io import read_bytes, read_lines

_VOC_MAPPING = ClassMapping(dict(enumerate(["background", *voc.CLASSES])), frozenset({255}), source="Pascal VOC")


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    files = directory.find_label_files(".mat")
    class_files, instance_files = ([name for name in files if part in f"/{name}"] for part in ("/cls/", "/inst/"))
    if class_files or instance_files:
        require_extra("sbd", f"Reading the .mat files in {directory.root}", "scipy")
    semantic_sources = build_sources("sbd", ("semantic",), _read_classes, directory, class_files)
    return semantic_sources + build_sources("sbd", INSTANCE_TASKS, _read_instances, directory, instance_files)


def _read_struct_fields(path: Path, struct_name: str, *field_names: str) -> list[NDArray[Any]]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        content = loadmat(io.BytesIO(read_bytes(path)))[struct_name]
        return [np.asarray(content[field_name][0, 0]) for field_name in field_names]
    except (MatReadError, OSError, ValueError, TypeError, KeyError, IndexError, NotImplementedError) as error:
        raise make_data_error(path, f"has no valid SBD {struct_name} struct ({error}). Download it again.") from None


def _read_class_values(path: Path) -> NDArray[np.uint8]:
    return np.ascontiguousarray(_read_struct_fields(path, "GTcls", "Segmentation")[0], np.uint8)


def _create_record(directory: DatasetDirectory, file_name: str) -> ImageRecord:
    record = ImageRecord(file_name, file_name)
    locate_image(record, directory, f"{get_stem(file_name)}.jpg")
    return record


def _read_classes(context: ReadContext, names: list[str]) -> AnnotationTable:
    directory = context.directory
    split_files = {get_stem(name): name for name in directory.other_files if "/ImageSets/Segmentation/" in f"/{name}"}
    voc_masks = {get_stem(name): name for name in directory.images if "/SegmentationClass/" in f"/{name}"}
    splits = [split for split in ("train", "val") if split in split_files and voc_masks and "val" in split_files]
    split_by_stem = {stem: split for split in splits for stem in read_lines(directory.get_path(split_files[split]))}
    voc_masks = {stem: mask for stem, mask in voc_masks.items() if stem in split_by_stem}
    pairs = [(directory.index.find_file(f"{stem}.jpg", mask), mask) for stem, mask in voc_masks.items()]
    table = class_masks.read_class_masks(replace(context, diagnostics=Diagnostics()), pairs, _VOC_MAPPING)
    for record in table.records:
        record.splits = (split_by_stem[get_stem(record.annotation_file)],)
    names = [name for name in names if get_stem(name) not in split_by_stem]

    def summarize_file(name: str) -> MaskSummary:
        return summarize_mask(_read_class_values(directory.get_path(name)), DEFAULT_PROPERTIES)

    results = cache.map_files_cached("Reading SBD", directory.root, names, summarize_file, MaskSummary, cache.hash_file)
    for name, summary in zip(names, results, strict=True):
        record = _create_record(directory, name)
        record.splits = ("train",) if split_by_stem else ()
        if isinstance(summary, TercelError):
            record.label_error = str(summary)
        else:
            record.size, record.read_label_map = summary.size, partial(_read_label_map, directory.get_path(name))
        table.records.append(record)
    if split_by_stem:
        note = "The training split is VOC's train and all of SBD, excluding VOC's val (pascal_aug)."
        context.diagnostics.notes.append(note)
    return table


def _read_label_map(path: Path) -> NDArray[np.int16]:
    return _VOC_MAPPING.map_to_labels(_read_class_values(path))


def _read_instances(context: ReadContext, file_names: list[str]) -> AnnotationTable:
    def read_file(record: ImageRecord) -> list[InstanceRecord]:
        path = context.directory.get_path(record.annotation_file)
        id_map, categories = _read_struct_fields(path, "GTinst", "Segmentation", "Categories")
        record.size = id_map.shape
        shapes = masks.encode_id_map(id_map).items()
        class_ids = categories.ravel()
        return [InstanceRecord.from_mask(voc.CLASSES[int(class_ids[value - 1]) - 1], shape) for value, shape in shapes]

    collector = AnnotationCollector(context.diagnostics)
    for file_name in file_names:
        collector.add_image(_create_record(context.directory, file_name), read_file)
    return collector.build_table(voc.CLASSES)
