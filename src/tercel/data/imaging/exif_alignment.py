"""Validate each image against its annotations, and transform the annotations to the EXIF-upright coordinate frame."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel import masks
from tercel.config import DataConfig
from tercel.data.annotations import AnnotationTable, ImageRecord, InstanceAnnotations
from tercel.data.diagnostics import Diagnostics
from tercel.data.files import cache
from tercel.data.files.directory import DatasetDirectory
from tercel.data.imaging import image_io
from tercel.data.imaging.image_file import ORIENTATIONS
from tercel.data.imaging.image_io import ImageMetadata
from tercel.data.imaging.pixel_mapping import PixelMapping
from tercel.data.transforms.functional import resize_label_map
from tercel.errors import DataError, TercelError, format_list
from tercel.structures import CoordinateTransform
from tercel.utils.file_io import read_bytes

PixelTransform = Callable[[NDArray[Any]], NDArray[Any]]


def inspect_images(table: AnnotationTable, directory: DatasetDirectory, config: DataConfig) -> dict[int, ImageMetadata]:
    """Decode the images of `table` and return their metadata by record index. Set `image_error` on failure."""
    root, bands = directory.root, PixelMapping().apply_overrides(config).bands
    for record in table.records:
        if record.is_missing:
            record.image_error = f"{record.annotation_file} names the image {record.name}, which is not in {root}."
    records = {index: record for index, record in enumerate(table.records) if not record.error}
    readers = {record.name: record.read_embedded_image for record in records.values() if record.read_embedded_image}

    def inspect_file(name: str) -> ImageMetadata:
        content = readers[name]() if name in readers else read_bytes(directory.get_path(name))
        return image_io.inspect_image(content, directory.get_path(name), config.max_megapixels, bands)

    names = [record.name for record in records.values()]
    title = f"Checking images up to {config.max_megapixels:g} megapixels" + f", bands {bands}" * bool(bands)
    results = cache.map_files_cached(title, root, names, inspect_file, ImageMetadata, cache.get_file_signature)
    metadata = {}
    for (index, record), result in zip(records.items(), results, strict=True):
        if isinstance(result, TercelError):
            record.image_error = str(result)
        else:
            metadata[index], record.digest, record.fingerprint = result, result.digest, result.fingerprint
    return metadata


def align_annotations(
    table: AnnotationTable, metadata: dict[int, ImageMetadata], config: DataConfig, diagnostics: Diagnostics
) -> None:
    """Transform the annotations of `table` in place to the upright frame, and set each record's upright `size`."""
    records, offsets = table.records, table.annotations.get_image_offsets(len(table.records))
    indices = [index for index, image in metadata.items() if image.orientation > 1 or records[index].is_normalized]
    by_image = {index: table.annotations[offsets[index] : offsets[index + 1]] for index in indices}
    candidates = {index: by_image[index] for index in indices if _declares_raw_size(records[index], metadata[index])}
    frame = config.exif_frame or _infer_frame(table, metadata, candidates)
    is_ambiguous_raw = frame == "raw" or table.is_from_masks
    raw_indices = set(indices if config.exif_frame == "raw" else candidates if is_ambiguous_raw else ())
    for index, image in metadata.items():
        record = records[index]
        if index in by_image:
            _align_record(record, by_image[index], image, index in raw_indices, table.is_label_studio)
        elif record.size not in (None, image.size):
            record.label_error = _format_size_mismatch(record, image)
        record.size = image.size
    rotated_indices = [index for index in indices if metadata[index].orientation > 1]
    message = "Annotations in the stored orientation of EXIF-rotated images were transformed to the upright orientation"
    diagnostics.add_repair(message, (records[index].name for index in rotated_indices if index in raw_indices))
    if config.exif_frame is None:
        message = "EXIF-rotated images of unchanged size, whose labels are assumed upright"
        names = (records[index].name for index in rotated_indices if metadata[index].size == metadata[index].raw_size)
        diagnostics.add_warning(f"{message} (else pass --exif-frame raw)", names)


def _declares_raw_size(record: ImageRecord, metadata: ImageMetadata) -> bool:
    return not record.is_normalized and record.size == metadata.raw_size != metadata.size


