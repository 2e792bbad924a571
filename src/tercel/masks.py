"""Instance masks in three representations: COCO shapes, box-aligned crops and bitmaps.

A shape is a COCO `segmentation`: a list of polygons, or a run-length encoding (RLE). It may be unparsed JSON, because
readers parse shapes lazily. Rasterization matches pycocotools.
"""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import msgspec
import numpy as np
from hotcoco import mask as coco
from numpy.typing import NDArray

MASK_CROP_SIZE = 112
"""The side length of the box-aligned crop that represents a mask in augmentation and training."""
_CELL_CENTERS = (np.arange(MASK_CROP_SIZE) + 0.5) / MASK_CROP_SIZE

Size = tuple[int, int]
Rle = dict[str, Any]
Shape = list[list[float]] | Rle | msgspec.Raw | None
Patch = tuple[NDArray[np.bool_], int, int]
"""A rectangular region of a mask, and the x and y of its top left pixel."""


def parse_shape(shape: Shape) -> list[list[float]] | Rle | None:
    """Return `shape` as an RLE or as its polygons of three or more points, or None if it is empty."""
    parsed_shape = msgspec.json.decode(shape) if isinstance(shape, msgspec.Raw) else shape
    if not parsed_shape:
        return None
    if isinstance(parsed_shape, dict):
        return parsed_shape
    polygons: Any = parsed_shape if isinstance(parsed_shape[0], list) else [parsed_shape]
    return [polygon[: len(polygon) // 2 * 2] for polygon in polygons if len(polygon) >= 6] or None


def to_rle(shape: Shape, size: Size) -> Rle | None:
    parsed_shape = parse_shape(shape)
    if isinstance(parsed_shape, list):
        return _rasterize_polygons(parsed_shape, size)
    return parsed_shape


def _rasterize_polygons(polygons: Sequence[Any], size: Size) -> Rle:
    """Return the union of `polygons` as an RLE of `size`. Vertices are clamped to bound the rasterization time."""
    max_value = 100 * max(size)
    return coco.merge([coco.fr_poly(np.clip(part, -max_value, max_value).ravel().tolist(), *size) for part in polygons])


def validate_rle(rle: Rle, size: Size | None) -> Rle:
    """Return `rle` in compressed form, or raise `ValueError` if it does not match an image of `size`."""
    height, width = map(int, rle["size"])
    if size and (height, width) != size:
        raise ValueError(f"the RLE `size` is {width}×{height} pixels, but the image is {size[1]}×{size[0]}")
    if isinstance(counts := rle["counts"], str | bytes):
        return coco.rle_from_string(counts if isinstance(counts, str) else counts.decode(), height, width)
    if sum(counts) > height * width or min(counts, default=0) < 0:
        raise ValueError(f"the RLE `counts` must be >= 0 and sum to at most {width}×{height}; got {counts!s:.60}")
    return coco.frPyObjects({"size": [height, width], "counts": [*map(int, counts)]}, height, width)


def decode_rle(rle: Rle) -> NDArray[np.uint8]:
    return coco.decode(rle)


def merge_shapes(shapes: Sequence[Shape], size: Size) -> Shape:
    """Return the union of `shapes` in an image of `size`."""
    if all(isinstance(shape, list) for shape in shapes):
        return [part for shape in shapes for part in shape]  # type: ignore[union-attr,misc]
    return coco.merge([rle for shape in shapes if (rle := to_rle(shape, size))])


def measure_rle(rle: Rle) -> tuple[list[float], int]:
    """Return the xyxy bounding box and the area of `rle`."""
    x, y, width, height = coco.to_bbox(rle).tolist()
    return [x, y, x + width, y + height], coco.area(rle)


def rasterize_crop(shape: Shape, box: NDArray[Any]) -> NDArray[np.uint8]:
    """Rasterize the xyxy `box` region of `shape` to a square of side `MASK_CROP_SIZE`. An empty shape yields zeros."""
    parsed_shape = parse_shape(shape)
    if parsed_shape is None:
        return np.zeros((MASK_CROP_SIZE, MASK_CROP_SIZE), np.uint8)
    if isinstance(parsed_shape, dict):
        return resample_crop(coco.decode(parsed_shape).T, box[[1, 0, 3, 2]]).T
    scale = MASK_CROP_SIZE / (box[2:] - box[:2])
    polygons = [(np.reshape(part, (-1, 2)) - box[:2]) * scale for part in parsed_shape]
    return coco.decode(_rasterize_polygons(polygons, (MASK_CROP_SIZE, MASK_CROP_SIZE)))


def resample_crop(mask: NDArray[np.uint8], box: NDArray[Any]) -> NDArray[np.uint8]:
    """Sample the xyxy `box` region of `mask` at the cell centers of a square grid of side `MASK_CROP_SIZE`."""
    x = (box[0] + _CELL_CENTERS * (box[2] - box[0])).astype(np.intp)
    y = (box[1] + _CELL_CENTERS * (box[3] - box[1])).astype(np.intp)
    return mask.take(y, 0, mode="clip").take(x, 1, mode="clip")


def paste_crop(crop: NDArray[np.float32], box: NDArray[Any], size: Size) -> Patch:
    """Interpolate the probabilities in `crop` at the pixel centers of `box`, and threshold them at 0.5."""
    x1, y1, x2, y2 = box.tolist()
    left, top = min(max(math.floor(x1), 0), size[1] - 1), min(max(math.floor(y1), 0), size[0] - 1)
    width, height = max(min(math.ceil(x2), size[1]) - left, 1), max(min(math.ceil(y2), size[0]) - top, 1)
    step_x, step_y = crop.shape[1] / max(x2 - x1, 1e-3), crop.shape[0] / max(y2 - y1, 1e-3)
    inverse_affine = np.array(
        [[step_x, 0, (left + 0.5 - x1) * step_x - 0.5], [0, step_y, (top + 0.5 - y1) * step_y - 0.5]]
    )
    patch = cv2.warpAffine(crop, inverse_affine, (width, height), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return patch >= 0.5, left, top


def encode_patch(patch: Patch, size: Size) -> Rle:
    """Return the RLE of a mask that is empty outside `patch`, without allocating the full mask of `size`."""
    pixels, left, top = patch
    pixels = pixels[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
    left, top = max(left, 0), max(top, 0)
    columns, rows = np.diff(pixels.T, axis=1, prepend=False, append=False).nonzero()
    return _encode_edges((columns + left) * size[0] + rows + top, size)


def find_contours(patch: Patch) -> tuple[list[NDArray[Any]], int]:
    """Return the (K, 2) xy outer contour of each connected component of `patch`, and the number of holes."""
    pixels, left, top = patch
    # Contours pass through pixel centers; after 2x upsampling, these round to the original pixels' corners.
    upsampled_mask = cv2.resize(pixels.astype(np.uint8, "C"), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(upsampled_mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    outer_contours = [contour[:, 0] for index, contour in enumerate(contours) if hierarchy[0, index, 3] < 0]
    return [(points + 1) // 2 + np.array([left, top]) for points in outer_contours], len(contours) - len(outer_contours)


def encode_id_map(id_map: NDArray[Any]) -> dict[int, Rle]:
    """Return the RLE of each non-zero value of the (H, W) `id_map`, in a single pass over its pixels."""
    pixels = id_map.T.ravel()
    starts = np.flatnonzero(np.concatenate([[True], pixels[1:] != pixels[:-1]]))
    runs = np.stack([starts, np.append(starts[1:], pixels.size)], 1)
    order = pixels[starts].argsort(kind="stable")
    values, first_indices = np.unique(pixels[starts][order], return_index=True)
    groups = zip(values, np.split(runs[order], first_indices[1:]), strict=True)
    return {int(value): _encode_edges(value_runs.ravel(), id_map.shape) for value, value_runs in groups if value}


def _encode_edges(edges: NDArray[Any], size: Size) -> Rle:
    """Return the RLE of a mask of `size` whose value toggles at the column-major offsets `edges`."""
    counts = np.diff(edges, prepend=0, append=size[0] * size[1])
    if not counts[1:].all():  # A run continues in the next column, or ends at the last pixel.
        offsets, repeat_counts = np.unique(np.append(edges, size[0] * size[1]), return_counts=True)
        counts = np.diff(np.append(offsets[:-1][repeat_counts[:-1] == 1], offsets[-1]), prepend=0)
    rle = coco.frPyObjects({"size": list(size), "counts": counts.tolist()}, *size)
    return {"size": list(size), "counts": rle["counts"].decode()}
