"""The architecture settings of PP-YOLOE and PP-YOLOE+."""

from dataclasses import dataclass, replace
from typing import Self

from tercel.models.config import Fraction, ModelConfig, PositiveFloat, PositiveFraction, PositiveInt, PostprocessConfig
from tercel.tasks import BOXES, OutputType

CSP_BACKBONE = "csprepresnet"


@dataclass(frozen=True, kw_only=True)
class PPYOLOEConfig(ModelConfig):
    depth: PositiveFloat = 0.33
    """The multiplier of block counts."""
    width: PositiveFloat = 0.5
    """The multiplier of channel counts."""
    plus: bool = False
    """PP-YOLOE+: a learned scale on the backbone's 1×1 RepVGG branches, and input scaled to [0, 1] only."""
    bins: PositiveInt = 17
    """The number of distance bins per box side, one stride apart."""
    static_share: Fraction = 0.375
    """The fraction of the run that uses ATSS before task-aligned assignment. It is 0 when fine-tuning."""
    nms_iou: PositiveFraction = 0.7
    """The IoU threshold of per-class NMS."""
    nms_candidates: PositiveInt = 1000
    """The number of top-scoring candidates that enter NMS."""
    score_floor: Fraction = 0.01
    """Evaluation keeps the detections that score above this."""

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        return (BOXES,)

    @property
    def postprocessing(self) -> PostprocessConfig:
        return PostprocessConfig(score_threshold=self.score_floor, nms_iou=self.nms_iou)

    def for_fine_tuning(self) -> Self:
        """Disable ATSS, which would label as negative many points that task-aligned assignment labeled positive."""
        return replace(self, static_share=0.0)
