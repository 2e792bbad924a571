"""The backbone interface, for convolutional networks and transformers."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class FeatureInfo(NamedTuple):
    channels: int
    stride: int


class Backbone(nn.Module):
    """Maps normalized (B, 3, H, W) images to one (B, channels, H / stride, W / stride) map per `feature_info` entry."""

    feature_info: Sequence[FeatureInfo]
    size_divisibility: int = 32
    """H and W are padded to a multiple of this, such as a transformer's patch size."""
    mean: tuple[float, ...] = IMAGENET_MEAN
    """The normalization that the backbone expects, for pixel values in [0, 1]."""
    std: tuple[float, ...] = IMAGENET_STD

    @property
    def channels(self) -> list[int]:
        return [info.channels for info in self.feature_info]

    def forward(self, images: Tensor) -> list[Tensor]:
        raise NotImplementedError
