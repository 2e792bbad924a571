"""The YOLO writer, in Ultralytics' layout: images/SPLIT, labels/SPLIT and data.yaml."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from tercel import masks
from tercel.data.annotations import get_box_corners
from tercel.data.readers.yolo import COLUMNS_KEY
from tercel.data.readers.yolo_splits import PLACEHOLDER_VAL_KEY
from tercel.data.writers.base import DatasetWriter

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
"""The suffixes that every YOLO trainer loads. Trainers silently skip other files."""


def write_boxes(writer: DatasetWriter) -> None:
    """Write `writer.dataset` with one box per row."""
    _write_dataset(writer, _format_box_row)


def write_polygons(writer: DatasetWriter) -> None:
    """Write `writer.dataset` with one polygon per row. data.yaml declares this, since the rows resemble keypoints."""
    _write_dataset(writer, _format_polygon_row, f"{COLUMNS_KEY}: polygon\n")


def _write_dataset(writer: DatasetWriter, format_instance: Callable[..., str], extra_yaml: str = "") -> None:
    dataset = writer.dataset
    for item in writer.copy_images("images/{split}", _IMAGE_SUFFIXES):
        annotations = writer.drop_classless_regions(item.annotations)
        writer.record_change("Crowd regions were omitted", annotations.crowd.sum())
        annotations = annotations[~annotations.crowd]
        writer.record_difficult_flag_loss(annotations)
        instances = zip(annotations.labels, annotations.boxes, annotations.shapes, strict=True)
        rows = (format_instance(writer, label, box, shape, item.size) for label, box, shape in instances)
        writer.write_file(f"labels/{item.split}/{item.stem}.txt", "".join(rows))
    changed_id_count = sum(category_id != index for index, category_id in enumerate(dataset.category_ids))
    writer.record_change("Category ids were replaced by 0-based indices", changed_id_count * (dataset.format == "coco"))
    data_yaml = format_data_yaml({split: f"images/{split}" for split in dataset}, dataset.classes)
    writer.write_file("data.yaml", data_yaml + extra_yaml)


def _format_box_row(writer: DatasetWriter, label: int, box: NDArray[Any], shape: Any, size: masks.Size) -> str:
    writer.record_change("Masks were omitted, and their boxes kept", shape is not None)
    return format_row(label, box, None, size)


def _format_polygon_row(writer: DatasetWriter, label: int, box: NDArray[Any], shape: Any, size: masks.Size) -> str:
    parts = _extract_polygons(writer, masks.parse_shape(shape))
    writer.record_change("Masks in several parts were merged into one polygon by zero-width edges", len(parts) > 1)
    writer.record_change("Boxes without a mask were converted to rectangular polygons", not parts)
    return format_row(label, box, parts, size)


def format_row(label: int, box: NDArray[Any], parts: list[NDArray[Any]] | None, size: masks.Size) -> str:
    """Return the label row of one instance: the merged polygon of `parts`, or `box` if `parts` is None.

    Empty `parts` yield the corners of `box`, since Ultralytics parses all rows of a file as polygons if any row is one.
    """
    if parts is None:
        points = np.array([(box[:2] + box[2:]) / 2, box[2:] - box[:2]])
    else:
        points = _merge_polygons(parts or [np.array(get_box_corners(box.tolist()))])
    values = (points / size[::-1]).clip(0, 1).ravel().tolist()
    return " ".join([str(label), *(f"{value:.6f}" for value in values)]) + "\n"


def format_data_yaml(image_directories: dict[str, str], classes: Sequence[str]) -> str:
    """Return the text of data.yaml. `image_directories` maps split names to relative paths."""
    defaults = dict.fromkeys(("train", "val"), image_directories.get("train", ""))  # Ultralytics requires both keys
    placeholder_flag = {} if "val" in image_directories else {PLACEHOLDER_VAL_KEY: True}
    document = {**defaults, **image_directories, **placeholder_flag, "names": list(classes)}
    return yaml.safe_dump(document, allow_unicode=True, sort_keys=False)


def _extract_polygons(writer: DatasetWriter, shape: list[list[float]] | masks.Rle | None) -> list[NDArray[Any]]:
    if not isinstance(shape, dict):
        return [np.reshape(part, (-1, 2)) for part in shape or ()]
    (left, top, right, bottom), area = (np.array(value, int) for value in masks.measure_rle(shape))
    if not area:
        return []
    parts, hole_count = masks.find_contours((masks.decode_rle(shape)[top:bottom, left:right] > 0, int(left), int(top)))
    writer.record_change("Holes in masks were filled", hole_count)
    return parts


def _merge_polygons(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """Merge `parts` into one polygon, in which zero-width edges connect each part to the first vertex."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([points for part in parts for points in (part, part[:1], parts[0][:1])])
