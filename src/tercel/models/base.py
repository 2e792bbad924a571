"""The interface that the trainer, the predictor and the exporter need from a model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tercel.config import ResizeConfig
from tercel.models.backbones.base import Backbone
from tercel.models.outputs import ModelOutput
from tercel.models.spec import ModelSpec
from tercel.structures import Batch, Losses
from tercel.tasks import Task


@dataclass(frozen=True)
class ParameterGroup:
    """Trainable parameters, by name, that share optimizer settings."""

    parameters: dict[str, nn.Parameter]
    is_backbone: bool
    """Whether `backbone_lr_factor` applies."""
    is_regularized: bool
    """Whether weight decay and pruning apply."""
    lr_scale: float = 1.0
    """An additional learning rate factor, such as for layer-wise decay."""


class ClassifierLayout(NamedTuple):
    """The assignment of a layer's output rows to classes."""

    leading_rows: int = 0
    """The number of rows before the first class, such as background."""
    rows_per_class: int = 1


class Network(nn.Module):
    """The base class of models. Calling a network returns its losses.

    A subclass implements `compute_losses`, `get_classifier_layout`, and `predict_candidates` or `predict`.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, spec: ModelSpec, backbone: Backbone) -> None:
        super().__init__()
        self.spec = replace(spec, framing=replace(spec.framing, size_divisibility=backbone.size_divisibility))
        self.backbone = backbone
        self.register_buffer("pixel_mean", torch.tensor(backbone.mean) * 255)
        self.register_buffer("pixel_std", torch.tensor(backbone.std) * 255)

    @property
    def classes(self) -> Sequence[str]:
        return self.spec.classes

    @property
    def framing(self) -> ResizeConfig:
        """The `ResizeConfig` that resizes and pads this network's input images."""
        return self.spec.framing

    @property
    def task(self) -> Task:
        return self.spec.architecture.task

    def forward(self, batch: Batch) -> Losses:
        return self.compute_losses(batch)

    def compute_losses(self, batch: Batch) -> Losses:
        """Return the named loss terms for `batch`. The names must be the same at every step."""
        raise NotImplementedError

    @torch.no_grad()
    def predict(self, batch: Batch, threshold: float | None = None, limit: int = 100) -> ModelOutput:
        """Return at most `limit` instances per image that score above `threshold`.

        `threshold` defaults to `spec.architecture.postprocessing.score_threshold`.
        """
        candidates = self.predict_candidates(batch, threshold, limit)
        return candidates.select_instances(self.spec.architecture.postprocessing.nms_iou, limit)

    def predict_candidates(self, batch: Batch, threshold: float | None = None, limit: int = 100) -> ModelOutput:
        """Return the instances of `batch` that score above `threshold`, before NMS, sorted by descending score."""
        raise NotImplementedError

    def get_classifier_layout(self) -> dict[str, ClassifierLayout]:
        """Return the layout of each layer whose output rows belong to classes, by module name."""
        raise NotImplementedError

    def get_parameter_groups(self) -> list[ParameterGroup]:
        """Partition the trainable parameters. By default, biases and norm parameters are not regularized."""
        groups: dict[tuple[bool, bool], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                groups[name.startswith("backbone."), parameter.ndim > 1][name] = parameter
        return [ParameterGroup(parameters, *key) for key, parameters in groups.items()]

    def supports_cuda_graphs(self, device: torch.device) -> bool:
        """Return whether `compute_losses` has static shapes and no device-to-host reads on the GPU `device`."""
        return True

    def set_progress(self, fraction: float) -> bool:
        """Set the completed `fraction` of the run. Return True if this changes the code path of `compute_losses`."""
        return False

    def extract_features(self, batch: Batch) -> list[Tensor]:
        """Normalize the images of `batch`, zero their padding, and return the backbone's feature maps."""
        batch_size, _, height, width = batch.images.shape
        # An entire pixel row forms the innermost axis, because an axis of three channels is many times slower.
        rows = batch.images.permute(0, 2, 3, 1).reshape(batch_size, height, width * 3).float()
        rows = rows.sub_(self.pixel_mean.repeat(width))
        rows.mul_(make_valid_mask(width * 3, batch.sizes[:, 1] * 3)[:, None] / self.pixel_std.repeat(width))
        rows.mul_(make_valid_mask(height, batch.sizes[:, 0])[:, :, None].float())
        return self.backbone(rows.view(batch_size, height, width, 3).permute(0, 3, 1, 2))


def make_valid_mask(length: int, image_lengths: Tensor, stride: int = 1) -> Tensor:
    """Return a (B, length) mask of the cells along one feature map axis that start inside the unpadded image."""
    return torch.arange(length, device=image_lengths.device) * stride < image_lengths[:, None]
