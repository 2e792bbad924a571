"""Factories of random batches and training steps."""

from dataclasses import replace

import numpy as np
import torch

from tercel import Sample, create_model
from tercel.config import DeviceConfig, TrainConfig
from tercel.data.collate import collate
from tercel.models.registry import get_preset
from tercel.runtime.device import DeviceContext
from tercel.training.defaults import resolve_config
from tercel.training.step import TrainStep

FAMILIES = ["fasterrcnn-tiny", "maskrcnn-tiny", "ppyoloe-tiny", "deeplabv3-tiny", "deeplabv3plus-tiny"]


def make_random_sample(rng, size, count, classes=3, crowds=0):
    image_wh = np.array(size[::-1])
    box_sizes = rng.uniform(0.1, 0.7, (count, 2)) * image_wh
    corners = rng.uniform(0, 1, (count, 2)) * (image_wh - box_sizes)
    return Sample(
        image=rng.integers(0, 256, (*size, 3), np.uint8),
        boxes=np.concatenate([corners, corners + box_sizes], 1).astype(np.float32),
        labels=rng.integers(classes, size=count),
        crowd=np.arange(count) < crowds,
        masks=rng.integers(0, 2, (count, 7, 7), np.uint8).repeat(16, 1).repeat(16, 2),
        label_map=rng.integers(-1, classes, size).astype(np.int16),
    )


def make_random_batch(*images, seed=0, **options):
    """Return a `Batch`. Each of `images` is a (size, instance count) pair."""
    rng = np.random.default_rng(seed)
    return collate(
        [make_random_sample(rng, size, count, **options) for size, count in images or [((64, 96), 3), ((80, 70), 5)]]
    )


def make_step(preset_name, precision="fp32", device="cpu", network=None, distributed=None, **settings):
    network = network or create_model(preset_name, 3, weights="none")
    device_context = DeviceContext.from_config(
        DeviceConfig(device="cpu" if device == "meta" else device, precision=precision)
    )
    device_context = replace(device_context, distributed=distributed or device_context.distributed)
    config = resolve_config(
        TrainConfig(weights="none", **settings), get_preset(preset_name).recipe, network.framing, device_context, 100, 0
    )
    return TrainStep(
        network, config, replace(device_context, device=torch.device("meta")) if device == "meta" else device_context
    )


@torch.no_grad()
def perturb_parameters(network):
    """Randomize norms, biases and zero-initialized layers, so that a test detects an error in any of them."""
    state = network.state_dict()
    for name, value in state.items():
        if name.endswith("running_var"):
            value.mul_(torch.rand_like(value) + 0.7)
        elif value.is_floating_point() and not name.startswith("pixel") and (value.ndim == 1 or not value.any()):
            value.add_(torch.randn_like(value) * (0.1 if value.ndim == 1 else 0.02))
    network.load_state_dict(state)
    return network
