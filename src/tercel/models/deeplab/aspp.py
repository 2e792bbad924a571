"""Atrous spatial pyramid pooling."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.models.layers import ConvNormAct


class ImagePooling(ConvNormAct):
    """Global average pooling that excludes the padding, followed by a 1×1 convolution."""

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:  # type: ignore[override]
        weights = (valid_mask / valid_mask.sum((1, 2), keepdim=True)).flatten(1)[:, None]
        x = self.conv(torch.bmm(weights, x.permute(0, 2, 3, 1).flatten(1, 2)).view(x.shape[0], -1, 1, 1))
        if isinstance(norm := self.norm, nn.BatchNorm2d) and x.shape[0] == 1:  # a single value has no batch variance
            return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps).relu()
        return self.act(self.norm(x))


class ASPP(nn.Module):
    def __init__(self, in_channels: int, width: int, rates: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.branches = nn.ModuleList([ConvNormAct(in_channels, width)])
        self.branches.extend(ConvNormAct(in_channels, width, 3, dilation=rate) for rate in rates)
        self.pooling = ImagePooling(in_channels, width)
        self.project = ConvNormAct(width * (len(rates) + 2), width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, valid_mask: Tensor) -> Tensor:
        """Apply ASPP to `x`. `valid_mask` is the (B, H, W) mask of the cells inside the unpadded image."""
        branch_outputs = [branch(x) for branch in self.branches]
        context = self.pooling(x, valid_mask).expand_as(branch_outputs[0]).contiguous(memory_format=torch.channels_last)
        return self.dropout(self.project(torch.cat([*branch_outputs, context], 1)))
