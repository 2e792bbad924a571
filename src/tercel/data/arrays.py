"""Read Python sequences of (image, boxes, labels[, masks]), (image, target dict) or (image, label_map)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.config import DataConfig
from tercel.data.annotations import AnnotationTable, ImageRecord, InstanceAnnotations
from tercel.data.diagnostics import Diagnostics
from tercel.data.imaging import image_io
from tercel.data.imaging.image_file import StoredImage
from tercel.data.imaging.image_io import convert_to_array
from tercel.data.imaging.pixel_checks import select_pixel_mapping
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.errors import DataError, TercelError
from tercel.structures import FIELD_TYPES, IGNORE_INDEX, Prediction, Sample

_ATTRIBUTE_NAMES = {attribute.name for attribute in (*fields(Sample), *fields(Prediction))}
"""These keys of a target dict never become `extra_fields`."""


def read_sequences(
    splits: Mapping[str, Sequence[Any]], classes: Sequence[str] | None, config: DataConfig, diagnostics: Diagnostics
) -> AnnotationTable:
    """Read every item of `splits` once, for its annotations and pixel statistics. Images are not retained."""
    classes = None if classes is None else [str(name) for name in classes]
    ignore_value = config.ignore if config.ignore is not None else None if _has_binary_label_maps(splits) else 255
    images: list[tuple[ImageRecord, image_io.ImageMetadata]] = []
    parts, max_label = [], 0
    for split_name, items in splits.items():
        reader = _SequenceReader(items, classes, ignore_value, config)
        for index in range(len(items)):
            sample, bitmasks, image = reader.read_item(index, reader.initial_mapping)
            count, name = len(sample.boxes), f"{split_name}[{index}]"
            shapes = [None] * count if bitmasks is None else [masks.encode_id_map(mask).get(1) for mask in bitmasks]
            image_indices, is_difficult, areas = np.full(count, len(images)), np.zeros(count), np.full(count, np.nan)
            columns = image_indices, sample.boxes, sample.labels, sample.crowd, is_difficult, areas, shapes
            parts.append(replace(InstanceAnnotations.from_columns(*columns), extra_fields=sample.extra_fields))
            metadata = image_io.inspect_stored_image(
                image, name, config.bands, image_io.compute_digest(sample.image.data)
            )
            record = ImageRecord(name, name, sample.size, splits=(split_name,))
            record.digest, record.fingerprint = metadata.digest, metadata.fingerprint
            record.load_sample = partial(reader.read_sample, index)
            record.fetch_image = partial(reader.read_unchanged_image, index, name, metadata.digest)
            if sample.label_map is not None:
                record.read_label_map = partial(reader.read_label_map, index)
            images.append((record, metadata))
            max_label = max(max_label, _get_max_label(sample))
    class_names = [str(label) for label in range(max_label + 1)] if classes is None else classes
    records = [record for record, _ in images]
    table = AnnotationTable(records, class_names, InstanceAnnotations.concatenate(parts), list(range(len(class_names))))
    table.is_semantic = any(record.read_label_map for record in records)
    table.pixel_mapping = select_pixel_mapping(images, config, diagnostics)
    return table


@dataclass(frozen=True, eq=False)
class _SequenceReader:
    items: Sequence[Any]
    classes: Sequence[str] | None
    ignore: int | None
    config: DataConfig

    @property
    def initial_mapping(self) -> PixelMapping:
        """The pixel mapping for image digests, which is independent of the dataset's estimated intensity range."""
        return PixelMapping().apply_overrides(self.config)

    def read_item(self, index: int, mapping: PixelMapping) -> tuple[Sample, NDArray[np.uint8] | None, StoredImage]:
        """Return the sample at `index`, its (N, H, W) instance masks or None, and its image before `mapping`."""
        item, config = self.items[index], self.config
        try:
            if not isinstance(item, tuple | list) or not 2 <= len(item) <= 4:
                raise DataError(f"Expected (image, boxes, labels[, masks]) or (image, label_map); got {item!r:.80}.")
            image = image_io.load_image(item[0], mapping.bands, config.max_megapixels, config.first_page)
            rgb = image_io.convert_to_rgb(image, mapping, "The image")
            sample, bitmasks = _build_sample(rgb, list(item[1:]), self.classes, self.ignore)
            if self.classes is not None and (label := _get_max_label(sample)) >= len(self.classes):
                raise DataError(f"Label {label} is out of range for {len(self.classes)} classes; labels are 0-based.")
        except TercelError as error:
            raise type(error)(f"Item {index}: {error}", parameter="data", value=index) from None
        return sample, bitmasks, image

    def read_sample(self, index: int, mapping: PixelMapping) -> Sample:
        return self.read_item(index, mapping)[0]

    def read_label_map(self, index: int) -> Any:
        return self.read_sample(index, self.initial_mapping).label_map

    def read_unchanged_image(self, index: int, name: str, digest: bytes, mapping: PixelMapping) -> NDArray[np.uint8]:
        """Return the image at `index`, or raise `DataError` if its digest no longer equals `digest`."""
        sample, _, image = self.read_item(index, self.initial_mapping)
        if image_io.compute_digest(sample.image.data) != digest:
            problem = f"{name} returns different pixels each time it is read, so it cannot be evaluated."
            remedy = 'Pass a sequence without random transforms as "val" in {"train": ..., "val": ...}'
            raise DataError(f"{problem} {remedy}, or train with val=False.", parameter="data", value=name)
        return sample.image if mapping == self.initial_mapping else image_io.convert_to_rgb(image, mapping, name)


