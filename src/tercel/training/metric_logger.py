"""Periodic logging of training metrics, and detection of divergence."""

import time

from tercel.config import TrainConfig
from tercel.errors import NumericalError
from tercel.evaluation.evaluator import Scores
from tercel.runs.directory import RunDirectory
from tercel.training.callbacks import Status
from tercel.training.step import TrainStep
from tercel.utils.console import log

MAX_CONSECUTIVE_SKIPS = 20
"""The fp16 loss scale reaches its minimum in fewer skipped steps."""
MIN_SKIPS_FOR_DIVERGENCE = 3


class MetricLogger:
    """Writes metrics.jsonl. Construct it after the checkpoint has been loaded into `train_step`."""

    def __init__(self, status: Status, train_step: TrainStep, config: TrainConfig) -> None:
        self._directory, self._status, self._train_step = RunDirectory(status.path), status, train_step
        self._config, self._reported_skips = config, int(train_step.update.skipped)

    @property
    def is_diverging(self) -> bool:
        """Whether at least the last `MIN_SKIPS_FOR_DIVERGENCE` steps were non-finite, which prevents saving."""
        return bool(self._train_step.update.consecutive_skips >= MIN_SKIPS_FOR_DIVERGENCE)

    def start_epoch(self) -> None:
        self._start_time = self._read_time = time.perf_counter()
        self._image_count = self._epoch_image_count = 0
        self._data_seconds = self._loss_sum = 0.0

    def log_step(self, image_count: int, is_epoch_end: bool) -> None:
        """Count a step of `image_count` images. Write a record every `log_interval` steps and at an epoch's end."""
        status = self._status
        self._image_count += image_count
        self._data_seconds += status.data_seconds
        status.logged = is_epoch_end or status.step % self._config.log_interval == 0
        if not status.logged:
            return
        status.losses, now = self._train_step.read_metrics(), time.perf_counter()
        seconds, count = now - self._read_time, self._image_count
        timing = {"images_per_second": count / seconds, "seconds": seconds, "data_seconds": self._data_seconds}
        self._write_record({"lr": status.lr} | status.losses | timing)
        self._loss_sum += status.losses["loss"] * count
        self._epoch_image_count += count
        self._image_count, self._data_seconds, self._read_time = 0, 0.0, now
        self._check_divergence()

    def log_epoch(self) -> None:
        status, count = self._status, self._epoch_image_count
        throughput = count / (self._read_time - self._start_time)
        log.info(f"Epoch {status.epoch}/{status.epochs}: loss {self._loss_sum / count:.3f}, {throughput:.1f} images/s")

    def log_validation(self, scores: Scores, val_loss: float | None, seconds: float) -> None:
        self._write_record(scores | ({} if val_loss is None else {"val_loss": val_loss}) | {"seconds": seconds})

    def _write_record(self, values: dict[str, float]) -> None:
        if self._train_step.device_context.distributed.is_main_process:
            self._directory.check_writer()
            self._directory.metrics.append_record({"epoch": self._status.epoch, "step": self._status.step} | values)

    def _check_divergence(self) -> None:
        optimizer, lr, status = self._train_step.update, self._config.lr, self._status
        if (skip_count := int(optimizer.consecutive_skips)) >= MAX_CONSECUTIVE_SKIPS:
            if optimizer.steps == 0:
                remedy = "No step was finite, so check the initial weights and the images."
            elif optimizer.scale_loss:
                remedy = f"fp16 has likely overflowed. Try --precision bf16 or fp32, or lower --lr (now {lr:g})."
            else:
                remedy = f"The learning rate is likely too high. Lower --lr (now {lr:g}), or raise --warmup-steps."
            note = f" The checkpoint in {status.path} precedes the divergence." if self._directory.has_state else ""
            message = f"Training diverged: {skip_count} consecutive steps were non-finite at step {status.step}."
            raise NumericalError(f"{message}{note} {remedy}", parameter="lr", value=lr)
        if (total_skips := int(optimizer.skipped)) > self._reported_skips and not optimizer.scale_loss:
            log.warning(f"Skipped {total_skips - self._reported_skips} steps whose gradients were not finite.")
        self._reported_skips = total_skips
