"""CPU convolution by the fastest of three algorithms: oneDNN, Winograd, or oneDNN with a GEMM weight gradient.

The GEMM weight gradient is one matrix product per kernel tap. oneDNN's is slow for large 1×1 kernels and for strided
float32 kernels, and it multiplies the zero padding, which is most of ASPP's input. Under `torch.compile` and export,
every convolution is the standard operator.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.ops import winograd
from tercel.runtime.torch_internals import compute_conv_gradients, run_conv_with_parameters

MIN_POINTWISE_WEIGHTS = 256 * 512
MIN_STRIDED_CHANNELS = 32
MAX_IN_BOUNDS_FRACTION = {torch.bfloat16: 0.7, torch.float32: 0.4}
"""The GEMM gradient of a dilated 3×3 kernel is faster if at most this fraction of its taps is inside the input."""
IS_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
"""The thresholds were measured only on x86."""


def conv2d(x: Tensor, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply `conv` to `x`, with `weight` and `bias` in place of `conv.weight` and `conv.bias`."""
    if supports_cpu_algorithms(x, conv):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        if dtype == torch.float32 and is_winograd_faster(x, conv):
            return winograd.conv2d(x, weight, bias, conv.dilation[0])
        if weight.requires_grad and torch.is_grad_enabled() and _is_gemm_gradient_faster(x, conv, dtype):
            bias = None if bias is None else bias.to(dtype)
            return _GemmGradientConv.apply(x.to(dtype), weight.to(dtype), bias, conv)
    return run_conv_with_parameters(conv, x, weight, bias)


def supports_cpu_algorithms(x: Tensor, conv: nn.Conv2d) -> bool:
    """Return whether an algorithm other than the standard operator can run `conv` on `x`."""
    is_plain = conv.groups == 1 and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return IS_X86 and x.is_cpu and is_plain and not torch.compiler.is_compiling()


def _count_in_bounds_taps(x: Tensor, conv: nn.Conv2d) -> float | None:
    """Return the mean number of taps inside the input, or None unless `conv` is a size-preserving 3×3 convolution."""
    dilation = (conv.dilation[0],) * 2
    if (conv.kernel_size, conv.stride, conv.padding, conv.dilation) != ((3, 3), (1, 1), dilation, dilation):
        return None
    return math.prod(1 + 2 * max(1 - dilation[0] / size, 0) for size in x.shape[2:])


def is_winograd_faster(x: Tensor, conv: nn.Conv2d, is_prepared: bool = False) -> bool:
    """Return whether Winograd's estimated cost for `conv` on `x` is lower. `is_prepared` means cached weights."""
    if (tap_count := _count_in_bounds_taps(x, conv)) is None:
        return False
    # oneDNN's weight gradient takes twice as long as its other passes.
    direct_cost = tap_count * x.numel() * conv.out_channels * (1.3 if x.requires_grad else 1)
    return winograd.estimate_cost(x, conv.out_channels, conv.dilation[0], is_prepared) < direct_cost


def _is_gemm_gradient_faster(x: Tensor, conv: nn.Conv2d, dtype: torch.dtype) -> bool:
    if conv.stride != (1, 1):
        return dtype == torch.float32 and conv.in_channels >= MIN_STRIDED_CHANNELS
    if conv.kernel_size == (1, 1):
        return dtype in MAX_IN_BOUNDS_FRACTION and conv.in_channels * conv.out_channels >= MIN_POINTWISE_WEIGHTS
    return (_count_in_bounds_taps(x, conv) or 9) / 9 <= MAX_IN_BOUNDS_FRACTION.get(dtype, 0)


class _GemmGradientConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, conv: nn.Conv2d) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = conv.stride, conv.padding, conv.dilation
        return F.conv2d(x, weight, bias, *ctx.geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        x_grad, _ = compute_conv_gradients(grad, x, weight, ctx.geometry, needs_grad[0], False)
        axes = map(_iterate_tap_slices, x.shape[2:], grad.shape[2:], weight.shape[2:], *ctx.geometry)
        tap_grads = [
            _flatten_window(grad, out_rows, out_columns).T @ _flatten_window(x, in_rows, in_columns)
            for (out_rows, in_rows), (out_columns, in_columns) in product(*axes)
        ]
        w_grad = torch.stack(tap_grads, 1) if len(tap_grads) > 1 else tap_grads[0][:, None]
        return x_grad, w_grad.mT.unflatten(2, weight.shape[2:]), grad.sum((0, 2, 3)) if needs_grad[2] else None, None


def _iterate_tap_slices(
    input_size: int, output_size: int, kernel_size: int, stride: int, padding: int, dilation: int
) -> Iterator[tuple[slice, slice]]:
    """Yield the (output slice, input slice) of each kernel tap along one axis, excluding positions in the padding."""
    for offset in range(-padding, kernel_size * dilation - padding, dilation):
        start = max(-(offset // stride), 0)
        stop = max(min(-((offset - input_size) // stride), output_size), start)
        yield slice(start, stop), slice(start * stride + offset, stop * stride + offset, stride)


def _flatten_window(features: Tensor, rows: slice, columns: slice) -> Tensor:
    return features[:, :, rows, columns].permute(0, 2, 3, 1).flatten(0, 2)
