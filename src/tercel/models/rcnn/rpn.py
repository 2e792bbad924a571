"""The region proposal network.

Only a few hundred sampled anchors per image contribute to the loss. So the head runs without gradients on the entire
pyramid to generate proposals, and with gradients only on those anchors' patches. The gradient is unchanged.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.models.layers import ConvNormAct, build_linear
from tercel.models.rcnn.anchors import AnchorGenerator, TorchvisionAnchorGenerator
from tercel.models.rcnn.config import RCNNConfig
from tercel.models.rcnn.pyramid import FeaturePyramid
from tercel.ops.boxes import clip_boxes_to_image, decode_boxes, encode_boxes, get_box_sizes
from tercel.ops.masked import compute_masked_mean, gather_rows, subsample_labels
from tercel.ops.matcher import match_boxes
from tercel.ops.nms import select_top_proposals
from tercel.structures import Batch, Losses


@dataclass(frozen=True)
class AnchorTargets:
    """The RPN's training targets for (B, N) sampled anchors."""

    index: Tensor
    positive: Tensor
    valid: Tensor
    deltas: Tensor
    patch_rows: Tensor
    """(B, N, K, K): the feature table rows in each anchor's receptive field."""
    in_bounds: Tensor
    """(B, N, K, K): whether each cell of `patch_rows` lies inside the feature map."""


class RPN(nn.Module):
    def __init__(self, config: RCNNConfig) -> None:
        super().__init__()
        width, self.config = config.fpn_width, config
        self.anchors = (TorchvisionAnchorGenerator if config.torchvision_grid else AnchorGenerator)(config)
        convs = [ConvNormAct(width, width, 3, norm="none").init_weights(1) for _ in range(config.rpn_convs)]
        self.convs = nn.Sequential(*convs)
        self.output = build_linear(width, self.anchors.anchors_per_cell * 5, 0.005)
        """Predicts an objectness logit and four deltas per anchor."""

    @torch.no_grad()
    def predict_proposals(
        self, pyramid: FeaturePyramid, image_sizes: Tensor, pre_nms_count: int, post_nms_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return (B, N, 4) proposals by descending score, and their valid mask. `pre_nms_count` is per level."""
        valid_masks = self.anchors.get_valid_masks([level.shape[2:] for level in pyramid.levels], image_sizes)
        level_outputs = (self.output(self.convs(level).permute(0, 2, 3, 1)) for level in pyramid.levels)
        outputs = [output.view(image_sizes.shape[0], -1, 5) for output in level_outputs]
        pre_nms_count = min(pre_nms_count, outputs[0].shape[1])
        level_logits, level_indices, offset = [], [], 0
        for output, is_valid in zip(outputs, valid_masks, strict=True):
            logits = output[..., 0].float().masked_fill(~is_valid, -torch.inf)
            logits, index = logits.topk(min(pre_nms_count, output.shape[1]))
            padding = (0, pre_nms_count - logits.shape[1])
            level_logits.append(F.pad(logits, padding, value=-torch.inf))
            level_indices.append(F.pad(index + offset, padding))
            offset += output.shape[1]
        index, logits = torch.cat(level_indices, 1), torch.stack(level_logits, 1)
        deltas = gather_rows(torch.cat(outputs, 1), index)[..., 1:].float()
        boxes = decode_boxes(self.anchors.get_boxes(pyramid, index), deltas)
        boxes = clip_boxes_to_image(boxes, image_sizes).view(*logits.shape, 4)
        is_valid = (get_box_sizes(boxes).amin(3) >= 1e-3) & (logits > -torch.inf)
        logits = logits.masked_fill(~is_valid, -torch.inf)
        return select_top_proposals(boxes, logits, self.config.rpn_nms_iou, post_nms_count)

    @torch.no_grad()
    def sample_targets(self, pyramid: FeaturePyramid, batch: Batch) -> AnchorTargets:
        label_masks = self.anchors.label_anchors([level.shape[2:] for level in pyramid.levels], batch)
        max_positives = int(self.config.rpn_samples * self.config.rpn_positive_share)
        index, is_positive, is_valid = subsample_labels(*label_masks, self.config.rpn_samples, max_positives)
        anchors = self.anchors.get_boxes(pyramid, index)
        deltas = encode_boxes(anchors, gather_rows(batch.boxes, match_boxes(anchors, batch).gt_index))
        patch_rows_and_mask = pyramid.get_patch_rows(index // self.anchors.anchors_per_cell, 2 * len(self.convs) + 1)
        return AnchorTargets(index, is_positive, is_valid, deltas, *patch_rows_and_mask)

    def compute_losses(self, patches: Tensor, targets: AnchorTargets) -> Losses:
        """Compute the losses from `patches`, the feature table's rows at `targets.patch_rows`."""
        in_bounds, anchors_per_cell = targets.in_bounds.flatten(0, 1)[..., None], self.anchors.anchors_per_cell
        x = patches.view(*in_bounds.shape[:3], -1)
        for block in self.convs:  # zeroing the out-of-bounds cells reproduces each convolution's padding
            x = _convolve_patches(block.conv, x * in_bounds).relu()
            in_bounds = in_bounds[:, 1:-1, 1:-1]
        cell_outputs = self.output(x.flatten(1)).view(-1, anchors_per_cell, 5)
        outputs = gather_rows(cell_outputs, (targets.index % anchors_per_cell).view(-1, 1))
        outputs = outputs.view(*targets.index.shape, 5).float()
        logits, deltas, is_positive, is_valid = outputs[..., 0], outputs[..., 1:], targets.positive, targets.valid
        class_loss = F.binary_cross_entropy_with_logits(logits, is_positive.float(), reduction="none")
        box_loss = F.smooth_l1_loss(deltas, targets.deltas, beta=self.config.rpn_beta, reduction="none").sum(2)
        class_loss = compute_masked_mean(class_loss, is_valid)
        losses = {"rpn_class": class_loss, "rpn_box": compute_masked_mean(box_loss * is_positive, is_valid)}
        accuracy = compute_masked_mean((logits > 0) == is_positive, is_valid)
        metrics = {"rpn_accuracy": accuracy, "rpn_l1": compute_masked_mean(box_loss.detach(), is_positive)}
        return Losses(losses, metrics, dict.fromkeys(losses, is_valid.sum()))


def _convolve_patches(conv: Any, patches: Tensor) -> Tensor:
    """Convolve (N, K, K, C) `patches` without padding. For K = 3, this is one matrix product."""
    if patches.shape[1] == 3:
        return F.linear(patches.flatten(1), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)[:, None, None]
    return F.conv2d(patches.permute(0, 3, 1, 2), conv.weight, conv.bias).permute(0, 2, 3, 1)
