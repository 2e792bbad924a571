"""The registry entry of a model family. It does not import torch."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from tercel.config import ResizeConfig
from tercel.models.config import ModelConfig
from tercel.models.spec import ModelSpec

if TYPE_CHECKING:
    from tercel.models.base import Network
    from tercel.models.importers.common import ImportedWeights, StateDict


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The constants from which `training/defaults.py` derives a preset's default training settings."""

    adamw_lr: float
    """The AdamW learning rate for a batch size of 16 and a run of 1,000 steps."""
    sgd_lr: float
    """The SGD learning rate for a batch size of 16."""
    backbone_lr_factor: float
    """The learning rate factor of a pretrained backbone with AdamW."""
    sgd_backbone_lr_factor: float = 1.0
    schedule: Literal["cosine", "step", "poly"] = "cosine"
    epochs: int = 12
    """The epoch count for a dataset of COCO's size."""
    cpu_batch_size: int = 2
    gigabytes_per_megapixel: float = 2.0
    """An upper estimate of half-precision training memory, which limits the default batch size on a GPU."""
    gigabytes_per_class: float = 0.0
    """The increase of `gigabytes_per_megapixel` per class."""

    def for_classes(self, num_classes: int) -> "Recipe":
        """Return this recipe with the memory estimate for `num_classes` classes."""
        gigabytes = self.gigabytes_per_megapixel + num_classes * self.gigabytes_per_class
        return replace(self, gigabytes_per_megapixel=gigabytes)


@dataclass(frozen=True)
class Preset:
    """A model name's architecture, input size and training recipe."""

    architecture: ModelConfig
    resize_config: ResizeConfig
    recipe: Recipe

    @property
    def has_pretrained_backbone(self) -> bool:
        return "." in self.architecture.backbone


@dataclass(frozen=True)
class PretrainedWeights:
    """A third party's published COCO weights for a preset."""

    url: str
    terms: str
    sha256: str = ""
    """A prefix of the file's hash, if the publisher provides one."""
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    """The differences between the architecture that the weights were trained with and the preset's."""

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True, kw_only=True)
class Importer:
    """Converts another toolkit's state dicts."""

    source: str
    """The toolkit's name."""
    signature_key: str
    """A state dict key that identifies this file format."""
    description: str
    """The models that it accepts, for error messages."""
    convert: Callable[["StateDict", bool], "ImportedWeights"]
    """Takes the state dict, and whether the file's hash matches published weights."""


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """A family's config type, network builder, presets and weights. Its config declares outputs and post-processing."""

    config_type: type[ModelConfig]
    build_network: Callable[[ModelSpec, bool], "Network"]
    """Takes the spec, and whether to load the backbone's pretrained weights."""
    presets: Mapping[str, Preset]
    pretrained_weights: Mapping[str, PretrainedWeights] = field(default_factory=dict)
    """The published weights, by preset name."""
    importers: Sequence[Importer] = ()


def make_torchvision_weights(model_name: str, sha256: str, config_overrides: Mapping[str, Any]) -> PretrainedWeights:
    terms = "torchvision states no licence for them, beyond the terms of the data that they were trained on"
    url = f"https://download.pytorch.org/models/{model_name}_coco-{sha256}.pth"
    return PretrainedWeights(url, terms, sha256, config_overrides)


def import_on_call(import_path: str) -> Callable[..., Any]:
    """Return a function that imports and calls "module:name", so that listing presets does not import torch."""
    return lambda *args: pkgutil.resolve_name(import_path)(*args)
