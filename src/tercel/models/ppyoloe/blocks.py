"""The blocks that PP-YOLOE's backbone and neck share."""

from functools import partial

import torch
from torch import Tensor, nn

from tercel.models.layers import ConvNormAct, conv_norm_act
from tercel.models.passes.fuse import Reparameterizable

ConvNormSiLU = partial(ConvNormAct, act=nn.SiLU)


def scale_count(count: int, factor: float) -> int:
    return max(round(count * factor), 1)


class RepVGG(Reparameterizable):
    """A 3×3 and a 1×1 branch, which merge into one convolution for inference."""

    def __init__(self, width: int, has_branch_scale: bool) -> None:
        super().__init__()
        self.wide = ConvNormSiLU(width, width, 3)
        self.narrow: ConvNormAct | None = ConvNormAct(width, width, 1, act=None)
        self.alpha = nn.Parameter(torch.ones(1)) if has_branch_scale else None

    def forward(self, x: Tensor) -> Tensor:
        x_1x1 = self.narrow and conv_norm_act(x, self.narrow.conv, self.narrow.norm, self.narrow.act, gain=self.alpha)
        return self.wide(x, x_1x1)

    @torch.no_grad()
    def reparameterize(self) -> None:
        """Add the 1×1 branch to the 3×3 kernel's center. With GroupNorm, the branches cannot be merged."""
        if self.narrow and self.narrow.conv.bias is not None:
            conv3x3, conv1x1, alpha = self.wide.conv, self.narrow.conv, 1 if self.alpha is None else self.alpha
            assert conv3x3.bias is not None and conv1x1.bias is not None
            conv3x3.weight[:, :, 1:2, 1:2] += alpha * conv1x1.weight
            conv3x3.bias += alpha * conv1x1.bias
            self.narrow = self.alpha = None


class CSPBlock(nn.Module):
    def __init__(self, width: int, residual: bool, has_branch_scale: bool = False) -> None:
        super().__init__()
        self.conv, self.rep, self.residual = ConvNormSiLU(width, width, 3), RepVGG(width, has_branch_scale), residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.rep(self.conv(x))
        return x + y if self.residual else y


class EffectiveSE(nn.Module):
    """Effective squeeze-and-excitation: channel attention with one linear layer."""

    def __init__(self, width: int, gate_activation: nn.Module) -> None:
        super().__init__()
        self.fc, self.gate_activation = nn.Linear(width, width), gate_activation

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate_activation(self.fc(x.mean((2, 3))))[:, :, None, None]


class CSPStage(nn.Module):
    """A cross-stage partial stage: one branch runs `inner`, and is concatenated with a bypass branch."""

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, blocks: list[nn.Module], use_se: bool
    ) -> None:
        super().__init__()
        self.bypass, self.enter = ConvNormSiLU(in_channels, hidden_channels), ConvNormSiLU(in_channels, hidden_channels)
        self.inner = nn.Sequential(*blocks)
        self.gate = EffectiveSE(2 * hidden_channels, nn.Hardsigmoid()) if use_se else nn.Identity()
        self.project = ConvNormSiLU(2 * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.gate(torch.cat([self.bypass(x), self.inner(self.enter(x))], 1)))
