"""Matching of boxes to ground-truth instances, in fixed-size chunks that bound the memory use."""

from typing import NamedTuple

import torch
from torch import Tensor

from tercel.ops.boxes import box_area, box_intersection
from tercel.structures import Batch

INSTANCE_CHUNK_SIZE = 128


class BoxMatch(NamedTuple):
    """The best-matching ground-truth instance of each box. Each tensor is (B, N)."""

    iou: Tensor
    """The highest IoU with a ground-truth instance; 0 if the image has none."""
    gt_index: Tensor
    in_crowd: Tensor
    """Whether one crowd region covers more than half of the box."""


def get_instance_chunks(batch: Batch, chunk_size: int = INSTANCE_CHUNK_SIZE) -> list[slice]:
    """Return the slices that partition the padded instance axis of `batch` into chunks of `chunk_size`."""
    return [slice(start, start + chunk_size) for start in range(0, batch.boxes.shape[1], chunk_size)]


def match_boxes(boxes: Tensor, batch: Batch) -> BoxMatch:
    """Find the ground-truth instance with the highest IoU for each of the (B, N, 4) `boxes`."""
    areas = box_area(boxes)[:, None]
    ious, gt_indices, in_crowd = [], [], []
    for chunk in get_instance_chunks(batch):
        gt_boxes = batch.boxes[:, chunk, None]
        intersection = box_intersection(gt_boxes, boxes[:, None])
        union = (areas + box_area(gt_boxes) - intersection).clamp(min=1e-9)
        iou, gt_index = (intersection / union * batch.valid[:, chunk, None]).max(1)
        ious.append(iou)
        gt_indices.append(gt_index + chunk.start)
        in_crowd.append(((2 * intersection > areas) & batch.crowd[:, chunk, None]).any(1))
    iou, best_chunk = torch.stack(ious).max(0)
    return BoxMatch(iou, torch.stack(gt_indices).gather(0, best_chunk[None])[0], torch.stack(in_crowd).any(0))
