"""Helpers shared by the annotation readers."""

import csv
import re
from collections.abc import Iterable
from itertools import islice, product
from typing import Any

from tercel.data.annotations import ImageRecord
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.file_index import find_mispaired_labels
from tercel.data.files.paths import get_parent, get_stem, normalize_class_name
from tercel.data.readers.base import make_data_error
from tercel.masks import Size
from tercel.utils.file_io import read_lines, read_text

NO_AREA_MESSAGE = "Shapes that enclose no area, such as points and lines, were skipped"
EMPTY_CLASS_LIST_REASON = "Class lists that name no class"
NO_MASK_MESSAGE = "Images with no mask were skipped"


def locate_image(record: ImageRecord, directory: DatasetDirectory, *paths: str) -> None:
    """Set `record.name` to the first of `paths` that is an image in `directory`, else set `record.is_missing`."""
    image = next(
        filter(None, (directory.index.find_file(path, record.annotation_file) for path in paths if path)), None
    )
    record.name, record.is_missing = image or next((path for path in paths if path), record.name), image is None


def parse_declared_size(height: Any, width: Any) -> Size | None:
    """Return (`height`, `width`), or None if either is unknown, which tools write as 0, -1 or an empty value."""
    size = round(parse_number(height or 0)), round(parse_number(width or 0))
    return size if min(size) > 0 else None


def parse_number(text: Any) -> float:
    """Parse `text` as a float. A comma is a decimal separator, since no tool writes thousands separators."""
    return float(text.replace(",", ".") if isinstance(text, str) else text)


def read_class_list(directory: DatasetDirectory, *preferred_names: str) -> tuple[list[str], str]:
    """Return the class names in the class list file of `directory` (one per line), and that file's name."""
    default_names = "classes.txt", "label_list.txt", "class_names.txt", "labels.txt"
    class_files = directory.find_by_name(*preferred_names, *default_names)
    if not class_files:
        return [], ""
    same_named_files = directory.find_by_name(class_files[0].rpartition("/")[2].lower())
    class_lists = [read_lines(directory.get_path(file_name)) for file_name in same_named_files]
    longest_list = max(class_lists, key=len)
    if any(class_list != longest_list[: len(class_list)] for class_list in class_lists):
        problem = f"and other files of that name in {directory.root} list different classes."
        raise make_data_error(class_files[0], problem, "Use one class list.")
    directory.mark_skipped([] if longest_list else class_files[:1], EMPTY_CLASS_LIST_REASON)
    return [*map(normalize_class_name, longest_list)], class_files[0]


def read_object_classes(directory: DatasetDirectory) -> tuple[list[str], str]:
    """Return the result of `read_class_list` without the background and void classes."""
    class_names, list_file = read_class_list(directory)
    return [name for name in class_names if name.strip("_").lower() != "background" and name != "__ignore__"], list_file


def create_records(pairs: Iterable[tuple[str | None, str]]) -> list[ImageRecord]:
    """Return a record for each (image, label file) of `pairs`. The image is None if it is missing."""
    return [ImageRecord(image or get_stem(path), path, is_missing=image is None) for image, path in pairs]


def resolve_pairs(directory: DatasetDirectory, records: list[ImageRecord], recursive: bool = False) -> list[str]:
    """Mark the `records` whose label file matched an unrelated image with the same stem as missing.

    Returns the unlabeled images in the directories of labeled images, and below them if `recursive`.
    """
    paired_records = [record for record in records if not record.is_missing and record.name != record.annotation_file]
    mispaired_files = find_mispaired_labels((record.annotation_file, record.name) for record in paired_records)
    for record in paired_records:
        if record.annotation_file in mispaired_files:
            record.name, record.is_missing = get_stem(record.annotation_file), True
    image_names = {record.name for record in records if not record.is_missing}
    image_directories, stems = set(map(get_parent, image_names)), set(map(get_stem, image_names))
    prefixes = tuple(f"{name}/" for name in image_directories if name and recursive)
    used_names = directory.accessed.union(
        image_names, directory.skipped, (record.annotation_file for record in records)
    )
    unused_images = [name for name in directory.images if name not in used_names]
    # A file with the same stem in a subdirectory is a mask or a visualization of a labeled image.
    nested_images = {name for name in unused_images if name.startswith(prefixes) and get_stem(name) not in stems}
    return [name for name in unused_images if get_parent(name) in image_directories or name in nested_images]


def read_csv_rows(directory: DatasetDirectory, file_name: str, *column_names: str) -> list[list[str]]:
    """Return `column_names` of the CSV file `file_name`, after detecting its delimiter and its header row."""
    lines = read_text(path := directory.get_path(file_name)).splitlines(keepends=True)
    try:
        for header_index, delimiter in product(range(min(len(lines), 20)), ",;\t|"):
            rows = csv.reader(islice(lines, header_index, None), delimiter=delimiter, skipinitialspace=True)
            header = [re.sub(r"[\W_]", "", cell.lower()) for cell in next(rows)]
            if set(column_names) <= set(header):
                padded_rows = ([*row, *[""] * len(header)] for row in rows if "".join(row).strip())
                return [[row[header.index(column)].strip() for column in column_names] for row in padded_rows]
    except csv.Error as error:
        raise make_data_error(path, f"is not valid CSV ({error}). Export it again.") from None
    raise make_data_error(path, f"has no header with the columns {', '.join(column_names)}. Export it again.")
