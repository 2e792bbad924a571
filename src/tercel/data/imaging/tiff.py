"""TIFF decoding through tifffile, with all bands and the stored bit depth. This module is imported lazily."""

import logging
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

# Decoding errors are raised. Without a handler, tifffile also prints its warnings on every read.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def iterate_pages(file: TiffFile) -> Iterator[TiffPage]:
    """Yield the pages of `file`, except thumbnails, pyramid levels and transparency masks. Raise if it is truncated."""
    page_count = 0
    for page in (frame.aspage() for frame in file.pages):
        if not (page.is_reduced or page.is_mask):
            page_count += 1
            yield page
    if not page_count:
        raise ValueError("it is a corrupt TIFF file with no full-resolution page")
    # tifffile stops at a broken link between pages without raising.
    file.filehandle.seek(page.offset)
    (tag_count,) = struct.unpack(file.tiff.tagnoformat, file.filehandle.read(file.tiff.tagnosize))
    file.filehandle.seek(tag_count * file.tiff.tagsize, os.SEEK_CUR)
    if struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))[0] > page.offset:
        raise ValueError(f"it is a TIFF file that is truncated after page {page_count}")
    if (file.imagej_metadata or {}).get("images", 1) > page_count:
        raise ValueError("it is an ImageJ stack without a TIFF directory per slice; export it as an image sequence")


def has_plain_samples(page: TiffPage) -> bool:
    """Return whether `page` stores grayscale or RGB intensities, as opposed to palette, CMYK, YCbCr or 1-bit data."""
    if not isinstance(page.bitspersample, int) or page.bitspersample < 8:
        return False
    is_high_depth_gray = page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample > 8
    return is_high_depth_gray or page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)


def has_alpha(page: TiffPage) -> bool:
    """Return whether the only extra band of `page` is declared as alpha."""
    alpha_declarations = (EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)
    return page.samplesperpixel in (2, 4) and page.extrasamples in alpha_declarations


def get_nodata_value(page: TiffPage) -> float | None:
    return float(page.nodata) if "GDAL_NODATA" in page.tags else None


def read_samples(page: TiffPage) -> NDArray[Any]:
    """Return the (H, W, bands) samples of `page` in their stored dtype."""
    plane_count, depth, height, width, sample_count = page.shaped
    if depth > 1 or page.dtype is None or page.dtype.kind not in "uif":
        raise ValueError(f"its TIFF page has depth {depth} and dtype {page.dtype}; expected depth 1 and int or float")
    segments = zip(page.dataoffsets, page.databytecounts, strict=False)
    if any(offset + byte_count > page.parent.filehandle.size for offset, byte_count in segments):
        raise ValueError(f"it is a truncated TIFF file ({page.parent.filehandle.size} bytes) with missing pixels")
    planes = page.asarray(maxworkers=1).reshape(plane_count, height, width, sample_count)
    return np.moveaxis(planes, 0, 2).reshape(height, width, -1)
