"""VGG Image Annotator 1 and 2: project files, and annotations exported as JSON or CSV."""

import math
import re
from collections import defaultdict
from functools import partial
from typing import Any

import msgspec

from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.diagnostics import PARSE_ERRORS
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import infer_splits
from tercel.data.readers.attributes import choose_class_attribute
from tercel.data.readers.base import INSTANCE_TASKS, ReadContext, build_sources, make_data_error
from tercel.data.readers.collector import AnnotationCollector, InstanceRecord
from tercel.data.readers.common import NO_AREA_MESSAGE, locate_image, read_csv_rows
from tercel.data.readers.json_detection import find_json_files
from tercel.errors import TercelError
from tercel.utils.file_io import read_json

Regions = list[tuple[dict[str, Any], dict[str, str]]]
"""Each region's shape, and its attributes as text."""

_CSV_HEADER = re.compile(rb"region.?shape.?attributes", re.IGNORECASE)


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    csv_files = directory.find_label_files(".csv")
    csv_files = [name for name in csv_files if _CSV_HEADER.search(directory.read_head(name, 4096))]
    file_names = find_json_files(directory, "via") or csv_files
    return build_sources("via", INSTANCE_TASKS, _read_table, directory, file_names)


def _read_table(context: ReadContext, file_names: list[str]) -> AnnotationTable:
    diagnostics = context.diagnostics
    images_by_file = {file_name: _read_file(context.directory, file_name) for file_name in file_names}
    attributes = [values for images in images_by_file.values() for regions in images.values() for _, values in regions]
    class_key = choose_class_attribute(attributes, context.config.class_attribute, diagnostics)
    collector = AnnotationCollector(diagnostics)

    def read_image(regions: Regions, record: ImageRecord) -> list[InstanceRecord]:
        locate_image(record, context.directory, record.name)
        instances = [_parse_shape(shape, values.get(class_key, "")) for shape, values in regions]
        diagnostics.add_repair(NO_AREA_MESSAGE, [f"{record.annotation_file} ({record.name})"] * instances.count(None))
        return [instance for instance in instances if instance]

    for file_name, images in images_by_file.items():
        for image_id, (image, regions) in enumerate(images.items(), 1):
            record = ImageRecord(image, file_name, id=image_id, splits=infer_splits(file_name))
            collector.add_image(record, partial(read_image, regions))
    return collector.build_table()


def _read_file(directory: DatasetDirectory, file_name: str) -> dict[str, Regions]:
    regions_by_image: dict[str, Regions] = defaultdict(list)
    try:
        if file_name.lower().endswith(".csv"):
            rows = read_csv_rows(directory, file_name, "filename", "regionshapeattributes", "regionattributes")
            for image, *cells in rows:
                shape, attributes = (msgspec.json.decode(cell or "{}", type=dict[str, Any]) for cell in cells)
                regions_by_image[image] += [(shape, _format_attributes(attributes))] if shape else []
            return regions_by_image
        document = read_json(directory.get_path(file_name), dict[str, Any])
        for image in document.get("_via_img_metadata", document).values():
            regions = image["regions"].values() if isinstance(image["regions"], dict) else image["regions"]
            regions_by_image[str(image["filename"])] += [
                (region["shape_attributes"], _format_attributes(region.get("region_attributes") or {}))
                for region in regions
                if region
            ]
    except TercelError:
        raise
    except PARSE_ERRORS as error:
        problem = f"does not have the structure of a VIA file ({error!r})."
        raise make_data_error(directory.get_path(file_name), problem, "Export it again.") from None
    return regions_by_image


def _format_attributes(attributes: dict[str, Any]) -> dict[str, str]:
    """Return the non-empty `attributes` as strings. Checkbox values, saved as {option: true}, are joined with "+"."""
    texts = {
        key: "+".join(sorted(option for option in value if value[option])) if isinstance(value, dict) else str(value)
        for key, value in attributes.items()
        if value is not None
    }
    return {key: text.strip() for key, text in texts.items() if text.strip()}


def _parse_shape(shape: dict[str, Any], label: str) -> InstanceRecord | None:
    def read_numbers(*keys: str) -> list[float]:
        return [float(shape[key]) for key in keys]

    if shape["name"] == "rect":
        x, y, width, height = read_numbers("x", "y", "width", "height")
        return InstanceRecord(label, [x, y, x + width, y + height])
    if shape["name"] == "circle":
        return InstanceRecord.from_ellipse(label, read_numbers("cx", "cy"), read_numbers("r", "r"))
    if shape["name"] == "ellipse":
        degrees = math.degrees(float(shape.get("theta", 0)))
        return InstanceRecord.from_ellipse(label, read_numbers("cx", "cy"), read_numbers("rx", "ry"), degrees)
    if shape["name"] == "polygon":
        return InstanceRecord.from_polygon(label, list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
    return None
