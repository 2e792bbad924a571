"""CSP-PAN: a top-down path from the coarsest level, then a bottom-up path."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.models.ppyoloe.blocks import ConvNormSiLU, CSPBlock, CSPStage, scale_count
from tercel.models.ppyoloe.config import PPYOLOEConfig


class SPP(nn.Module):
    """Spatial pyramid pooling with kernel sizes 5, 9 and 13, computed as repeated 5×5 max pooling."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pool, self.project = nn.MaxPool2d(5, 1, 2), ConvNormSiLU(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        pooled_maps = [x]
        for _ in range(3):
            pooled_maps.append(self.pool(pooled_maps[-1]))
        return self.project(torch.cat(pooled_maps, 1))


class CSPPAN(nn.Module):
    """A path aggregation network of CSP stages. It takes and returns three feature maps, coarsest first."""

    def __init__(self, in_channels: Sequence[int], config: PPYOLOEConfig) -> None:
        super().__init__()
        self.channels = p5_dim, p4_dim, p3_dim = [scale_count(width, config.width) for width in (768, 384, 192)]
        depth = scale_count(3, config.depth)

        def build_stage(in_channels: int, out_channels: int, use_spp: bool = False) -> CSPStage:
            blocks: list[nn.Module] = [CSPBlock(out_channels // 2, False) for _ in range(depth)]
            if use_spp:
                blocks.insert((depth + 1) // 2, SPP(out_channels // 2))
            return CSPStage(in_channels, out_channels // 2, out_channels, blocks, False)

        self.down = nn.ModuleList([build_stage(in_channels[0], p5_dim, True)])
        self.down.append(build_stage(in_channels[1] + p5_dim // 2, p4_dim))
        self.down.append(build_stage(in_channels[2] + p4_dim // 2, p3_dim))
        self.narrow = nn.ModuleList(ConvNormSiLU(width, width // 2) for width in (p5_dim, p4_dim))
        self.shrink = nn.ModuleList(ConvNormSiLU(width, width, 3, stride=2) for width in (p3_dim, p4_dim))
        self.up = nn.ModuleList([build_stage(p3_dim + p4_dim, p4_dim), build_stage(p4_dim + p5_dim, p5_dim)])

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        fpn_maps = [self.down[0](features[0])]
        for x, reduce_conv, stage in zip(features[1:], self.narrow, self.down[1:], strict=True):
            fpn_maps.append(stage(torch.cat([F.interpolate(reduce_conv(fpn_maps[-1]), scale_factor=2.0), x], 1)))
        pan_maps = [fpn_maps.pop()]
        for downsample, stage in zip(self.shrink, self.up, strict=True):
            pan_maps.insert(0, stage(torch.cat([downsample(pan_maps[0]), fpn_maps.pop()], 1)))
        return pan_maps
