"""Decoding of mask files, and summaries of their pixel values."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tercel.data.annotations import ImageRecord
from tercel.data.files import cache
from tercel.data.files.directory import DatasetDirectory
from tercel.data.imaging import image_io
from tercel.data.imaging.image_file import ImageFile, StoredImage
from tercel.data.readers.base import make_data_error
from tercel.errors import TercelError
from tercel.masks import Size
from tercel.utils.file_io import read_bytes

GRAY = 0x010101
"""Colors are packed as 0xRRGGBB, so gray level v is v * GRAY."""
MAX_VALUE_COUNT = 4096
DEFAULT_PROPERTIES: dict[str, Any] = {"palette": None, "is_color": False, "is_lossy": False, "page_count": 1}


class MaskSummary(msgspec.Struct, frozen=True, array_like=True):
    """The values in one mask: palette indices, gray levels, or packed colors."""

    size: Size
    counts: dict[int, int]
    """The pixel count of each value, for the `MAX_VALUE_COUNT` most frequent values."""
    block_values: list[int]
    """The values that fill at least one 2×2 block. Interpolation and JPEG artifacts rarely do."""
    palette: dict[int, int] | None
    """The packed color of each value, in a palette image."""
    is_color: bool
    is_lossy: bool
    page_count: int


def read_mask_values(
    path: Path, max_megapixels: float = float("inf"), additional_paths: Sequence[Path] = ()
) -> tuple[NDArray[Any], dict[str, Any]]:
    """Return the (H, W) values and `MaskSummary` properties of the mask at `path`. Gray RGB yields gray levels.

    In a multi-page binary mask, page k (1-based) becomes value k. The masks at `additional_paths` are merged in.
    """
    pages = ImageFile(read_bytes(path), path, max_megapixels, is_mask=True).read_pages()
    values, properties = _decode_page(next(pages), path)
    if second_page := next(pages, None):
        values, properties = _merge_pages(chain([second_page], pages), path, values, properties)
    for additional_path in additional_paths:
        values = _merge_masks(values, read_mask_values(additional_path, max_megapixels)[0], path, additional_path)
    return values, properties


def _merge_masks(mask1: NDArray[Any], mask2: NDArray[Any], first_path: Path, second_path: Path) -> NDArray[Any]:
    """Return the union of `mask1` and `mask2`. Raise `DataError` if they differ in size, conflict or mostly overlap."""
    if mask1.shape == mask2.shape:
        overlap = (mask1 > 0) & (mask2 > 0)
        if (mask1 == mask2)[overlap].all() and 2 * overlap.sum() <= np.count_nonzero(mask1 | mask2):
            return np.maximum(mask1, mask2)
    problem = f"cannot be merged with {first_path.name}: they differ in size, or label the same pixels."
    raise make_data_error(second_path, problem, "Keep one, or pass --task instance to read them as separate objects.")


def _merge_pages(
    later_pages: Iterable[StoredImage], path: Path, first_page: NDArray[Any], properties: dict[str, Any]
) -> tuple[NDArray[Any], dict[str, Any]]:
    """Merge the binary `first_page` and `later_pages` into a mask with value k for page k. Skip smaller pages."""
    values, page_count = np.zeros(first_page.shape, np.uint16), 0
    is_binary = is_disjoint = is_repeated = True
    for pixels in chain([first_page], (_decode_page(page, path)[0] for page in later_pages)):
        if pixels.size < first_page.size:
            continue
        if pixels.shape != first_page.shape:
            raise make_data_error(path, f"has pages of sizes {first_page.shape} and {pixels.shape}. Use one page.")
        page_count += 1
        is_repeated &= np.array_equal(pixels, first_page)
        foreground = pixels > 0
        is_binary &= bool((pixels[foreground] == pixels.max()).all())
        is_disjoint &= not values[foreground].any()
        values[foreground] = page_count
    if page_count == 1 or (is_repeated and first_page.any()):
        return first_page, properties
    if not (is_binary and is_disjoint):
        problem = f"has {page_count} pages that {'overlap' if is_binary else 'are not binary'},"
        raise make_data_error(path, f"{problem} so they are not one class or object each. Save single-page masks.")
    return values.astype(np.uint8 if page_count < 255 else np.int32), DEFAULT_PROPERTIES | {"page_count": page_count}


def _decode_page(page: StoredImage, path: Path) -> tuple[NDArray[Any], dict[str, Any]]:
    properties: dict[str, Any] = DEFAULT_PROPERTIES | {"is_lossy": page.format in ("JPEG", "MPO")}
    pixels = page.pixels if page.pixels.dtype == np.uint8 else np.nan_to_num(page.pixels).astype(np.int32)
    if page.palette is not None:
        colors = pack_colors(np.reshape(page.palette, (-1, 3))).tolist()
        properties["palette"] = dict(enumerate(colors + [0] * (256 - len(colors))))
    if pixels.shape[2] == 1:
        return np.ascontiguousarray(pixels[..., 0]), properties
    if not page.has_alpha and image_io.classify_unused_band(page):
        raise make_data_error(path, f"has {pixels.shape[2]} bands. Save a mask with one band, or as RGB.")
    is_opaque = pixels[..., -1] > 0 if page.has_alpha else np.ones(pixels.shape[:2], bool)
    rgb = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if rgb.dtype != np.uint8:
        if (rgb % 257).any() and (rgb == rgb[..., :1]).all():  # gray values, and not 8-bit values scaled to 16
            return rgb[..., 0] * is_opaque, properties
        rgb = rgb >> 8 if rgb.max() > 255 else rgb
    if not is_opaque.all() and is_opaque.any() and not rgb[is_opaque].any():  # alpha channel only
        return (pixels[..., -1] >> 8 * (page.pixels.dtype == np.uint16)).astype(np.uint8), properties
    values = pack_colors(rgb) * is_opaque
    is_color = bool((values != (values & 255) * GRAY).any())
    return values if is_color else (values & 255).astype(np.uint8), properties | {"is_color": is_color}


def pack_colors(pixels: NDArray[Any]) -> NDArray[np.int32]:
    red, green, blue = (pixels[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def unpack_color(color: int) -> tuple[int, int, int]:
    return color >> 16 & 255, color >> 8 & 255, color & 255


def summarize_mask(values: NDArray[Any], properties: dict[str, Any]) -> MaskSummary:
    """Return the `MaskSummary` of the (H, W) `values`. Pixels are counted per run, which is faster than per pixel."""
    flat_values = values.ravel()
    run_starts = np.flatnonzero(np.concatenate([[True], flat_values[1:] != flat_values[:-1]]))
    unique_values, inverse_indices = np.unique(flat_values[run_starts], return_inverse=True)
    pixel_totals = np.bincount(inverse_indices, np.diff(run_starts, append=flat_values.size)).astype(np.int64)
    top_indices = np.sort(np.argsort(-pixel_totals)[:MAX_VALUE_COUNT])
    counts = dict(zip(unique_values[top_indices].tolist(), pixel_totals[top_indices].tolist(), strict=True))
    top_left = values[:-1, :-1]
    is_block_start = (top_left == values[1:, :-1]) & (top_left == values[:-1, 1:]) & (top_left == values[1:, 1:])
    is_block_start[:, 1:] &= ~is_block_start[:, :-1]
    block_values = [value for value in np.unique(top_left[is_block_start]).tolist() if value in counts]
    palette: Any = properties["palette"] and {value: properties["palette"][value] for value in counts}
    return MaskSummary(values.shape, counts, block_values, **properties | {"palette": palette})


def summarize_masks(
    directory: DatasetDirectory, paths: Sequence[str], max_megapixels: float
) -> list[MaskSummary | TercelError]:
    def summarize_file(file_name: str) -> MaskSummary:
        return summarize_mask(*read_mask_values(directory.get_path(file_name), max_megapixels))

    return cache.map_files_cached("Reading masks", directory.root, paths, summarize_file, MaskSummary, cache.hash_file)


def read_mask_samples(directory: DatasetDirectory, paths: Sequence[str]) -> list[tuple[NDArray[Any], dict[str, Any]]]:
    """Return the values and properties of each mask in `paths`. Decoding errors are skipped, and reported later."""
    samples = []
    for path in paths:
        with suppress(TercelError):
            samples.append(read_mask_values(directory.root / path, 100))
    return samples


def is_piecewise_constant(values: NDArray[Any]) -> bool:
    """Return whether `values` consist of constant regions. A constant background alone is not sufficient."""
    values = values[:: len(values) // 256 + 1]
    unique_values, counts = np.unique(values, return_counts=True)
    is_repeated = values[:, 1:] == values[:, :-1]
    foreground_repeats = is_repeated[values[:, 1:] != unique_values[counts.argmax()]]
    return len(unique_values) <= 8 or bool(
        is_repeated.mean() > 0.75 and (len(unique_values) <= 24 or foreground_repeats.mean() > 0.4)
    )


def check_single_page_image(directory: DatasetDirectory, record: ImageRecord) -> None:
    """Raise `DataError` if the image of `record` is multi-page: the pages of its mask are then slices, not classes."""
    if not record.is_missing and image_io.count_pages(directory.root / record.name) > 1:
        problem = f"and {record.annotation_file} are multi-page stacks."
        raise make_data_error(record.name, problem, "Save each page as a separate file.")
