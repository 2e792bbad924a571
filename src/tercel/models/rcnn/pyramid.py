"""The feature pyramid network, and the layout of its levels as one feature table."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.models.layers import ConvNormAct
from tercel.ops.backend import disable_autocast
from tercel.ops.boxes import box_area
from tercel.ops.roi_align import Regions, roi_align

STRIDES = (4, 8, 16, 32, 64)
POOLED_LEVEL_COUNT = 4


class FPN(nn.Module):
    def __init__(self, in_channels: Sequence[int], width: int, norm: str) -> None:
        super().__init__()

        def build_conv(channels: int, kernel_size: int) -> ConvNormAct:
            return ConvNormAct(channels, width, kernel_size, norm=norm, act=None).init_weights(0.5)

        self.lateral = nn.ModuleList(build_conv(channels, 1) for channels in in_channels)
        self.output = nn.ModuleList(build_conv(width, 3) for _ in in_channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Return five pyramid levels computed from the backbone's `features`, finest first."""
        levels: list[Tensor] = []
        fpn_map = None
        for feature, lateral_conv, output_conv in reversed(list(zip(features, self.lateral, self.output, strict=True))):
            fpn_map = lateral_conv(feature) if fpn_map is None else lateral_conv(feature).add_(_upsample_2x(fpn_map))
            levels.insert(0, output_conv(fpn_map))
        return [*levels, levels[-1][..., ::2, ::2].contiguous(memory_format=torch.channels_last)]


def _upsample_2x(level: Tensor) -> Tensor:
    with disable_autocast(level.device):  # CUDA autocast would upsample in float32
        return F.interpolate(level, scale_factor=2.0)


class FeaturePyramid:
    """A batch's levels, and the feature table that holds them in the order level, image, row, column.

    Level sizes are computed on the device, because a CUDA graph cannot capture a tensor made from a Python list.
    """

    def __init__(self, levels: Sequence[Tensor]) -> None:
        self.levels = levels
        self.table = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in levels])
        batch_size, _, height, width = levels[0].shape
        factors = 2 ** torch.arange(len(levels), device=self.table.device)
        self.strides = factors * STRIDES[0]
        self.heights, self.widths = (factors + (height - 1)) // factors, (factors + (width - 1)) // factors
        cell_counts = self.heights * self.widths
        self.level_offsets = cell_counts.cumsum(0) - cell_counts
        """(levels,): the index of each level's first cell among one image's cells."""
        self._image_indices = torch.arange(batch_size, device=factors.device)[:, None]
        self._first_rows = self.level_offsets * batch_size + self._image_indices * cell_counts

    def unravel_cells(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the level, y and x of `cells`, which index one image's cells across all levels."""
        level = (cells[..., None] >= self.level_offsets[1:]).sum(-1)
        offset, width = cells - self.level_offsets[level], self.widths[level]
        return level, offset // width, offset % width

    def get_patch_rows(self, cells: Tensor, patch_size: int) -> tuple[Tensor, Tensor]:
        """Return the table rows around (B, N) `cells` and their in-bounds mask, both (B, N, patch_size, patch_size)."""
        level, y, x = self.unravel_cells(cells)
        first_row, height, width = self._get_planes(level)[..., None, None].unbind(2)
        offsets = torch.arange(patch_size, device=cells.device) - patch_size // 2
        y, x = y[..., None, None] + offsets[:, None], x[..., None, None] + offsets
        in_bounds = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return (first_row + y * width + x) * in_bounds, in_bounds

    def get_regions(self, boxes: Tensor, output_size: int, aligned: bool, indices: Tensor | None = None) -> Regions:
        """Return the ROIAlign request for (B, N, 4) `boxes`. `indices` selects among the B × N boxes."""
        boxes, level = self._assign_levels(boxes, aligned)
        return Regions(_select_rows(boxes, indices), _select_rows(self._get_planes(level), indices), output_size)

    def pool_regions(self, boxes: Tensor, output_size: int, aligned: bool, indices: Tensor | None = None) -> Tensor:
        """Return the (R, output_size, output_size, C) ROIAlign features of `boxes` at `indices`, without gradients."""
        boxes, level = self._assign_levels(boxes, aligned)
        sources = torch.stack([level, self._image_indices.expand_as(level)], 2)
        boxes, planes, sources = (_select_rows(values, indices) for values in (boxes, self._get_planes(level), sources))
        return roi_align(self.table, boxes, planes, output_size, self.levels[:POOLED_LEVEL_COUNT], sources)

    def _get_planes(self, level: Tensor) -> Tensor:
        """Return the (B, N, 3) first table row, height and width of each level index in the (B, N) `level`."""
        return torch.stack([self._first_rows.gather(1, level), self.heights[level], self.widths[level]], 2)

    def _assign_levels(self, boxes: Tensor, aligned: bool) -> tuple[Tensor, Tensor]:
        """Assign `boxes` to levels by equation 1 of the FPN paper. Return the boxes in cell units, and the levels."""
        level = ((box_area(boxes).clamp(min=1).sqrt() / 224).log2() + (2 + 1e-6)).floor()
        level = level.clamp(0, POOLED_LEVEL_COUNT - 1).long()
        boxes = boxes / self.strides[level][..., None]
        if aligned:
            return boxes - 0.5, level
        return torch.cat([boxes[..., :2], torch.maximum(boxes[..., 2:], boxes[..., :2] + 1)], 2), level


def _select_rows(values: Tensor, indices: Tensor | None) -> Tensor:
    return values.flatten(0, 1) if indices is None else values.flatten(0, 1)[indices]
