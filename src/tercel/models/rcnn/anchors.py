"""Anchor generation, and the labeling of anchors as positive or negative.

Anchors lie on a grid, so an intersection is the product of one overlap along x and one along y. Matching works on these
factors, and makes one pass over the (instances × anchors) matrix where a direct IoU makes about twelve.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from tercel.models.base import make_valid_mask
from tercel.models.rcnn.config import RCNNConfig
from tercel.models.rcnn.pyramid import STRIDES, FeaturePyramid
from tercel.ops.boxes import box_area, intersect_intervals
from tercel.ops.matcher import get_instance_chunks
from tercel.structures import Batch

INSTANCE_CHUNK_SIZE = 32
TIE_TOLERANCE = 1 - 1e-5
CROWD_COVERAGE = 0.7
"""An anchor is ignored if a crowd region covers this fraction of both its width and its height."""

LevelShapes = Sequence[Sequence[int]]
"""The height and width of each pyramid level."""


class AnchorGenerator(nn.Module):
    """Generates and labels the RPN anchors, which are indexed by level, row, column and aspect ratio."""

    half_sizes: Tensor
    """(levels, aspect ratios, 2): half of each anchor's width and height."""

    def __init__(self, config: RCNNConfig) -> None:
        super().__init__()
        unit_sizes = torch.tensor([[ratio**-0.5, ratio**0.5] for ratio in config.anchor_ratios])
        half_sizes = torch.tensor(STRIDES)[:, None, None] * unit_sizes * config.anchor_scale / 2
        self.register_buffer("half_sizes", half_sizes.round() if config.round_anchors else half_sizes, persistent=False)
        self.anchors_per_cell = len(config.anchor_ratios)
        # IoU = r / (1 - r), where the overlap ratio r is the intersection divided by the sum of the two areas.
        self.positive_ratio = config.rpn_positive_iou / (1 + config.rpn_positive_iou)
        self.negative_ratio = config.rpn_negative_iou / (1 + config.rpn_negative_iou)

    def get_boxes(self, pyramid: FeaturePyramid, index: Tensor) -> Tensor:
        """Return the (..., 4) boxes of the anchors at `index`."""
        level, y, x = pyramid.unravel_cells(index // self.anchors_per_cell)
        center = torch.stack([x, y], -1) * self._get_strides(pyramid)[level]
        half_size = self.half_sizes[level, index % self.anchors_per_cell]
        return torch.cat([center - half_size, center + half_size], -1)

    def _get_strides(self, pyramid: FeaturePyramid) -> Tensor:
        """Return the anchor spacing, which broadcasts to (levels, 2) for x and y."""
        return pyramid.strides[:, None]

    def get_valid_masks(self, level_shapes: LevelShapes, image_sizes: Tensor) -> list[Tensor]:
        """Return one (B, anchors) mask per level, of the anchors whose centers lie inside the unpadded image."""
        masks = []
        for (height, width), stride in zip(level_shapes, STRIDES, strict=True):
            row_mask = make_valid_mask(height, image_sizes[:, 0], stride)
            column_mask = make_valid_mask(width, image_sizes[:, 1], stride)
            cell_mask = row_mask[:, :, None] & column_mask[:, None]
            masks.append(cell_mask[..., None].expand(-1, -1, -1, self.anchors_per_cell).flatten(1))
        return masks

    def label_anchors(self, level_shapes: LevelShapes, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return (B, anchors) positive and negative masks. Each instance's best anchors are positive at any IoU."""
        chunks = get_instance_chunks(batch, INSTANCE_CHUNK_SIZE)
        chunk_results = (self._match_chunk(level_shapes, batch, chunk) for chunk in chunks)
        ratio, is_best = reduce(lambda a, b: (torch.maximum(a[0], b[0]), a[1] | b[1]), chunk_results)
        is_positive = is_best | (ratio >= self.positive_ratio)
        valid_mask = torch.cat(self.get_valid_masks(level_shapes, batch.sizes), 1)
        return is_positive, (ratio < self.negative_ratio) & ~is_positive & valid_mask

    def _match_chunk(self, level_shapes: LevelShapes, batch: Batch, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return each anchor's highest overlap ratio in `chunk`, and whether it is the best anchor of any instance."""
        gt_boxes = batch.boxes[:, chunk]
        valid_mask, crowd = batch.valid[:, None, chunk, None], batch.crowd[:, None, chunk, None]
        factors = []
        for half_sizes, (height, width), stride in zip(self.half_sizes, level_shapes, STRIDES, strict=True):
            x = _compute_axis_overlaps(gt_boxes, batch.sizes, half_sizes, width, stride, axis=0)
            y = _compute_axis_overlaps(gt_boxes, batch.sizes, half_sizes, height, stride, axis=1)
            half_width, half_height = half_sizes[:, 0, None, None], half_sizes[:, 1, None, None]
            area_sum = 4 * half_width * half_height + box_area(gt_boxes)[:, None, :, None]
            # Inside a crowd region, the product of the factors lies between the two thresholds.
            crowd_ratio = (self.positive_ratio + self.negative_ratio) / 2
            crowd_x = (crowd & (x >= 2 * CROWD_COVERAGE * half_width)) * crowd_ratio
            crowd_y = crowd & (y >= 2 * CROWD_COVERAGE * half_height)
            factors.append((torch.where(valid_mask, x / area_sum, crowd_x), torch.where(valid_mask, y, crowd_y)))
        maxima = [(x.amax(3, keepdim=True), y.amax(3, keepdim=True)) for x, y in factors]
        best_ratio = torch.cat([x * y for x, y in maxima], 1).amax(1, keepdim=True)
        ratios, best_masks = [], []
        for (x, y), (max_x, max_y) in zip(factors, maxima, strict=True):
            ratios.append((y[..., :, None] * x[..., None, :]).amax(2))
            has_best = valid_mask & (max_x * max_y >= best_ratio * TIE_TOLERANCE) & (best_ratio > 0)
            best_rows, best_columns = (y >= max_y * TIE_TOLERANCE) & has_best, x >= max_x * TIE_TOLERANCE
            best_masks.append(best_rows.float().mT @ best_columns.float() > 0)
        return _flatten_levels(ratios), _flatten_levels(best_masks)


class TorchvisionAnchorGenerator(AnchorGenerator):
    """Generates anchors as torchvision does, including on the padding, so imported weights reproduce its boxes."""

    def _get_strides(self, pyramid: FeaturePyramid) -> Tensor:
        """Return the anchor strides of `pyramid`: the padded image size floor-divided by each level's size."""
        level_sizes = torch.stack([pyramid.widths, pyramid.heights], 1)
        return level_sizes[:1] * STRIDES[0] // level_sizes

    def get_valid_masks(self, level_shapes: LevelShapes, image_sizes: Tensor) -> list[Tensor]:
        return super().get_valid_masks(level_shapes, (image_sizes + STRIDES[3] - 1) // STRIDES[3] * STRIDES[3])


def _flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in levels], 1)


def _compute_axis_overlaps(
    gt_boxes: Tensor, image_sizes: Tensor, half_sizes: Tensor, length: int, stride: int, axis: int
) -> Tensor:
    """Return (B, aspect ratios, instances, length) overlaps along x (`axis` 0) or y; 0 for anchors on the padding."""
    centers, half_size = torch.arange(length, device=gt_boxes.device) * stride, half_sizes[:, axis, None, None]
    start, end = gt_boxes[:, None, :, axis, None], gt_boxes[:, None, :, axis + 2, None]
    overlaps = intersect_intervals(centers - half_size, centers + half_size, start, end)
    return overlaps * make_valid_mask(length, image_sizes[:, 1 - axis], stride)[:, None, None]
