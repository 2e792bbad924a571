"""PP-YOLOE's three losses, before weighting and normalization."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tercel.ops.boxes import box_area, box_intersection

ALPHA = 0.75


class _NegativeVarifocalLoss(torch.autograd.Function):
    """The varifocal loss of negatives: α sigmoid(logit)² softplus(logit), summed along the last axis.

    Its custom backward makes half as many passes over the logits as autograd.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        probabilities = logits.sigmoid()
        squares = probabilities.square()
        terms = F.softplus(logits).mul_(squares)
        ctx.save_for_backward(squares.sub_(terms, alpha=2).mul_(probabilities).add_(terms, alpha=2))
        return ALPHA * terms.sum(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (ALPHA * grad)[..., None]


def varifocal_loss(logits: Tensor, labels: Tensor, quality: Tensor, is_positive: Tensor) -> Tensor:
    """Return the loss of each point of (..., classes) logits (arXiv 2008.13367).

    Every logit is first treated as a negative; then the term of each positive point's class is replaced.
    """
    class_logits = logits.gather(-1, labels[..., None])[..., 0]
    positive_loss = quality * F.binary_cross_entropy_with_logits(class_logits, quality, reduction="none")
    negative_loss = _NegativeVarifocalLoss.apply(logits)
    return negative_loss + (positive_loss - _NegativeVarifocalLoss.apply(class_logits[..., None])) * is_positive


def giou_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    intersection = box_intersection(boxes, gt_boxes)
    union = box_area(boxes) + box_area(gt_boxes) - intersection + 1e-9
    corners = torch.minimum(boxes[..., :2], gt_boxes[..., :2]), torch.maximum(boxes[..., 2:], gt_boxes[..., 2:])
    enclosing_boxes = torch.cat(corners, -1)
    return 2 - intersection / union - union / (box_area(enclosing_boxes) + 1e-9)


def distribution_focal_loss(distance_logits: Tensor, distances: Tensor) -> Tensor:
    """Return the cross-entropy of (N, 4, bins) logits with the two bins nearest each distance, averaged per box."""
    distances = distances.clamp(0, distance_logits.shape[2] - 1.01)[..., None]
    bins = torch.arange(distance_logits.shape[2], device=distance_logits.device)
    weights = (1 - (distances - bins).abs()).clamp(min=0)
    return -(weights * distance_logits.float().log_softmax(2)).sum(2).mean(1)
