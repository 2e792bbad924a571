"""The built-in callbacks: TensorBoard, Weights & Biases, and the profiler."""

import uuid
from typing import Any

import torch

from tercel.config import TrainConfig
from tercel.errors import ResourceError, require_extra
from tercel.runs.directory import WANDB_ID, RunDirectory
from tercel.training.callbacks import Callback, Status
from tercel.utils.console import log
from tercel.utils.file_io import read_text

TRACE_FILE = "trace.json"


class _ScalarLogger(Callback):
    def on_step_end(self, status: Status) -> None:
        if status.logged:
            timing = {"lr": status.lr, "data_seconds": status.data_seconds, "batch_seconds": status.batch_seconds}
            self._log_scalars(status.step, {f"train/{key}": value for key, value in (status.losses | timing).items()})

    def on_validation_end(self, status: Status) -> None:
        values = {f"{group}/{key}": value for group, scores in status.scores.items() for key, value in scores.items()}
        values["val/loss"] = status.val_loss
        self._log_scalars(status.step, {key: value for key, value in values.items() if isinstance(value, float)})

    def _log_scalars(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError


class TensorBoard(_ScalarLogger):
    """Writes losses and scores to the run's `tensorboard` directory."""

    def __init__(self) -> None:
        require_extra("tensorboard", "TensorBoard logging", "tensorboard")

    def on_run_start(self, status: Status) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(status.path / "tensorboard"), purge_step=status.step + 1)

    def _log_scalars(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def on_run_end(self, status: Status) -> None:
        self._writer.close()


class WeightsAndBiases(_ScalarLogger):
    """Sends the settings, losses and scores to Weights & Biases.

    Args:
        **options: Keyword arguments for `wandb.init`.
    """

    def __init__(self, **options: Any) -> None:
        require_extra("wandb", "Weights & Biases logging", "wandb")
        self._options = options

    def on_run_start(self, status: Status) -> None:
        import wandb

        if not (id_path := status.path / WANDB_ID).exists():  # A resumed run reuses its W&B run id.
            id_path.write_text(uuid.uuid4().hex)
        defaults = {"id": read_text(id_path), "resume": "allow", "name": status.path.name, "dir": status.path}
        try:
            self._run = wandb.init(**defaults | {"config": RunDirectory(status.path).read_config()} | self._options)
        except wandb.Error as error:
            remedy = "Run `wandb login` or set WANDB_API_KEY, set WANDB_MODE=offline, or omit --track wandb."
            message = f"Failed to start Weights & Biases: {str(error).rstrip('.')}.\n{remedy}"
            raise ResourceError(message, parameter="track", value="wandb") from None
        self._run.define_metric("*", step_metric="step")  # W&B's internal step cannot be rewound to a checkpoint.

    def _log_scalars(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def on_run_end(self, status: Status) -> None:
        self._run.finish(exit_code=0 if status.finished else 1)


class Profiler(Callback):
    """Writes a Chrome trace, also readable by Perfetto, of the one-based steps `first_step` to `last_step`."""

    def __init__(self, first_step: int, last_step: int) -> None:
        self._steps = range(first_step - 1, last_step)
        self._profile: Any = None

    def on_run_start(self, status: Status) -> None:
        if self._steps.start >= status.steps:
            log.warning(f"--profile starts after the run's {status.steps} steps, so there will be no trace.")

    def on_step_start(self, status: Status) -> None:
        if status.step in self._steps and not self._profile:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def on_step_end(self, status: Status) -> None:
        if status.step not in self._steps:
            self.on_run_end(status)

    def on_run_end(self, status: Status) -> None:
        if profile := self._profile:
            self._profile = None
            profile.stop()
            profile.export_chrome_trace(str(status.path / TRACE_FILE))
            log.info(f"Wrote the profile to {status.path / TRACE_FILE}")


def build_callbacks(config: TrainConfig) -> list[Callback]:
    logger_types = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
    return [*(logger_types[name]() for name in config.track), *([Profiler(*config.profile)] if config.profile else [])]
