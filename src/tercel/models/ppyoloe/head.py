"""The efficient task-aligned head, and the grid of points that it predicts from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tercel.models.layers import IDENTITY, conv_norm_act
from tercel.models.ppyoloe.blocks import ConvNormSiLU, EffectiveSE

STRIDES = (32, 16, 8)
CLASS_PRIOR = 0.01


class LevelHead(nn.Module):
    def __init__(self, width: int, num_classes: int, bins: int) -> None:
        super().__init__()
        self.class_stem = nn.Sequential(_build_attention(width), ConvNormSiLU(width, width))
        self.box_stem = nn.Sequential(_build_attention(width), ConvNormSiLU(width, width))
        self.logits = _build_constant_conv(width, num_classes, -math.log(1 / CLASS_PRIOR - 1))
        self.sides = _build_constant_conv(width, 4 * bins, 1.0)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, H × W, classes) class logits, and (B, H × W, 4 × bins) logits of the distance to each side."""
        logits = conv_norm_act(self.class_stem(x) + x, self.logits, IDENTITY, IDENTITY)
        distance_logits = conv_norm_act(self.box_stem(x), self.sides, IDENTITY, IDENTITY)
        return logits.permute(0, 2, 3, 1).flatten(1, 2), distance_logits.permute(0, 2, 3, 1).flatten(1, 2)


def _build_attention(width: int) -> EffectiveSE:
    gate = EffectiveSE(width, nn.Sigmoid())
    nn.init.normal_(gate.fc.weight, std=0.001)
    return gate


def _build_constant_conv(in_channels: int, out_channels: int, bias: float) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    nn.init.zeros_(conv.weight)
    conv.bias = nn.Parameter(torch.full((out_channels,), bias))
    return conv


@dataclass(frozen=True)
class PointGrid:
    """The centers of the A feature map cells of all pyramid levels, coarsest level first."""

    points: Tensor
    """(A, 2): xy coordinates in pixels."""
    strides: Tensor
    """(A, 1): the stride of each point's level."""
    level_counts: list[int]
    """The number of points on each level."""

    @classmethod
    def from_shapes(cls, shapes: Sequence[Sequence[int]], device: torch.device) -> "PointGrid":
        points, strides = [], []
        for (height, width), stride in zip(shapes, STRIDES, strict=True):
            x, y = ((torch.arange(length, device=device) + 0.5) * stride for length in (width, height))
            points.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).view(-1, 2))
            strides.append(torch.full((height * width, 1), float(stride), device=device))
        return cls(torch.cat(points), torch.cat(strides), [level.shape[0] for level in points])


def decode_distances(distance_logits: Tensor, points: Tensor, strides: Tensor) -> Tensor:
    """Convert (..., 4, bins) `distance_logits` to boxes. Each side's distance is the expected bin index × stride."""
    # Move the bin axis first, because a softmax along a short innermost axis is not vectorized.
    probabilities = distance_logits.movedim(-1, 0).to(torch.float32, memory_format=torch.contiguous_format).softmax(0)
    bins = torch.arange(probabilities.shape[0], device=distance_logits.device, dtype=torch.float32)
    distances = (probabilities * bins.view(-1, *[1] * (probabilities.ndim - 1))).sum(0) * strides
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)
