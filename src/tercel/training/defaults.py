"""Default training settings, derived from the preset's recipe, the dataset's size and the device."""

import math
from dataclasses import replace
from typing import TypeVar

import torch

from tercel.config import ResizeConfig, TrainConfig
from tercel.models.family import Recipe
from tercel.runtime.device import DeviceContext

COCO_IMAGES = 118_000
MAX_DEFAULT_BATCH_SIZE = 64
FINE_TUNING_LR_FACTOR, FINE_TUNING_FULL_LR_STEPS, FINE_TUNING_WARMUP_STEPS = 0.5, 250, 50
T = TypeVar("T")


def resolve_config(
    config: TrainConfig, recipe: Recipe, resize: ResizeConfig, context: DeviceContext, train_count: int, val_count: int
) -> TrainConfig:
    """Return `config` with every default resolved, for `train_count` training and `val_count` validation images."""
    # A small dataset needs more epochs to reach enough steps: about 4 times as many for 20 images as for COCO.
    epochs = config.epochs or round(recipe.epochs * max(COCO_IMAGES / train_count, 1) ** 0.17)
    batch_size = min(config.batch_size or get_default_batch_size(recipe, resize, context, train_count), train_count)
    steps = epochs * math.ceil(train_count / batch_size)
    if config.optimizer == "adamw":
        # Gradient noise falls with the square root of the batch size, and long runs need a lower peak learning rate.
        lr = recipe.adamw_lr * math.sqrt(batch_size / 16) * max(steps / 1000, 1) ** (-1 / 3)
        weight_decay, clip_norm, backbone_factor = 0.05, 1.0, recipe.backbone_lr_factor
    else:
        lr = recipe.sgd_lr * batch_size / 16
        weight_decay, clip_norm, backbone_factor = 1e-4, 35.0, recipe.sgd_backbone_lr_factor
    warmup_steps = min(steps // 10, 1000)
    if config.weights not in (None, "none", "imagenet"):
        # The first steps of a new optimizer perturb trained weights, and a short run has too few steps to recover.
        lr *= FINE_TUNING_LR_FACTOR * math.sqrt(min(steps / FINE_TUNING_FULL_LR_STEPS, 1))
        warmup_steps = max(warmup_steps, min(steps * 2 // 5, FINE_TUNING_WARMUP_STEPS))
    # Validating an image costs about a third of training on it.
    val_interval = max(math.ceil(4 * val_count / train_count), epochs // 20, 1)
    default_backbone_factor = 1.0 if config.weights == "none" else backbone_factor
    return replace(
        config,
        epochs=epochs,
        batch_size=batch_size,
        image_size=resize.size,
        lr=config.lr or float(f"{lr:.3g}"),
        weight_decay=_apply_default(config.weight_decay, weight_decay),
        backbone_lr_factor=_apply_default(config.backbone_lr_factor, default_backbone_factor),
        schedule=config.schedule or ("step" if config.lr_decay_epochs else recipe.schedule),
        lr_decay_epochs=config.lr_decay_epochs or (math.ceil(epochs * 2 / 3), math.ceil(epochs * 11 / 12)),
        warmup_steps=_apply_default(config.warmup_steps, warmup_steps),
        clip_norm=_apply_default(config.clip_norm, 0.0 if config.clip_value else clip_norm),
        val_interval=config.val_interval or val_interval,
        no_mixup_epochs=_apply_default(config.no_mixup_epochs, round(epochs / 5)),
    )


def _apply_default(value: T | None, default: T) -> T:
    return default if value is None else value


def get_default_batch_size(recipe: Recipe, resize: ResizeConfig, context: DeviceContext, train_count: int) -> int:
    """Return the default batch size, summed over all ranks.

    A CPU rank uses `recipe.cpu_batch_size`. A GPU rank uses the largest power of two up to 16 that fits in memory
    and, unless that is below `recipe.cpu_batch_size`, leaves 64 steps per epoch of `train_count` images.
    """
    world_size = context.distributed.world_size
    if context.device.type != "cuda":
        return recipe.cpu_batch_size * world_size
    megapixels = resize.size**2 * {"fit": 2.2, "stretch": resize.scales[1] ** 2, "crop": 1}[resize.mode] / 1e6
    gigabytes_per_image = recipe.gigabytes_per_megapixel * megapixels * context.dtype.itemsize / 2
    available_gigabytes = torch.cuda.get_device_properties(context.device).total_memory / 1e9 * 0.7 - 1.5
    target_size = max(min(train_count / 64, MAX_DEFAULT_BATCH_SIZE) / world_size, recipe.cpu_batch_size)
    return world_size * 2 ** int(math.log2(max(min(available_gigabytes / gigabytes_per_image, target_size, 16), 1)))
