"""Typed settings, populated from flags, YAML files and Python keyword arguments."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from math import inf
from typing import Any, Literal, TypeVar

from tercel.errors import ConfigError, make_unknown_choice_error
from tercel.tasks import Task

TargetFormat = Literal["coco", "voc", "yolo", "masks"]
BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
YoloColumns = Literal[
    "polygon", "box-polygon", "keypoints", "confidence", "confidence-first", "track-id", "degrees", "radians"
]
AugmentStrength = Literal["none", "light", "strong"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
DatasetFormat = Literal[
    "coco", "voc", "yolo", "labelme", "cvat", "label-studio", "via", "masks", "sbd", "cityscapes", "ade20k"
]

DEFAULT_THRESHOLD = 0.5
DEFAULT_OVERLAP = 0.25
MAX_IMAGE_SIZE = 8192
MAX_MEGAPIXELS = 250.0

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ResizeConfig:
    """The resize policy of a network's input, for both training and prediction."""

    mode: Literal["fit", "stretch", "crop"]
    """fit: the short side becomes `size`, the long side at most 5/3 of it. stretch: a square of `size`.
    crop: the image keeps its size, and training takes crops of `size`."""
    size: int
    scales: tuple[float, float] = (0.8, 1.0)
    """The range of scale jitter in training."""
    size_divisibility: int = 32
    """Batches are padded to a multiple of this. A network sets it from its backbone."""


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Settings for reading a dataset."""

    task: Task | None = None
    """The label type to read if several are available: boxes, instance masks or class masks."""
    ignore: int | None = None
    """The value of void pixels in class masks. 255 is always void, except in binary and soft masks."""
    skip_bad: bool = False
    """Skip and list any number of images that are missing, unreadable or have invalid labels."""
    format: DatasetFormat | None = None
    """The format to read, if a directory contains several."""
    labels: str | None = None
    """The subdirectory of DATA to read labels from, if there are several versions."""
    exif_frame: Literal["upright", "raw"] | None = None
    """Whether labels refer to the image after EXIF rotation (upright) or to the stored pixels (raw)."""
    voc_origin: Literal[0, 1] | None = None
    """The index of the first pixel in VOC XML. Default: 1 in official VOC files, else 0."""
    crowds: Literal["ignore", "objects"] | None = None
    """What COCO's iscrowd=1 marks. Default: objects in a CVAT export, else regions to ignore."""
    class_attribute: str | None = None
    """The VIA attribute or Label Studio control that holds the class. Default: inferred."""
    box_format: BoxFormat | None = None
    """The format of COCO, VOC or YOLO boxes. Default: the file type's, unless the file's content contradicts it."""
    axis_order: Literal["xy", "yx"] | None = None
    """yx swaps the x and y coordinates of all objects. Default: xy, with an error if the objects fit only as yx."""
    yolo_columns: YoloColumns | None = None
    """The meaning of YOLO rows with more than 5 columns. Angles are clockwise. Default: inferred from all rows."""
    image_fields: tuple[str, ...] = ()
    """TAG=FIELD pairs that map Label Studio's Image tags to task fields. Default: matched by name."""
    accept_drafts: bool = False
    """Use the label files that `predict` wrote and that are unchanged since, as if they had been reviewed."""
    intensity_range: tuple[float, float] | None = None
    """The pixel values that map to black and to white in images of more than 8 bits. Default: the dataset's range."""
    bands: tuple[int, ...] = ()
    """The 1 or 3 bands to read, numbered from 1. Required for TIFF files with data in a fourth band."""
    first_page: bool = False
    """Read the first page of multi-page TIFF files, as the page that the labels describe."""
    max_megapixels: float = MAX_MEGAPIXELS
    """Larger images are rejected."""


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """Device, precision and thread settings."""

    device: str = "auto"
    """auto (cuda, else cpu), cpu, cuda, mps, or a GPU index. To train or score on several: 0,1,2,3."""
    precision: Precision = "auto"
    """auto is bf16 if the hardware supports it, fp16 on older GPUs, else fp32."""
    threads: int | None = None
    """The number of CPU threads. Default: one per core."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(DeviceConfig, DataConfig):
    """Data and device settings for evaluation."""


@dataclass(frozen=True, kw_only=True)
class LearningConfig:
    """Model, augmentation, duration and validation settings."""

    model: str | None = None
    """A name from `tercel models`. Default: selected by label type and device."""
    backbone: str | None = None
    """Any timm model name, which replaces the preset's backbone."""
    weights: str | None = None
    """Initial weights: coco, imagenet, none, a run directory or a weights file. Default: the first available."""
    epochs: int | None = None
    """Passes over the training images. Default: more for fewer images."""
    batch_size: int | None = None
    """Images per optimizer step, over all GPUs. Default: derived from the device's memory and the number of images."""
    lr: float | None = None
    """Peak learning rate. Default: derived from the batch size and the length of the run."""
    image_size: int | None = None
    """The short side for R-CNN, the square's side for PP-YOLOE, the crop for DeepLab. Default: the preset's."""
    architecture: dict[str, Any] = field(default_factory=dict)
    """Overrides of the preset's layers and sampling, as in --architecture.fpn_width 128. Lists are comma-separated."""
    augment: AugmentStrength = "light"
    """light: flips and scale jitter. strong: large-scale jitter, color jitter and mosaics."""
    mixup: float = 0.0
    """The probability of blending an image with another, keeping the objects of both."""
    no_mixup_epochs: int | None = None
    """Final epochs without mixup. Default: a fifth of the run."""
    freeze_backbone: bool = False
    """Train only the layers after the backbone."""
    seed: int = 0
    """Seeds the initial weights, the sample order, the augmentation and the held-out split."""
    val: bool = True
    """Validate. With --no-val nothing is held out or scored."""
    val_interval: int | None = None
    """Epochs between validations. Default: so that validation takes about a tenth of the time at most."""
    val_loss: bool = False
    """Also compute the loss on the validation images, which doubles validation's time."""
    patience: int | None = None
    """Stop early after this many validations without improvement. Default: no early stopping."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Optimizer, schedule, EMA and pruning settings."""

    optimizer: Literal["adamw", "sgd"] = "adamw"
    """The optimizer."""
    momentum: float = 0.9
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: float | None = None
    """Never applied to biases and norms. Default: 0.05 for AdamW, 1e-4 for SGD."""
    backbone_lr_factor: float | None = None
    """The backbone's learning rate as a fraction of --lr."""
    schedule: Literal["cosine", "step", "poly"] | None = None
    """The learning rate decay after warm-up. Default: cosine; poly for DeepLab; step with --lr-decay-epochs."""
    lr_decay_epochs: tuple[int, ...] | None = None
    """The epochs at which the step schedule decays, such as 17 23. Default: at 2/3 and 11/12 of the run."""
    lr_decay: float = 0.1
    """The factor of each decay of the step schedule."""
    warmup_steps: int | None = None
    """Optimizer steps of warm-up. Default: 10% of the run (40% of a short fine-tuning run), at most 1,000."""
    warmup_factor: float = 0.001
    """The fraction of --lr that warm-up starts from."""
    clip_norm: float | None = None
    """Scale gradients down to this norm; 0 disables it. Default: 1 for AdamW, 35 for SGD, 0 with --clip-value."""
    clip_value: float = 0.0
    """Clamp each gradient element to this magnitude; 0 disables it."""
    accumulate: int = 1
    """The number of micro-batches per batch. It is increased automatically if the GPU runs out of memory."""
    ema_decay: float = 0.9998
    """The maximum decay of the exponential moving average (EMA) that is scored and saved; 0 disables it."""
    prune: float = 0.0
    """The fraction of each trained layer's weights to set to zero, gradually and smallest first."""
    prune_during: tuple[float, float] = (0.1, 0.6)
    """The fractions of the run at which pruning starts and is complete."""
    prune_layers: Literal["all", "pointwise"] = "all"
    """Prune all convolutions and linear layers, or only 1×1 convolutions."""


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """Performance, logging and checkpoint settings."""

    sync_norm: bool = True
    """Synchronize trainable BatchNorm statistics across ranks. --no-sync-norm is faster."""
    graph: bool = True
    """Replay training steps as CUDA graphs. --no-graph runs the same code eagerly."""
    workers: int | None = None
    """Threads that decode and augment images."""
    cache_gb: float = 4.0
    """Memory for caching large images, downscaled to the training size, between epochs."""
    log_interval: int = 20
    """Steps between lines of metrics.jsonl."""
    save_minutes: float = 10.0
    """Minutes between checkpoints within an epoch."""
    track: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also log to TensorBoard or to Weights & Biases."""
    profile: tuple[int, int] | None = None
    """Write a torch profiler trace between two steps, as in --profile 20 25."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataConfig, DeviceConfig, LoopConfig, OptimizerConfig, LearningConfig):
    """All settings of a run. None selects a default from the model, the data and the device."""

    def __post_init__(self) -> None:
        for names, minimum, limit, expected in _RANGES:
            for name in names.split():
                if (value := getattr(self, name)) is not None and not minimum <= value < limit:
                    raise make_range_error(name, value, expected)
        if not 0 <= self.prune_during[0] <= self.prune_during[1] <= 1:
            raise make_range_error("prune_during", self.prune_during, "two ascending fractions, such as 0.1 0.6")
        if self.profile and not 1 <= self.profile[0] <= self.profile[1]:
            raise make_range_error("profile", self.profile, "the first and the last step, 1-based, such as 20 25")
        if not self.val and (self.patience or self.val_loss):
            raise ConfigError("--patience and --val-loss need validation. Omit --no-val.", parameter="val", value=False)


