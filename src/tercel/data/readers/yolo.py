"""YOLO text, with boxes or polygons: the layouts of Ultralytics, Roboflow, Darknet and labelImg."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import numpy as np

from tercel.config import BoxFormat, YoloColumns
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.discovery.split_assignment import find_split_lists, has_numeric_rows
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_parent, get_stem, is_image, normalize_class_name
from tercel.data.readers.base import ReadContext, build_sources, make_data_error
from tercel.data.readers.box_formats import FORMAT_DESCRIPTIONS, convert_to_xyxy, infer_box_format
from tercel.data.readers.collector import AnnotationCollector, InstanceRecord, read_image_size
from tercel.data.readers.common import create_records, parse_number, read_class_list, resolve_pairs
from tercel.data.readers.yolo_columns import Row, infer_columns
from tercel.data.readers.yolo_splits import resolve_splits
from tercel.errors import DataError
from tercel.utils.file_io import read_text, read_yaml

MAX_CLASS_COUNT = 10_000
COLUMNS_KEY = "yolo_columns"
"""The data.yaml key that is equivalent to `DataConfig.yolo_columns`."""
_SAMPLE_FILE_COUNT = 1000
_IGNORED_COLUMNS = {"keypoints": "keypoints", "track-id": "a track id"}
_IGNORED_COLUMNS |= dict.fromkeys(("confidence", "confidence-first"), "a confidence")
_METADATA_STEM = re.compile(r"classes|labels|label_list|class_names|readme.*|licen[cs]e|requirements|notes")


@dataclass(frozen=True)
class _RowFormat:
    classes: list[str]
    classes_file: str
    columns: YoloColumns
    box_format: BoxFormat


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    split_lists = set(find_split_lists(directory, False))
    label_files = [name for name in directory.find_label_files(".txt") if name not in split_lists]
    metadata_files = {name for name in label_files if _METADATA_STEM.fullmatch(get_stem(name).lower())}
    label_files = [name for name in label_files if name not in metadata_files or _has_image(directory, name)]
    paired_names = (name for name in label_files if _has_image(directory, name))
    example_file = next((name for name in paired_names if has_numeric_rows(directory, name)), None)
    sources = build_sources("yolo", ("detection", "instance"), _read_table, directory, label_files)
    return [replace(source, example_file=example_file) for source in sources if example_file]


def _has_image(directory: DatasetDirectory, label_file: str) -> bool:
    stem = get_stem(label_file)
    return directory.index.has_stem(stem) or (is_image(stem) and directory.index.has_stem(get_stem(stem)))


def _find_image(directory: DatasetDirectory, path: str) -> str | None:
    """Return the image of the label file `path`. For a.jpg.txt, that is a.jpg.png if it exists, else a.jpg."""
    has_double_suffix = is_image(get_stem(path)) and directory.index.has_stem(get_stem(path))
    return directory.index.find_file(f"{get_stem(path)}.jpg" if has_double_suffix else get_stem(path), path)


def _read_table(context: ReadContext, label_files: list[str]) -> AnnotationTable:
    directory, diagnostics = context.directory, context.diagnostics
    settings, settings_file = _read_settings(directory)
    classes, classes_file = _parse_class_names(settings, settings_file), settings_file
    if not classes:
        darknet_files = (name for name in directory.other_files if name.endswith((".names", ".labels")))
        base_names = (name.rpartition("/")[2].lower() for name in darknet_files)
        classes, classes_file = read_class_list(directory, "obj.names", *base_names)
    records = create_records((_find_image(directory, name), name) for name in label_files)
    background_images = resolve_pairs(directory, records, recursive=True)
    label_directories = {get_parent(record.annotation_file) for record in records if not record.is_missing}
    unpaired_files = (record.annotation_file for record in records if record.is_missing)
    orphan_files = (name for name in unpaired_files if get_parent(name) in label_directories)
    diagnostics.add_warning("Label files with no image were skipped", orphan_files)
    records = [record for record in records if not record.is_missing]
    row_format = _RowFormat(classes, classes_file, *_infer_row_format(context, records, settings))
    collector = AnnotationCollector(diagnostics)
    for record in records:
        collector.add_image(replace(record, size=(1, 1), is_normalized=True), partial(_read_file, context, row_format))
    labeled_names = {record.name for record in collector.records}
    split_images = resolve_splits(context, settings, settings_file, labeled_names, set(background_images))
    if directory.labels is None:  # else their labels may be in directories that --labels excludes
        background_images = sorted(set(background_images).union(*split_images.values()) - labeled_names)
    diagnostics.add_warning("Images with no label file are treated as background", background_images)
    for image in background_images:
        collector.add_image(ImageRecord(image, image), lambda record: [])
    for record in collector.records:
        record.splits = tuple(split for split, images in split_images.items() if record.name in images)
    classes = classes or [str(index) for index in range(max(map(int, collector.count_classes()), default=0) + 1)]
    table = collector.build_table(classes)
    class_indices = {name: index for index, name in reversed(list(enumerate(classes)))}
    table.category_ids = [class_indices[name] for name in table.classes]
    return table


def _read_settings(directory: DatasetDirectory) -> tuple[dict[str, Any], str]:
    """Return the content and name of the YAML file that has `names`, or else the splits of Darknet's .data file."""
    files = [name for name in directory.other_files if name.lower().endswith((".yaml", ".yml"))]
    files = [name for name in files if re.search(rb"\bnames\W?\s*:", directory.read_head(name).replace(b"\0", b""))]
    files.sort(key=lambda name: (name.count("/"), get_stem(name).lower() != "data"))
    if directory.input_file in files:
        files = [directory.input_file]
    # `as_text` keeps a class named "no" from becoming False.
    settings_by_file = {name: read_yaml(directory.get_path(name), as_text=True) for name in files}
    if any(settings.get("names") != settings_by_file[files[0]].get("names") for settings in settings_by_file.values()):
        problem = f"and {' and '.join(files[1:])} list different classes."
        raise make_data_error(files[0], problem, "Pass one of them as DATA.")
    if files:
        return settings_by_file[files[0]], files[0]
    for name in directory.other_files:
        if name.endswith(".data") and b"train" in directory.read_head(name, 1024):
            text = directory.read_head(name).decode(errors="replace")
            return dict(re.findall(r"(?m)^(train|valid)\s*=\s*(.*\S)", text)), name
    return {}, ""


