"""The architecture settings of DeepLabV3 and DeepLabV3+."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from msgspec import Meta

from tercel.models.config import Fraction, ModelConfig, NonNegativeFloat, PositiveInt
from tercel.tasks import SEMANTIC, OutputType


@dataclass(frozen=True, kw_only=True)
class DeepLabConfig(ModelConfig):
    backbone_norm: Literal["frozen", "batch"] = "batch"
    frozen_stages: Annotated[int, Meta(ge=0, le=4)] = 0

    decoder: bool = False
    """Add the V3+ decoder, which refines at stride 4 with the first stage's features."""
    output_stride: Literal[8, 16] = 8
    """The stride of the backbone's last stage."""
    rates: Annotated[tuple[PositiveInt, ...], Meta(min_length=1)] = (6, 12, 18)
    """ASPP's dilation rates at output stride 16. They double at output stride 8."""
    width: PositiveInt = 256
    """The channel count of ASPP and the decoder."""
    dropout: Fraction = 0.5
    """The dropout probability after ASPP."""
    aux_weight: NonNegativeFloat = 0.5
    """The loss weight of the auxiliary head on the third stage; 0 omits that head."""
    torchvision_grid: bool = False
    """Predict as if the image were not padded, as torchvision does. Imported weights set it; fine-tuning clears it."""

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        return (SEMANTIC,)

    def for_fine_tuning(self) -> Self:
        return replace(self, torchvision_grid=False)
