"""Intensity range estimation for thermal, signed and floating-point images, and the mapping to 8 bits."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from tercel.data.imaging.pixel_mapping import IntensityRange

OUTLIER_MARGIN = 0.25
"""The range extends beyond the robust extremes by at most this fraction of their span, on each side."""
MAX_SPAN_RATIO = 4
"""An image is an outlier if it exceeds the range of most images by this multiple of that range's span."""
_MAX_MAGNITUDE = 1e30
"""Values of larger magnitude, such as the float32 minimum, are treated as nodata."""
_MAX_NODATA_VALUES = 3
_NODATA_MAGNITUDES = frozenset(
    [0, *(2**bits - offset for bits in range(10, 33) for offset in (0, 1)), *(10**digits - 1 for digits in range(3, 8))]
)
"""Conventional fill values, with either sign: 0, the limits of integer types, 999, 9999 and so on."""


class IntensityStatistics(msgspec.Struct, frozen=True, array_like=True):
    """Statistics of the finite values of one image."""

    minimum: float
    maximum: float
    robust_low: float
    """The minimum, excluding nodata regions and isolated outlier pixels."""
    robust_high: float
    white_levels: list[float]
    """Each white level for which the image is exactly an 8-bit image times that level / 255."""


def measure_intensity(pixels: NDArray[Any]) -> IntensityStatistics | None:
    """Return the statistics of (H, W, 1 or 3) `pixels`, or None if they are all NaN or infinite."""
    is_valid = (pixels > np.float32(-_MAX_MAGNITUDE)) & (pixels < np.float32(_MAX_MAGNITUDE))
    valid_values = pixels.ravel() if is_valid.all() else pixels[is_valid]
    if not valid_values.size:
        return None
    minimum, maximum = float(valid_values.min()), float(valid_values.max())
    # 16-bit files store sensor counts, even if all values are below 256.
    candidates = [65535.0] if pixels.dtype in (np.uint16, np.int16) else [1.0, 255.0, 65535.0]
    candidates = [level for level in candidates if 0 <= minimum <= maximum <= level]
    white_levels = [level for level in candidates if _is_8_bit(valid_values, level)]
    return IntensityStatistics(minimum, maximum, *_find_robust_extremes(pixels, is_valid), white_levels)


def _is_8_bit(values: NDArray[Any], white_level: float) -> bool:
    tolerance = 4 * float(np.finfo(np.float16 if values.dtype == np.float16 else np.float32).eps)
    scaled_values = (subset * np.float32(255 / white_level) for subset in (values[::997], values))
    return all((np.abs(levels - levels.round()) <= tolerance * levels).all() for levels in scaled_values)


def _find_robust_extremes(pixels: NDArray[Any], is_valid: NDArray[np.bool_]) -> IntensityRange:
    """Return the (min, max) of the valid `pixels` without nodata values, after a 3×3 median filter for hot pixels."""
    with np.errstate(over="ignore"):
        values = np.array(pixels, np.float32, order="C")
    low, high = _find_filtered_extremes(values, is_valid)
    for _ in range(_MAX_NODATA_VALUES):
        nodata_values = [value for value in (low, high) if abs(value) in _NODATA_MAGNITUDES]
        if not nodata_values or not (is_valid := is_valid & ~np.isin(values, nodata_values)).any():
            break
        extremes = _find_filtered_extremes(values, is_valid)
        if extremes[0] == extremes[1]:  # Without `nodata_values`, the image is constant.
            break
        low, high = extremes
    return low, high


def _find_filtered_extremes(values: NDArray[np.float32], is_valid: NDArray[np.bool_]) -> IntensityRange:
    if not is_valid.all():
        values = np.where(is_valid, values, np.median(values[is_valid][::31]))
    if min(values.shape[:2]) > 2:  # The filter replicates the border, where outliers would remain.
        values = cv2.medianBlur(values, 3)[1:-1, 1:-1]
    return float(values.min()), float(values.max())


def estimate_dataset_range(statistics: Sequence[IntensityStatistics]) -> IntensityRange:
    """Return the intensity range of a dataset from its per-image `statistics`, excluding outliers."""
    if white_levels := set.intersection(*(set(image.white_levels) for image in statistics)):
        return 0.0, min(white_levels)
    minimum, maximum = min(image.minimum for image in statistics), max(image.maximum for image in statistics)
    lows = sorted(image.robust_low for image in statistics)
    highs = sorted((image.robust_high for image in statistics), reverse=True)
    tail_count = (len(statistics) + 5) // 10
    max_distance = MAX_SPAN_RATIO * (highs[tail_count] - lows[tail_count]) or math.inf
    low = next(value for value in lows if value >= lows[tail_count] - max_distance)
    high = next(value for value in highs if value <= highs[tail_count] + max_distance)
    margin = OUTLIER_MARGIN * (high - low) or math.inf
    low, high = max(minimum, low - margin), min(maximum, high + margin)
    return (low, high) if low < high else (min(low, 0.0), get_white_level(high))


def estimate_image_range(statistics: IntensityStatistics) -> IntensityRange:
    """Return an image's intensity range from its `statistics`, preferring the nominal range of its bit depth."""
    low, high = estimate_dataset_range([statistics])
    white_level = get_white_level(high)
    return (0.0, white_level) if fills_nominal_range((low, high), 0.25 if white_level <= 255 else 0.5) else (low, high)


def get_white_level(high: float) -> float:
    """Return the nominal maximum for pixel values up to `high`: 1 (to 1.15), 255 (below 300), else 2**bits - 1."""
    return 1.0 if high <= 1.15 else 255.0 if high < 300 else 2.0 ** math.ceil(math.log2(high + 1)) - 1


def fills_nominal_range(intensity_range: IntensityRange, min_fraction: float) -> bool:
    low, high = intensity_range
    white_level = get_white_level(high)
    return low >= -0.15 * white_level and high - low >= min_fraction * white_level


def map_to_uint8(pixels: NDArray[Any], intensity_range: IntensityRange | None) -> NDArray[np.uint8]:
    """Map `pixels` linearly from `intensity_range` (estimated if None) to [0, 255]. NaN becomes 0; uint8 is kept."""
    if pixels.dtype == np.uint8:
        return pixels
    if intensity_range is None:
        statistics = measure_intensity(pixels)
        intensity_range = estimate_image_range(statistics) if statistics else (0, 1)
    low, high = intensity_range
    with np.errstate(over="ignore"):
        levels = np.subtract(pixels, low, dtype=np.result_type(pixels.dtype, np.float32))
        levels *= np.float32(255 / (high - low))
    return np.rint(np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels), out=levels).astype(np.uint8)


def map_from_uint8(levels: NDArray[np.uint8], intensity_range: IntensityRange) -> NDArray[np.float32]:
    """Return raw values that `map_to_uint8` maps to `levels`."""
    return np.linspace(*intensity_range, 256).astype(np.float32)[levels]
