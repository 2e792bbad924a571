"""PP-YOLOE: an anchor-free, one-stage detector."""

import torch
from torch import Tensor, nn

from tercel.models.backbones.timm_cnn import build_timm_cnn_backbone
from tercel.models.base import ClassifierLayout, Network
from tercel.models.outputs import ModelOutput
from tercel.models.ppyoloe.assign import assign_atss, assign_task_aligned, contains_points
from tercel.models.ppyoloe.backbone import CSPRepResNet
from tercel.models.ppyoloe.config import CSP_BACKBONE, PPYOLOEConfig
from tercel.models.ppyoloe.head import LevelHead, PointGrid, decode_distances
from tercel.models.ppyoloe.losses import distribution_focal_loss, giou_loss, varifocal_loss
from tercel.models.ppyoloe.neck import CSPPAN
from tercel.models.spec import ModelSpec
from tercel.ops.boxes import box_area, box_iou, clip_boxes_to_image
from tercel.ops.masked import compute_masked_mean, gather_rows, get_active_indices
from tercel.ops.matcher import get_instance_chunks
from tercel.structures import Batch, Losses

GIOU_WEIGHT, DFL_WEIGHT = 2.5, 0.5


class PPYOLOE(Network):
    def __init__(self, spec: ModelSpec, pretrained: bool) -> None:
        config = spec.architecture
        assert isinstance(config, PPYOLOEConfig)
        build_backbone = CSPRepResNet if config.backbone == CSP_BACKBONE else build_timm_cnn_backbone
        super().__init__(spec, build_backbone(config, pretrained))
        self.config = config
        self.neck = CSPPAN(self.backbone.channels[:0:-1], config)
        self.heads = nn.ModuleList(LevelHead(width, len(spec.classes), config.bins) for width in self.neck.channels)
        self.uses_atss = False
        """Whether ATSS replaces task-aligned assignment. `set_progress` enables it at the start of a run."""

    def get_classifier_layout(self) -> dict[str, ClassifierLayout]:
        return {f"heads.{level}.logits": ClassifierLayout() for level in range(len(self.heads))}

    def set_progress(self, fraction: float) -> bool:
        used_atss, self.uses_atss = self.uses_atss, fraction < self.config.static_share
        return used_atss != self.uses_atss

    def _run_heads(self, batch: Batch) -> tuple[Tensor, Tensor, PointGrid]:
        """Return (B, A, classes) class logits, (B, A, 4, bins) distance logits, and the A points."""
        levels = self.neck(self.extract_features(batch)[:0:-1])
        outputs = [head(level) for head, level in zip(self.heads, levels, strict=True)]
        class_logits, distance_logits = (torch.cat(parts, 1) for parts in zip(*outputs, strict=True))
        grid = PointGrid.from_shapes([level.shape[2:] for level in levels], class_logits.device)
        return class_logits.float(), distance_logits.unflatten(2, (4, -1)), grid

    def compute_losses(self, batch: Batch) -> Losses:
        class_logits, distance_logits, grid = self._run_heads(batch)
        with torch.no_grad():
            boxes = decode_distances(distance_logits, grid.points, grid.strides).nan_to_num(0)
            if self.uses_atss:
                is_positive, gt_index, quality = assign_atss(grid, boxes, batch)
            else:
                is_positive, gt_index, quality = assign_task_aligned(
                    grid, class_logits.sigmoid().nan_to_num(0), boxes, batch
                )
            valid_mask = is_positive | ~_find_points_in_crowds(grid, batch)
        normalizer = quality.sum().clamp(min=1)
        class_loss = varifocal_loss(class_logits, batch.labels.gather(1, gt_index), quality, is_positive)
        class_loss = (class_loss * valid_mask).sum() / normalizer

        active_rows = get_active_indices(is_positive.flatten())
        point_index = active_rows % grid.points.shape[0]
        points, strides = grid.points[point_index], grid.strides[point_index]
        distance_logits = distance_logits.flatten(0, 1).index_select(0, active_rows)
        weights = quality.flatten()[active_rows] / normalizer
        gt_boxes = gather_rows(batch.boxes, gt_index).flatten(0, 1)[active_rows]
        boxes = decode_distances(distance_logits, points, strides)
        gt_distances = torch.cat([points - gt_boxes[:, :2], gt_boxes[:, 2:] - points], 1) / strides
        box_loss = GIOU_WEIGHT * (giou_loss(boxes, gt_boxes) * weights).sum()
        distance_loss = DFL_WEIGHT * (distribution_focal_loss(distance_logits, gt_distances) * weights).sum()
        losses = {"class": class_loss, "giou": box_loss, "dfl": distance_loss}
        mean_iou = compute_masked_mean(box_iou(boxes.detach(), gt_boxes), is_positive.flatten()[active_rows])
        return Losses(losses, {"iou": mean_iou}, dict.fromkeys(losses, quality.sum()))

    @torch.no_grad()
    def predict_candidates(self, batch: Batch, threshold: float | None = None, limit: int = 100) -> ModelOutput:
        class_logits, distance_logits, grid = self._run_heads(batch)
        _, point_count, num_classes = class_logits.shape
        top_k = min(max(self.config.nms_candidates, 10 * limit), point_count * num_classes)
        # The top `top_k` (point, class) pairs lie in the top `top_k` points, so the other points need no sorting.
        class_logits = class_logits.nan_to_num_(-torch.inf)
        top_points = class_logits.amax(2).topk(min(top_k, point_count), sorted=False).indices
        top_logits, index = gather_rows(class_logits, top_points).flatten(1).topk(top_k)
        point_index, labels = top_points.gather(1, index // num_classes), index % num_classes
        distance_logits = gather_rows(distance_logits.flatten(2), point_index).unflatten(2, (4, -1))
        boxes = decode_distances(distance_logits, grid.points[point_index], grid.strides[point_index])
        boxes, scores = clip_boxes_to_image(boxes, batch.sizes), top_logits.sigmoid()
        threshold = self.config.score_floor if threshold is None else threshold
        scores = scores * ((scores > threshold) & (box_area(boxes) > 0))
        return ModelOutput({"boxes": boxes, "scores": scores, "labels": labels})


def _find_points_in_crowds(grid: PointGrid, batch: Batch) -> Tensor:
    chunks = ((batch.boxes[:, chunk, None], batch.crowd[:, chunk, None]) for chunk in get_instance_chunks(batch))
    masks = [(contains_points(boxes, grid.points) & is_crowd).any(1) for boxes, is_crowd in chunks]
    return torch.stack(masks).any(0)