_RANGES = (  # names, inclusive minimum, exclusive limit, description
    ("epochs batch_size val_interval accumulate workers log_interval threads patience", 1, inf, "at least 1"),
    ("weight_decay backbone_lr_factor warmup_steps clip_norm clip_value", 0, inf, "0 or more"),
    ("cache_gb no_mixup_epochs save_minutes", 0, inf, "0 or more"),
    ("seed", 0, 2**63, "0 or more"),
    ("lr", 1e-12, inf, "above 0"),
    ("momentum ema_decay prune", 0, 1, "at least 0 and below 1"),
    ("warmup_factor lr_decay mixup", 0, 1 + 1e-9, "between 0 and 1"),
    ("image_size", 32, MAX_IMAGE_SIZE + 1, f"between 32 and {MAX_IMAGE_SIZE}"),
)


def make_range_error(name: str, value: object, expected: str) -> ConfigError:
    """Return a `ConfigError` for the setting `name`, whose `value` is outside the range described by `expected`."""
    return ConfigError(f"--{name.replace('_', '-')} is {value}; it must be {expected}.", parameter=name, value=value)


def build_config(config_class: type[T], values: Mapping[str, Any], description: str = "setting") -> T:
    """Validate `values` and convert them to the dataclass `config_class`. Numeric strings become numbers."""
    import msgspec

    defaults = {item.name: item.default for item in fields(config_class)}  # type: ignore[arg-type]
    for key in values:
        if key not in defaults:
            raise make_unknown_choice_error(description, str(key), defaults)
    values = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in values.items()}
    if "device" in values:  # A GPU index, a torch.device, or a list of them.
        device = values["device"]
        values["device"] = ",".join(map(str, device if isinstance(device, list | tuple) else [device]))
    for key, value in values.items():
        if isinstance(value, str) and isinstance(defaults[key], tuple):  # As in --architecture.rates 6,12,18.
            values[key] = [part.strip() for part in value.strip("[]").split(",")]
    try:
        return msgspec.convert(values, config_class, strict=False)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, ConfigError):  # msgspec wraps errors from __post_init__.
            raise error.__cause__ from None
        field_name = next(iter(re.findall(r"\$\.(\w+)", str(error))), None)
        message = f"Invalid {description}: {str(error).replace('$.', '')}"
        raise ConfigError(message, parameter=field_name, value=values.get(field_name or "")) from None


def extract_config(config_class: type[T], config: object) -> T:
    """Return the fields of `config` that belong to its base class `config_class`."""
    field_names = (item.name for item in fields(config_class))  # type: ignore[arg-type]
    return config_class(**{name: getattr(config, name) for name in field_names})
