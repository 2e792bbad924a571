"""Geometry of (..., 4) float32 xyxy boxes. A box with zero area has zero overlap with every box."""

import math

import torch
from torch import Tensor

MAX_LOG_SCALE = math.log(1000 / 16)


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) widths and heights of the (..., 4) xyxy `boxes`."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersect_intervals(start1: Tensor, end1: Tensor, start2: Tensor, end2: Tensor) -> Tensor:
    """Return the length of the intersection of the intervals [`start1`, `end1`] and [`start2`, `end2`]."""
    return (torch.minimum(end1, end2) - torch.maximum(start1, start2)).clamp(min=0)


def box_intersection(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the intersection area of `boxes1` and `boxes2`, with broadcasting."""
    width = intersect_intervals(boxes1[..., 0], boxes1[..., 2], boxes2[..., 0], boxes2[..., 2])
    return width * intersect_intervals(boxes1[..., 1], boxes1[..., 3], boxes2[..., 1], boxes2[..., 3])


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the intersection over union of `boxes1` and `boxes2`, with broadcasting."""
    intersection = box_intersection(boxes1, boxes2)
    return intersection / (box_area(boxes1) + box_area(boxes2) - intersection).clamp(min=1e-9)


def encode_boxes(source: Tensor, target: Tensor) -> Tensor:
    """Return the R-CNN deltas (dx, dy, log dw, log dh) that map `source` boxes to `target` boxes."""
    size, target_size = get_box_sizes(source).clamp(min=1e-3), get_box_sizes(target).clamp(min=1e-3)
    return torch.cat([(get_box_centers(target) - get_box_centers(source)) / size, (target_size / size).log()], -1)


def decode_boxes(source: Tensor, deltas: Tensor) -> Tensor:
    """Apply `deltas` to `source` boxes. This is the inverse of `encode_boxes`."""
    size = get_box_sizes(source)
    center = get_box_centers(source) + deltas[..., :2] * size
    half_size = size * deltas[..., 2:].clamp(max=MAX_LOG_SCALE).exp() / 2
    return torch.cat([center - half_size, center + half_size], -1)


def clip_boxes_to_image(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip (B, N, 4) `boxes` to the (B, 2) heights and widths in `image_sizes`. NaN coordinates become 0."""
    max_coordinates = image_sizes.flip(1).repeat(1, 2)[:, None].to(boxes.dtype)
    return torch.minimum(boxes.nan_to_num(0).clamp(min=0), max_coordinates)
