"""A pass that routes timm's ResNet blocks through the fused conv-norm-activation kernels."""

from types import NoneType
from typing import Any

from torch import Tensor, nn

from tercel.models.layers import IDENTITY, conv_norm_act


class ResidualBlock(nn.Module):
    """Replaces a timm `BasicBlock` or `Bottleneck`, and holds its layers under the same names."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.downsample: Any
        for name, layer in block.named_children():
            self.add_module(name, layer)
        self.has_projection, self.depth = block.downsample is not None, 3 if hasattr(block, "conv3") else 2

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.has_projection:
            *pools, conv, norm = self.downsample
            shortcut = conv_norm_act(pools[0](x) if pools else x, conv, norm, IDENTITY)
        for index in range(1, self.depth + 1):
            conv, norm, act = (getattr(self, f"{prefix}{index}") for prefix in ("conv", "bn", "act"))
            x = conv_norm_act(x, conv, norm, act, shortcut if index == self.depth else None)
        return x


def replace_residual_blocks(root: nn.Module) -> None:
    """Replace each timm ResNet block that has no anti-aliasing, attention or stochastic depth."""
    from timm.models.resnet import BasicBlock, Bottleneck

    for name, block in list(root.named_modules()):
        layers = (getattr(block, attribute, None) for attribute in ("aa", "se", "drop_block", "drop_path"))
        if type(block) in (BasicBlock, Bottleneck) and all(type(layer) in (nn.Identity, NoneType) for layer in layers):
            root.set_submodule(name, ResidualBlock(block))
