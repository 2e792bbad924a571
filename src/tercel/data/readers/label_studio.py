"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the displayed image."""

from dataclasses import dataclass, field
from functools import partial
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.config import MAX_MEGAPIXELS
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.diagnostics import PARSE_ERRORS, Diagnostics
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import infer_splits
from tercel.data.readers.attributes import choose_class_attribute
from tercel.data.readers.base import INSTANCE_TASKS, ReadContext, build_sources, make_data_error
from tercel.data.readers.collector import AnnotationCollector, InstanceRecord
from tercel.data.readers.common import NO_AREA_MESSAGE, locate_image, parse_declared_size
from tercel.data.readers.json_detection import find_json_files
from tercel.data.readers.label_studio_images import ImagePaths, find_images, get_image_key, map_tags_to_fields
from tercel.utils.file_io import read_json

_MULTIPLE_ANNOTATIONS_MESSAGE = "Tasks with multiple annotations use the one marked ground_truth, else the newest"
_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "rotation", "points", "rle", "item_index")
_SHAPE_KEYS = {"x", "points", "rle"}
_ATTRIBUTE_KEYS = {"choices", "text", "rating", "number", "taxonomy", "datetime"}
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "brushlabels", "ellipselabels", "labels")
_BOOLEAN_CHOICES = {"yes", "no", "true", "false"}


@dataclass
class _Region:
    """One annotated region: the merged entries of an annotation's `result` list that have the same id."""

    tag: str
    """The Image tag (`to_name`). JSON-MIN has only the name of the control."""
    values: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, list[Any]] = field(default_factory=dict)
    """The label names of the region, keyed by control name."""
    choices: dict[str, str] = field(default_factory=dict)

    def add_result(self, control: str, values: dict[str, Any]) -> None:
        self.values.update(values)
        if labels := next((values[key] for key in _LABEL_KEYS if values.get(key)), None):
            self.labels[control] = [labels] if isinstance(labels, str) else list(labels)
        if choices := values.get("choices") or [path[-1] for path in values.get("taxonomy") or ()]:
            self.choices[control] = "+".join(sorted(map(str, choices)))


@dataclass
class _Task:
    number: int
    data: dict[str, Any]
    regions: list[_Region] = field(default_factory=list)
    error: Exception | None = None
    """Raised once the image is known, so that the message includes its name."""


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    file_names = find_json_files(directory, "label-studio")
    return build_sources("label-studio", INSTANCE_TASKS, _read_table, directory, file_names)


def _read_table(context: ReadContext, file_names: list[str]) -> AnnotationTable:
    tasks_by_file = {file_name: _read_tasks(context, file_name) for file_name in file_names}
    regions = [region for tasks in tasks_by_file.values() for task in tasks for region in task.regions]
    class_control = _choose_class_control(regions, context.config.class_attribute, context.diagnostics)
    collector = AnnotationCollector(context.diagnostics)
    for file_name, tasks in tasks_by_file.items():
        images = [find_images(task.data) for task in tasks]
        tags = {region.tag: region.values.get("source") for task in tasks for region in task.regions}
        has_image_tags = any("to_name" in region.values for task in tasks for region in task.regions)
        field_by_tag = map_tags_to_fields(context, tags, has_image_tags, images, file_name)
        has_multiple_images = any(len(paths) > 1 for paths in images)
        for task, paths in zip(tasks, images, strict=True):
            for path, image_regions in _group_regions(task, paths, field_by_tag):
                image_id = len(collector.records) + 1 if has_multiple_images else task.number
                task_name = f"task {task.number}"
                record = ImageRecord(task_name, file_name, None, image_id, infer_splits(file_name), is_normalized=True)
                read_image = partial(_read_image, context, task, path, image_regions, class_control)
                collector.add_image(record, read_image)
    return collector.build_table()


def _read_tasks(context: ReadContext, file_name: str) -> list[_Task]:
    """Return the tasks in the export `file_name` that have a completed annotation."""
    diagnostics = context.diagnostics
    rows = read_json(context.directory.get_path(file_name), list[dict[str, Any]])
    latest_rows: dict[str | int, dict[str, Any]] = {}
    for index, row in enumerate(rows):  # JSON-MIN has a row for each annotation of a task
        key = str(row["id"]) if "annotation_id" in row and "id" in row else index
        latest_rows[key] = max(row, latest_rows.get(key, row), key=_get_precedence)
    diagnostics.add_warning(_MULTIPLE_ANNOTATIONS_MESSAGE, [file_name] * (len(rows) - len(latest_rows)))
    tasks = []
    for task_number, row in enumerate(latest_rows.values(), 1):
        location = f"{file_name} (task {task_number})"
        if not (annotations := _get_completed_annotations(row)):
            diagnostics.add_warning("Tasks that were canceled or never annotated were skipped", [location])
            continue
        diagnostics.add_warning(_MULTIPLE_ANNOTATIONS_MESSAGE, [location] * (len(annotations) > 1))
        task = _Task(task_number, data if isinstance(data := row.get("data", row), dict) else {})
        try:
            regions = _parse_results(annotations) if "data" in row else _parse_json_min_row(row)
            task.regions = [region for region in regions if not _is_image_attribute(region.values)]
        except PARSE_ERRORS as error:
            task.error = error
        tasks.append(task)
    return tasks


