"""The second stage: region sampling, classification and box regression."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.models.layers import ConvNormAct, build_linear
from tercel.models.outputs import ModelOutput
from tercel.models.rcnn.config import RCNNConfig
from tercel.ops.boxes import clip_boxes_to_image, decode_boxes, encode_boxes, get_box_sizes
from tercel.ops.masked import compute_masked_mean, gather_rows, subsample_labels
from tercel.ops.matcher import match_boxes
from tercel.structures import Batch, Losses

NMS_CANDIDATE_COUNT = 4096
"""The number of (region, class) pairs per image that enter NMS, or twice the region count if that is larger."""


@dataclass(frozen=True)
class RegionTargets:
    """The box head's training targets for (B, N) sampled regions, positives first."""

    boxes: Tensor
    gt_indices: Tensor
    """The index of the ground-truth instance with the highest IoU."""
    labels: Tensor
    """The class index of the instance at `gt_indices`."""
    positive: Tensor
    valid: Tensor


class BoxHead(nn.Module):
    delta_scale: Tensor

    def __init__(self, config: RCNNConfig, num_classes: int) -> None:
        super().__init__()
        width, self.config = config.fpn_width, config
        convs = [ConvNormAct(width, width, 3, norm=config.head_norm).init_weights(2) for _ in range(config.box_convs)]
        self.convs = nn.Sequential(*convs)
        widths = [width * config.roi_size**2] + [config.box_width] * config.box_layers
        self.layers = nn.ModuleList(build_linear(fan_in, fan_out, fan_in**-0.5) for fan_in, fan_out in pairwise(widths))
        self.logits = build_linear(widths[-1], 1 + num_classes, 0.01)
        """Row 0 is the background class."""
        self.deltas = build_linear(widths[-1], 4 * num_classes, 0.001)
        self.register_buffer("delta_scale", torch.tensor([10.0, 10.0, 5.0, 5.0]), persistent=False)

    def forward(self, roi_features: Tensor) -> tuple[Tensor, Tensor]:
        """Map (R, size, size, C) features to (R, 1 + classes) logits and (R, classes, 4) scaled deltas."""
        x = self.convs(roi_features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)
        for layer in self.layers:
            x = layer(x).relu()
        return self.logits(x).float(), self.deltas(x).unflatten(1, (-1, 4))

    @torch.no_grad()
    def sample_targets(self, proposals: Tensor, is_valid: Tensor, batch: Batch) -> RegionTargets:
        """Sample regions from the valid `proposals` and the ground-truth boxes."""
        config = self.config
        boxes, is_valid = torch.cat([proposals, batch.boxes], 1), torch.cat([is_valid, batch.valid], 1)
        match = match_boxes(boxes, batch)
        is_foreground = match.iou >= config.roi_positive_iou
        label_masks = is_valid & is_foreground, is_valid & ~is_foreground & ~match.in_crowd
        max_positives = int(config.roi_samples * config.roi_positive_share)
        index, is_positive, is_valid = subsample_labels(*label_masks, config.roi_samples, max_positives)
        gt_indices = match.gt_index.gather(1, index)
        gt_labels = batch.labels.gather(1, gt_indices)
        return RegionTargets(gather_rows(boxes, index), gt_indices, gt_labels, is_positive, is_valid)

    def compute_losses(self, roi_features: Tensor, targets: RegionTargets, batch: Batch) -> Losses:
        logits, deltas = self(roi_features)
        labels, is_positive, is_valid = targets.labels.flatten(), targets.positive.flatten(), targets.valid.flatten()
        gt_boxes = gather_rows(batch.boxes, targets.gt_indices)
        gt_deltas = encode_boxes(targets.boxes, gt_boxes).flatten(0, 1) * self.delta_scale
        class_deltas = gather_rows(deltas, labels[:, None])[:, 0].float()
        box_loss = F.smooth_l1_loss(class_deltas, gt_deltas, beta=self.config.roi_beta, reduction="none").sum(1)
        gt_classes = (labels + 1) * is_positive
        class_loss = compute_masked_mean(F.cross_entropy(logits, gt_classes, reduction="none"), is_valid)
        losses = {"rcnn_class": class_loss, "rcnn_box": compute_masked_mean(box_loss * is_positive, is_valid)}
        accuracy = compute_masked_mean(logits.argmax(1) == gt_classes, is_valid)
        metrics = {"rcnn_accuracy": accuracy, "rcnn_l1": compute_masked_mean(box_loss.detach(), is_positive)}
        return Losses(losses, metrics, dict.fromkeys(losses, is_valid.sum()))

    def predict_candidates(
        self, roi_features: Tensor, proposals: Tensor, is_valid: Tensor, image_sizes: Tensor, threshold: float
    ) -> ModelOutput:
        logits, deltas = self(roi_features)
        batch_size, num_classes = image_sizes.shape[0], deltas.shape[1]
        scores = (logits.softmax(1)[:, 1:] * is_valid.view(-1, 1)).nan_to_num(0).reshape(batch_size, -1)
        scores, index = scores.topk(min(max(NMS_CANDIDATE_COUNT, 2 * is_valid.shape[1]), scores.shape[1]))
        deltas = gather_rows(deltas.view(batch_size, -1, 4), index) / self.delta_scale
        boxes = clip_boxes_to_image(decode_boxes(gather_rows(proposals, index // num_classes), deltas), image_sizes)
        scores = scores * ((scores > threshold) & (get_box_sizes(boxes).amin(2) >= 1e-2))
        return ModelOutput({"boxes": boxes, "scores": scores, "labels": index % num_classes})
