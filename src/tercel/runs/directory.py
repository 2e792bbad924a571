"""The files, status and lock of a run directory. No other module interprets them."""

import errno
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import filelock
import msgspec
import yaml

from tercel.config import DataConfig
from tercel.errors import CheckpointError, OutputError
from tercel.runs.format_version import FORMAT_VERSION, check_format_version
from tercel.runs.metrics_log import MetricsLog, Record, is_validation
from tercel.utils.console import format_command, log
from tercel.utils.file_io import read_json, read_yaml, write_atomically

BEST_WEIGHTS, LAST_WEIGHTS, RESUME_STATE = "best.safetensors", "last.safetensors", "resume.pt"
CONFIG, ENVIRONMENT, STATUS, LOCK = "config.yaml", "environment.json", "run_status.json", ".lock"
METRICS, LOG, VALIDATION, HELD_OUT = "metrics.jsonl", "train.log", "validation.npz", "held_out.json"
DATA_RECORD, REPORT, WANDB_ID = "data_record.json", "report.html", "wandb_id.txt"


_RUN_FILES = (
    *(CONFIG, METRICS, RESUME_STATE, LOG, BEST_WEIGHTS, LAST_WEIGHTS),
    *(ENVIRONMENT, VALIDATION, HELD_OUT, DATA_RECORD, WANDB_ID),
)
_NO_LOCK_SUPPORT = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_PROCESS_ID = uuid.uuid4().hex


class RunStatus(msgspec.Struct, frozen=True):
    """The content of run_status.json. Runs of format 1 have none."""

    phase: Literal["created", "training", "finished"]
    """`created` lasts until the first optimizer step has completed."""
    best_step: int | None = None
    """The step of best.safetensors, or None before the first checkpoint."""
    writer: str = ""
    """A random id of the process that last started or resumed the run."""