def _get_precedence(annotation: dict[str, Any]) -> tuple[bool, bool, str]:
    is_completed = not annotation.get("was_cancelled")
    return is_completed, bool(annotation.get("ground_truth")), str(annotation.get("created_at") or "")


def _get_completed_annotations(task: dict[str, Any]) -> list[Any]:
    """Return the annotations of `task` that were not canceled. A JSON-MIN row is itself one annotation."""
    if "data" in task:
        annotations = task.get("annotations") or task.get("completions") or []
    else:
        annotations = [] if task.get("annotation_id", 0) in (None, "") else [task]
    annotations = annotations if isinstance(annotations, list) else [annotations]
    return [item for item in annotations if not (isinstance(item, dict) and item.get("was_cancelled"))]


def _parse_results(annotations: list[Any]) -> list[_Region]:
    """Return the regions of the highest-precedence annotation in `annotations`."""
    regions: dict[Any, _Region] = {}
    for index, result in enumerate(max(reversed(annotations), key=_get_precedence)["result"]):
        tag = str(result.get("to_name", ""))
        region = regions.setdefault((result.get("id", index), tag, result.get("item_index")), _Region(tag))
        region.add_result(str(result.get("from_name", "")), result | result.get("value", {}))
    return [region for region in regions.values() if region.values.keys() & {*_SHAPE_KEYS, "original_width"}]


def _parse_json_min_row(row: dict[str, Any]) -> list[_Region]:
    """Return the regions of a JSON-MIN `row`. It has no region ids: labels match by geometry, and choices by order."""
    regions_by_geometry: dict[str, list[_Region]] = {}
    regions = []
    for control, results in row.items():
        for result in results if isinstance(results, list) else ():
            if isinstance(result, dict) and "original_width" in result:
                matches = regions_by_geometry.setdefault(str([result.get(key) for key in _GEOMETRY_KEYS]), [])
                # These label types include a shape, so each occurrence is a separate region.
                if not matches or any(key in result and matches[-1].labels for key in _LABEL_KEYS[:-1]):
                    matches.append(_Region(control))
                    regions.append(matches[-1])
                matches[-1].add_result(control, result)
    if any(region.labels for region in regions):
        return regions
    for control, results in row.items():
        choices = results if isinstance(results, list) else [results]
        if len(choices) == len(regions) and all(isinstance(choice, str) for choice in choices):
            for region, choice in zip(regions, choices, strict=True):
                # A single choice is not in a list, so it is indistinguishable from a task field.
                region.values.setdefault("candidate_choices", {})[control] = choice
                if len(choices) > 1 and not find_images({control: choice}) and "transcription" not in control:
                    region.choices[control] = choice
    return regions


def _is_image_attribute(values: dict[str, Any]) -> bool:
    """Return whether the result `values` are an image-level attribute, such as a choice, and not a region."""
    return bool(values.keys() & _ATTRIBUTE_KEYS) and not values.keys() & _SHAPE_KEYS and not _get_region_types(values)


def _get_region_types(values: dict[str, Any]) -> list[str]:
    return [key for key in values if key.endswith("labels") or key in ("vertices", "imageDataURL")]


def _choose_class_control(regions: list[_Region], class_attribute: str | None, diagnostics: Diagnostics) -> str | None:
    """Return the control tag that holds the class: a Labels tag if most `regions` have one, else a choices tag."""
    labels = [{control: str(names[0]) for control, names in region.labels.items()} for region in regions]
    choices = [region.choices for region in regions]
    if class_attribute is not None:
        return choose_class_attribute([*map(or_, labels, choices)], class_attribute, diagnostics)
    if 2 * sum(map(bool, labels)) > len(regions):
        if controls := sorted({control for attributes in choices for control in attributes}):
            note = f"The labels are the classes; --class-attribute selects per-region choices: {', '.join(controls)}."
            diagnostics.notes.append(note)
        return choose_class_attribute(labels, None, diagnostics) if any(len(names) > 1 for names in labels) else None
    choices = [{key: text for key, text in row.items() if text.lower() not in _BOOLEAN_CHOICES} for row in choices]
    return choose_class_attribute(choices, None, diagnostics) if any(choices) else None