def _parse_class_names(settings: dict[str, Any], settings_file: str) -> list[str]:
    names = settings.get("names") or []
    if isinstance(names, dict) and all(str(key).isdecimal() and int(key) < MAX_CLASS_COUNT for key in names):
        names = {int(key): name for key, name in names.items()}
        names = [names.get(index, index) for index in range(max(names) + 1)]
    if not isinstance(names, list) or any(isinstance(name, list | dict) for name in names):
        raise make_data_error(settings_file, "has invalid 'names'. Use a flat list of strings or an index-to-name map.")
    return [*map(normalize_class_name, names)]


def _infer_row_format(
    context: ReadContext, records: list[ImageRecord], settings: dict[str, Any]
) -> tuple[YoloColumns, BoxFormat]:
    """Return the column layout and the box format, from `context.config`, `settings` or a sample of files."""
    rows_by_file: dict[str, list[Row]] = {}
    sample_stride = len(records) // _SAMPLE_FILE_COUNT + 1
    for index, record in enumerate(records):
        if index // 10 % sample_stride == 0:  # sample blocks of 10 files; track id detection needs consecutive frames
            with suppress(ValueError):  # reported with its line number by `_read_file`
                rows = (_parse_numbers(line)[1:] for _, line in _read_lines(context.directory, record))
                valid_rows = [row for row in rows if len(row) >= 4 and all(-1 <= x <= 2 for x in row[:4])]
                rows_by_file[record.annotation_file] = valid_rows
    example_file = max(rows_by_file, key=lambda name: max(map(len, rows_by_file[name]), default=0), default="")
    column_layout = context.config.yolo_columns
    if column_layout is None and "kpt_shape" not in settings and settings.get(COLUMNS_KEY) in get_args(YoloColumns):
        column_layout = settings[COLUMNS_KEY]
    column_layout = column_layout or infer_columns(list(rows_by_file.values()), "kpt_shape" in settings, example_file)
    if column_layout in _IGNORED_COLUMNS:
        note = f"Ignoring {_IGNORED_COLUMNS[column_layout]} in YOLO rows (--yolo-columns overrides this)."
        context.diagnostics.notes.append(note)
    boxes = np.reshape([row for rows in rows_by_file.values() for row in rows if len(row) == 4], (-1, 4))
    image_sizes = np.full((len(boxes), 2), 1000)
    box_format = context.config.box_format or infer_box_format(1000 * boxes, image_sizes, "cxcywh", example_file)
    if box_format != "cxcywh":
        note = f"YOLO boxes are {FORMAT_DESCRIPTIONS[box_format]} (--box-format overrides this)."
        context.diagnostics.notes.append(note)
    return column_layout, box_format


