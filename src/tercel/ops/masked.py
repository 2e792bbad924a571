"""Selection and reduction on padded tensors, without device-to-host reads."""

from typing import Any

import torch
from torch import Tensor

from tercel.ops import backend
from tercel.runtime.torch_internals import assume_at_least


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return the rows of the (B, N, ...) `values` at the (B, K) `index`."""
    trailing_shape = values.shape[2:]
    return values.gather(1, index[(..., *[None] * len(trailing_shape))].expand(-1, -1, *trailing_shape))


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 if it is false everywhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def argsort_mask(mask: Tensor, count: int) -> Tensor:
    """Return the first `count` indices of a stable sort of `mask` along its last axis that puts true entries first."""
    length = mask.shape[-1]
    return (mask.long() * length - torch.arange(length, device=mask.device)).topk(count).indices


def get_active_indices(mask: Tensor, multiple: int = 1) -> Tensor:
    """Return the indices where the (N,) `mask` is true, or all N indices if shapes must be static.

    Indices of false entries pad the count to a positive multiple of `multiple`, because oneDNN compiles each new shape.
    """
    if torch.compiler.is_exporting():  # runtimes accept any count, but the tracer specializes on 0 and 1
        count: Any = mask.sum().clamp(min=2).item()
        assume_at_least(count, 2)
        return argsort_mask(mask, count)
    if backend.requires_static_shapes(mask.device):
        return torch.arange(mask.shape[0], device=mask.device)
    count = max(-(-int(mask.sum()) // multiple), 1) * multiple
    return argsort_mask(mask, min(count, mask.shape[0]))


def subsample_labels(
    is_positive: Tensor, is_negative: Tensor, sample_count: int, max_positives: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample (B, N) candidates uniformly without replacement: positives first, then negatives up to `sample_count`.

    Returns (B, min(sample_count, N)) indices, a mask of the positives, and a mask of the valid (non-padding) samples.
    """
    sample_count = min(sample_count, is_positive.shape[1])
    noise = torch.rand(is_positive.shape, device=is_positive.device) + 1
    positive_key, positive_index = (noise * is_positive).topk(min(max_positives, sample_count), sorted=False)
    negative_key, negative_index = (noise * is_negative).topk(sample_count, sorted=False)
    sort_key, order = torch.cat([positive_key * 4, negative_key], 1).topk(sample_count)
    return torch.cat([positive_index, negative_index], 1).gather(1, order), sort_key >= 4, sort_key > 0
