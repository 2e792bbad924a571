"""Predictions as the label files of a dataset, for correction and training: YOLO text, LabelMe and masks."""

import io
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np
from PIL import Image

from tercel import masks
from tercel.data.writers import yolo
from tercel.data.writers.masks import instance_ids_to_image
from tercel.drawing import label_map_to_image
from tercel.models.spec import ModelSpec
from tercel.structures import Prediction
from tercel.structures.fields import Array

POLYGON_TOLERANCE = 0.75
"""The maximum distance in pixels from a polygon to its mask contour. It keeps the vertex count editable."""


class LabelLayout(NamedTuple):
    """The files of one dataset format. Paths are relative to its directory, and {} denotes an image's stem."""

    image_pattern: str
    label_patterns: tuple[str, ...]
    encode_labels: Callable[[Prediction, ModelSpec, str], list[bytes]]
    """Returns the content for each of `label_patterns`, given a prediction, the spec and the image's file name."""
    class_text: str
    class_file: str = "classes.txt"


def make_yolo_layout(spec: ModelSpec) -> LabelLayout:
    data_yaml = yolo.format_data_yaml({"train": "images"}, spec.classes)
    return LabelLayout("images/{}", ("labels/{}.txt",), _encode_yolo, data_yaml, "data.yaml")


def make_labelme_layout(spec: ModelSpec) -> LabelLayout:
    return LabelLayout("{}", ("{}.json",), _encode_labelme, _format_lines(spec.classes))


def make_class_mask_layout(spec: ModelSpec) -> LabelLayout:
    class_lines = spec.classes
    if spec.category_ids != tuple(range(len(class_lines))):
        class_lines = tuple(f"{value} {name}" for value, name in zip(spec.category_ids, class_lines, strict=True))
    return LabelLayout("images/{}", ("class_masks/{}.png",), _encode_class_mask, _format_lines(class_lines))


def make_instance_mask_layout(spec: ModelSpec) -> LabelLayout:
    mask_paths = ("instance_masks/{}.png", "class_masks/{}.png")[: 1 + (len(spec.classes) > 1)]
    return LabelLayout("images/{}", mask_paths, _encode_instance_masks, _format_lines(["background", *spec.classes]))


def _format_lines(class_names: Iterable[str]) -> str:
    return "".join(" ".join(name.splitlines()) + "\n" for name in class_names)


def _extract_polygons(prediction: Prediction) -> list[list[Array]]:
    """Return a list of polygons per instance of `prediction`. It is empty if the mask is absent or empty."""
    polygons = [[*map(_simplify_polygon, masks.find_contours(patch)[0])] for patch in prediction.patches()]
    return polygons or [[]] * len(prediction)


def _simplify_polygon(points: Array) -> Array:
    simplified_points = cv2.approxPolyDP(points.astype(np.int32), POLYGON_TOLERANCE, True)[:, 0]
    return simplified_points if len(points) > 16 and len(simplified_points) > 3 else points


def _encode_yolo(prediction: Prediction, spec: ModelSpec, image_name: str) -> list[bytes]:
    rows = []
    for label, box, polygons in zip(prediction.labels, prediction.boxes, _extract_polygons(prediction), strict=True):
        rows.append(yolo.format_row(label, box, None if prediction.mask_crops is None else polygons, prediction.size))
    return ["".join(rows).encode()]


def _encode_labelme(prediction: Prediction, spec: ModelSpec, image_name: str) -> list[bytes]:
    shapes = []
    for index, (name, polygons) in enumerate(zip(prediction.names, _extract_polygons(prediction), strict=True)):
        group_id, description = index if len(polygons) > 1 else None, f"score {prediction.scores[index]:.3f}"
        shape_type = "polygon" if polygons else "rectangle"
        fields = {"group_id": group_id, "description": description, "shape_type": shape_type}
        for points in polygons or [prediction.boxes[index].reshape(2, 2)]:
            shapes.append({"label": name, "points": points.astype(float).round(2).tolist(), **fields, "flags": {}})
    document: dict[str, Any] = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": image_name}
    document |= {"imageData": None, "imageHeight": prediction.size[0], "imageWidth": prediction.size[1]}
    return [msgspec.json.encode(document)]


def _encode_class_mask(prediction: Prediction, spec: ModelSpec, image_name: str) -> list[bytes]:
    return [_encode_png(label_map_to_image(np.asarray(prediction.label_map), spec.category_ids, spec.colours))]


def _encode_instance_masks(prediction: Prediction, spec: ModelSpec, image_name: str) -> list[bytes]:
    """Encode `prediction` as an id map, 1-based by descending score. Overlapping pixels get the lowest id."""
    instance_ids = np.zeros(prediction.size, np.uint16)
    for instance_id, (pixels, left, top) in enumerate(prediction[:65534].patches(), 1):
        window = instance_ids[top : top + pixels.shape[0], left : left + pixels.shape[1]]
        window[pixels & (window == 0)] = instance_id
    images = [instance_ids_to_image(instance_ids)]
    if len(spec.classes) > 1:
        label_map = np.append(0, prediction.labels + 1).astype(np.int16)[instance_ids]
        images.append(label_map_to_image(label_map, range(len(spec.classes) + 1), [(0, 0, 0), *spec.colours]))
    return [*map(_encode_png, images)]


def _encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
