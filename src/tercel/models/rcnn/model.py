"""Faster R-CNN, and Mask R-CNN if the config enables masks."""

import torch
from torch import Tensor

from tercel.models.backbones.timm_cnn import build_timm_cnn_backbone
from tercel.models.base import ClassifierLayout, Network
from tercel.models.outputs import ModelOutput
from tercel.models.rcnn.box_head import BoxHead
from tercel.models.rcnn.config import RCNNConfig
from tercel.models.rcnn.mask_head import REGION_COUNT_MULTIPLE, MaskHead
from tercel.models.rcnn.pyramid import FPN, FeaturePyramid
from tercel.models.rcnn.rpn import RPN
from tercel.models.spec import ModelSpec
from tercel.ops import backend
from tercel.ops.masked import get_active_indices
from tercel.ops.roi_align import pool_features
from tercel.structures import Batch, Losses


class RCNN(Network):
    def __init__(self, spec: ModelSpec, pretrained: bool) -> None:
        config = spec.architecture
        assert isinstance(config, RCNNConfig)
        super().__init__(spec, build_timm_cnn_backbone(config, pretrained))
        self.config = config
        self.fpn = FPN(self.backbone.channels, config.fpn_width, config.head_norm)
        self.rpn = RPN(config)
        self.box_head = BoxHead(config, len(spec.classes))
        self.mask_head = MaskHead(config, len(spec.classes)) if config.masks else None

    def get_classifier_layout(self) -> dict[str, ClassifierLayout]:
        layout = {"box_head.logits": ClassifierLayout(leading_rows=1)}
        layout["box_head.deltas"] = ClassifierLayout(rows_per_class=4)
        return layout | {"mask_head.logits": ClassifierLayout()} if self.mask_head else layout

    def supports_cuda_graphs(self, device: torch.device) -> bool:
        return backend.has_triton(device)  # the reference NMS has data-dependent shapes

    def compute_losses(self, batch: Batch) -> Losses:
        config, pyramid = self.config, self._build_pyramid(batch)
        anchor_targets = self.rpn.sample_targets(pyramid, batch)
        proposal_counts = config.train_level_proposals, config.train_proposals
        proposals = self.rpn.predict_proposals(pyramid, batch.sizes, *proposal_counts)
        region_targets = self.box_head.sample_targets(*proposals, batch)
        requests = [pyramid.get_regions(region_targets.boxes, config.roi_size, config.aligned)]
        if self.mask_head:
            mask_targets = self.mask_head.sample_targets(region_targets, batch)
            mask_boxes, mask_indices = mask_targets.boxes, mask_targets.indices
            requests.append(pyramid.get_regions(mask_boxes, config.mask_roi_size, config.aligned, mask_indices))
        patches, *roi_features = pool_features(pyramid.table, anchor_targets.patch_rows.flatten(), *requests)
        losses = self.rpn.compute_losses(patches, anchor_targets)
        losses |= self.box_head.compute_losses(roi_features[0], region_targets, batch)
        return losses | self.mask_head.compute_losses(roi_features[1], mask_targets) if self.mask_head else losses

    @torch.no_grad()
    def predict(self, batch: Batch, threshold: float | None = None, limit: int = 100) -> ModelOutput:
        config, pyramid = self.config, self._build_pyramid(batch)
        output = self._predict_boxes(pyramid, batch.sizes, threshold, limit).select_instances(config.nms_iou, limit)
        if not self.mask_head:
            return output
        boxes, scores, labels = (output.instances[name] for name in ("boxes", "scores", "labels"))
        indices = get_active_indices(scores.flatten() > 0, REGION_COUNT_MULTIPLE)
        roi_features = pyramid.pool_regions(boxes, config.mask_roi_size, config.aligned, indices)
        crops = self.mask_head(roi_features, labels.flatten()[indices]).sigmoid()
        padded_crops = crops.new_zeros(scores.numel(), *crops.shape[1:]).index_copy_(0, indices, crops)
        return ModelOutput(output.instances | {"mask_crops": padded_crops.unflatten(0, scores.shape)})

    @torch.no_grad()
    def predict_candidates(self, batch: Batch, threshold: float | None = None, limit: int = 100) -> ModelOutput:
        return self._predict_boxes(self._build_pyramid(batch), batch.sizes, threshold, limit)

    def _build_pyramid(self, batch: Batch) -> FeaturePyramid:
        return FeaturePyramid(self.fpn(self.extract_features(batch)))

    def _predict_boxes(
        self, pyramid: FeaturePyramid, image_sizes: Tensor, threshold: float | None, limit: int
    ) -> ModelOutput:
        config = self.config
        proposal_count = config.test_proposals if limit <= 100 else max(config.test_proposals, 5 * limit)
        proposals, is_valid = self.rpn.predict_proposals(pyramid, image_sizes, proposal_count, proposal_count)
        roi_features = pyramid.pool_regions(proposals, config.roi_size, config.aligned)
        threshold = config.score_floor if threshold is None else threshold
        return self.box_head.predict_candidates(roi_features, proposals, is_valid, image_sizes, threshold)