def _read_lines(directory: DatasetDirectory, record: ImageRecord) -> list[tuple[int, str]]:
    """Return the (1-based line number, text) of each non-empty line in the label file of `record`, without comments."""
    text = read_text(directory.get_path(record.annotation_file))
    lines = (line.partition("#")[0].strip(" \t,;") for line in text.splitlines())
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line]


def _read_file(context: ReadContext, row_format: _RowFormat, record: ImageRecord) -> list[InstanceRecord]:
    if row_format.columns in ("degrees", "radians"):  # a rotation depends on the aspect ratio
        record.size = read_image_size(context.directory, replace(record, size=None))
    instances: dict[Row, InstanceRecord] = {}
    for line_number, line in _read_lines(context.directory, record):
        location = f"{record.annotation_file}, line {line_number}"
        try:
            row = _parse_numbers(line)
            if row in instances:
                context.diagnostics.add_repair("Duplicate label lines were dropped", [location])
            instances[row] = _parse_row(row, row_format, record.size or (1, 1))
        except ValueError as error:
            raise DataError(f"{location}: {error}. Fix it.", parameter="data", value=record.annotation_file) from None
    return list(instances.values())


def _parse_numbers(line: str) -> Row:
    """Parse the fields of `line`. Commas are decimal separators if another character delimits the fields."""
    fields = re.split(r",?[\s;]+", line)
    return tuple(parse_number(field) for field in (fields if len(fields) > 1 else line.split(",")))


def _parse_row(row: Row, row_format: _RowFormat, size: tuple[int, int]) -> InstanceRecord:
    class_id, classes = row[0], row_format.classes
    if not (class_id.is_integer() and 0 <= class_id < (len(classes) or MAX_CLASS_COUNT)):
        limit_source = f", the classes in {row_format.classes_file}" if classes else ""
        raise ValueError(f"class {class_id:g} is not among 0 to {(len(classes) or MAX_CLASS_COUNT) - 1}{limit_source}")
    name = classes[int(class_id)] if classes else str(int(class_id))
    coordinates, degrees = _split_columns(row[1:], row_format.columns)
    if len(coordinates) < 4:
        raise ValueError(f"expected a class and 4 numbers (box) or at least 3 points (polygon), got {len(row)} fields")
    if not all(-1 <= value <= 2 for value in coordinates):
        raise ValueError(f"{max(coordinates, key=abs):g} is not a normalized coordinate; YOLO does not use pixel units")
    points = np.reshape(coordinates, (-1, 2)) * size[::-1]
    if len(points) > 2:
        return InstanceRecord.from_polygon(name, points)
    return InstanceRecord.from_rectangle(name, convert_to_xyxy(points.ravel(), row_format.box_format).tolist(), degrees)


def _split_columns(values: Row, column_layout: YoloColumns) -> tuple[Row, float]:
    """Return the coordinates of the box or polygon in `values`, and its clockwise angle in degrees."""
    if len(values) <= 4 or column_layout == "keypoints":
        return values[:4], 0
    if column_layout in ("degrees", "radians") and len(values) <= 6:  # a confidence may follow
        return values[:4], values[4] if column_layout == "degrees" else math.degrees(values[4])
    if column_layout == "track-id":
        values = values[:-1]
    elif column_layout == "confidence-first":
        values = values[1:]
    elif column_layout == "box-polygon" and len(values) >= 10:
        values = values[4:]
    if len(values) % 2 and not 0 <= values[-1] <= 1:
        remedy = "if it is an angle, a track id or part of a keypoint, pass --yolo-columns"
        raise ValueError(f"the last column, {values[-1]:g}, is not a confidence; {remedy}")
    return values[: len(values) // 2 * 2], 0
