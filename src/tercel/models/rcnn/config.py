"""The architecture settings of Faster R-CNN and Mask R-CNN."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from msgspec import Meta

from tercel.models.config import (
    Fraction,
    ModelConfig,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    PostprocessConfig,
)
from tercel.tasks import BOXES, MASKS, OutputType

TORCHVISION_OVERRIDES = {"aligned": False, "round_anchors": True}
"""The settings in which torchvision's R-CNNs differ from the presets."""


@dataclass(frozen=True, kw_only=True)
class RCNNConfig(ModelConfig):
    """The defaults are Detectron2's, except for the proposal counts."""

    masks: bool = False
    """Add the mask head."""
    fpn_width: PositiveInt = 256
    """The channel count of the feature pyramid."""
    head_norm: Literal["none", "frozen", "group"] = "none"
    """The norm in the pyramid and the head convolutions. Trainable BatchNorm would include padded regions."""

    anchor_scale: PositiveFloat = 8.0
    """An anchor's side length, in strides of its level."""
    anchor_ratios: Annotated[tuple[PositiveFloat, ...], Meta(min_length=1)] = (0.5, 1.0, 2.0)
    """Height divided by width."""
    round_anchors: bool = False
    """Round the anchors' half sizes to integers, as torchvision does."""
    torchvision_grid: bool = False
    """Derive anchor strides from the padded size, like torchvision. Imported weights set it; fine-tuning clears it."""

    rpn_convs: PositiveInt = 1
    """The number of 3×3 convolutions in the RPN head."""
    rpn_positive_iou: PositiveFraction = 0.7
    """The minimum IoU of a positive anchor."""
    rpn_negative_iou: PositiveFraction = 0.3
    """Anchors below this IoU are negative."""
    rpn_samples: PositiveInt = 256
    """The number of anchors per image that contribute to the loss."""
    rpn_positive_share: PositiveFraction = 0.5
    """The maximum fraction of positives among the sampled anchors."""
    rpn_beta: NonNegativeFloat = 0.0
    """The beta of the RPN's smooth L1 loss; 0 is plain L1."""
    rpn_nms_iou: PositiveFraction = 0.7
    """The IoU threshold of proposal NMS."""
    train_level_proposals: PositiveInt = 2000
    """Proposals per level before NMS, in training."""
    train_proposals: PositiveInt = 2000
    """Proposals per image after NMS, in training."""
    test_proposals: PositiveInt = 1000
    """Proposals per level before NMS, and per image after it, in inference."""

    aligned: bool = True
    """Whether ROIAlign places pixel centers at half-integer coordinates."""
    roi_size: PositiveInt = 7
    """The ROIAlign output size of the box head."""
    roi_positive_iou: PositiveFraction = 0.5
    """The minimum IoU of a positive region."""
    roi_samples: PositiveInt = 512
    """The number of regions per image that contribute to the loss."""
    roi_positive_share: PositiveFraction = 0.25
    """The maximum fraction of positives among the sampled regions."""
    roi_beta: NonNegativeFloat = 0.0
    """The beta of the box head's smooth L1 loss; 0 is plain L1."""
    box_convs: NonNegativeInt = 0
    """The number of 3×3 convolutions in the box head."""
    box_layers: PositiveInt = 2
    """The number of hidden linear layers in the box head."""
    box_width: PositiveInt = 1024
    """The width of those linear layers."""
    nms_iou: PositiveFraction = 0.5
    """The IoU threshold of the final per-class NMS."""
    score_floor: Fraction = 0.05
    """Evaluation keeps the detections that score above this."""

    mask_roi_size: PositiveInt = 14
    """The ROIAlign output size of the mask head. Masks have twice this size."""
    mask_convs: PositiveInt = 4
    """The number of 3×3 convolutions in the mask head."""
    mask_width: PositiveInt = 256
    """The channel count of the mask head."""
    mask_samples: PositiveInt = 128
    """The maximum number of positive regions per image that train the mask head."""

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        return (BOXES, MASKS) if self.masks else (BOXES,)

    @property
    def postprocessing(self) -> PostprocessConfig:
        return PostprocessConfig(score_threshold=self.score_floor, nms_iou=self.nms_iou)

    def for_fine_tuning(self) -> Self:
        return replace(self, torchvision_grid=False)
