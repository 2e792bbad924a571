# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs
"""Fused convolution epilogues in Triton: BatchNorm or a bias, then a residual and an activation.

Tensors are channels-last, so each is a (rows, channels) matrix. Channels are counted in groups of 8, which allows
vectorized loads without a compilation per count. These kernels serve eager mode and CUDA graphs; `torch.compile` and
export trace the standard layers instead (`layers.conv_norm_act`).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.runtime.torch_internals import compute_conv_gradients, compute_relu_gradient, run_cudnn_conv_relu

ACTIVATIONS = {"none": 0, "relu": 1, "silu": 2}
TILE_ELEMENTS, WARP_COUNT = 4096, 4
MAX_REDUCTION_PROGRAMS = 1024


@triton.jit
def _get_tile_offsets(start, rows, channel_groups, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the offsets of this program's channels in `ROWS` rows, and their in-bounds mask."""
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = start + tl.arange(0, ROWS)
    return row[:, None].to(tl.int64) * (channel_groups * 8) + channel[None, :], (row[:, None] < rows) & (
        channel[None, :] < channel_groups * 8
    )


@triton.jit
def _get_channels(channel_groups, BLOCK: tl.constexpr):
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return channel, channel < channel_groups * 8


@triton.jit
def _load_statistics(x, sums, rows, channel_groups, BLOCK: tl.constexpr):
    """Return the mean and variance of `x` from `sums`, which are centered on its first row to avoid cancellation."""
    channel, channel_mask = _get_channels(channel_groups, BLOCK)
    offset = tl.load(sums + channel, channel_mask, 0.0) / rows
    variance = tl.maximum(tl.load(sums + channel_groups * 8 + channel, channel_mask, 0.0) / rows - offset * offset, 0.0)
    return tl.load(x + channel, channel_mask, 0.0).to(tl.float32) + offset, variance


@triton.jit
def _backpropagate_activation(grad, z, ACT: tl.constexpr):
    """Return the gradient with respect to the activation's input `z`."""
    if ACT == 1:
        grad = tl.where(z > 0, grad, 0.0)
    elif ACT == 2:
        sigmoid = tl.sigmoid(z)
        grad = grad * sigmoid * (1 + z * (1 - sigmoid))
    return grad


@triton.jit(do_not_specialize=["rows", "channel_groups"])
def _accumulate_moments(x, sums, rows, channel_groups, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    channel, channel_mask = _get_channels(channel_groups, BLOCK)
    pivot = tl.load(x + channel, channel_mask, 0.0).to(tl.float32)
    value_sum, square_sum = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        offsets, mask = _get_tile_offsets(start, rows, channel_groups, ROWS, BLOCK)
        value = tl.where(mask, tl.load(x + offsets, mask, 0.0).to(tl.float32) - pivot[None, :], 0.0)
        value_sum += value
        square_sum += value * value
    tl.atomic_add(sums + channel, tl.sum(value_sum, 0), channel_mask, sem="relaxed")
    tl.atomic_add(sums + channel_groups * 8 + channel, tl.sum(square_sum, 0), channel_mask, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "channel_groups"])
def _apply_epilogue(
    x, residual, out, sums, weight, bias, running_mean, running_var, eps, momentum, rows, channel_groups,
    ACT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    channel, channel_mask = _get_channels(channel_groups, BLOCK)
    offsets, mask = _get_tile_offsets(tl.program_id(0) * ROWS, rows, channel_groups, ROWS, BLOCK)
    z = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if sums is not None:
        mean, variance = _load_statistics(x, sums, rows, channel_groups, BLOCK)
        z = (z - mean[None, :]) * (tl.load(weight + channel, channel_mask, 0.0) * tl.rsqrt(variance + eps))[None, :]
        if tl.program_id(0) == 0:
            old_mean, old_var = (
                tl.load(running_mean + channel, channel_mask),
                tl.load(running_var + channel, channel_mask),
            )
            tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), channel_mask)
            tl.store(running_var + channel, old_var + momentum * (variance * rows / (rows - 1) - old_var), channel_mask)
    z += tl.load(bias + channel, channel_mask, 0.0).to(tl.float32)[None, :]
    if residual is not None:
        z += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    if ACT == 1:
        z = tl.where(z < 0, 0.0, z)  # NaN propagates, so that the step is skipped
    elif ACT == 2:
        z *= tl.sigmoid(z)
    tl.store(out + offsets, z.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "channel_groups"])