def _has_binary_label_maps(splits: Mapping[str, Sequence[Any]]) -> bool:
    """Return whether every item of `splits` has a label map of only 0 and 255, so that 255 means foreground."""
    items = (sequence[index] for sequence in splits.values() for index in range(len(sequence)))
    targets: Iterator[Any] = (item[1] if isinstance(item, tuple | list) and len(item) == 2 else {} for item in items)
    label_maps = (None if isinstance(target, Mapping) else convert_to_array(target) for target in targets)
    return all(label_map is not None and np.isin(label_map, (0, 255)).all() for label_map in label_maps)


def _get_max_label(sample: Sample) -> int:
    return int((sample.labels if sample.label_map is None else sample.label_map).max(initial=0))


def _build_sample(
    image: NDArray[np.uint8], targets: list[Any], classes: Sequence[str] | None, ignore_value: int | None
) -> tuple[Sample, NDArray[np.uint8] | None]:
    """Return the sample of `image` and `targets`, and its (N, H, W) instance masks or None. Drop empty boxes."""
    size, target = image.shape[:2], targets[0]
    if not isinstance(target, Mapping):  # A mapping is torchvision's target dict.
        if len(targets) == 1:
            return Sample(image=image, label_map=_parse_label_map(convert_to_array(target), size, ignore_value)), None
        target = dict(zip(("boxes", "labels", "masks"), targets, strict=False))
    boxes = _parse_boxes(target.get("boxes"), size)
    labels = _parse_labels(target.get("labels"), len(boxes), classes)
    extra_names = (name for name in FIELD_TYPES if name not in _ATTRIBUTE_NAMES and target.get(name) is not None)
    extra_fields = {name: _parse_extra_field(name, target[name]) for name in extra_names}
    crowd = np.zeros(len(boxes), bool)
    sample = Sample(image=image, boxes=boxes, labels=labels, crowd=crowd, extra_fields=extra_fields)
    is_nonempty: Any = (boxes[:, 2:] - boxes[:, :2] > 1e-3).all(1)
    sample = sample.keep(is_nonempty)
    if target.get("masks") is None:
        return sample, None
    bitmasks = _parse_masks(convert_to_array(target["masks"]), (len(boxes), *size))[is_nonempty]
    crops = np.array(list(map(masks.resample_crop, bitmasks, sample.boxes)), np.uint8)
    return replace(sample, masks=crops.reshape(-1, masks.MASK_CROP_SIZE, masks.MASK_CROP_SIZE)), bitmasks


def _parse_extra_field(name: str, values: Any) -> NDArray[Any]:
    """Convert `values` to the dtype of the field `name`. `Instances` validates the shape."""
    field_type = FIELD_TYPES[name]
    try:
        array = convert_to_array(values).astype(field_type.dtype)
    except (ValueError, TypeError) as error:
        raise DataError(f"`{name}` must be convertible to dtype {np.dtype(field_type.dtype)}: {error}") from None
    return array.reshape(0, *(length or 0 for length in field_type.shape)) if array.shape == (0,) else array


def _parse_boxes(values: Any, size: masks.Size) -> NDArray[np.float32]:
    """Convert `values` to (N, 4) xyxy boxes with sorted corners, clipped to an image of `size`."""
    try:
        boxes = convert_to_array(values).astype(np.float32)
    except (ValueError, TypeError):
        raise DataError(f"`boxes` must be a numeric (N, 4) array, xyxy in pixels; got {values!r:.80}.") from None
    if boxes.size and (boxes.ndim != 2 or boxes.shape[1] != 4):
        raise DataError(f"`boxes` must have shape (N, 4), xyxy in pixels; got shape {boxes.shape}.")
    if not np.isfinite(boxes).all():
        raise DataError(f"`boxes` must be finite; got {boxes[~np.isfinite(boxes)][0]}.")
    return np.sort(boxes.reshape(-1, 2, 2), axis=1).clip(0, size[::-1]).reshape(-1, 4).astype(np.float32)


def _parse_labels(values: Any, box_count: int, classes: Sequence[str] | None) -> NDArray[np.int64]:
    labels = convert_to_array(values).reshape(-1)
    if len(labels) != box_count:
        raise DataError(f"`labels` must have shape ({box_count},), one per box; got shape {np.shape(values)}.")
    if labels.dtype.kind in "US":
        if unknown_names := sorted(set(labels.tolist()) - set(classes or ())):
            raise DataError(f"The labels {unknown_names} are not among the classes; add them to `classes=`.")
        labels = np.array([list(classes or ()).index(name) for name in labels.tolist()])
    if labels.dtype.kind not in "buif" or (labels < 0).any() or (labels % 1).any() or (labels > 32767).any():
        raise DataError(f"`labels` must contain class names or integers in [0, 32767]; got {labels.tolist()!r:.80}.")
    return labels.astype(np.int64)


def _parse_masks(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    if values.shape != shape and (values.size or shape[0]):
        raise DataError(f"`masks` must have shape {shape}, one image-sized mask per box; got shape {values.shape}.")
    return (values.reshape(shape) >= 0.5).view(np.uint8)


def _parse_label_map(values: NDArray[Any], size: masks.Size, ignore_value: int | None) -> NDArray[np.int16]:
    """Map `ignore_value` and negative values to `IGNORE_INDEX`. If `ignore_value` is None, binarize `values`."""
    if values.shape != size or values.dtype.kind not in "bui":
        problem = f"`label_map` must be integers of shape {size}; got {values.dtype} with shape {values.shape}."
        raise DataError(f"{problem} For boxes, pass (image, boxes, labels).")
    if ignore_value is None:
        return (values > 0).astype(np.int16)
    return np.where((values == ignore_value) | (values < 0), IGNORE_INDEX, values.astype(np.int16)).astype(np.int16)
