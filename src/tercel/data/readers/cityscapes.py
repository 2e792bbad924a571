"""Cityscapes fine annotations: 19 semantic classes or 8 instance classes. CVAT's export defines custom classes."""

from dataclasses import replace
from functools import partial

import msgspec

from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.discovery.unused_files import OTHER_ENCODINGS
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_stem, normalize_class_name
from tercel.data.readers import class_masks
from tercel.data.readers.base import INSTANCE_TASKS, MaskPair, ReadContext, build_sources, make_data_error
from tercel.data.readers.class_mapping import ClassMapping, read_label_colors
from tercel.data.readers.collector import InstanceRecord
from tercel.data.readers.common import create_records
from tercel.data.readers.instance_masks import InstanceMask, read_instances
from tercel.errors import format_list
from tercel.utils.file_io import read_json

STUFF = {7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"}
STUFF |= {20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky"}
THINGS = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}

_CLASS_MAPPINGS = {
    "labelIds": ClassMapping(STUFF | THINGS, frozenset({*range(34), 255}), source="Cityscapes"),
    # labelTrainIds files already hold class indices.
    "labelTrainIds": ClassMapping(dict(enumerate((STUFF | THINGS).values())), frozenset({255}), source="Cityscapes"),
}


class _Metadata(msgspec.Struct):
    label_map: dict[str, str] = {}
    labels: list[str] = []


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    mask_type = "labelIds" if _find_pairs(directory, "labelIds") else "labelTrainIds"
    class_pairs, instance_pairs = _find_pairs(directory, mask_type), _find_pairs(directory, "instanceIds")
    read_classes = partial(_read_classes, mask_type=mask_type)
    semantic_sources = build_sources("cityscapes", ("semantic",), read_classes, directory, class_pairs)
    return semantic_sources + build_sources("cityscapes", INSTANCE_TASKS, _read_instances, directory, instance_pairs)


def _find_pairs(directory: DatasetDirectory, mask_type: str) -> list[MaskPair]:
    stem_suffix, file_suffix = f"_gtFine_{mask_type}", f"_gtFine_{mask_type}.png"
    masks = [name for name in directory.images if name.endswith(file_suffix) and directory.is_in_label_scope(name)]
    return [
        (directory.index.find_file(get_stem(name).replace(stem_suffix, "_leftImg8bit"), name), name) for name in masks
    ]


def _read_custom_mapping(directory: DatasetDirectory) -> ClassMapping | None:
    """Read the class order that CVAT and Datumaro write to label_colors.txt or dataset_meta.json.

    Returns None if there is no such file, or if it lists the standard ids.
    """
    color_files = directory.find_by_name("label_colors.txt")
    class_lists = {name: [label for label, _ in read_label_colors(directory, name)] for name in color_files}
    for name in [] if class_lists else directory.find_by_name("dataset_meta.json"):
        metadata = read_json(directory.get_path(name), _Metadata)
        class_lists[name] = [*map(normalize_class_name, [*metadata.label_map.values()] or metadata.labels)]
    source_name, class_names = next(iter(class_lists.items()), ("", []))
    if len(set(map(tuple, class_lists.values()))) > 1:
        problem = f"and {format_list(list(class_lists)[1:])} list different classes."
        raise make_data_error(source_name, problem, "Export the CVAT tasks as one project.")
    names = dict(enumerate(class_names))
    compact_names = {value: name.replace(" ", "") for value, name in names.items()}
    if not names or all(compact_names.get(value) == name.replace(" ", "") for value, name in (STUFF | THINGS).items()):
        return None
    return ClassMapping(names, frozenset({255} - names.keys()), source=source_name)


def _read_classes(context: ReadContext, pairs: list[MaskPair], mask_type: str) -> AnnotationTable:
    mapping = _read_custom_mapping(context.directory) if mask_type == "labelIds" else None
    _skip_other_masks(context.directory, pairs)
    return class_masks.read_class_masks(context, pairs, mapping or _CLASS_MAPPINGS[mask_type])


def _read_instances(context: ReadContext, pairs: list[MaskPair]) -> AnnotationTable:
    mapping = _read_custom_mapping(context.directory)
    thing_classes = {value: name for value, name in mapping.names.items() if value} if mapping else THINGS

    def make_instances(record: ImageRecord, instance_mask: InstanceMask) -> list[InstanceRecord]:
        """Decode mask values: class id × 1000 + instance index, or only the class id for a crowd region."""
        class_ids = {value: value // 1000 or value for value in instance_mask.shapes}
        if mapping and (unknown_ids := sorted(set(class_ids.values()) - thing_classes.keys() - mapping.void_values)):
            problem = f"has class ids that {mapping.source} does not list: {format_list(unknown_ids)}."
            raise make_data_error(record.annotation_file, problem)
        return [
            replace(InstanceRecord.from_mask(thing_classes[class_ids[value]], shape), crowd=value < 1000)
            for value, shape in instance_mask.shapes.items()
            if class_ids[value] in thing_classes
        ]

    _skip_other_masks(context.directory, pairs)
    collector = read_instances(context, create_records(pairs), make_instances)
    table = collector.build_table(list(thing_classes.values()))
    table.category_ids, table.is_from_masks = list(thing_classes), True
    return table


def _skip_other_masks(directory: DatasetDirectory, pairs: list[MaskPair]) -> None:
    """Mark the other encodings of the masks in `pairs` as unused."""
    prefixes = {mask.rpartition("_gtFine_")[0] for _, mask in pairs}
    sibling_files = {path for path in directory.listing.names if path.rpartition("_gtFine_")[0] in prefixes}
    directory.mark_skipped(sorted(sibling_files - {mask for _, mask in pairs}), OTHER_ENCODINGS)
