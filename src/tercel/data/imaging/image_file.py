"""Decoding of image file pages with all bands and the stored bit depth. The format is detected from the content."""

import io
import math
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from tercel.errors import DataError, TercelError

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

DECODE_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error),
    *(LookupError, TypeError, ArithmeticError),  # malformed TIFF tags
    *(cv2.error, Image.DecompressionBombError),
)
ORIENTATIONS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}
"""Per EXIF orientation: whether to transpose, then to flip horizontally, then to flip vertically."""

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "AVIF", "PPM")
_OPENCV_FORMATS = ("JPEG", "MPO", "PNG", "BMP", "WEBP", "PPM")
_OPENCV_FLAGS = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_pixel_limit_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class StoredImage:
    """One decoded page, before its bands are selected and its values are mapped to 8 bits."""

    pixels: NDArray[Any]
    """(H, W, bands)."""
    format: str
    """Pillow's name of the file format, "PIL" or "array"."""
    orientation: int = 1
    """The EXIF orientation that has not been applied yet."""
    has_alpha: bool = False
    """Whether the last band is declared as alpha."""
    nodata_value: float | None = None
    palette: list[int] | None = None
    """Flat RGB values, if `pixels` contains palette indices."""

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


class ImageFile:
    """The pages of a TIFF or HEIF file, or the frames of an animation. Other files have one page.

    If `is_mask` is True, palette pages decode to palette indices and grayscale pages to a single band.
    """

    def __init__(
        self, content: bytes | BinaryIO, name: object, max_megapixels: float = math.inf, is_mask: bool = False
    ) -> None:
        self._file = io.BytesIO(content) if isinstance(content, bytes) else content
        self._name, self._max_megapixels, self._is_mask = name, max_megapixels, is_mask
        self._signature = self._file.read(64)
        self._file.seek(0)
        self._is_tiff = self._signature.startswith(tuple(TiffImagePlugin.PREFIXES))

    @property
    def format(self) -> str:
        with report_decode_errors(self._name):
            return "TIFF" if self._is_tiff else str(self._header.format)

    def count_pages(self) -> int:
        """Return the page count, without thumbnails, pyramid levels and the previews in MPO files."""
        with report_decode_errors(self._name):
            if self._is_tiff:
                return sum(1 for _ in self._iterate_tiff_pages())
            return 1 if self.format == "MPO" else getattr(self._header, "n_frames", 1)

    def is_stack(self) -> bool:
        """Return whether the file is a TIFF file in which a later page has over half the area of the first page."""
        if not self._is_tiff:
            return False
        with report_decode_errors(self._name):
            first_area, *later_areas = (page.imagewidth * page.imagelength for page in self._iterate_tiff_pages())
        return any(2 * area > first_area for area in later_areas)

    def read_pages(self) -> Iterator[StoredImage]:
        """Yield the decoded pages lazily, starting with the primary page."""
        with report_decode_errors(self._name):
            if self._is_tiff:
                yield from map(self._read_tiff_page, self._iterate_tiff_pages())
                return
            first_index = self._header.tell()
            yield self._read_first_frame()
            for index in range(page_count := self.count_pages()):
                if index != first_index and page_count > 1:
                    yield self._read_frame(index)

    def read_first_page(self) -> StoredImage:
        return next(self.read_pages())

    @cached_property
    def _header(self) -> Image.Image:
        self._file.seek(0)
        signature = self._signature
        if signature[4:8] == b"ftyp" and signature[8:12] in _HEIF_BRANDS and b"avif" not in signature:
            from pi_heif import HeifImageFile  # It applies the file's rotation and resets the EXIF orientation.

            return HeifImageFile(self._file)
        with _disable_pillow_limit():
            if self._is_tiff:
                return TiffImagePlugin.TiffImageFile(self._file)
            return Image.open(self._file, formats=_PILLOW_FORMATS)

    @cached_property
    def _tiff(self) -> "TiffFile":
        from tifffile import TiffFile

        return TiffFile(self._file, offset=0)

    def _iterate_tiff_pages(self) -> Iterator["TiffPage"]:
        from tercel.data.imaging import tiff

        return tiff.iterate_pages(self._tiff)

    def _check_size(self, width: int, height: int, band_count: int = 3) -> None:
        """Raise if `width` × `height` is 0, or exceeds `max_megapixels` after scaling by max(`band_count` / 4, 1)."""
        if not width * height * band_count:
            raise ValueError(f"it has no pixels (width {width}, height {height}, {band_count} bands)")
        if width * height * max(band_count / 4, 1) > self._max_megapixels * 1e6:
            band_text = f" in {band_count} bands" if band_count > 4 else ""
            problem = f"{self._name} is {width}×{height} pixels{band_text}, over the limit of {self._max_megapixels:g}"
            message = f"{problem} megapixels. Split it into tiles, or increase --max-megapixels."
            raise DataError(message, parameter="max_megapixels", value=self._max_megapixels)

    def _read_tiff_page(self, page: "TiffPage") -> StoredImage:
        """Decode `page` and apply its orientation tag, as Pillow and the labeling tools that use it do."""
        from tercel.data.imaging import tiff

        self._check_size(page.imagewidth, page.imagelength, page.samplesperpixel)
        if not tiff.has_plain_samples(page):
            header = self._header
            with _disable_pillow_limit():
                header.seek(page.index)
                header.load_prepare()  # type: ignore[attr-defined]
            return convert_pil_image(header, "TIFF", self._is_mask)
        pixels = tiff.read_samples(page)
        swap_axes, flip_x, flip_y = ORIENTATIONS.get(page.tags.valueof(ExifTags.Base.Orientation), (0, 0, 0))
        pixels = (pixels.swapaxes(0, 1) if swap_axes else pixels)[:: 1 - 2 * flip_y, :: 1 - 2 * flip_x]
        return StoredImage(pixels, "TIFF", 1, tiff.has_alpha(page), tiff.get_nodata_value(page))

    def _read_first_frame(self) -> StoredImage:
        """Decode the first frame, with OpenCV where possible: it is faster than Pillow and preserves 16-bit color."""
        header = self._header
        self._check_size(*header.size)
        is_16_bit = _is_16_bit_color_png(header)
        if is_16_bit or (not self._is_mask and header.format in _OPENCV_FORMATS and header.mode in ("RGB", "L")):
            has_alpha = header.mode == "RGBA"
            self._file.seek(0)
            encoded_bytes = np.frombuffer(self._file.read(), np.uint8)
            pixels = cv2.imdecode(encoded_bytes, cv2.IMREAD_UNCHANGED if has_alpha else _OPENCV_FLAGS)
            if pixels is not None:
                pixels = cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if has_alpha else cv2.COLOR_BGR2RGB, pixels)
                return StoredImage(pixels, self.format, _read_orientation(header), has_alpha)
            if is_16_bit:
                raise ValueError("it is a truncated or corrupt 16-bit PNG file")
        return convert_pil_image(header, self.format, self._is_mask)  # Pillow also reports why OpenCV failed.

    def _read_frame(self, index: int) -> StoredImage:
        self._header.seek(index)
        self._check_size(*self._header.size)
        return convert_pil_image(self._header, self.format, self._is_mask)


