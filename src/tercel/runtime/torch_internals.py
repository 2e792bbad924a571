"""Every use of a private or undocumented torch API. Its tests must pass before the torch version cap is raised."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def has_native_cpu_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Without them, oneDNN emulates bf16, more slowly than fp32."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def run_conv_with_parameters(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply `conv`, including its padding mode, with `weight` and `bias` instead of its own parameters."""
    return conv._conv_forward(x, weight, bias)


def pack_onednn_weight(conv: nn.Conv2d) -> Tensor:
    """Return `conv.weight` in oneDNN's blocked layout, for `run_onednn_conv_silu`."""
    return torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *_get_onednn_geometry(conv))


def run_onednn_conv_silu(conv: nn.Conv2d, x: Tensor, packed_weight: Tensor) -> Tensor:
    """Return SiLU(conv(x)) from one oneDNN primitive, without gradients."""
    geometry = _get_onednn_geometry(conv)
    return torch.ops.mkldnn._convolution_pointwise(x, packed_weight, conv.bias, *geometry, "swish", [], "")


def _get_onednn_geometry(conv: nn.Conv2d) -> tuple[Any, ...]:
    return conv.padding, conv.stride, conv.dilation, conv.groups


def run_cudnn_conv_relu(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, geometry: Sequence[Any]
) -> Tensor:
    """Return ReLU(conv(x) + bias + residual) from one cuDNN call. `geometry` is (stride, padding, dilation)."""
    if residual is None:
        return torch.ops.aten.cudnn_convolution_relu(x, weight, bias, *geometry, 1)
    return torch.ops.aten.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *geometry, 1)


def compute_conv_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Sequence[Any], needs_input: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the input and weight gradients of an ungrouped convolution. `geometry` is (stride, padding, dilation)."""
    output_mask = [needs_input, needs_weight, False]
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, False, [0, 0], 1, output_mask)[:2]


def compute_relu_gradient(grad: Tensor, output: Tensor) -> Tensor:
    """Return the gradient of ReLU's input, given its `output`."""
    return torch.ops.aten.threshold_backward(grad, output, 0)


def set_optimizer_skip_flag(optimizer: torch.optim.Optimizer, skip_flag: Tensor) -> None:
    """Make a fused optimizer skip its next step if the boolean scalar `skip_flag` is true, without a device sync."""
    optimizer.found_inf = skip_flag.float()  # type: ignore[attr-defined]


def assume_at_least(size: Any, minimum: int) -> None:
    """Tell the exporter that the data-dependent `size` is at least `minimum`."""
    torch._check(size >= minimum)
