"""Sparse IoU: the pairs of boxes or masks that overlap, found without computing an N × M matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from hotcoco import mask as coco
from numpy.typing import NDArray

from tercel.masks import Rle

Indices = NDArray[np.int64]

_MAX_PAIRS_PER_BOX = 4
"""A cell with more candidate pairs per box is split."""
_MAX_SPLIT_COST = 0.9
"""A cell is split only if that reduces its candidate pairs to at most this fraction."""
_CHUNK_PAIR_COUNT = 1 << 18


@dataclass(frozen=True)
class Regions:
    """N boxes or masks. Only regions of the same group, such as an image, are compared."""

    groups: Indices
    boxes: NDArray[np.float64]
    """(N, 4) xyxy. For masks, their tight bounds."""
    areas: NDArray[np.float64]
    rles: Sequence[Rle] | None = None

    @classmethod
    def from_boxes(cls, groups: Indices, boxes: NDArray[Any]) -> "Regions":
        boxes = boxes.astype(float)
        return cls(groups, boxes, (boxes[:, 2:] - boxes[:, :2]).prod(1))

    @classmethod
    def from_masks(cls, groups: Indices, rles: Sequence[Rle]) -> "Regions":
        boxes = np.array([coco.to_bbox(rle) for rle in rles], float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        return cls(groups, boxes, np.array([coco.area(rle) for rle in rles], float), rles)


def find_overlaps(
    detections: Regions, objects: Regions, min_iou: float, is_crowd: NDArray[np.bool_] | None = None
) -> tuple[Indices, Indices, NDArray[np.float64]]:
    """Return the detection index, object index and IoU of every pair with IoU >= `min_iou`, in no particular order.

    `min_iou` is in (0, 1]. As in COCO, the IoU with a crowd object is the intersection over the detection's area.
    """
    is_crowd = np.zeros(len(objects.groups), bool) if is_crowd is None else is_crowd
    chunks: list[Any] = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for rows, columns in _iterate_candidates(detections, objects, min_iou, is_crowd):
        boxes1, boxes2 = detections.boxes[rows], objects.boxes[columns]
        intersections = (np.minimum(boxes1[:, 2:], boxes2[:, 2:]) - np.maximum(boxes1[:, :2], boxes2[:, :2])).prod(1)
        detection_areas, object_areas = detections.areas[rows], objects.areas[columns]
        if detections.rles is not None:  # The IoU below is then an upper bound of the mask IoU.
            intersections = np.minimum(intersections, np.minimum(detection_areas, object_areas))
        unions = np.where(is_crowd[columns], detection_areas, detection_areas + object_areas - intersections)
        ious = intersections / unions
        chunks.append([values[ious >= min_iou] for values in (rows, columns, ious)])
    rows, columns, ious = map(np.concatenate, zip(*chunks, strict=True))
    if detections.rles is not None and objects.rles is not None:
        order = columns.argsort()
        for start, end in pairwise(np.flatnonzero(np.diff(columns[order], prepend=-1, append=-1)).tolist()):
            pairs, column = order[start:end], columns[order[start]]
            rles = [detections.rles[row] for row in rows[pairs].tolist()]
            ious[pairs] = np.ravel(coco.iou(rles, [objects.rles[column]], [bool(is_crowd[column])]))
    is_kept = ious >= min_iou
    return rows[is_kept], columns[is_kept], ious[is_kept]


def match_greedily(rows: Indices, columns: Indices, is_crowd: NDArray[np.bool_], detection_count: int) -> Indices:
    """Return the object index of each detection, or -1, given (`rows`, `columns`) pairs in priority order.

    A pair is accepted if its detection (row) is unmatched, and its object (column) is unmatched or in `is_crowd`. The
    pairs of one detection must be adjacent.
    """
    matched_columns = np.full(detection_count, -1)
    # A pair that is the first of both its detection and its object conflicts with no earlier pair.
    positions, first_positions = np.arange(len(rows)), np.full(len(is_crowd), len(rows))
    np.minimum.at(first_positions, columns, positions)
    is_accepted = (np.diff(rows, prepend=-1) != 0) & (is_crowd[columns] | (first_positions[columns] == positions))
    matched_columns[rows[is_accepted]] = columns[is_accepted]
    is_available = np.ones(len(is_crowd), bool)
    is_available[columns[is_accepted]] = is_crowd[columns[is_accepted]]
    is_pending = (matched_columns[rows] < 0) & is_available[columns]
    for row, column in zip(rows[is_pending].tolist(), columns[is_pending].tolist(), strict=True):
        if matched_columns[row] < 0 and is_available[column]:
            matched_columns[row], is_available[column] = column, is_crowd[column]
    return matched_columns


def compute_group_ranks(groups: Indices, scores: NDArray[Any]) -> Indices:
    """Return the 0-based rank of each item within its group in `groups`, by descending `scores`. Ties are stable."""
    order, ranks = np.lexsort((-scores, groups)), np.empty(len(groups), int)
    ranks[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return ranks


def _iterate_candidates(
    detections: Regions, objects: Regions, min_iou: float, is_crowd: NDArray[np.bool_]
) -> Iterator[tuple[Indices, Indices]]:
    """Yield chunks of (`detections`, `objects`) index pairs whose boxes and areas allow an IoU of `min_iou`."""
    rows, columns = (
        np.flatnonzero((regions.boxes[:, 2:] > regions.boxes[:, :2]).all(1) & np.isfinite(regions.areas))
        for regions in (detections, objects)
    )
    rows, columns = rows[detections.areas[rows] > 0], columns[objects.areas[columns] > 0]
    crowd_columns, columns = columns[is_crowd[columns]], columns[~is_crowd[columns]]
    # A pair's areas differ by a factor of at most 1 / min_iou, so their logarithmic levels differ by at most 1.
    log_areas = (np.log(areas) / np.log(2 / min_iou) for areas in (detections.areas[rows], objects.areas[columns]))
    row_levels, column_levels = (np.floor(values).clip(-30, 30).astype(int) for values in log_areas)
    row_keys = detections.groups[rows] * 64 + row_levels
    column_keys = (objects.groups[columns] * 64 + column_levels)[:, None] + [-1, 0, 1]
    crowd_candidates = detections.groups[rows], crowd_columns, objects.groups[crowd_columns]
    for keys, other_indices, other_keys in ((row_keys, columns.repeat(3), column_keys.ravel()), crowd_candidates):
        distinct_keys, other_cells = np.unique(other_keys, return_inverse=True)
        has_cell = np.isin(keys, distinct_keys)
        detection_members = _Members(detections.boxes, rows[has_cell], distinct_keys.searchsorted(keys[has_cell]))
        object_members = _Members(objects.boxes, other_indices, other_cells)
        yield from _iterate_intersections(detection_members, object_members, distinct_keys.size)


class _Members(NamedTuple):
    """The boxes in each cell of a k-d tree's level. A box is a member of every cell that it intersects."""

    boxes: NDArray[np.float64]
    indices: Indices
    cells: Indices

    def select(self, is_selected: NDArray[np.bool_]) -> "_Members":
        return _Members(self.boxes, self.indices[is_selected], self.cells[is_selected])

    def split(self, axes: Indices, pivots: NDArray[np.float64]) -> "_Members":
        """Split cell i at `pivots[i]` on `axes[i]` into the cells 2i, below the pivot, and 2i + 1."""
        axes, pivots = axes[self.cells], pivots[self.cells]
        lower_members = self.select(self.boxes[self.indices, axes] < pivots)
        upper_members = self.select(self.boxes[self.indices, axes + 2] > pivots)
        cells = np.append(2 * lower_members.cells, 2 * upper_members.cells + 1)
        return _Members(self.boxes, np.append(lower_members.indices, upper_members.indices), cells)

    def count_per_cell(self, cell_count: int) -> Indices:
        return np.bincount(self.cells, minlength=cell_count)


