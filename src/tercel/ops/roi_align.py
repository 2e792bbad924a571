"""Multi-level ROIAlign on a feature table: a (rows, C) tensor with every cell of every level and image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tercel.ops import backend


class Regions(NamedTuple):
    """R regions of interest. Each bin averages 2 × 2 bilinear samples."""

    boxes: Tensor
    """(R, 4) xyxy on the region's feature map, where pixel centers have integer coordinates."""
    planes: Tensor
    """(R, 3): that feature map's first row in the table, its height and its width."""
    output_size: int
    """The number of bins along each side."""


@torch.library.custom_op("tercel::roi_align", mutates_args=())
def roi_align(
    table: Tensor, boxes: Tensor, planes: Tensor, output_size: int, levels: Sequence[Tensor], sources: Tensor | None
) -> Tensor:
    """Return the (R, output_size, output_size, C) features of `Regions`, without gradients.

    ONNX's RoiAlign cannot read a table. So for export, also pass the same features as (B, C, H, W) `levels`, and the
    (R, 2) level and image index of each region as `sources`.
    """
    return backend.get_kernels(table.device).roi_align(table, boxes, planes, output_size)


@torch.library.custom_op("tercel::roi_align_backward", mutates_args=())
def roi_align_backward(
    row_count: int, rows: Tensor, row_grad: Tensor, boxes: list[Tensor], planes: list[Tensor], grads: list[Tensor]
) -> Tensor:
    """Return the (row_count, C) table gradient of `table[rows]` and of several `roi_align` calls, in one buffer."""
    return backend.get_kernels(rows.device).roi_align_backward(row_count, rows, row_grad, boxes, planes, grads)


roi_align.register_fake(lambda table, boxes, _, size, *__: table.new_empty(boxes.shape[0], size, size, table.shape[1]))
roi_align_backward.register_fake(lambda row_count, _, row_grad, *__: row_grad.new_empty(row_count, row_grad.shape[1]))


class _PoolFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, *requests: Regions) -> tuple[Tensor, ...]:
        ctx.row_count = table.shape[0]
        ctx.save_for_backward(rows, *(regions.boxes for regions in requests), *(regions.planes for regions in requests))
        return table.index_select(0, rows), *(roi_align(table, *regions, [], None) for regions in requests)

    @staticmethod
    def backward(ctx: Any, row_grad: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, *saved_tensors = ctx.saved_tensors
        boxes, planes = saved_tensors[: len(grads)], saved_tensors[len(grads) :]
        return roi_align_backward(ctx.row_count, rows, row_grad, boxes, planes, list(grads)), None, *[None] * len(grads)


def pool_features(table: Tensor, rows: Tensor, *requests: Regions) -> tuple[Tensor, ...]:
    """Return `table[rows]`, then the ROIAlign of each of `requests`. All gradients accumulate in one buffer."""
    return _PoolFeatures.apply(table, rows, *requests)
