"""Greedy non-maximum suppression of padded, batched boxes."""

import torch
from torch import Tensor

from tercel.ops import backend
from tercel.ops.masked import argsort_mask, gather_rows


@torch.library.custom_op("tercel::nms", mutates_args=())
def nms(boxes: Tensor, valid_mask: Tensor, iou_threshold: float) -> Tensor:
    """Return the (G, N) keep mask of (G, N, 4) `boxes`, sorted by descending score within each of the G groups.

    Boxes for which `valid_mask` is false are neither kept nor able to suppress others.
    """
    return backend.get_kernels(boxes.device).nms(boxes, valid_mask, iou_threshold)


nms.register_fake(lambda boxes, valid, iou_threshold: valid.new_empty(valid.shape))


def batched_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """Apply NMS per image and class to (B, N) candidates, sorted by descending score. A score of 0 marks padding.

    Returns the scores and indices of the top `limit` kept boxes, padded with scores of 0.
    """
    offset_boxes = boxes + labels[..., None] * (boxes.amax((1, 2), keepdim=True) + 1)
    keep_mask = nms(offset_boxes, scores > 0, iou_threshold)
    index = argsort_mask(keep_mask, min(limit, keep_mask.shape[1]))
    return (scores * keep_mask).gather(1, index), index


def select_top_proposals(boxes: Tensor, logits: Tensor, iou_threshold: float, limit: int) -> tuple[Tensor, Tensor]:
    """Apply NMS per level to (B, levels, N, 4) `boxes`, sorted by descending logit. A logit of -inf marks padding.

    Returns the top `limit` kept boxes of each image, and a mask of the valid (non-padding) ones.
    """
    candidate_count = logits[0].numel()
    limit = min(limit, candidate_count)

    def compute_keep_mask(min_logit: Tensor | float) -> Tensor:
        return nms(boxes.flatten(0, 1), (logits > min_logit).flatten(0, 1), iou_threshold).view(logits.shape)

    keep_mask = None
    # Only a higher-scoring box suppresses another. So if the top 2 × limit candidates yield `limit` boxes, the other
    # candidates need no comparisons.
    if not backend.requires_static_shapes(boxes.device) and 3 * limit <= candidate_count:
        keep_mask = compute_keep_mask(logits.flatten(1).topk(2 * limit, sorted=False).values.amin(1)[:, None, None])
    if keep_mask is None or keep_mask.sum((1, 2)).min() < limit:
        keep_mask = compute_keep_mask(-torch.inf)
    top_logits, index = logits.masked_fill(~keep_mask, -torch.inf).flatten(1).topk(limit)
    return gather_rows(boxes.flatten(1, 2), index), top_logits > -torch.inf
