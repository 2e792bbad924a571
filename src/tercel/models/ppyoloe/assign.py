"""Label assignment: ATSS (arXiv 1912.02424) and task-aligned assignment (arXiv 2108.07755).

Both first select a few candidate points per instance, in fixed-size chunks of instances. All later work is on those
candidates, so memory does not grow with instances × points.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tercel.models.ppyoloe.head import PointGrid
from tercel.ops.boxes import box_iou, get_box_centers
from tercel.ops.masked import gather_rows
from tercel.ops.matcher import get_instance_chunks
from tercel.structures import Batch

ATSS_CANDIDATES = 9
ATSS_ANCHOR_STRIDES = 5
ALIGNED_CANDIDATES = 13
IOU_POWER = 6


class Assignment(NamedTuple):
    """The training targets assigned to the A grid points of B images. Each tensor is (B, A)."""

    positive: Tensor
    gt_index: Tensor
    """The ground-truth instance index of each positive point."""
    quality: Tensor
    """The target score of that instance's class; 0 at negative points."""


def contains_points(boxes: Tensor, points: Tensor) -> Tensor:
    """Return whether xy `points` lie strictly inside `boxes`, with broadcasting."""
    x, y = points[..., 0], points[..., 1]
    return (x > boxes[..., 0]) & (x < boxes[..., 2]) & (y > boxes[..., 1]) & (y < boxes[..., 3])


def assign_atss(grid: PointGrid, boxes: Tensor, batch: Batch) -> Assignment:
    """Assign `grid` points to the instances of `batch` by adaptive training sample selection (ATSS).

    An instance's candidates are its `ATSS_CANDIDATES` nearest points per level. A candidate is assigned if its anchor
    IoU exceeds the mean plus the standard deviation of all the instance's candidates.
    """
    center_chunks = (get_box_centers(batch.boxes[:, chunk]) for chunk in get_instance_chunks(batch))
    index = torch.cat([_find_nearest_points(grid, centers) for centers in center_chunks], 1)
    points, half_size = grid.points[index], grid.strides[index] * ATSS_ANCHOR_STRIDES / 2
    gt_boxes = batch.boxes[:, :, None]
    candidate_ious = box_iou(torch.cat([points - half_size, points + half_size], 3), gt_boxes)
    iou_threshold = candidate_ious.mean(2, keepdim=True) + candidate_ious.std(2, keepdim=True)
    is_candidate = (candidate_ious > iou_threshold) & contains_points(gt_boxes, points) & batch.valid[..., None]
    is_assigned = _resolve_conflicts(index, candidate_ious, is_candidate, grid.points.shape[0])
    quality = box_iou(gather_rows(boxes, index.flatten(1)).view(*index.shape, 4), gt_boxes)
    return _scatter_assignments(index, is_assigned, quality, grid.points.shape[0])


def _find_nearest_points(grid: PointGrid, centers: Tensor) -> Tensor:
    x, y = centers[..., 0, None], centers[..., 1, None]
    distances = (x - grid.points[:, 0]).square() + (y - grid.points[:, 1]).square()
    nearest_indices, offset = [], 0
    for level in distances.split(grid.level_counts, 2):
        nearest_indices.append(level.topk(min(ATSS_CANDIDATES, level.shape[2]), largest=False).indices + offset)
        offset += level.shape[2]
    return torch.cat(nearest_indices, 2)


def assign_task_aligned(grid: PointGrid, scores: Tensor, boxes: Tensor, batch: Batch) -> Assignment:
    """Assign each instance of `batch` the `grid` points inside it with the highest `scores` × IoU ** `IOU_POWER`."""
    chunk_results = []
    predicted_boxes = boxes.mT.contiguous().mT[:, None]  # store each coordinate contiguously, for vectorization
    for chunk in get_instance_chunks(batch):
        gt_boxes = batch.boxes[:, chunk, None]
        candidate_ious = box_iou(gt_boxes, predicted_boxes)
        alignment = gather_rows(scores.mT, batch.labels[:, chunk]) * candidate_ious**IOU_POWER
        is_eligible = contains_points(gt_boxes, grid.points) & batch.valid[:, chunk, None]
        alignment, index = alignment.masked_fill(~is_eligible, -1).topk(min(ALIGNED_CANDIDATES, grid.points.shape[0]))
        chunk_results.append((index, alignment, candidate_ious.gather(2, index)))
    index, alignment, candidate_ious = (torch.cat(parts, 1) for parts in zip(*chunk_results, strict=True))
    is_assigned = _resolve_conflicts(index, candidate_ious, alignment >= 0, grid.points.shape[0])
    alignment, candidate_ious = alignment * is_assigned, candidate_ious * is_assigned
    quality = alignment / (alignment.amax(2, keepdim=True) + 1e-9) * candidate_ious.amax(2, keepdim=True)
    return _scatter_assignments(index, is_assigned, quality, grid.points.shape[0])


def _resolve_conflicts(index: Tensor, candidate_ious: Tensor, is_candidate: Tensor, point_count: int) -> Tensor:
    """Return the (B, S, K) mask of assigned candidates. Each point is assigned to its first highest-IoU instance."""
    flat_index, gt_count = index.flatten(1), index.shape[1]
    ious = candidate_ious.masked_fill(~is_candidate, -1).flatten(1)
    shape = flat_index.shape[0], point_count
    max_ious = ious.new_full(shape, -1).scatter_reduce_(1, flat_index, ious, "amax").gather(1, flat_index)
    gt_indices = _get_gt_indices(index).masked_fill((ious < max_ious) | ~is_candidate.flatten(1), gt_count)
    first_gt_index = gt_indices.new_full(shape, gt_count).scatter_reduce_(1, flat_index, gt_indices, "amin")
    return is_candidate & (first_gt_index.gather(1, flat_index) == _get_gt_indices(index)).view_as(is_candidate)


def _get_gt_indices(index: Tensor) -> Tensor:
    return torch.arange(index.shape[1], device=index.device)[:, None].expand_as(index).flatten(1)


def _scatter_assignments(index: Tensor, is_assigned: Tensor, quality: Tensor, point_count: int) -> Assignment:
    """Scatter the candidates in `is_assigned` to (B, `point_count`) by `index`. Each point has at most one."""

    def scatter_to_points(values: Tensor) -> Tensor:
        assigned_values = values * is_assigned.flatten(1)
        return values.new_zeros(index.shape[0], point_count).scatter_add_(1, index.flatten(1), assigned_values)

    gt_number = scatter_to_points(_get_gt_indices(index) + 1)
    return Assignment(gt_number > 0, (gt_number - 1).clamp(min=0), scatter_to_points(quality.flatten(1)))
