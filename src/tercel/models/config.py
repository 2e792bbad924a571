"""The base of every family's architecture config. It is saved with the weights, and does not import torch."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from tercel.tasks import OutputType, Task, get_task

MAX_SETTING = 65536
PositiveInt = Annotated[int, Meta(ge=1, le=MAX_SETTING)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=MAX_SETTING)]
PositiveFloat = Annotated[float, Meta(gt=0, le=MAX_SETTING)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=MAX_SETTING)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class PostprocessConfig:
    """How a model's candidate instances are filtered."""

    score_threshold: float = 0.0
    """Evaluation keeps the instances that score above this."""
    nms_iou: float | None = None
    """The IoU threshold of per-class NMS. None means that the model uses no NMS."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture settings that all families share."""

    backbone: str
    """A timm model name, with the tag of its pretrained weights."""
    backbone_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `timm.create_model`."""
    backbone_norm: Literal["frozen", "batch"] = "frozen"
    """Whether the backbone's BatchNorm layers are frozen and folded into its convolutions, or trained."""
    group_norm: bool = False
    """Replace each trainable BatchNorm with GroupNorm, which suits batches of one or two images."""
    frozen_stages: Annotated[int, Meta(ge=0, le=4)] = 1
    """The number of backbone stages, out of four, that are frozen. The stem belongs to the first stage."""
    norm_eps: NonNegativeFloat | None = None
    """Overrides the eps of the backbone's BatchNorm layers."""

    @property
    def output_types(self) -> tuple[OutputType, ...]:
        """The outputs that the model predicts."""
        raise NotImplementedError

    @property
    def task(self) -> Task:
        return get_task(self.output_types)

    @property
    def postprocessing(self) -> PostprocessConfig:
        return PostprocessConfig()

    def for_fine_tuning(self) -> Self:
        """Return the config to use when fine-tuning weights that were trained with this config."""
        return self
