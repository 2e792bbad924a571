"""The mask head. It computes logits only for each region's class label, since other classes are unused."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.errors import DataError
from tercel.models.layers import ConvNormAct, build_linear
from tercel.models.rcnn.box_head import RegionTargets
from tercel.models.rcnn.config import RCNNConfig
from tercel.ops.boxes import get_box_sizes
from tercel.ops.masked import compute_masked_mean, gather_rows, get_active_indices
from tercel.structures import Batch, Losses

REGION_COUNT_MULTIPLE = 8


@dataclass(frozen=True)
class MaskTargets:
    boxes: Tensor
    """(B, N, 4): the first N sampled regions of each image."""
    indices: Tensor
    """(R,): the regions to compute, among those B × N."""
    labels: Tensor
    gt_masks: Tensor
    """(R, M, M): the binary target mask of each region."""
    valid: Tensor


class MaskHead(nn.Module):
    def __init__(self, config: RCNNConfig, num_classes: int) -> None:
        super().__init__()
        self.config, width = config, config.mask_width
        widths = [config.fpn_width] + [width] * config.mask_convs
        convs = [ConvNormAct(*pair, 3, norm=config.head_norm).init_weights(2) for pair in pairwise(widths)]
        self.convs = nn.Sequential(*convs)
        self.upsample = build_linear(widths[-1], 4 * width, (2 / widths[-1]) ** 0.5)
        """A 2×2 transposed convolution as a matrix product, with rows in the order output y, output x, channel."""
        self.upsample.bias = nn.Parameter(torch.zeros(width))
        self.logits = build_linear(width, num_classes, 0.01)

    def forward(self, roi_features: Tensor, labels: Tensor) -> Tensor:
        """Map (R, size, size, C) features and (R,) classes to (R, 2 × size, 2 × size) logits."""
        roi_count, size = roi_features.shape[:2]
        x = self.convs(roi_features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(0, 2)
        x = F.linear(x, self.upsample.weight, self.upsample.bias.repeat(4)).relu_().view(roi_count, 4 * size * size, -1)
        logits = torch.bmm(x, self.logits.weight.index_select(0, labels)[:, :, None]).float()
        logits = logits.view(roi_count, size, size, 2, 2).transpose(2, 3).reshape(roi_count, 2 * size, 2 * size)
        return logits + self.logits.bias.index_select(0, labels)[:, None, None]

    @torch.no_grad()
    def sample_targets(self, regions: RegionTargets, batch: Batch) -> MaskTargets:
        """Return the mask target of each positive region in `regions`, resampled from its crop in `batch.masks`."""
        if batch.masks is None:
            message = "`masks` is None, but Mask R-CNN requires (image, boxes, labels, masks); Faster R-CNN does not."
            raise DataError(message, parameter="masks")
        config, crop_size = self.config, batch.masks.shape[2]
        count = min(config.mask_samples, int(config.roi_samples * config.roi_positive_share))
        boxes, gt_indices = regions.boxes[:, :count], regions.gt_indices[:, :count]
        has_mask = batch.masks.flatten(2).amax(2) > 0
        is_valid = (regions.positive[:, :count] & has_mask.gather(1, gt_indices)).flatten()
        indices = get_active_indices(is_valid, REGION_COUNT_MULTIPLE)

        region_boxes = boxes.flatten(0, 1)[indices, None]
        gt_boxes = gather_rows(batch.boxes, gt_indices).flatten(0, 1)[indices, None]
        mask_size = 2 * config.mask_roi_size
        centers = (torch.arange(mask_size, device=indices.device)[:, None] + 0.5) / mask_size
        points = region_boxes[..., :2] + centers * get_box_sizes(region_boxes) - gt_boxes[..., :2]
        points = points / get_box_sizes(gt_boxes).clamp(min=1e-3)
        x, y = (points * crop_size).long().clamp(0, crop_size - 1).unbind(2)
        x_in_bounds, y_in_bounds = ((points >= 0) & (points < 1)).unbind(2)
        image_index, gt_index = indices[:, None, None] // gt_indices.shape[1], gt_indices.flatten()[indices, None, None]
        gt_masks = batch.masks[image_index, gt_index, y[:, :, None], x[:, None]] > 0
        gt_masks = gt_masks & y_in_bounds[:, :, None] & x_in_bounds[:, None]
        return MaskTargets(boxes, indices, regions.labels[:, :count].flatten()[indices], gt_masks, is_valid[indices])

    def compute_losses(self, roi_features: Tensor, targets: MaskTargets) -> Losses:
        logits, is_valid = self(roi_features, targets.labels), targets.valid[:, None, None].expand_as(targets.gt_masks)
        loss = F.binary_cross_entropy_with_logits(logits, targets.gt_masks.float(), reduction="none")
        is_correct = (logits > 0) == targets.gt_masks
        metrics = {"mask_accuracy": compute_masked_mean(is_correct, is_valid)}
        metrics["mask_foreground_accuracy"] = compute_masked_mean(is_correct, is_valid & targets.gt_masks)
        return Losses({"mask": compute_masked_mean(loss, is_valid)}, metrics, {"mask": targets.valid.sum()})
