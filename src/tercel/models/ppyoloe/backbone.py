"""CSPRepResNet, the original backbone of PP-YOLOE."""

from itertools import pairwise

from torch import Tensor, nn

from tercel.errors import ConfigError
from tercel.models.backbones.base import Backbone, FeatureInfo
from tercel.models.ppyoloe.blocks import ConvNormSiLU, CSPBlock, CSPStage, scale_count
from tercel.models.ppyoloe.config import PPYOLOEConfig


class CSPRepResNet(Backbone):
    """The PP-YOLOE backbone. It returns four feature maps, at strides 4, 8, 16 and 32."""

    def __init__(self, config: PPYOLOEConfig, pretrained: bool) -> None:
        super().__init__()
        if pretrained or config.frozen_stages or config.backbone_norm != "batch":
            message = "CSPRepResNet has no ImageNet weights; it requires frozen_stages=0 and backbone_norm='batch'."
            remedy = "Pass --weights none, or choose a preset on a timm backbone, such as ppyoloe-r18."
            raise ConfigError(f"{message} {remedy}", parameter="backbone", value=config.backbone)
        stem_channels, *channels = (scale_count(width, config.width) for width in (64, 128, 256, 512, 1024))
        self.feature_info = list(map(FeatureInfo, channels, (4, 8, 16, 32)))
        if config.plus:
            self.mean, self.std = (0.0,) * 3, (1.0,) * 3
        self.stem = nn.Sequential(
            ConvNormSiLU(3, stem_channels // 2, 3, stride=2),
            ConvNormSiLU(stem_channels // 2, stem_channels // 2, 3),
            ConvNormSiLU(stem_channels // 2, stem_channels, 3),
        )
        self.stages = nn.ModuleList()
        depths = [scale_count(depth, config.depth) for depth in (3, 6, 6, 3)]
        for (in_channels, out_channels), depth in zip(pairwise([stem_channels, *self.channels]), depths, strict=True):
            mid_channels = (in_channels + out_channels) // 2
            blocks: list[nn.Module] = [CSPBlock(mid_channels // 2, True, config.plus) for _ in range(depth)]
            downsample = ConvNormSiLU(in_channels, mid_channels, 3, stride=2)
            stage = CSPStage(mid_channels, mid_channels // 2, out_channels, blocks, True)
            self.stages.append(nn.Sequential(downsample, stage))

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]