def convert_pil_image(image: Image.Image, format_name: str = "PIL", is_mask: bool = False) -> StoredImage:
    orientation = _read_orientation(image)
    if image.mode.startswith(("I", "F")) or (is_mask and image.mode in ("1", "L", "P")):
        pixels = np.array(image.convert("L") if image.mode == "1" else image)[..., None]
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        palette = (image.getpalette() or []) if image.mode == "P" else None
        return StoredImage(pixels, format_name, orientation, palette=palette)
    has_alpha = image.mode in ("RGBA", "LA", "PA") or (is_mask and "transparency" in image.info)
    pixels = np.array(image.convert("RGBA" if has_alpha or image.mode == "P" else "RGB"))
    return StoredImage(pixels[..., : 3 + has_alpha], format_name, orientation, has_alpha)


@contextmanager
def report_decode_errors(name: object) -> Iterator[None]:
    """Convert the decoders' exceptions to a `DataError` that includes `name`."""
    try:
        yield
    except TercelError:
        raise
    except DECODE_ERRORS as error:
        raise make_decode_error(name, error) from None


def make_decode_error(name: object, error: Exception) -> DataError:
    is_unknown = isinstance(error, Image.UnidentifiedImageError)
    reason = "it is empty, or not an image of a known format" if is_unknown else str(error).strip().rstrip(".")
    return DataError(f"Cannot decode {name}: {reason}. Replace or remove the file.", parameter="data", value=name)


@contextmanager
def _disable_pillow_limit() -> Iterator[None]:
    with _pixel_limit_lock:
        pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def _is_16_bit_color_png(header: Image.Image) -> bool:
    is_color_png = isinstance(header, PngImagePlugin.PngImageFile) and header.mode in ("RGB", "RGBA")
    return is_color_png and any(";16" in str(tile.args) for tile in header.tile)  # type: ignore[attr-defined]


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`. It is 1 for TIFF images, which Pillow rotates during decoding."""
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif") or b"")
        tag = exif.get(ExifTags.Base.Orientation)
    except DECODE_ERRORS:  # Viewers ignore a corrupt orientation tag.
        return 1
    return tag if isinstance(tag, int) and tag in ORIENTATIONS else 1
