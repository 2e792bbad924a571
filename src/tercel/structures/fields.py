"""The types of per-instance fields. Each defines how its arrays are indexed, concatenated, padded and transformed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import DTypeLike, NDArray

from tercel.masks import MASK_CROP_SIZE, Size, resample_crop

Array = NDArray[Any]


@dataclass(frozen=True)
class CoordinateTransform:
    """An axis-aligned affine map of xy pixel coordinates: swap the axes if `transpose`, then scale, then offset."""

    scale: tuple[float, float] = (1, 1)
    """A negative factor mirrors that axis."""
    offset: tuple[float, float] = (0, 0)
    transpose: bool = False

    @classmethod
    def from_resize(cls, source_size: Size, target_size: Size) -> "CoordinateTransform":
        scale_y, scale_x = np.divide(target_size, source_size, dtype=np.float32).tolist()
        return cls(scale=(scale_x, scale_y))

    @classmethod
    def from_horizontal_flip(cls, width: int) -> "CoordinateTransform":
        return cls(scale=(-1, 1), offset=(width, 0))

    def apply(self, points: Array) -> Array:
        """Transform (..., 2) xy `points`. Floating-point input keeps its dtype."""
        dtype = np.promote_types(points.dtype, np.float32)
        points = points[..., ::-1] if self.transpose else points
        return points * np.array(self.scale, dtype) + np.array(self.offset, dtype)


@dataclass(frozen=True)
class CropContext:
    """The inputs of `FieldType.crop`, for a crop window from (0, 0) to `size`."""

    size: Size
    boxes: Array
    """(N, 4) boxes before clipping."""
    clipped_boxes: Array
    """(N, 4) boxes after clipping. A field may tighten them in place; an instance with an empty box is removed."""


@dataclass(frozen=True)
class FieldType:
    """A field of (N, *shape) arrays. The base class is for values that geometry does not affect, such as labels."""

    dtype: DTypeLike
    shape: tuple[int | None, ...] = ()
    """The shape of one instance's value. None matches any length."""
    fill_value: float = 0
    """The value of padding, and of instances that lack this field."""

    def select(self, values: Array, index: Any) -> Array:
        return values[index]

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts)

    def pad(self, values: Array | None, out: Array) -> None:
        """Write `values` to the first rows of `out`, and `fill_value` to the remaining rows."""
        out[0 if values is None else len(values) :] = self.fill_value
        if values is not None:
            out[: len(values)] = values

    def transform(self, values: Array, transform: CoordinateTransform) -> Array:
        return values

    def crop(self, values: Array, context: CropContext) -> Array:
        """Return `values`, which are in window coordinates, after the crop that `context` describes."""
        return values

    def clip(self, values: Array, size: Size) -> Array:
        """Clip the coordinates in `values` to an image of `size`."""
        return values


@dataclass(frozen=True)
class Boxes(FieldType):
    """xyxy boxes in pixels."""

    dtype: DTypeLike = np.float32
    shape: tuple[int | None, ...] = (4,)

    def transform(self, values: Array, transform: CoordinateTransform) -> Array:
        corners = transform.apply(values.reshape(-1, 2, 2))
        if min(transform.scale) < 0:
            corners = np.where(np.less(transform.scale, 0), corners[:, ::-1], corners)
        return corners.reshape(-1, 4)

    def clip(self, values: Array, size: Size) -> Array:
        return values.clip(0, np.array(size[::-1] * 2, np.float32))


@dataclass(frozen=True)
class MaskCrops(FieldType):
    """Square masks, each aligned to its instance's box, so that scaling and translation do not change them."""

    shape: tuple[int | None, ...] = (None, None)

    def transform(self, values: Array, transform: CoordinateTransform) -> Array:
        step_x, step_y = (-1 if factor < 0 else 1 for factor in transform.scale)
        return (values.transpose(0, 2, 1) if transform.transpose else values)[:, ::step_y, ::step_x]

    def crop(self, values: Array, context: CropContext) -> Array:
        values, boxes, clipped_boxes = values.copy(), context.boxes, context.clipped_boxes
        is_truncated = (clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(1) & (clipped_boxes != boxes).any(1)
        for index in np.flatnonzero(is_truncated):
            if values[index].any():  # an all-zero mask means that the instance has only a box
                _crop_mask_in_place(values[index], boxes[index], clipped_boxes[index])
        return values


def _crop_mask_in_place(mask: Array, box: Array, clipped_box: Array) -> None:
    """Tighten `clipped_box` to the visible part of `mask`, and resample `mask` from `box` to the tightened box."""
    origin, cells_per_pixel, corners = box[:2], MASK_CROP_SIZE / (box[2:] - box[:2]), clipped_box.reshape(2, 2)
    x, y, width, height = cv2.boundingRect(resample_crop(mask, ((corners - origin) * cells_per_pixel).ravel()))
    visible_cells = np.array([[x, y], [x + width, y + height]])
    corners[:] = corners[0] + visible_cells * (corners[1] - corners[0]) / MASK_CROP_SIZE
    mask[:] = resample_crop(mask, ((corners - origin) * cells_per_pixel).ravel())


FIELD_TYPES: dict[str, FieldType] = {
    "boxes": Boxes(),
    "labels": FieldType(np.int64),
    "crowd": FieldType(np.bool_),
    "scores": FieldType(np.float32),
    "masks": MaskCrops(np.uint8, (MASK_CROP_SIZE, MASK_CROP_SIZE)),
    "mask_crops": MaskCrops(np.float32),
}
"""Every per-instance field, by name. `masks` are binary targets, and `mask_crops` are predicted probabilities."""