def _iterate_intersections(set1: _Members, set2: _Members, cell_count: int) -> Iterator[tuple[Indices, Indices]]:
    """Yield each intersecting pair of `set1` and `set2` boxes in a cell once, splitting cells breadth-first."""
    origins = np.full((cell_count, 2), -np.inf)
    while len(set1.cells) and len(set2.cells):
        cell_count = len(origins)
        counts1, counts2 = set1.count_per_cell(cell_count), set2.count_per_cell(cell_count)
        pair_counts = counts1 * counts2
        is_split = pair_counts > _MAX_PAIRS_PER_BOX * (counts1 + counts2)
        dense_members = [members.select(is_split[members.cells]) for members in (set1, set2)]
        axes, pivots, costs = _choose_splits(dense_members[0], dense_members[1], cell_count)
        is_split &= costs <= _MAX_SPLIT_COST * pair_counts
        yield from _iterate_leaf_pairs(set1.select(~is_split[set1.cells]), set2, origins)
        axes, pivots, origins = axes[is_split], pivots[is_split], origins[is_split].repeat(2, 0)
        upper_cells = 2 * np.arange(len(axes)) + 1
        origins[upper_cells, axes] = np.maximum(origins[upper_cells, axes], pivots)
        new_cells = is_split.cumsum() - 1
        set1, set2 = (
            members._replace(cells=new_cells[members.cells]).select(is_split[members.cells]).split(axes, pivots)
            for members in dense_members
        )


