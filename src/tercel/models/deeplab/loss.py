"""Cross-entropy of low-resolution logits against full-resolution labels.

Bilinear upsampling is a matrix product along each axis, and the cross-entropy gradient follows directly from the
softmax. So the forward pass computes the low-resolution gradient, and saves no full-resolution tensor.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tercel.ops.backend import disable_autocast
from tercel.structures import IGNORE_INDEX


def _make_upsampling_matrix(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """Return the (input_size, output_size) weights of bilinear upsampling along one axis."""
    return F.interpolate(torch.eye(input_size, device=device)[None], output_size, mode="linear")[0]


class _UpsampledCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, label_map: Tensor) -> tuple[Tensor, Tensor]:
        row_matrix = _make_upsampling_matrix(logits.shape[-2], label_map.shape[-2], label_map.device)
        column_matrix = _make_upsampling_matrix(logits.shape[-1], label_map.shape[-1], label_map.device)
        labels, is_labeled = label_map.clamp(min=0).long()[:, None], (label_map != IGNORE_INDEX)[:, None]
        weights = is_labeled / is_labeled.sum().clamp(min=1)
        with disable_autocast(label_map.device):
            log_probs = (row_matrix.mT @ (logits @ column_matrix)).log_softmax(1)
            target_log_probs = log_probs.gather(1, labels)
            accuracy = ((target_log_probs >= log_probs.amax(1, keepdim=True)) * weights).sum()
            grad = log_probs.exp_().mul_(weights).scatter_add_(1, labels, -weights)
            ctx.save_for_backward(row_matrix @ (grad @ column_matrix.mT))
        ctx.mark_non_differentiable(accuracy)
        return -(target_log_probs * weights).sum(), accuracy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad, None


def upsampled_cross_entropy(logits: Tensor, label_map: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean loss and accuracy over the labeled pixels of the (B, H, W) `label_map`, or 0 if it has none."""
    return _UpsampledCrossEntropy.apply(logits.float().contiguous(), label_map)