@dataclass(frozen=True)
class RunDirectory:
    """A run's files. Reading needs no lock or write access; write methods require `hold_lock`."""

    path: Path

    @classmethod
    def from_weights(cls, weights_path: Path) -> "RunDirectory | None":
        """Return the run whose best or last weights file is `weights_path`, if any."""
        directory = cls(weights_path.parent)
        return directory if weights_path.name in (BEST_WEIGHTS, LAST_WEIGHTS) and directory.is_run else None

    @property
    def is_run(self) -> bool:
        return (self.path / CONFIG).is_file()

    @property
    def has_state(self) -> bool:
        return (self.path / RESUME_STATE).exists()

    @property
    def has_held_out_images(self) -> bool:
        """Whether the run validates on images that were held out from the training split."""
        return (self.path / HELD_OUT).is_file()

    @property
    def metrics(self) -> MetricsLog:
        return MetricsLog(self.path / METRICS)

    def find_weights(self) -> Path | None:
        """Return the best weights file, or else the last weights file."""
        return next((path for name in (BEST_WEIGHTS, LAST_WEIGHTS) if (path := self.path / name).is_file()), None)

    def read_environment(self) -> dict[str, Any]:
        """Return the content of environment.json, or {} if it is missing. Raise if the run has a newer format."""
        environment = read_json(self.path / ENVIRONMENT, dict[str, Any]) if (self.path / ENVIRONMENT).is_file() else {}
        check_format_version(self.path, str(environment.get("tercel_format", FORMAT_VERSION)))
        return environment

    def read_config(self) -> dict[str, Any]:
        self.read_environment()
        return read_yaml(self.path / CONFIG)

    def read_data_path(self) -> str | None:
        """Return the data path that the run last trained on, or None if the data was a Python object."""
        return self.read_config().get("data")

    def read_data_settings(self) -> dict[str, Any]:
        """Return the `DataConfig` fields that the run read its data with."""
        config = self.read_config()
        return {field.name: config[field.name] for field in fields(DataConfig) if field.name in config}

    def read_status(self) -> RunStatus | None:
        return read_json(self.path / STATUS, RunStatus) if (self.path / STATUS).is_file() else None

    def is_finished(self) -> bool:
        """Return whether training ended normally, at the last epoch or by early stopping."""
        if status := self.read_status():
            return status.phase == "finished"
        epochs = self.read_config().get("epochs")
        is_validated = any(is_validation(row) and row["epoch"] == epochs for row in self.metrics.read_records())
        return is_validated or (self.path / REPORT).exists()

    def find_best_validation(self, get_score: Callable[[Record], float]) -> Record | None:
        """Return the validation record of best.safetensors.

        Format 1 recorded no best step, so its selection rule is reapplied with `get_score`: the latest of the highest
        scores among fully pruned weights, or the latest validation until pruning has completed.
        """
        validations = [record for record in self.metrics.read_records() if is_validation(record)]
        if (status := self.read_status()) and status.best_step is not None:
            return next((record for record in reversed(validations) if record["step"] == status.best_step), None)
        if not validations or validations[-1]["step"] == 0:
            return None
        config, last_record = self.read_config(), validations[-1]
        if config.get("prune"):
            step_count = config["epochs"] * last_record["step"] // last_record["epoch"]
            last_pruning_step = min(int(config["prune_during"][1] * step_count), step_count - 1)
            validations = [record for record in validations if record["step"] > last_pruning_step]
        return max(reversed(validations), key=get_score, default=last_record)

    def check_available(self) -> None:
        """Raise if a new run would overwrite a file. A run that never completed a step may be replaced."""
        if (status := self.read_status()) and status.phase == "created":
            return
        if existing_name := next((name for name in _RUN_FILES if (self.path / name).exists()), None):
            hint = f", or continue with: {format_command('train', '--resume', self.path)}" if self.is_run else "."
            message = f"{self.path} already contains a run ({existing_name}). Choose another --out{hint}"
            raise OutputError(message, parameter="out", value=self.path)

    def check_resumable(self) -> None:
        """Raise if resuming would restart from step 0 and overwrite the results of earlier training."""
        status, weights_path = self.read_status(), self.find_weights()
        if self.has_state or (status and status.phase == "created") or not (weights_path or self.is_finished()):
            return
        remedy = f"Start a new run with --weights {self.path}." if weights_path else "Start a new run."
        progress = "finished" if self.is_finished() else "trained"
        problem = f"it has {progress}, but {RESUME_STATE} is missing, and restarting would overwrite its results"
        raise self.make_resume_error(f"Cannot resume {self.path}: {problem}. {remedy}")

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other training processes. The operating system releases the lock when its process terminates.

        filelock's marker-file fallback is disabled, because a job killed on one node would block its restart on
        another. Where a file system has no locks, or only node-local locks, `check_writer` stops the older process.
        """
        with ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.path / LOCK, timeout=0, fallback_to_soft=False))
            except filelock.Timeout:
                message = f"{self.path} is locked: another process or thread is training in it."
                raise self.make_resume_error(f"{message} Wait for it to exit, or stop it.") from None
            except OSError as error:
                if error.errno not in _NO_LOCK_SUPPORT:
                    raise self._make_write_error(error) from None
                log.debug(f"The file system of {self.path} does not support locks: {error.strerror}.")
            yield

    def check_writer(self) -> None:
        """Raise if another process has started or resumed this run since this process did."""
        if (status := self.read_status()) and status.writer != _PROCESS_ID:
            raise self.make_resume_error(f"Another process has resumed {self.path}. Stopping without saving.")

    def initialize(self, config: dict[str, Any], json_files: dict[str, Any]) -> None:
        """Write a new run's `json_files` and `config`. config.yaml is written last, and marks the run as resumable."""
        self.check_available()
        try:
            for file_name in _RUN_FILES:
                (self.path / file_name).unlink(missing_ok=True)
            for file_name, content in ({STATUS: RunStatus("created", writer=_PROCESS_ID)} | json_files).items():
                self._write_json(file_name, content)
            self._write_config(config)
        except OSError as error:
            raise self._make_write_error(error) from None

    def claim_writer(self, metrics_byte_count: int) -> None:
        """Record this process as the writer, delete temporary files, and truncate the log to `metrics_byte_count`."""
        try:
            self.update_status(writer=_PROCESS_ID)
            for temporary_path in self.path.glob(".*.partial"):
                temporary_path.unlink()
            self.metrics.truncate(metrics_byte_count)
        except OSError as error:
            raise self._make_write_error(error) from None

    def update_status(self, **changes: Any) -> None:
        self._write_json(STATUS, msgspec.structs.replace(self.read_status() or RunStatus("training"), **changes))

    def update_data(self, data_path: Path | None, settings: DataConfig) -> None:
        """Record `data_path` and the data `settings`, for `report`, `export`, `--config` and the next `--resume`."""
        config, changes = self.read_config(), msgspec.json.decode(msgspec.json.encode(settings))
        updated_config = config | changes | ({"data": str(data_path.absolute())} if data_path else {})
        if updated_config != config:
            self._write_config(updated_config)

    def _write_json(self, file_name: str, content: Any) -> None:
        with write_atomically(self.path / file_name) as temporary_path:
            temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(content)))

    def _write_config(self, config: dict[str, Any]) -> None:
        with write_atomically(self.path / CONFIG) as temporary_path:
            temporary_path.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")

    def make_resume_error(self, message: str) -> CheckpointError:
        return CheckpointError(message, parameter="resume", value=self.path)

    def _make_write_error(self, error: OSError) -> OutputError:
        message = f"Cannot write to {self.path}: {error.strerror}. Choose another --out, or resume a writable copy."
        return OutputError(message, parameter="out", value=self.path)
