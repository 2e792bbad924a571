"""ROIAlign and NMS built from PyTorch operators, which need no compiler. The custom operators document shapes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

TAPS_PER_BIN = 16
"""The table rows that one bin reads: two samples along each axis, and two neighboring pixels per sample."""


def _compute_axis_taps(start: Tensor, end: Tensor, bin_count: int, length: Tensor) -> tuple[Tensor, Tensor]:
    """Return each bin's four pixel indices along one axis and their weights, both (R, bin_count, 4)."""
    sample_centers = torch.arange(2 * bin_count, device=start.device) + 0.5
    position = start[:, None] + sample_centers * ((end - start) / (2 * bin_count))[:, None]
    length = length[:, None]
    in_bounds = (position >= -1) & (position <= length)
    position = torch.minimum(position.clamp(min=0), length - 1)
    floor_index = position.int()
    pixels = torch.stack([floor_index, torch.minimum(floor_index + 1, length - 1)], 2)
    weights = torch.stack([1 - position + floor_index, position - floor_index], 2) * in_bounds[..., None] / 2
    return pixels.view(-1, bin_count, 4), weights.view(-1, bin_count, 4)


def _compute_taps(boxes: Tensor, planes: Tensor, output_size: int) -> tuple[Tensor, Tensor]:
    """Return the table rows and the weights of every bin, both (R × output_size², TAPS_PER_BIN)."""
    first_row, height, width = planes.int().unbind(1)
    y, y_weights = _compute_axis_taps(boxes[:, 1], boxes[:, 3], output_size, height)
    x, x_weights = _compute_axis_taps(boxes[:, 0], boxes[:, 2], output_size, width)
    row_starts = first_row[:, None, None] + y * width[:, None, None]
    # Repeating before broadcasting keeps the innermost axis long, which is several times faster.
    rows = row_starts.repeat_interleave(4, 2)[:, :, None] + x.repeat(1, 1, 4)[:, None]
    weights = y_weights.repeat_interleave(4, 2)[:, :, None] * x_weights.repeat(1, 1, 4)[:, None]
    return rows.view(-1, TAPS_PER_BIN), weights.view(-1, TAPS_PER_BIN)


def roi_align(table: Tensor, boxes: Tensor, planes: Tensor, output_size: int) -> Tensor:
    rows, weights = _compute_taps(boxes, planes, output_size)
    roi_features = F.embedding_bag(rows, table.detach(), per_sample_weights=weights.to(table.dtype), mode="sum")
    return roi_features.view(len(boxes), output_size, output_size, table.shape[1])


def roi_align_backward(
    row_count: int,
    rows: Tensor,
    row_grad: Tensor,
    boxes: Sequence[Tensor],
    planes: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> Tensor:
    """Compute the transposed product as an embedding bag with one bag per table row, which sums in float32."""
    taps = list(map(_compute_taps, boxes, planes, (grad.shape[1] for grad in grads)))
    target_rows = torch.cat([*(tap_rows.flatten() for tap_rows, _ in taps), rows.int()])
    row_weights = torch.ones_like(rows, dtype=torch.float32)
    weights = torch.cat([*(tap_weights.flatten() for _, tap_weights in taps), row_weights])
    tap_count = len(target_rows) - len(rows)
    target_rows, order = target_rows.sort(stable=True)
    source_rows = torch.maximum(order // TAPS_PER_BIN, order - (tap_count - tap_count // TAPS_PER_BIN))
    offsets = torch.searchsorted(target_rows, torch.arange(row_count, device=rows.device, dtype=torch.int32))
    grad = torch.cat([*(grad.flatten(0, 2) for grad in grads), row_grad])
    weights = weights.index_select(0, order).to(grad.dtype)
    return F.embedding_bag(source_rows, grad, offsets, per_sample_weights=weights, mode="sum")


def nms(boxes: Tensor, valid_mask: Tensor, iou_threshold: float) -> Tensor:
    keep_mask = valid_mask.new_zeros(valid_mask.shape)
    for group_keep, group_boxes, group_valid in zip(keep_mask, boxes, valid_mask, strict=True):
        index = group_valid.nonzero()[:, 0]
        group_keep[index[torchvision.ops.nms(group_boxes[index], -index.float(), iou_threshold)]] = True
    return keep_mask
