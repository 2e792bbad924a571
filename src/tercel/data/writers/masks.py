"""The PNG mask writer: class ids in class_masks/SPLIT, and instance ids in instance_masks/SPLIT."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tercel import masks
from tercel.data.annotations import NO_CLASS
from tercel.data.readers.class_mapping import NUMBERED_CLASS_PATTERN
from tercel.data.writers.base import DatasetWriter, ImageItem
from tercel.drawing import Color, get_color, label_map_to_image
from tercel.structures import IGNORE_INDEX


def write_instances(writer: DatasetWriter) -> None:
    """Write instance masks, and also class masks if there are several classes. Value 0 is the background."""
    classes, colors = ["background", *writer.dataset.classes], [(0, 0, 0), *writer.dataset.colours]
    _write_masks(writer, classes, colors, with_class_masks=len(writer.dataset.classes) > 1)


def write_label_maps(writer: DatasetWriter) -> None:
    """Write the class masks of the semantic `writer.dataset`."""
    _write_masks(writer, writer.dataset.classes, writer.dataset.colours, with_class_masks=True)


def _write_masks(writer: DatasetWriter, classes: list[str], colors: list[Color], with_class_masks: bool) -> None:
    needs_value_prefix = all(
        map(NUMBERED_CLASS_PATTERN.fullmatch, classes)
    )  # otherwise "2 euro" is parsed as value 2, class "euro"
    lines = [f"{value} {class_name}" for value, class_name in enumerate(classes)] if needs_value_prefix else classes
    writer.write_class_list("classes.txt", lines)
    for item in writer.copy_images("images/{split}"):
        if item.record.read_label_map:
            label_map = item.record.read_label_map()
        else:
            instance_map, label_map = _rasterize_instances(writer, item)
            writer.write_file(f"instance_masks/{item.split}/{item.stem}.png", instance_ids_to_image(instance_map))
        if with_class_masks:
            image = label_map_to_image(label_map, range(len(classes)), colors)
            writer.write_file(f"class_masks/{item.split}/{item.stem}.png", image)


def instance_ids_to_image(ids: NDArray[Any]) -> Image.Image:
    """Return the image of (H, W) instance `ids`. With 255 or more ids it is 16-bit, since 255 is void in 8 bits."""
    id_count = max(int(ids.max()), 1) + 1
    values = range(id_count if id_count < 255 else max(id_count, 257))
    return label_map_to_image(ids, values, [(0, 0, 0), *map(get_color, values[:-1])])


def _rasterize_instances(writer: DatasetWriter, item: ImageItem) -> tuple[NDArray[np.int32], NDArray[np.int16]]:
    """Return the (H, W) maps of 1-based instance ids and class ids for `item`.

    Crowd regions are drawn first, then instances by ascending z order and descending box area.
    """
    annotations = item.annotations
    writer.record_change("Crowd regions were converted to void pixels", annotations.crowd.sum())
    is_box_only = ~annotations.has_shape() & ~annotations.crowd
    writer.record_change("Boxes without a mask were converted to filled rectangles", is_box_only.sum())
    writer.record_difficult_flag_loss(annotations)
    instance_map, label_map = np.zeros(item.size, np.int32), np.zeros(item.size, np.int16)
    instance_ids = np.where(annotations.crowd, 0, (~annotations.crowd).cumsum())
    full_areas = np.zeros(len(annotations) + 1, int)
    box_sizes = annotations.boxes[:, 2:] - annotations.boxes[:, :2]
    for index in np.lexsort((-box_sizes.prod(1), annotations.z_orders, ~annotations.crowd)):
        rle = annotations.get_rle(index, item.size)
        left, top, right, bottom = map(int, masks.measure_rle(rle)[0])
        window = np.s_[top:bottom, left:right]
        pixels = masks.decode_rle(rle)[window] > 0
        if is_box_only[index]:  # readers subtract ignore regions from masks, but not from boxes
            for ignore_index in index + np.flatnonzero(annotations.labels[index:] == NO_CLASS):
                pixels &= masks.decode_rle(annotations.get_rle(ignore_index, item.size))[window] == 0
        instance_map[window][pixels], full_areas[instance_ids[index]] = instance_ids[index], pixels.sum()
        label_map[window][pixels] = IGNORE_INDEX if annotations.crowd[index] else annotations.labels[index] + 1
    visible_areas = np.bincount(instance_map.ravel(), minlength=len(full_areas))
    writer.record_change("Occluded pixels of annotations were omitted", (visible_areas < full_areas)[1:].sum())
    return instance_map, label_map