def _accumulate_gradients(
    grad, x, residual, preactivation_grad, totals, sums, weight, bias, eps, rows, channel_groups,
    ACT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add the bias and weight gradients to `totals`, and store the activation's input gradient."""
    channel, channel_mask = _get_channels(channel_groups, BLOCK)
    if sums is not None:
        mean, variance = _load_statistics(x, sums, rows, channel_groups, BLOCK)
        scale, shift = tl.load(weight + channel, channel_mask, 0.0), tl.load(bias + channel, channel_mask, 0.0)
    bias_grad, weight_grad = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        offsets, mask = _get_tile_offsets(start, rows, channel_groups, ROWS, BLOCK)
        z = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        if sums is not None:
            x_hat = (z - mean[None, :]) * tl.rsqrt(variance + eps)[None, :]
            z = x_hat * scale[None, :] + shift[None, :]
        if residual is not None:
            z += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
        local_grad = _backpropagate_activation(tl.load(grad + offsets, mask, 0.0).to(tl.float32), z, ACT)
        if preactivation_grad is not None:
            tl.store(preactivation_grad + offsets, local_grad.to(preactivation_grad.dtype.element_ty), mask)
        bias_grad += local_grad
        if sums is not None:
            weight_grad += local_grad * x_hat
    tl.atomic_add(totals + channel, tl.sum(bias_grad, 0), channel_mask, sem="relaxed")
    if sums is not None:
        tl.atomic_add(totals + channel_groups * 8 + channel, tl.sum(weight_grad, 0), channel_mask, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "channel_groups"])
def _compute_input_gradient(
    grad, x, out, totals, sums, weight, bias, eps, rows, channel_groups,
    ACT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    channel, channel_mask = _get_channels(channel_groups, BLOCK)
    offsets, mask = _get_tile_offsets(tl.program_id(0) * ROWS, rows, channel_groups, ROWS, BLOCK)
    mean, variance = _load_statistics(x, sums, rows, channel_groups, BLOCK)
    scale, shift = (
        tl.load(weight + channel, channel_mask, 0.0)[None, :],
        tl.load(bias + channel, channel_mask, 0.0)[None, :],
    )
    inverse_std = tl.rsqrt(variance + eps)[None, :]
    x_hat = (tl.load(x + offsets, mask, 0.0).to(tl.float32) - mean[None, :]) * inverse_std
    local_grad = _backpropagate_activation(
        tl.load(grad + offsets, mask, 0.0).to(tl.float32), x_hat * scale + shift, ACT
    )
    local_grad -= (tl.load(totals + channel, channel_mask, 0.0) / rows)[None, :]
    local_grad -= x_hat * (tl.load(totals + channel_groups * 8 + channel, channel_mask, 0.0) / rows)[None, :]
    tl.store(out + offsets, (local_grad * scale * inverse_std).to(out.dtype.element_ty), mask)


def _launch_kernel(
    kernel: Any, reference: Tensor, *arguments: Any, is_reduction: bool = False, **constants: int
) -> None:
    channels = reference.shape[1]
    rows, block = reference.numel() // channels, 64 if channels > 32 else 32
    row_programs, channel_programs = triton.cdiv(rows, TILE_ELEMENTS // block), triton.cdiv(channels, block)
    row_programs = (
        min(row_programs, triton.cdiv(MAX_REDUCTION_PROGRAMS, channel_programs)) if is_reduction else row_programs
    )
    with torch.cuda.device_of(reference):
        kernel[row_programs, channel_programs](
            *arguments, rows, channels // 8, **constants, ROWS=TILE_ELEMENTS // block, BLOCK=block, num_warps=WARP_COUNT
        )


def _to_channels_last(tensor: Any, reference: Tensor) -> Any:
    return None if tensor is None else tensor.to(reference.dtype).contiguous(memory_format=torch.channels_last)


class _BatchNormEpilogue(torch.autograd.Function):
    """Fused BatchNorm, residual addition and activation. The backward pass recomputes the activation's input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, weight: Tensor, bias: Tensor, norm: Any, act: int) -> Tensor:
        x, residual = _to_channels_last(x, x), _to_channels_last(residual, x)
        out, sums = torch.empty_like(x), weight.new_zeros(2, len(weight))
        _launch_kernel(_accumulate_moments, x, x, sums, is_reduction=True)
        running_state = norm.running_mean, norm.running_var, norm.eps, norm.momentum
        _launch_kernel(_apply_epilogue, x, x, residual, out, sums, weight, bias, *running_state, ACT=act)
        ctx.save_for_backward(x, residual, sums, weight, bias)
        ctx.act, ctx.eps = act, norm.eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, residual, *norm_args = ctx.saved_tensors
        grad, act = _to_channels_last(grad, x), ctx.act
        affine_grads, x_grad = torch.zeros_like(norm_args[0]), torch.empty_like(x)
        preactivation_grad = None if residual is None else torch.empty_like(x)
        _launch_kernel(
            _accumulate_gradients,
            x,
            grad,
            x,
            residual,
            preactivation_grad,
            affine_grads,
            *norm_args,
            ctx.eps,
            is_reduction=True,
            ACT=act,
        )
        if preactivation_grad is not None:
            grad, act = preactivation_grad, ACTIVATIONS["none"]
        _launch_kernel(_compute_input_gradient, x, grad, x, x_grad, affine_grads, *norm_args, ctx.eps, ACT=act)
        return x_grad, preactivation_grad, affine_grads[1], affine_grads[0], None, None


class _BiasEpilogue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, bias: Tensor, act: int) -> Tensor:
        _launch_kernel(
            _apply_epilogue, x, x, _to_channels_last(residual, x), x, None, None, bias, None, None, 0.0, 0.0, ACT=act
        )
        ctx.mark_dirty(x)
        ctx.save_for_backward(x if act else None)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        preactivation_grad, bias_grad = _backpropagate_relu(grad, ctx.saved_tensors[0], ctx.needs_input_grad[2])
        return preactivation_grad, preactivation_grad if ctx.needs_input_grad[1] else None, bias_grad, None


class _CudnnConvReLU(torch.autograd.Function):
    """cuDNN's fused convolution, bias, residual and ReLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Any, geometry: Any) -> Tensor:
        out = run_cudnn_conv_relu(x, weight, bias, residual, geometry)
        ctx.save_for_backward(x, weight, out)
        ctx.geometry = geometry
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, out), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        preactivation_grad, bias_grad = _backpropagate_relu(grad, out, needs_grad[2])
        grads = compute_conv_gradients(preactivation_grad, x, weight, ctx.geometry, *needs_grad[:2])
        return *grads, bias_grad, preactivation_grad if needs_grad[3] else None, None


def conv_bias_relu(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, geometry: Any) -> Tensor:
    """Return ReLU(conv(x) + bias + residual). `geometry` is (stride, padding, dilation)."""
    return _CudnnConvReLU.apply(
        _to_channels_last(x, x),
        _to_channels_last(weight, x),
        bias.to(x.dtype),
        _to_channels_last(residual, x),
        geometry,
    )


def _backpropagate_relu(
    grad: Tensor, relu_output: Tensor | None, needs_bias_grad: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of the ReLU's input (`grad` if `relu_output` is None), and its sum per channel."""
    if not needs_bias_grad:
        return grad if relu_output is None else compute_relu_gradient(grad, relu_output), None
    grad, bias_grad = _to_channels_last(grad, grad), grad.new_zeros(grad.shape[1], dtype=torch.float32)
    x, preactivation_grad = (grad, None) if relu_output is None else (relu_output, torch.empty_like(grad))
    act = int(relu_output is not None)
    _launch_kernel(
        _accumulate_gradients,
        grad,
        grad,
        x,
        None,
        preactivation_grad,
        bias_grad,
        None,
        None,
        None,
        0.0,
        is_reduction=True,
        ACT=act,
    )
    return grad if preactivation_grad is None else preactivation_grad, bias_grad


def batch_norm_act(x: Tensor, norm: Any, act: str, residual: Tensor | None, gain: Tensor | None = None) -> Tensor:
    """Return act(gain × norm(x) + residual) for a BatchNorm in training mode, and update its running statistics."""
    weight, bias = (norm.weight, norm.bias) if gain is None else (norm.weight * gain, norm.bias * gain)
    return _BatchNormEpilogue.apply(x, residual, weight, bias, norm, ACTIVATIONS[act])


def bias_act_(x: Tensor, bias: Tensor, act: str, residual: Tensor | None) -> Tensor:
    """Return act(x + bias + residual), in place. With SiLU, the result has no gradient."""
    return _BiasEpilogue.apply(_to_channels_last(x, x), residual, bias, ACTIVATIONS[act])
