"""Convolution and normalization layers, and the dispatch of conv-norm-activation sequences to fused kernels."""

import math
from typing import Any, ClassVar, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.ops import backend
from tercel.ops.convolution import conv2d
from tercel.ops.prepared_conv import PreparedConv2d
from tercel.runtime.torch_internals import run_conv_with_parameters

ConvType = TypeVar("ConvType", bound=nn.Conv2d)
IDENTITY = nn.Identity()
_ACTIVATION_NAMES = {nn.Identity: "none", nn.ReLU: "relu", nn.SiLU: "silu"}
_STANDARD_CONV_TYPES = (nn.Conv2d, PreparedConv2d)


def compute_scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    """Return the affine transform that a BatchNorm applies with its running statistics."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def fold_scale_and_shift(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the convolution that computes conv(x) × scale + shift."""
    return conv.weight * scale[:, None, None, None], shift if conv.bias is None else shift + conv.bias * scale


def get_norm_activation(norm: nn.Module) -> nn.Module:
    """Return the activation of `norm` if it is a timm `BatchNormAct2d`, or else `nn.Identity`."""
    return getattr(norm, "act", nn.Identity())


def convert_conv(conv: nn.Conv2d, conv_type: type[ConvType]) -> ConvType:
    """Return a `conv_type` layer that shares the parameters of `conv`. It consumes no random numbers."""
    geometry: Any = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    new_conv = conv_type(conv.in_channels, conv.out_channels, *geometry, padding_mode=conv.padding_mode, device="meta")  # type: ignore[misc]
    new_conv.weight, new_conv.bias = conv.weight, conv.bias
    return new_conv.train(conv.training)


