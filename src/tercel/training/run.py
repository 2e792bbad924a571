"""The public handle of a run, and its resume state."""

import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.utils.serialization import config as serialization_config

from tercel.config import TrainConfig
from tercel.evaluation.evaluator import Scores
from tercel.runs.directory import LOG, RESUME_STATE, RunDirectory
from tercel.runs.format_version import FORMAT_VERSION, check_format_version
from tercel.utils.console import capture_log
from tercel.utils.file_io import StrPath, create_directory, create_unique_directory, write_atomically

_STATE_KEYS = {"format", "metrics_bytes", "network", "update", "unread", "step", "closed", "best", "data"}


@dataclass
class Run:
    """A handle to a run directory. Every function that takes a model path accepts it."""

    path: Path
    scores: Scores = field(default_factory=dict, repr=False)
    """The validation scores of the best weights; empty without validation."""

    def __post_init__(self) -> None:
        RunDirectory(self.path).read_environment()  # Reject a newer format before any other file is read or changed.

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def has_state(self) -> bool:
        """Whether the directory holds a checkpoint to resume from."""
        return RunDirectory(self.path).has_state

    @staticmethod
    def check_output_available(out: StrPath | None) -> None:
        """Raise if a new run in the directory `out` would overwrite a file."""
        if out is not None:
            RunDirectory(Path(out).expanduser()).check_available()

    @classmethod
    def create(cls, out: StrPath | None, config: TrainConfig, data: Path | None, files: dict[str, Any]) -> "Run":
        """Create a run in `out`, or in a new directory under runs/. `files` maps file names to JSON content."""
        path = make_run_directory(out, config)
        settings = {"data": data and str(data.absolute())} | msgspec.json.decode(msgspec.json.encode(config))
        RunDirectory(path).initialize(settings, files)
        return cls(path)

    @contextmanager
    def logging(self, initial_records: list[logging.LogRecord]) -> Iterator[None]:
        """Copy this thread's log to train.log, starting with `initial_records`."""
        handler = logging.FileHandler(self.path / LOG, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        for record in initial_records:
            handler.handle(record)
        try:
            with capture_log(handler):
                yield
        finally:
            handler.close()

    def save_state(self, state: dict[str, Any]) -> None:
        header = {"format": FORMAT_VERSION, "metrics_bytes": RunDirectory(self.path).metrics.byte_count}
        with (
            write_atomically(self.path / RESUME_STATE) as temporary_path,
            temporary_path.open("wb") as file,
            serialization_config.patch("save.compute_crc32", True),  # type: ignore[attr-defined]
        ):
            try:
                torch.save(state | header, file)
            except RuntimeError as error:  # torch's writer wraps the OSError of a full disk.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_state(self) -> dict[str, Any] | None:
        """Return the last checkpoint, if any, after verifying its checksums."""
        if not self.has_state:
            return None
        directory, state_path = RunDirectory(self.path), self.path / RESUME_STATE
        try:
            with zipfile.ZipFile(state_path) as archive:  # torch.load does not verify the CRC-32 of the entries.
                state = None if archive.testzip() else torch.load(state_path, "cpu", weights_only=True)
        except (PermissionError, IsADirectoryError) as error:
            message = f"Cannot read {state_path}: {error.strerror}. Check its permissions."
            raise directory.make_resume_error(message) from None
        except MemoryError:
            raise
        except Exception:  # Neither zipfile nor the unpickler limits the exception types of corrupt input.
            state = None
        if isinstance(state, dict) and "format" in state:
            check_format_version(state_path, str(state["format"]))
            if state.keys() >= _STATE_KEYS:
                return state
        remedy = f"Start a new run with --weights {self.path}."
        raise directory.make_resume_error(f"{state_path} is corrupt, or is not a checkpoint. {remedy}")


def make_run_directory(out: StrPath | None, config: TrainConfig) -> Path:
    """Create and return the directory `out`, or else a new directory under runs/."""
    if out is None:
        return create_unique_directory(Path("runs"), str(config.model))
    return create_directory(Path(out).expanduser())
