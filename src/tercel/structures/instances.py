"""The container of one image's per-instance fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tercel.errors import DataError, make_unknown_choice_error
from tercel.masks import Size
from tercel.structures.fields import FIELD_TYPES, Array, CoordinateTransform, CropContext, FieldType

Allocator = Callable[[str, tuple[int, ...], DTypeLike], Array]
"""Returns an uninitialized array for a field, given its name, shape and dtype."""


@dataclass(frozen=True, eq=False)
class Instances:
    """N instances as arrays by field name, always with `boxes`. Every operation applies to every field."""

    fields: Mapping[str, Array]

    def __post_init__(self) -> None:
        box_count = len(self)
        for name, values in self.fields.items():
            if name not in FIELD_TYPES:
                raise make_unknown_choice_error("instance field", name, FIELD_TYPES)
            expected_shape = (box_count, *FIELD_TYPES[name].shape)
            if values.shape != expected_shape and not _matches_shape(values.shape, expected_shape):
                problem = f"`{name}` must have shape {expected_shape} for {box_count} boxes; got {values.shape}."
                remedy = "Use `sample.keep(index)` to filter all fields together."
                raise DataError(f"{problem} {remedy}", parameter=name, value=values.shape)

    def __len__(self) -> int:
        return len(self.fields["boxes"])

    def _map_fields(self, function: Callable[[FieldType, Array], Array]) -> "Instances":
        return Instances({name: function(FIELD_TYPES[name], values) for name, values in self.fields.items()})

    def select(self, index: Any) -> "Instances":
        """Return the instances at `index`: a slice, an index array or a boolean mask."""
        return self._map_fields(lambda field_type, values: field_type.select(values, index))

    def transform(self, transform: CoordinateTransform) -> "Instances":
        return self._map_fields(lambda field_type, values: field_type.transform(values, transform))

    def clip(self, size: Size) -> "Instances":
        """Clip all coordinates to an image of `size` (height, width)."""
        return self._map_fields(lambda field_type, values: field_type.clip(values, size))

    def crop(self, top: int, left: int, size: Size) -> tuple["Instances", Array]:
        """Crop to the window of `size` at (`top`, `left`). Return the visible instances and their visible fractions."""
        shifted_instances = self.transform(CoordinateTransform(offset=(-left, -top)))
        boxes = shifted_instances.fields["boxes"]
        context = CropContext(size, boxes, FIELD_TYPES["boxes"].clip(boxes, size))
        cropped_instances = shifted_instances._map_fields(lambda field_type, values: field_type.crop(values, context))
        box_sizes = context.clipped_boxes[:, 2:] - context.clipped_boxes[:, :2]
        visible_fraction = box_sizes.prod(1) / (boxes[:, 2:] - boxes[:, :2]).prod(1).clip(min=1e-9)
        is_visible = (box_sizes > 0).all(1)
        clipped_instances = Instances({**cropped_instances.fields, "boxes": context.clipped_boxes})
        return clipped_instances.select(is_visible), visible_fraction[is_visible]

    @staticmethod
    def concatenate(parts: Sequence["Instances"]) -> "Instances":
        """Concatenate `parts` in order. A part that lacks a field gets that field's fill value."""
        fields = {}
        for name, example in _collect_field_arrays(parts).items():
            field_type = FIELD_TYPES[name]
            fill_row = np.full((1, *example.shape[1:]), field_type.fill_value, example.dtype)
            arrays = [part.fields[name] if name in part.fields else fill_row.repeat(len(part), 0) for part in parts]
            fields[name] = field_type.concatenate(arrays)
        return Instances(fields)

    @staticmethod
    def pad(parts: Sequence["Instances"], count: int, allocate: Allocator) -> dict[str, Array]:
        """Stack B `parts` into one (B, count, ...) array per field, obtained from `allocate`."""
        padded_fields = {}
        for name, example in _collect_field_arrays(parts).items():
            field_type = FIELD_TYPES[name]
            padded_fields[name] = allocate(name, (len(parts), count, *example.shape[1:]), field_type.dtype)
            for part, out in zip(parts, padded_fields[name], strict=True):
                field_type.pad(part.fields.get(name), out)
        return padded_fields


def _matches_shape(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    lengths = zip(expected, shape, strict=True)
    return len(shape) == len(expected) and all(length in (None, actual_length) for length, actual_length in lengths)


def _collect_field_arrays(parts: Sequence[Instances]) -> dict[str, Array]:
    """Return one representative array for each field name that occurs in any of `parts`."""
    return {name: values for part in parts for name, values in part.fields.items()}


class InstancesMixin:
    """A mixin for dataclasses that store some per-instance fields as attributes and the others in `extra_fields`."""

    extra_fields: Mapping[str, Array]

    @property
    def instances(self) -> Instances:
        attributes = {name: value for name, value in vars(self).items() if name in FIELD_TYPES and value is not None}
        return Instances({**attributes, **self.extra_fields})

    def with_instances(self, instances: Instances, **changes: Any) -> Self:
        """Return a copy with the fields of `instances`, and with `changes` to other attributes."""
        attributes = {name: values for name, values in instances.fields.items() if name in vars(self)}
        extra_fields = {name: values for name, values in instances.fields.items() if name not in attributes}
        return replace(self, **attributes, extra_fields=extra_fields, **changes)  # type: ignore[type-var]
