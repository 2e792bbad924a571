"""`tercel.bench`: training and prediction throughput."""

import logging
import tempfile
import time
from collections.abc import Callable, Sized
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tercel.api.conversion import convert
from tercel.api.loading import load
from tercel.api.training import train
from tercel.config import DeviceConfig, TrainConfig, build_config
from tercel.data.dataset import Dataset
from tercel.data.synthetic import write_scenes
from tercel.models import registry
from tercel.runtime.device import DeviceContext
from tercel.tasks import SEMANTIC
from tercel.training import defaults
from tercel.training.callbacks import Callback, Status
from tercel.utils.console import configure_logging, log, use_log_level

IMAGE_COUNT = 16


@dataclass(frozen=True)
class BenchmarkResult:
    """Throughput in images per second, from JPEG files, after warm-up."""

    model: str
    device: str
    precision: str
    batch_size: int
    image_size: int
    startup_seconds: float
    """The time from the call of `train` to the end of its warm-up steps."""
    train: float
    predict_one: float
    """The prediction throughput at batch size 1."""
    predict_many: float


class _StepTimer(Callback):
    """A callback that records the time at its creation, after the warm-up steps, and after the timed steps."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.timestamps = device, [time.perf_counter()]
        self.warmup_steps, self.timed_steps = (3, 5) if device.type == "cpu" else (10, 40)

    def on_step_end(self, status: Status) -> None:
        if status.step in (self.warmup_steps, self.warmup_steps + self.timed_steps):
            torch.get_device_module(self._device).synchronize()
            self.timestamps.append(time.perf_counter())


def bench(
    model: str | None = None, *, batch_size: int | None = None, image_size: int | None = None, **settings: Any
) -> BenchmarkResult:
    """Measure a preset's throughput with random weights on synthetic images. Nothing is downloaded.

    Args:
        model: A name from `tercel models`. Default: the Mask R-CNN that `train` would select.
        batch_size: Images per training step. Default: as in training.
        image_size: The input size. Default: the preset's.
        **settings: The fields of `DeviceConfig`.
    """
    configure_logging()
    context = DeviceContext.from_config(build_config(DeviceConfig, settings))
    build_config(TrainConfig, {"batch_size": batch_size, "image_size": image_size})
    name = model or registry.get_default_preset_name("instance", context.device.type == "cuda")
    preset = registry.get_preset(name)
    size, architecture = image_size or preset.resize_config.size, preset.architecture
    recipe, resize_config = preset.recipe, preset.resize_config
    batch_size = batch_size or defaults.get_default_batch_size(recipe, resize_config, context, defaults.COCO_IMAGES)
    log.info(f"Timing {name} on {context.device} in {context.precision}.")
    with tempfile.TemporaryDirectory() as directory, use_log_level(logging.ERROR):
        data = write_scenes(Path(directory, "data"), {"train": IMAGE_COUNT}, size=(size, size * 4 // 3), suffix=".jpg")
        image_paths, run_path = sorted(data.glob("train/*")), Path(directory, "run")
        if SEMANTIC in architecture.output_types:
            data = convert(data, Path(directory, "masks"), to="masks").path
        split, timer = Dataset.open(data, task=architecture.task)["train"], _StepTimer(context.device)
        samples = split[np.arange(batch_size * (timer.warmup_steps + timer.timed_steps)) % IMAGE_COUNT]
        options: dict[str, Any] = {"weights": "none", "augment": "none", "epochs": 1, "val": False}
        options["architecture"] = asdict(architecture.for_fine_tuning())  # The steady state of a run.
        options |= {"model": name, "image_size": size, "batch_size": batch_size} | settings
        train(samples, out=run_path, callbacks=[timer], **options)
        trained_model = load(run_path, **settings)
        single_rate = _measure_throughput(lambda: [trained_model.predict(path) for path in image_paths[:4]])
        batched_rate = _measure_throughput(lambda: trained_model.predict(image_paths))
    startup_seconds, train_seconds = np.diff(timer.timestamps).tolist()
    rates = batch_size * timer.timed_steps / train_seconds, single_rate, batched_rate
    return BenchmarkResult(name, str(context.device), context.precision, batch_size, size, startup_seconds, *rates)


def _measure_throughput(predict_fn: Callable[[], Sized]) -> float:
    """Return the peak images per second of `predict_fn` in 2 seconds. The peak excludes warm-up calls."""
    rates: list[float] = []
    deadline = time.perf_counter() + 2
    while len(rates) < 2 or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        rates.append(len(predict_fn()) / (time.perf_counter() - start_time))
    return max(rates)
