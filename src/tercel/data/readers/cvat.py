"""CVAT XML exports: "CVAT for images" and "CVAT for video"."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from tercel import masks
from tercel.config import MAX_MEGAPIXELS
from tercel.data.annotations import AnnotationSource, AnnotationTable, ImageRecord
from tercel.data.files.directory import DatasetDirectory
from tercel.data.files.paths import get_parent, get_stem, infer_splits
from tercel.data.readers.base import INSTANCE_TASKS, ReadContext, build_sources, make_data_error
from tercel.data.readers.collector import AnnotationCollector, InstanceRecord, merge_groups
from tercel.data.readers.common import NO_AREA_MESSAGE, locate_image, parse_declared_size, parse_number
from tercel.data.readers.occlusion import subtract_occluders
from tercel.utils.file_io import read_xml

_FRAME_STEM = re.compile(r"frame_(\d{6})")
_MASK_TAGS = ("polygon", "ellipse", "mask")
_NO_AREA_TAGS = ("tag", "points", "polyline", "skeleton")


def find_sources(directory: DatasetDirectory) -> list[AnnotationSource]:
    xml_files = directory.find_label_files(".xml")
    cvat_files = [name for name in xml_files if b"<annotations>" in directory.read_head(name, 512).replace(b"\0", b"")]
    return build_sources("cvat", INSTANCE_TASKS, _read_table, directory, cvat_files)


def _read_table(context: ReadContext, file_names: list[str]) -> AnnotationTable:
    collector, declared_classes = AnnotationCollector(context.diagnostics), []
    roots = {file_name: read_xml(context.directory.get_path(file_name)) for file_name in file_names}
    # If there are only boxes, "background" is an ordinary class.
    has_masks = any(next(root.iter(tag), None) is not None for root in roots.values() for tag in _MASK_TAGS)

    def is_background(label: str | None) -> bool:
        return has_masks and (label or "").lower() == "background"

    for file_name, root in roots.items():
        labels = root.iterfind("meta/*/labels/label")
        area_labels = [label for label in labels if label.findtext("type") not in _NO_AREA_TAGS]
        declared_classes += [(label.findtext("name") or "").strip() for label in area_labels]
        for image in root.findall("image") or _group_tracks_by_frame(context.directory, root, file_name):
            splits = infer_splits(image.get("subset", "")) or infer_splits(file_name)
            record = ImageRecord(image.get("name", ""), file_name, id=image.get("id"), splits=splits)
            collector.add_image(record, partial(_read_image, context, is_background, image))
    if any(map(is_background, declared_classes)):
        note = "Shapes labeled 'background' are subtracted from the masks below them, as in CVAT."
        context.diagnostics.notes.append(note)
    return collector.build_table([label for label in declared_classes if not is_background(label)], file_names[0])


def _require_single_video(directory: DatasetDirectory, root: Element, file_name: str) -> None:
    """Raise `DataError` unless `root` describes a single video whose frame numbers match the image names."""
    task_ids = {track.get("task_id") for track in root.iterfind("track")}
    frame_numbers = {int(match[1]) for name in directory.images if (match := _FRAME_STEM.fullmatch(get_stem(name)))}
    is_renumbered = root.findtext("meta//mode") == "annotation" and frame_numbers != set(range(len(frame_numbers)))
    if len(task_ids) > 1 or len(root.findall("meta/project/tasks/task")) > 1:
        cause = "a project, whose frame numbers continue across tasks"
    elif task_ids and directory.images and (is_renumbered or not frame_numbers):
        cause = "images that are not named by their frame numbers (frame_000000 and so on)"
    else:
        return
    raise make_data_error(file_name, f'is a "CVAT for video" export of {cause}. Export it as "CVAT for images".')


def _group_tracks_by_frame(directory: DatasetDirectory, root: Element, file_name: str) -> list[Element]:
    """Convert the tracks in `root` to one <image> element per frame. A frame without shapes is a negative image."""
    _require_single_video(directory, root, file_name)
    shapes: dict[tuple[str, str], list[Element]] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            shape.set("label", track.get("label", ""))
            shape.set("group_id", track.get("group_id") or shape.get("group_id", "0"))
            key = track.get("subset", ""), f"frame_{shape.get('frame', ''):0>6}"
            shapes[key] += [] if shape.get("outside") == "1" else [shape]
    subsets = {subset for subset, _ in shapes}
    for name in directory.images:
        subset = "" if subsets == {""} else get_parent(name).rpartition("/")[2]
        if subset in subsets and _FRAME_STEM.fullmatch(get_stem(name)):
            shapes.setdefault((subset, get_stem(name)), [])
    size = {dimension: root.findtext(f".//original_size/{dimension}") or "" for dimension in ("width", "height")}
    frames = []
    for (subset, name), frame_shapes in sorted(shapes.items()):
        frames.append(Element("image", size, name=name, subset=subset))
        frames[-1].extend(frame_shapes)
    return frames


def _read_image(
    context: ReadContext, is_background: Callable[[str | None], bool], image: Element, record: ImageRecord
) -> list[InstanceRecord]:
    subset = image.get("subset")
    locate_image(record, context.directory, f"{subset}/{record.name}" if subset else "", record.name)
    record.size = parse_declared_size(image.get("height"), image.get("width"))
    layers = []
    for shape in image:
        if shape.tag == "tag" or shape.get("outside") == "1":
            continue
        if instance := _parse_shape(shape, record):
            group_id = shape.get("group_id", "0")
            instance = replace(instance, z_order=int(np.int32(parse_number(shape.get("z_order") or 0))))
            layers.append((instance, None if group_id in ("", "0") else group_id))
        else:
            context.diagnostics.add_repair(NO_AREA_MESSAGE, [f"{record.annotation_file} ({record.name})"])
    layers.sort(key=lambda layer: layer[0].z_order)
    return merge_groups(subtract_occluders(context, layers, is_background, False, record), record.size)


def _parse_shape(shape: Element, record: ImageRecord) -> InstanceRecord | None:
    def read_numbers(*keys: str) -> list[float]:
        return [parse_number(shape.attrib[key]) for key in keys]

    class_name, degrees = shape.get("label", ""), parse_number(shape.get("rotation", 0))
    if shape.tag == "box":
        return InstanceRecord.from_rectangle(class_name, read_numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        return InstanceRecord.from_ellipse(class_name, read_numbers("cx", "cy"), read_numbers("rx", "ry"), degrees)
    if shape.tag == "polygon":
        points = [point.split(",") for point in shape.attrib["points"].strip("; ").split(";")]
        return InstanceRecord.from_polygon(class_name, points)
    if shape.tag == "cuboid":
        keys = (f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy")
        return InstanceRecord(class_name, InstanceRecord.from_polygon(class_name, read_numbers(*keys)).box)
    if shape.tag != "mask":
        return None
    left, top, width, height = (int(value) for value in read_numbers("left", "top", "width", "height"))
    counts = [int(length) for length in shape.attrib["rle"].split(",")]  # row by row within the box, zeros first
    if record.size is None or sum(counts) != width * height or min(counts) < 0 or sum(counts) > MAX_MEGAPIXELS * 1e6:
        raise ValueError(f"the run lengths in 'rle' (sum {sum(counts)}) are invalid for a {width}×{height} mask")
    pixels = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(height, width)
    return InstanceRecord.from_mask(class_name, masks.encode_patch((pixels, left, top), record.size))
