"""Conversion of image files, PIL images, arrays and tensors to upright 8-bit RGB."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tercel.config import MAX_MEGAPIXELS
from tercel.data.deduplication.fingerprint import compute_fingerprint
from tercel.data.imaging.image_file import ORIENTATIONS, ImageFile, StoredImage, convert_pil_image, report_decode_errors
from tercel.data.imaging.intensity import IntensityStatistics, estimate_image_range, map_to_uint8, measure_intensity
from tercel.data.imaging.pixel_mapping import IntensityRange, PixelMapping
from tercel.errors import DataError, TercelError
from tercel.masks import Size
from tercel.utils.console import log
from tercel.utils.file_io import read_bytes

_EXTENSIONS = "jpg jpeg jpe jfif png bmp tif tiff webp gif avif ppm pgm heic heif hif"
IMAGE_SUFFIXES = frozenset(f".{extension}" for extension in _EXTENSIONS.split())
DEFAULT_MAPPING = PixelMapping()

UnusedBand = Literal["alpha", "data"]


class ImageMetadata(msgspec.Struct, frozen=True, array_like=True):
    """The metadata of an image, from a full decode."""

    size: Size
    """(height, width) after the EXIF orientation is applied."""
    orientation: int
    digest: bytes
    fingerprint: bytes
    format: str
    band_count: int
    unused_band: UnusedBand | None
    intensity: IntensityStatistics | None
    """None for uint8 images, and for images without finite values."""
    page_count: int = 1
    is_stack: bool = False

    @property
    def raw_size(self) -> Size:
        return self.size[::-1] if self.orientation >= 5 else self.size


def apply_exif_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return `pixels` transposed and flipped according to the EXIF `orientation`."""
    swap_axes, flip_x, flip_y = ORIENTATIONS.get(orientation, (0, 0, 0))
    pixels = cv2.transpose(pixels) if swap_axes else pixels
    return cv2.flip(pixels, -1 if flip_x and flip_y else flip_x) if flip_x or flip_y else pixels


def select_bands(image: StoredImage, bands: tuple[int, ...], name: object) -> NDArray[Any]:
    """Return the `bands` of `image` with shape (H, W, 1 or 3). Nodata values become NaN, except in uint8 images."""
    pixels, band_count = image.pixels, image.pixels.shape[2]
    if not bands or (band_count - image.has_alpha == 1 and max(bands) <= 3):
        pixels = pixels[..., : 3 if band_count >= 3 else 1]
    elif max(bands) <= band_count:
        pixels = pixels[..., [band - 1 for band in bands]]
    else:
        message = f"{name} has {band_count} band(s), but `bands` (--bands or the model's) selects band {max(bands)}."
        raise DataError(message, parameter="bands", value=bands)
    if image.nodata_value is None or pixels.dtype == np.uint8:
        return pixels
    return np.where(pixels == image.nodata_value, np.float32("nan"), pixels)


def classify_unused_band(image: StoredImage) -> UnusedBand | None:
    """Classify the extra (not gray or RGB) bands of `image`. Return None if they are absent or constant.

    GDAL declares the fourth band of 8-bit files as alpha by default, so a mostly translucent alpha band is data.
    """
    unused_bands = image.pixels[..., 3 if image.pixels.shape[2] >= 3 else 1 :]
    if not unused_bands.size or (unused_bands == unused_bands[0, 0]).all():
        return None
    if not image.has_alpha:
        return "data"
    is_translucent = (unused_bands != unused_bands.min()) & (unused_bands != unused_bands.max())
    return "data" if image.format in ("TIFF", "array") and is_translucent.mean() > 0.5 else "alpha"


def convert_to_rgb(image: StoredImage, mapping: PixelMapping, name: object) -> NDArray[np.uint8]:
    """Apply `mapping` and the EXIF orientation to `image`, and return contiguous (H, W, 3) pixels."""
    pixels = select_bands(image, mapping.bands, name)
    intensity_range = mapping.intensity_range or _get_conventional_range(image, pixels)
    uint8_pixels = np.ascontiguousarray(map_to_uint8(pixels, intensity_range))
    rgb = uint8_pixels if uint8_pixels.shape[2] == 3 else cv2.cvtColor(uint8_pixels, cv2.COLOR_GRAY2RGB)
    return apply_exif_orientation(rgb, image.orientation)


def _get_conventional_range(image: StoredImage, pixels: NDArray[Any]) -> IntensityRange | None:
    """Return (0, 1) or (0, 255) if `image` is a float color array whose `pixels` have about that range, else None."""
    subsampled = pixels[::7, ::7]
    if image.format != "array" or pixels.dtype.kind != "f" or (subsampled == subsampled[..., :1]).all():
        return None
    minimum, maximum = pixels.min(), pixels.max()
    if -5 < minimum < -0.15 and maximum < 5:
        message = f"`image` appears to be normalized: its values range from {minimum:.3g} to {maximum:.3g}."
        remedy = "Pass unnormalized pixels, which the network normalizes, or train with `intensity_range`."
        raise DataError(f"{message} {remedy}", parameter="image", value=(float(minimum), float(maximum)))
    return None if not (minimum > -40 and maximum < 300) else (0, 1 if maximum < 2 else 255)


def decode_image(
    content: bytes, name: object, mapping: PixelMapping = DEFAULT_MAPPING, max_megapixels: float = MAX_MEGAPIXELS
) -> NDArray[np.uint8]:
    """Return the upright (H, W, 3) pixels of the first page of the encoded image `content`."""
    return convert_to_rgb(ImageFile(content, name, max_megapixels).read_first_page(), mapping, name)


