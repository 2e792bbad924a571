"""Pascal VOC XML: the devkit layout, labelImg's per-image files, and PaddleDetection's lists."""

import math
import re
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from tercel.config import DataConfig
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.diagnostics import Diagnostics
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_parent, get_stem
from tercel.data.readers.base import ReadContext, build_sources
from tercel.data.readers.box_formats import FORMAT_DESCRIPTIONS, convert_to_xyxy, infer_box_format
from tercel.data.readers.collector import AnnotationCollector, InstanceRecord
from tercel.data.readers.common import locate_image, parse_declared_size, parse_number, read_class_list, resolve_pairs
from tercel.utils.file_io import read_xml

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_MIN_INFERENCE_BOX_COUNT = 20


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    files = directory.find_label_files(".xml")
    root_tag = re.compile(rb"<annotation[\s>]")
    valid_files = {name for name in files if root_tag.search(directory.read_head(name, 4096).replace(b"\0", b""))}
    xml_directories = {get_parent(name) for name in valid_files}
    # A corrupt file may lack the root tag, so also accept files that have the stem of an image.
    siblings = (name for name in files if name not in valid_files and get_parent(name) in xml_directories)
    valid_files |= {name for name in siblings if directory.index.has_stem(get_stem(name))}
    return build_sources("voc", ("detection",), _read_table, directory, [name for name in files if name in valid_files])


def _read_table(context: ReadContext, file_names: list[str]) -> AnnotationTable:
    directory, config, diagnostics = context.directory, context.config, context.diagnostics
    collector = AnnotationCollector(diagnostics)
    is_official: list[bool] = []

    def read_file(record: ImageRecord) -> list[InstanceRecord]:
        # <filename> is stale if both files were renamed, so the stem of the XML file takes precedence.
        locate_image(record, directory, get_stem(record.annotation_file))
        root = read_xml(directory.get_path(record.annotation_file))
        declared_path = (root.findtext("filename") or "").strip()
        if record.is_missing or get_stem(declared_path) == get_stem(record.annotation_file):
            locate_image(record, directory, declared_path, get_stem(record.annotation_file))
        height, width = ((root.findtext(f"size/{dimension}") or "").strip() for dimension in ("height", "width"))
        record.size = parse_declared_size(height, width)
        is_official.append("VOC20" in f"{root.findtext('source/database')} {root.findtext('source/annotation')}")
        if root.find(".//object/polygon") is not None:
            diagnostics.add_warning("Polygons in VOC XML were skipped, and their boxes kept", [record.annotation_file])
        return [instance for element in root.iter("object") for instance in _parse_object(element)]

    for file_name in file_names:
        collector.add_image(ImageRecord(get_stem(file_name), file_name), read_file)
    table = collector.build_table(*read_class_list(directory))
    _resolve_box_format(table, config, diagnostics)
    is_one_based = 2 * sum(is_official) > len(is_official) and bool((table.annotations.boxes[:, :2] >= 1).all())
    origin = int(is_one_based if config.voc_origin is None else config.voc_origin)
    diagnostics.notes.append(f"VOC boxes are read as {origin}-based (--voc-origin {1 - origin} overrides this).")
    diagnostics.add_warning("Images with no XML file were skipped", resolve_pairs(directory, table.records))
    boxes = table.annotations.boxes - [origin, origin, 0, 0]
    return replace(table, annotations=replace(table.annotations, boxes=boxes))


def _resolve_box_format(table: AnnotationTable, config: DataConfig, diagnostics: Diagnostics) -> None:
    """Convert the boxes of `table` to xyxy in place from `config.box_format`, or from the inferred format.

    Inference is skipped if fewer than `_MIN_INFERENCE_BOX_COUNT` boxes have a known image size.
    """
    boxes, box_format = table.annotations.boxes, config.box_format
    if box_format is None:
        sizes = np.array([record.size or (np.nan, np.nan) for record in table.records], float)
        image_sizes = sizes[table.annotations.image_indices, ::-1]
        is_known = ~np.isnan(image_sizes[:, 0])
        if is_known.sum() < _MIN_INFERENCE_BOX_COUNT:
            return
        file_name = table.records[0].annotation_file
        box_format = infer_box_format(boxes[is_known], image_sizes[is_known], "xyxy", file_name, is_declared=True)
    if box_format != "xyxy":
        diagnostics.notes.append(f"VOC boxes are read as {FORMAT_DESCRIPTIONS[box_format]}.")
        boxes[:] = convert_to_xyxy(boxes, box_format)


def _parse_object(element: Element) -> list[InstanceRecord]:
    """Return one instance per <bndbox> of `element`, or its roLabelImg <robndbox>. <part> boxes are skipped."""
    class_name = element.findtext("name") or ""
    if element.find("robndbox/cx") is not None:
        *values, radians = _read_numbers(element.findall("robndbox")[0], "cx", "cy", "w", "h", "angle")
        corners = convert_to_xyxy(np.array(values), "cxcywh").tolist()
        instances = [InstanceRecord.from_rectangle(class_name, corners, math.degrees(radians))]
    else:
        attributes = {child.findtext("name"): child.findtext("value") for child in element.iterfind("attributes/*")}
        degrees = parse_number(attributes.get("rotation") or 0)  # written by CVAT
        box_elements = element.findall("bndbox") or [Element("bndbox")]
        boxes = (_read_numbers(box, "xmin", "ymin", "xmax", "ymax") for box in box_elements)
        instances = [InstanceRecord.from_rectangle(class_name, box, degrees) for box in boxes]
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
    return [replace(instance, difficult=is_difficult) for instance in instances]


def _read_numbers(element: Element, *tags: str) -> list[float]:
    if missing_tags := [tag for tag in tags if element.find(tag) is None]:
        raise KeyError(f"{element.tag}/{missing_tags[0]}")
    return [parse_number(element.findtext(tag)) for tag in tags]
