"""Tiled inference: the windows of an image's overlapping tiles, and the merging of the tiles' predictions."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from tercel.inference.merging import SIDE_SIGNS, find_overlapping_views, merge_instances
from tercel.masks import Size
from tercel.structures import CoordinateTransform, Prediction
from tercel.structures.fields import Array

EDGE_MARGIN = 0.015
"""A box that ends within this fraction of the tile size from a tile edge may be truncated there."""


def compute_tile_windows(image_size: Size, tile_size: Size, overlap: float) -> Array:
    """Return (rows, columns, 4) xyxy windows of equal size, evenly spaced from border to border."""
    intervals = []
    for length, side in zip(image_size, np.minimum(tile_size, image_size).tolist(), strict=True):
        tile_count = math.ceil((length - side) / (side * (1 - overlap))) + 1
        intervals.append([(start, start + side) for start in map(round, np.linspace(0, length - side, tile_count))])
    return np.array([[(left, top, right, bottom) for left, right in intervals[1]] for top, bottom in intervals[0]])


def merge_tile_instances(template: Prediction, tiles: Iterable[Prediction], windows: Array) -> Prediction:
    """Return `template` with the instances of `tiles`, which are in tile coordinates and in the order of `windows`."""
    windows = windows.reshape(-1, 4).astype(np.float32)
    margin = np.tile(windows[0, 2:] - windows[0, :2], 2) * EDGE_MARGIN
    bounds = np.where(windows == (0, 0, *template.size[::-1]), np.inf, windows * SIDE_SIGNS)
    views = []
    for index, (tile, (left, top)) in enumerate(zip(tiles, windows[:, :2].tolist(), strict=True)):
        instances = tile.instances.transform(CoordinateTransform(offset=(left, top)))
        views.append(instances.select(~_find_redundant_fragments(instances.fields["boxes"], index, bounds, margin)))
    return merge_instances(template, views, bounds, margin)


def _find_redundant_fragments(boxes: Array, tile_index: int, bounds: Array, margin: Array) -> Array:
    """Return a mask of the `boxes` that a tile edge truncates and that an adjacent tile covers beyond that edge."""
    sides, tile_bounds = (boxes * SIDE_SIGNS)[:, None], bounds[tile_index]
    neighbor_bounds = bounds[find_overlapping_views(tile_index, bounds)]
    is_covered = ((sides < neighbor_bounds - 2 * margin) | (neighbor_bounds == tile_bounds)).all(2)
    return (is_covered & ((sides > tile_bounds - margin) & (neighbor_bounds > tile_bounds)).any(2)).any(1)


def merge_tile_label_maps(template: Prediction, tiles: Iterable[Prediction], windows: Array) -> Prediction:
    """Return `template` with a label map in which each pixel comes from the tile with the nearest center."""
    axis_intervals = windows[:, 0, 1::2], windows[0, :, ::2]
    boundaries = [[0, *(intervals[:-1, 1] + intervals[1:, 0]) // 2, intervals[-1, 1]] for intervals in axis_intervals]
    label_map = np.empty(template.size, np.int16)
    regions = zip(tiles, windows.reshape(-1, 4), product(*map(pairwise, boundaries)), strict=True)
    for tile, (x, y, _, _), ((top, bottom), (left, right)) in regions:
        label_map[top:bottom, left:right] = np.asarray(tile.label_map)[top - y : bottom - y, left - x : right - x]
    return replace(template, label_map=label_map)