def inspect_image(content: bytes, name: object, max_megapixels: float, bands: tuple[int, ...] = ()) -> ImageMetadata:
    """Return the metadata of the encoded image `content`. Its first page is fully decoded, to detect corruption."""
    file = ImageFile(content, name, max_megapixels)
    metadata = inspect_stored_image(file.read_first_page(), name, bands, compute_digest(content))
    return msgspec.structs.replace(metadata, page_count=file.count_pages(), is_stack=file.is_stack())


def inspect_stored_image(
    image: StoredImage, name: object, bands: tuple[int, ...], content_digest: bytes
) -> ImageMetadata:
    """Return the metadata of `image`. The fingerprint uses a per-image intensity range, independent of the dataset."""
    pixels = select_bands(image, bands, name)
    intensity = None if pixels.dtype == np.uint8 else measure_intensity(pixels)
    rgb = convert_to_rgb(image, PixelMapping(estimate_image_range(intensity) if intensity else (0, 1), bands), name)
    return ImageMetadata(
        size=rgb.shape[:2],
        orientation=image.orientation,
        digest=content_digest,
        fingerprint=compute_fingerprint(rgb),
        format=image.format,
        band_count=image.pixels.shape[2],
        unused_band=None if bands else classify_unused_band(image),
        intensity=intensity,
    )


def count_pages(path: Path) -> int:
    """Count the pages or frames of `path` without decoding. Return 1 if the file is unreadable."""
    with suppress(OSError, TercelError), path.open("rb") as file:
        return ImageFile(file, path).count_pages()
    return 1


def read_pages(path: Path, max_megapixels: float = MAX_MEGAPIXELS) -> Iterator[StoredImage]:
    """Yield the decoded pages or frames of `path` lazily. `load_rgb_image` accepts each of them."""
    try:
        with path.open("rb") as file:
            yield from ImageFile(file, path, max_megapixels).read_pages()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.", parameter="source", value=path) from None


def compute_digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha1(content, usedforsecurity=False).digest()[:12]


def load_rgb_image(
    image: Any, mapping: PixelMapping = DEFAULT_MAPPING, max_megapixels: float = MAX_MEGAPIXELS
) -> NDArray[np.uint8]:
    """Return (H, W, 3) pixels of any `image` that `load_image` accepts. Warn of unread bands and of saturation."""
    name = image if isinstance(image, str | Path) else "An image"
    stored_image = load_image(image, mapping.bands, max_megapixels)
    rgb = convert_to_rgb(stored_image, mapping, name)
    if not mapping.bands and classify_unused_band(stored_image) == "data":
        band_count = stored_image.pixels.shape[2]
        problem = f"Images have {band_count} bands, of which the model reads only the first"
        _warn_once(f"{problem} {'three' if band_count > 2 else 'one'}. To use other bands, train with --bands.")
    if mapping.intensity_range and stored_image.pixels.dtype != np.uint8 and (not rgb.any() or rgb.min() == 255):
        low, high = mapping.intensity_range
        problem = f"{name} is entirely outside the model's intensity range, {low:g} to {high:g}, so it has no contrast."
        _warn_once(f"{problem} Pass raw values in the units of the training images.")
    return rgb


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def load_image(
    image: Any, bands: tuple[int, ...] = (), max_megapixels: float = MAX_MEGAPIXELS, first_page: bool = False
) -> StoredImage:
    """Return `image` (a path, a PIL image, or a channels-first or channels-last array or tensor) as a `StoredImage`."""
    if isinstance(image, StoredImage):
        return image
    if isinstance(image, str | Path):
        file = ImageFile(read_bytes(Path(image)), image, max_megapixels)
        if not first_page and (page_count := file.count_pages()) > 1:
            remedy = "Use `model.stream` to predict on all pages, or `first_page=True` to train on the first page."
            raise DataError(f"{image} has {page_count} pages. {remedy}", parameter="image", value=image)
        return file.read_first_page()
    if isinstance(image, Image.Image):
        with report_decode_errors(getattr(image, "filename", "") or "a PIL image"):
            return convert_pil_image(image)
    pixels, max_band_count = convert_to_array(image), np.inf if bands else 4
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim == 3 and _has_channels_first(pixels.shape, hasattr(image, "detach"), bands):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] > max_band_count or not pixels.size or pixels.dtype.kind not in "buif":
        message = f"`image` must be a numeric array of shape (H, W, 3), (3, H, W) or (H, W); got {np.shape(image)}"
        remedy = "More than 4 bands require training with `bands`."
        raise DataError(f"{message} with dtype {pixels.dtype}. {remedy}", parameter="image", value=np.shape(image))
    if pixels.dtype.kind == "f" and not np.isfinite(pixels.flat[0]) and not np.isfinite(pixels).any():
        raise DataError("`image` has only NaN or infinite values.", parameter="image", value=pixels.flat[0])
    return StoredImage(pixels, "array", has_alpha=pixels.shape[2] in (2, 4))


def _has_channels_first(shape: tuple[int, ...], is_tensor: bool, bands: tuple[int, ...]) -> bool:
    if shape[0] in (1, 3, 4) and (shape[2] > 4 or is_tensor):
        return True
    return bool(bands) and max(bands) <= shape[0] < shape[2] and shape[2] > 4


def convert_to_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values  # NumPy has no bfloat16
    return np.asarray(values)