class FrozenBatchNorm2d(nn.Module):
    """BatchNorm with fixed statistics and parameters. It keeps the state dict keys and the activation of `norm`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, getattr(norm, name).detach().clone())
        self.eps, self.act, self.is_folded = norm.eps, get_norm_activation(norm), False
        self.update_scale_and_shift()
        self.register_load_state_dict_post_hook(FrozenBatchNorm2d.update_scale_and_shift)

    def update_scale_and_shift(self, _incompatible_keys: Any = None) -> None:
        for name, value in zip(("scale", "shift"), compute_scale_and_shift(self), strict=True):
            self.register_buffer(name, value, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_folded:
            x = torch.addcmul(self.shift.to(x.dtype)[:, None, None], x, self.scale.to(x.dtype)[:, None, None])
        return self.act(x)


class GroupNorm(nn.GroupNorm):
    """Replaces `norm` and shares its affine parameters. It has up to 32 groups of at least four channels."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        channels = norm.num_features
        super().__init__(math.gcd(32, channels // 4) if channels % 4 == 0 else 1, channels)
        self.weight, self.bias, self.act = norm.weight, norm.bias, get_norm_activation(norm)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(super().forward(x))


class FoldedConv2d(nn.Conv2d):
    """A trainable convolution that folds the following frozen norm into its weights at each call."""

    norm: FrozenBatchNorm2d

    @classmethod
    def from_conv(cls, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Self:
        """Return the replacement for `conv`, and reduce `norm` to its activation."""
        folded_conv, norm.is_folded = convert_conv(conv, cls), True
        vars(folded_conv)["norm"] = norm  # not registered as a submodule, so that the state dict keys do not change
        return folded_conv

    def forward(self, x: Tensor) -> Tensor:
        return _run_conv_bias_act(x, self, IDENTITY, None)


def conv_norm_act(
    x: Tensor, conv: Any, norm: Any, act: nn.Module, residual: Tensor | None = None, gain: Tensor | None = None
) -> Tensor:
    """Return act(gain × norm(conv(x)) + residual). On a GPU, everything after the convolution is one kernel."""
    if type(norm) is nn.BatchNorm2d and norm.training and _supports_triton_epilogue(x, conv, act):
        from tercel.ops.triton_epilogue import batch_norm_act

        return batch_norm_act(conv(x), norm, _ACTIVATION_NAMES[type(act)], residual, gain)
    is_folded = type(norm) is FrozenBatchNorm2d and norm.is_folded and type(norm.act) is nn.Identity
    is_standard = type(conv) in _STANDARD_CONV_TYPES
    if (is_folded or type(norm) is nn.Identity) and gain is None and (is_standard or type(conv) is FoldedConv2d):
        return _run_conv_bias_act(x, conv, act, residual)
    x = norm(conv2d(x, conv, conv.weight, conv.bias) if is_standard else conv(x))
    return _add_and_activate(x if gain is None else x * gain.to(x.dtype), act, residual)


def _supports_triton_epilogue(x: Tensor, conv: nn.Conv2d, act: nn.Module) -> bool:
    is_supported = conv.out_channels % 8 == 0 and type(act) in _ACTIVATION_NAMES
    return is_supported and not torch.compiler.is_compiling() and backend.has_triton(x.device)


def _add_and_activate(x: Tensor, act: nn.Module, residual: Tensor | None) -> Tensor:
    x = x if residual is None else x.add_(residual)
    return F.silu(x, inplace=not x.requires_grad) if type(act) is nn.SiLU else act(x)


def _run_conv_bias_act(x: Tensor, conv: Any, act: nn.Module, residual: Tensor | None) -> Tensor:
    if isinstance(conv, PreparedConv2d) and conv.supports_input(x):
        fuses_silu = type(act) is nn.SiLU and residual is None
        return _add_and_activate(conv.run_prepared(x, fuses_silu), IDENTITY if fuses_silu else act, residual)
    weight, bias = conv.weight, conv.bias
    if isinstance(conv, FoldedConv2d):
        weight, bias = fold_scale_and_shift(conv, conv.norm.scale, conv.norm.shift)
    needs_silu_gradient = type(act) is nn.SiLU and torch.is_grad_enabled()
    if bias is None or not _supports_triton_epilogue(x, conv, act) or needs_silu_gradient:
        return _add_and_activate(conv2d(x, conv, weight, bias), act, residual)
    from tercel.ops.triton_epilogue import bias_act_, conv_bias_relu

    # cuDNN's fused convolution is untested on GPUs without bf16.
    if x.is_cuda and not torch.version.hip and x.dtype == torch.bfloat16 and type(act) is nn.ReLU and conv.groups == 1:
        return conv_bias_relu(x, weight, bias, residual, (conv.stride, conv.padding, conv.dilation))
    return bias_act_(run_conv_with_parameters(conv, x, weight, None), bias, _ACTIVATION_NAMES[type(act)], residual)


class ConvNormAct(nn.Module):
    """A convolution with same padding, a norm ("none", "batch", "frozen" or "group") and an activation."""

    conv_norm_pairs: ClassVar[dict[str, str]] = {"conv": "norm"}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        *,
        norm: str = "batch",
        act: type[nn.Module] | None = nn.ReLU,
        stride: int = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2 * dilation
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=norm == "none")
        self.norm: nn.Module = nn.Identity()
        if norm == "batch":
            self.norm = nn.BatchNorm2d(out_channels)
        elif norm == "group":
            self.norm = GroupNorm(nn.BatchNorm2d(out_channels))
        elif norm == "frozen":
            self.norm = FrozenBatchNorm2d(nn.BatchNorm2d(out_channels))
            self.conv = FoldedConv2d.from_conv(self.conv, self.norm)
        self.act = nn.Identity() if act is None else act(inplace=True) if act is nn.ReLU else act()

    def init_weights(self, variance_gain: float) -> Self:
        """Initialize normal weights that multiply the input variance by `variance_gain`, and return the layer."""
        nn.init.normal_(self.conv.weight, std=(variance_gain / self.conv.weight[0].numel()) ** 0.5)
        if self.conv.bias is not None:
            nn.init.zeros_(self.conv.bias)
        return self

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply the layer. `residual` is added before the activation."""
        return conv_norm_act(x, self.conv, self.norm, self.act, residual)


def build_linear(in_features: int, out_features: int, std: float) -> nn.Linear:
    """Return a linear layer with normal weights of standard deviation `std`, and a zero bias."""
    layer = nn.Linear(in_features, out_features)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer
