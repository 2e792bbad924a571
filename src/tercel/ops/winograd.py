"""3×3 convolutions in float32 on a CPU, by Winograd's F(4×4, 3×3) (arXiv 1509.09308): a quarter of the multiplications.

Each 4×4 output tile takes 36 matrix products. The input and output transforms are weighted sums of the rows of a
channels-last feature map, which an embedding bag computes. Padding and dilation change only the row indices.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

INTERPOLATION_POINTS = 0, 2 / 3, -2 / 3, 3 / 2, -3 / 2
"""The sixth point is infinity. These yield smaller rounding errors than the usual 0, ±1 and ±2."""
MAX_TILES_PER_CHUNK = 512


def _make_vandermonde(column_count: int) -> NDArray[Any]:
    return np.vstack([np.vander(INTERPOLATION_POINTS, column_count, increasing=True), np.eye(column_count)[-1]])


_INPUT, _WEIGHT, _OUTPUT = (
    np.kron(axis, axis).astype(np.float32)
    for axis in (np.linalg.inv(_make_vandermonde(6)).T.round(12), _make_vandermonde(3), _make_vandermonde(4))
)
"""(36, 36), (36, 9) and (36, 16): the transforms from an input tile, a kernel and an output tile to 36 terms."""


class _SparseTransform(NamedTuple):
    rows: NDArray[np.int32]
    offsets: NDArray[np.int32]
    weights: NDArray[np.float32]

    @classmethod
    def from_dense(cls, rows: NDArray[Any], weights: NDArray[Any]) -> "_SparseTransform":
        """Build a sparse transform with one weighted sum per last-axis vector of the broadcast `rows` and `weights`.

        `rows` holds input row indices, where -1 marks padding.
        """
        rows, weights = np.broadcast_arrays(rows, weights)
        is_nonzero = (rows >= 0) & (weights != 0)
        lengths = is_nonzero.sum(-1).ravel()
        offsets = lengths.cumsum() - lengths
        return cls(rows[is_nonzero].astype(np.int32), offsets.astype(np.int32), weights[is_nonzero])

    def __call__(self, table: Tensor) -> Tensor:
        rows, offsets, weights = map(torch.from_numpy, self)
        return F.embedding_bag(rows, table.view(-1, table.shape[-1]), offsets, mode="sum", per_sample_weights=weights)


def _count_tiles(length: int, dilation: int) -> int:
    """Count the 4-cell tiles on an axis of `length` cells. Each offset modulo `dilation` is tiled separately."""
    return sum(-(-len(range(phase, length, dilation)) // 4) for phase in range(min(dilation, length)))


def estimate_cost(x: Tensor, out_channels: int, dilation: int, is_prepared: bool = False) -> float:
    """Estimate the run time of a Winograd convolution of `x`, in multiplications of a direct convolution."""
    batch_size, in_channels, height, width = x.shape
    tile_count = batch_size * _count_tiles(height, dilation) * _count_tiles(width, dilation)
    weight_cost, cell_cost = (15, 45) if is_prepared else (50, 60)
    product_cost = in_channels * out_channels * (1.25 * tile_count + weight_cost)
    return 36 * (product_cost + cell_cost * tile_count * (in_channels + out_channels)) + 1e7


@lru_cache(maxsize=64)
def _build_transform(stage: str, batch_size: int, height: int, width: int, dilation: int) -> _SparseTransform:
    """Return the transform for `stage`: "input" or "gradient" (cells to terms), or "output" (terms to cells)."""
    steps = np.arange(-1, 5) if stage == "input" else np.arange(4)
    y, x = (np.flatnonzero(np.arange(n) // dilation % 4 == 0)[:, None] + steps * dilation for n in (height, width))
    y, x = y[:, None, :, None], x[:, None]
    cells = np.arange(batch_size).reshape(-1, 1, 1, 1, 1) * height * width + y * width + x
    cells = np.where((y >= 0) & (y < height) & (x >= 0) & (x < width), cells, -1).astype(np.int32)
    if stage != "output":
        weights = _INPUT if stage == "input" else _OUTPUT
        return _SparseTransform.from_dense(cells.reshape(-1, 1, len(steps) ** 2), weights)
    tile, position = np.divmod(cells.ravel().argsort()[-batch_size * height * width :], 16)
    return _SparseTransform.from_dense(tile[:, None] + np.arange(36) * (cells.size // 16), _OUTPUT.T[position])


def _split_batch(features: Tensor, dilation: int) -> tuple[Tensor, ...]:
    """Split (B, H, W, C) `features` into equal chunks whose Winograd-domain terms fit in the CPU cache."""
    tile_count = _count_tiles(features.shape[1], dilation) * _count_tiles(features.shape[2], dilation)
    return features.split(max(MAX_TILES_PER_CHUNK // tile_count, 1))


def _transform_tiles(stage: str, features: Tensor, dilation: int) -> Tensor:
    """Return the (36, tiles, C) Winograd-domain terms of (B, H, W, C) `features`."""
    transform = _build_transform(stage, *features.shape[:3], dilation)
    return transform(features).view(-1, 36, features.shape[3]).transpose(0, 1)


def _compute_conv(features: Tensor, weight_terms: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Convolve (B, H, W, C) `features` with (36, C, K) `weight_terms`."""
    output_shape = len(features), weight_terms.shape[2], *features.shape[1:3]
    output = torch.empty(output_shape, dtype=features.dtype, device=features.device, memory_format=torch.channels_last)
    output_chunks = _split_batch(output.permute(0, 2, 3, 1), dilation)
    for input_chunk, output_chunk in zip(_split_batch(features, dilation), output_chunks, strict=True):
        products = torch.bmm(_transform_tiles("input", input_chunk, dilation), weight_terms)
        sums = _build_transform("output", *input_chunk.shape[:3], dilation)(products).view_as(output_chunk)
        torch.add(sums, 0 if bias is None else bias, out=output_chunk)
    return output


