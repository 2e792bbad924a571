"""ADE20K's scene parsing release (ADEChallengeData2016): values 1 to 150 are classes, and 0 is void."""

import re

from tercel.data.annotations import AnnotationSource, AnnotationTable
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_stem
from tercel.data.readers import class_masks
from tercel.data.readers.base import ReadContext, build_sources
from tercel.data.readers.class_mapping import ClassMapping
from tercel.utils.file_io import read_lines


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    pattern = re.compile(r"(^|/)annotations/(.*/)?ADE_(train|val)_\d+\.png$")
    names = [name for name in directory.images if "ADE_" in name and pattern.search(name)]
    return build_sources("ade20k", ("semantic",), _read_table, directory, [*filter(directory.is_in_label_scope, names)])


def _read_table(context: ReadContext, mask_files: list[str]) -> AnnotationTable:
    directory = context.directory
    class_names = {value: str(value) for value in range(1, 151)}
    for class_file in directory.find_by_name("objectinfo150.txt")[:1]:  # Idx, Ratio, Train, Val, Name
        rows = [line.split(None, 4) for line in read_lines(directory.get_path(class_file))]
        for row in (row for row in rows if len(row) == 5 and row[0].isdecimal()):
            short_name = row[4].split(",")[0].strip()
            class_names[int(row[0])] = row[4] if short_name in class_names.values() else short_name
    images = (directory.index.find_file(f"{get_stem(name)}.jpg", name) for name in mask_files)
    pairs = [(image if image != name else None, name) for image, name in zip(images, mask_files, strict=True)]
    return class_masks.read_class_masks(context, pairs, ClassMapping(class_names, frozenset({0}), source="ADE20K"))