def _choose_splits(set1: _Members, set2: _Members, cell_count: int) -> tuple[Indices, NDArray[np.float64], Indices]:
    """Return each cell's split axis, the median box center of `set2` on it, and the candidate pairs that remain."""
    counts = set2.count_per_cell(cell_count)
    median_positions = (counts.cumsum() - counts + counts // 2)[counts > 0]
    pivots, costs = np.zeros((2, cell_count)), np.zeros((2, cell_count), int)
    for axis in (0, 1):
        centers = (set2.boxes[set2.indices, axis] + set2.boxes[set2.indices, axis + 2]) / 2
        pivots[axis, counts > 0] = centers[np.lexsort((centers, set2.cells))[median_positions]]
        child_members = [members.split(np.full(cell_count, axis), pivots[axis]) for members in (set1, set2)]
        counts1, counts2 = (members.count_per_cell(2 * cell_count) for members in child_members)
        costs[axis] = (counts1 * counts2).reshape(-1, 2).sum(1)
    axes = costs.argmin(0)
    return axes, pivots[axes, np.arange(cell_count)], costs.min(0)


def _iterate_leaf_pairs(
    set1: _Members, set2: _Members, origins: NDArray[np.float64]
) -> Iterator[tuple[Indices, Indices]]:
    """Yield each intersecting `set1`-`set2` box pair once, from the leaf cell with its intersection's top left."""
    counts = set2.count_per_cell(len(origins))
    sorted_indices, cell_starts = set2.indices[set2.cells.argsort()], counts.cumsum() - counts
    chunk_indices = counts[set1.cells].cumsum() // _CHUNK_PAIR_COUNT
    for start, end in pairwise(np.flatnonzero(np.diff(chunk_indices, prepend=-1, append=-1)).tolist()):
        cells = set1.cells[start:end]
        repeats = counts[cells]
        positions = np.arange(repeats.sum()) + (cell_starts[cells] - repeats.cumsum() + repeats).repeat(repeats)
        rows, columns = set1.indices[start:end].repeat(repeats), sorted_indices[positions]
        boxes1, boxes2 = set1.boxes[rows], set2.boxes[columns]
        corners = np.maximum(boxes1[:, :2], boxes2[:, :2])
        has_overlap = corners < np.minimum(boxes1[:, 2:], boxes2[:, 2:])
        is_reported = (has_overlap & (corners >= origins[cells].repeat(repeats, 0))).all(1)
        yield rows[is_reported], columns[is_reported]