def _infer_frame(
    table: AnnotationTable, metadata: dict[int, ImageMetadata], candidates: dict[int, InstanceAnnotations]
) -> str:
    """Return the coordinate frame, "upright" or "raw", that contains all boxes of `candidates`. Raise if ambiguous."""
    corners = {index: annotations.boxes.reshape(-1, 2) for index, annotations in candidates.items() if len(annotations)}
    if table.is_from_masks or table.is_label_studio or not corners:
        return "upright"
    fits_upright = all((xy <= np.add(metadata[index].size[::-1], 2)).all() for index, xy in corners.items())
    fits_raw = all((xy <= np.add(metadata[index].raw_size[::-1], 2)).all() for index, xy in corners.items())
    if fits_upright != fits_raw:
        return "upright" if fits_upright else "raw"
    names = format_list([table.records[index].name for index in corners])
    fit_text = f"their boxes fit {'both the stored and' if fits_raw else 'neither the stored nor'} the upright image"
    remedy = "Pass --exif-frame raw if the annotation tool ignored the tag, or --exif-frame upright if it applied"
    message = f"{names}: these images are rotated by an EXIF tag, and {fit_text}. {remedy} the tag."
    raise DataError(message, parameter="exif_frame", value=None)


def _align_record(
    record: ImageRecord, annotations: InstanceAnnotations, metadata: ImageMetadata, is_raw: bool, is_label_studio: bool
) -> None:
    """Transform one image's `annotations` in place. `is_raw` means that they refer to the stored orientation."""
    frame_size, all_rows = metadata.raw_size if is_raw else metadata.size, np.arange(len(annotations))
    if record.is_normalized:
        _rescale_annotations(annotations, all_rows, record.size or frame_size, frame_size)
    elif record.size not in (None, metadata.size, metadata.raw_size):
        record.label_error = _format_size_mismatch(record, metadata)
        return
    elif is_label_studio and not is_raw and _declares_raw_size(record, metadata):
        _rescale_annotations(annotations, np.flatnonzero(annotations.has_shape()), metadata.raw_size, metadata.size)
    if is_raw:
        swap_axes, flip_x, flip_y = ORIENTATIONS.get(metadata.orientation, (0, 0, 0))
        offset = flip_x * metadata.size[1], flip_y * metadata.size[0]
        transform = CoordinateTransform((-1 if flip_x else 1, -1 if flip_y else 1), offset, bool(swap_axes))
        orient_pixels = partial(image_io.apply_exif_orientation, orientation=metadata.orientation)
        _transform_annotations(annotations, all_rows, transform, orient_pixels)
        if read_label_map := record.read_label_map:
            record.read_label_map = lambda: orient_pixels(read_label_map())


def _rescale_annotations(annotations: InstanceAnnotations, rows: Any, size: masks.Size, new_size: masks.Size) -> None:
    if size != new_size:
        transform = CoordinateTransform(scale=(new_size[1] / size[1], new_size[0] / size[0]))
        _transform_annotations(annotations, rows, transform, partial(resize_label_map, size=new_size))


def _transform_annotations(
    annotations: InstanceAnnotations, rows: Any, transform: CoordinateTransform, transform_pixels: PixelTransform
) -> None:
    """Transform `rows` of `annotations`, a view of the table's columns, in place. RLEs use `transform_pixels`."""
    annotations.boxes[rows] = np.sort(annotations.boxes[rows].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    instances, shapes = annotations.instances, annotations.shapes
    for name, values in instances.select(rows).transform(transform).fields.items():
        instances.fields[name][rows] = values
    for row in rows:
        shape = masks.parse_shape(shapes[row])
        if isinstance(shape, list):
            shapes[row] = [transform.apply(np.reshape(polygon, (-1, 2))).ravel().tolist() for polygon in shape]
        elif shape:
            shapes[row] = masks.encode_id_map(transform_pixels(masks.decode_rle(shape))).get(1)


def _format_size_mismatch(record: ImageRecord, metadata: ImageMetadata) -> str:
    height, width = record.size or (0, 0)
    problem = f"{record.annotation_file} declares an image of {width}×{height} pixels, but {record.name} has"
    return f"{problem} {metadata.size[1]}×{metadata.size[0]}. Use the image that was annotated, or fix the annotations."
