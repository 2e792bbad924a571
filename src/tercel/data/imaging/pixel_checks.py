"""Selection of a dataset's `PixelMapping`, and diagnostics for the pages and bands that it does not read."""

from collections.abc import Sequence

import numpy as np

from tercel.config import DataConfig
from tercel.data.annotations import ImageRecord
from tercel.data.diagnostics import Diagnostics
from tercel.data.imaging.image_io import ImageMetadata
from tercel.data.imaging.intensity import estimate_dataset_range, fills_nominal_range, get_white_level
from tercel.data.imaging.pixel_mapping import IntensityRange, PixelMapping
from tercel.errors import format_count

MIN_GRAY_LEVELS = 8
"""The minimum number of gray levels in a mapped image, below which a warning is recorded."""


def select_pixel_mapping(
    images: Sequence[tuple[ImageRecord, ImageMetadata]], config: DataConfig, diagnostics: Diagnostics
) -> PixelMapping:
    """Return the mapping for `images`. A record whose page or bands are ambiguous gets a `label_error`."""
    for record, metadata in images:
        _check_pages_and_bands(record, metadata, config, diagnostics)
    mapping = PixelMapping().apply_overrides(config)
    high_depth_images = {record: metadata.intensity for record, metadata in images if metadata.intensity}
    if not high_depth_images:
        return PixelMapping(None, mapping.bands)
    low, high = mapping.intensity_range or estimate_dataset_range([*high_depth_images.values()])
    is_in_memory = all(metadata.format == "array" for _, metadata in images if metadata.intensity)
    if is_in_memory and not mapping.intensity_range and _is_8_bit_range((low, high)):
        return mapping
    image_count = format_count(len(high_depth_images), "image")
    diagnostics.notes.append(f"{image_count} of over 8 bits: {low:g} maps to black and {high:g} to white.")
    min_span = MIN_GRAY_LEVELS * (high - low) / 255
    ranges = ((record.name, statistics.minimum, statistics.maximum) for record, statistics in high_depth_images.items())
    message = f"Images with under {MIN_GRAY_LEVELS} gray levels in the intensity range (--intensity-range overrides it)"
    names = (name for name, start, end in ranges if start < end and np.ptp(np.clip([start, end], low, high)) < min_span)
    diagnostics.add_warning(message, names)
    return PixelMapping((low, high), mapping.bands)


def inherit_intensity_range(mapping: PixelMapping, initial_mapping: PixelMapping) -> PixelMapping:
    """Return `mapping`, with the intensity range of `initial_mapping` if the two ranges are similar.

    They are similar if their intersection covers at least 90% of the range of `mapping` and 50% of the initial range.
    """
    if not (mapping.intensity_range and initial_mapping.intensity_range):
        return mapping
    (low, high), (initial_low, initial_high) = mapping.intensity_range, initial_mapping.intensity_range
    overlap = min(high, initial_high) - max(low, initial_low)
    is_suitable = overlap >= 0.9 * (high - low) and overlap >= 0.5 * (initial_high - initial_low)
    return PixelMapping(initial_mapping.intensity_range, mapping.bands) if is_suitable else mapping


def _is_8_bit_range(intensity_range: IntensityRange) -> bool:
    """Return whether `intensity_range` is about [0, 1] or [0, 255]."""
    return get_white_level(intensity_range[1]) <= 255 and fills_nominal_range(intensity_range, 0.5)


def _check_pages_and_bands(
    record: ImageRecord, metadata: ImageMetadata, config: DataConfig, diagnostics: Diagnostics
) -> None:
    if metadata.page_count > 1:
        if metadata.is_stack and not config.first_page:
            problem = f"{record.name} has {metadata.page_count} pages, and its labels do not specify a page."
            remedy = "Pass --first-page if they describe page 1, or save each labeled page as a separate file."
            record.label_error = f"{problem} {remedy}"
        else:
            report = diagnostics.add_repair if config.first_page else diagnostics.add_warning
            report("Files of which only the first page or frame is read (--first-page confirms this)", [record.name])
    if metadata.unused_band == "data":
        problem = f"{record.name} has {metadata.band_count} bands of data, but a model reads 1 or 3."
        example_bands = "1 2 3" if metadata.band_count > 2 else "1"
        record.label_error = f"{problem} Select them, for example with --bands {example_bands}."
    elif metadata.unused_band == "alpha":
        diagnostics.add_warning("Images whose alpha band is not read (--bands 1 2 3 confirms this)", [record.name])