def _group_regions(task: _Task, paths: ImagePaths, fields: dict[str, str]) -> list[tuple[str | None, list[_Region]]]:
    """Return each image path of `task` with its regions. The path is None for regions whose image is absent."""
    annotated_fields = set(fields.values()) or {field for field, _ in list(paths)[:1]}
    groups: dict[Any, list[_Region]] = {key: [] for key in paths if key[0] in annotated_fields}
    for region in task.regions:
        key = get_image_key(region.tag, region.values.get("item_index"), fields, paths)
        groups.setdefault(key, []).append(region)
    groups = groups or {next(iter(paths), None): []}
    return [(paths.get(key), regions) for key, regions in groups.items()]


def _read_image(
    context: ReadContext,
    task: _Task,
    path: str | None,
    regions: list[_Region],
    class_control: str | None,
    record: ImageRecord,
) -> list[InstanceRecord]:
    if path is None:
        raise KeyError("the image path")
    locate_image(record, context.directory, path)
    if task.error:
        raise task.error
    if regions:
        values = regions[0].values
        record.size = parse_declared_size(values.get("original_height"), values.get("original_width")) or (100, 100)
    location, instances = f"{record.annotation_file} ({record.name})", []
    for region in regions:
        if not region.values.keys() & _SHAPE_KEYS:  # else the image would train as background
            region_type = region.values.get("type") or (_get_region_types(region.values) or ["unknown"])[-1]
            problem = f"is not supported: {record.name} has a region of the type '{region_type}'."
            raise make_data_error(record.annotation_file, problem, "Draw it as a rectangle, polygon, ellipse or brush.")
        class_names = _get_class_names(region, class_control)
        if len(class_names) > 1:
            context.diagnostics.add_warning("Regions with multiple labels use the first as their class", [location])
        if instance := _parse_shape(str(class_names[0]), region.values, record.size or (1, 1)):
            instances.append(instance)
        else:
            context.diagnostics.add_repair(NO_AREA_MESSAGE, [location])
    return instances


def _get_class_names(region: _Region, class_control: str | None) -> list[Any]:
    choices = region.values.get("candidate_choices", {}) | region.choices
    if class_control in choices:
        return [choices[class_control]]
    return region.labels.get(class_control or "") or next(iter(region.labels.values()), [""])


def _parse_shape(class_name: str, region_values: dict[str, Any], size: masks.Size) -> InstanceRecord | None:
    scale, degrees = np.array(size[::-1]) / 100, float(region_values.get("rotation") or 0)
    if "rle" in region_values:
        pixels = _decode_brush(bytes(region_values["rle"]), size[0] * size[1] * 4).reshape(*size, 4)[..., 3] > 127
        return InstanceRecord.from_mask(class_name, masks.encode_patch((pixels, 0, 0), size))
    if "points" in region_values:
        return InstanceRecord.from_polygon(class_name, np.asarray(region_values["points"], float) * scale)
    origin = np.array([region_values["x"], region_values["y"]], float) * scale
    if "radiusX" in region_values:
        radii = np.array([region_values["radiusX"], region_values["radiusY"]], float) * scale
        return InstanceRecord.from_ellipse(class_name, origin, radii, degrees)
    if "height" not in region_values:  # a keypoint
        return None
    box_size = np.array([region_values["width"], region_values["height"]], float) * scale
    return InstanceRecord.from_rectangle(class_name, [*origin, *(origin + box_size)], degrees, origin)


def _decode_brush(packed_bytes: bytes, expected_count: int) -> NDArray[np.uint8]:
    """Decode `packed_bytes` to `expected_count` RGBA bytes: a header, then runs of repeated or literal words."""
    bits, position = "".join(f"{byte:08b}" for byte in packed_bytes), 0

    def read_bits(bit_count: int) -> int:
        nonlocal position
        position += bit_count
        return int(bits[position - bit_count : position], 2)

    value_count, word_bits = read_bits(32), read_bits(5) + 1
    if value_count != expected_count or value_count > 4e6 * MAX_MEGAPIXELS:
        raise ValueError(f"brush RLE has {value_count} values; expected {expected_count} (limit: {MAX_MEGAPIXELS} MP)")
    length_widths = [read_bits(4) + 1 for _ in range(4)]
    values, offset = np.zeros(value_count, np.uint8), 0
    while offset < value_count:
        is_repeated = read_bits(1)
        length = read_bits(length_widths[read_bits(2)]) + 1
        words = read_bits(word_bits) if is_repeated else [read_bits(word_bits) for _ in range(length)]
        values[offset : offset + length] = words
        offset += length
    return values