def _transform_weight(weight: Tensor) -> Tensor:
    """Return the (36, K, C) Winograd-domain terms of the (K, C, 3, 3) `weight`."""
    return (torch.from_numpy(_WEIGHT) @ _to_channels_last(weight).flatten(1, 2)).transpose(0, 1)


def _to_channels_last(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1).contiguous()


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        return _compute_conv(_to_channels_last(x), _transform_weight(weight).mT, bias, dilation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_grad, dilation = ctx.saved_tensors, ctx.needs_input_grad, ctx.dilation
        grad = _to_channels_last(grad)
        x_grad = _compute_conv(grad, _transform_weight(weight.flip(2, 3)), None, dilation) if needs_grad[0] else None
        weight_grad = None
        if needs_grad[1]:
            term_grads = weight.new_empty(36, *weight.shape[:2])
            chunks = zip(_split_batch(_to_channels_last(x), dilation), _split_batch(grad, dilation), strict=True)
            for chunk_index, (input_chunk, output_chunk) in enumerate(chunks):
                grad_terms = _transform_tiles("gradient", output_chunk, dilation).mT
                term_grads.baddbmm_(grad_terms, _transform_tiles("input", input_chunk, dilation), beta=chunk_index > 0)
            weight_grad = (torch.from_numpy(_WEIGHT).T @ term_grads.transpose(0, 1)).mT.unflatten(2, (3, 3))
        return x_grad, weight_grad, grad.sum((0, 1, 2)) if needs_grad[2] else None, None


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Apply a 3×3 convolution with stride 1 and padding equal to `dilation`."""
    return _Winograd.apply(x, weight, bias, dilation)


def prepare_weight(weight: Tensor) -> Tensor:
    """Transform `weight` for `prepared_conv2d`. The result is four times as large."""
    return _transform_weight(weight).mT.contiguous()


def prepared_conv2d(x: Tensor, weight_terms: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Apply `conv2d` with the result of `prepare_weight`, without gradients."""
    return _compute_conv(_to_channels_last(x), weight_terms, bias, dilation)
