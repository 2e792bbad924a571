"""Saving and restoring a run's checkpoint, including its best validation."""

import time
from dataclasses import replace
from typing import Any

import torch

from tercel.errors import OutputError, TercelError
from tercel.evaluation.evaluator import DatasetEvaluator
from tercel.models.checkpoint import load_weights, save_weights
from tercel.runs.directory import BEST_WEIGHTS, CONFIG, LAST_WEIGHTS, RESUME_STATE, VALIDATION, RunDirectory
from tercel.training.run import Run
from tercel.training.step import TrainStep
from tercel.training.validation import BestCheckpoint, select_best_checkpoint
from tercel.utils.console import format_command, log


class Checkpointer:
    """Saves and restores a run's checkpoint and weights files, and tracks its best validation results.

    Every rank calls `restore_state`. Only rank 0 calls `save`.
    """

    def __init__(self, run: Run, train_step: TrainStep, data_summary: dict[str, Any]) -> None:
        self._run, self._directory = run, RunDirectory(run.path)
        self._train_step, self._data_summary = train_step, data_summary
        self.initial, self.trained = BestCheckpoint(), BestCheckpoint()
        """The validation at step 0, and the best later validation. Only `trained` counts towards `patience`."""
        self.best_evaluator: DatasetEvaluator | None = None
        """The predictions of a new best validation, until they are saved."""
        self.is_best_missing = False
        """Whether `restore_state` found best.safetensors missing or corrupt, and discarded its validation."""
        self.save_time = time.monotonic()

    @property
    def best(self) -> BestCheckpoint:
        return select_best_checkpoint(self.initial, self.trained)

    def save(self, step: int, completed_epochs: int) -> None:
        """Save the checkpoint at `step`, after `completed_epochs` epochs.

        resume.pt is written before the weights files, which `restore_state` can regenerate from it.
        """
        self._directory.check_writer()
        position = {"step": step, "closed": completed_epochs, "data": self._data_summary}
        validations = {"best": self.trained.state_dict(), "initial": self.initial.state_dict()}
        try:
            if self.best_evaluator:  # If the process is killed, stale predictions must not remain with the new weights.
                (self._run.path / VALIDATION).unlink(missing_ok=True)
            self._run.save_state(self._train_step.state_dict() | position | validations)
            self._save_weights(step)
        except OSError as error:
            message = f"Cannot save to {self._run.path}: {error.strerror or error}. Earlier checkpoints are intact."
            remedy = f"Free disk space, and continue with: {format_command('train', '--resume', self._run.path)}"
            raise OutputError(f"{message} {remedy}", parameter="out", value=self._run.path) from None
        self.save_time = time.monotonic()

    def restore_state(self) -> tuple[int, int] | None:
        """Load the last checkpoint on every rank, or else broadcast rank 0's initial weights.

        Return the checkpoint's step and number of completed epochs, if there is one. No file is modified until the
        checkpoint has passed validation.
        """
        distributed, train_step = self._train_step.device_context.distributed, self._train_step
        state = distributed.broadcast_object(self._load_state() if distributed.is_main_process else None)
        if state:
            try:
                train_step.load_state_dict(state)
                self.initial, self.trained = _load_validations(state)
            except (RuntimeError, KeyError) as error:
                message = f"{self._run.path / RESUME_STATE} does not match the model and optimizer in {CONFIG}"
                reason, remedy = str(error).splitlines()[0], "Restore the files that the run wrote."
                raise self._directory.make_resume_error(f"{message} ({reason}). {remedy}") from None
            self.is_best_missing = state.get("is_best_missing", False)
        elif distributed.world_size > 1:
            train_step.load_state_dict(distributed.broadcast_object(copy_to_cpu(train_step.state_dict())))
        if distributed.is_main_process:
            self._directory.claim_writer(state["metrics_bytes"] if state else 0)
            if state and not self.is_best_missing:
                self._save_weights(state["step"])
        return (state["step"], state["closed"]) if state else None

    def _load_state(self) -> dict[str, Any] | None:
        if (state := self._run.load_state()) is None:
            return None
        path, status = self._run.path, self._directory.read_status()
        if state["data"] != self._data_summary:
            message = f"The data's classes or image count have changed from {state['data']} to {self._data_summary}."
            raise self._directory.make_resume_error(f"{message} Start a new run with --weights {path}.")
        if status and (status.best_step or 0) > state["step"]:
            message = f"{path / RESUME_STATE} is from step {state['step']}"
            consequence = f"so resuming would overwrite the best weights of step {status.best_step}"
            raise self._directory.make_resume_error(f"{message}, {consequence}. Start a new run with --weights {path}.")
        best_result = select_best_checkpoint(*_load_validations(state))
        if best_result.scores and best_result.step != state["step"]:
            try:
                load_weights(path / BEST_WEIGHTS)
            except (TercelError, OSError):
                problem = f"{BEST_WEIGHTS} (step {best_result.step}) is missing or corrupt."
                log.warning(f"{problem} The checkpoint replaces it.")
                return state | {"initial": {}, "best": {}, "is_best_missing": True}
        return state

    def _save_weights(self, step: int) -> None:
        best_result, network = self.best, self._train_step.network
        best_step = best_result.step if best_result.scores else step
        thresholds = {LAST_WEIGHTS: (self.trained if self.trained.scores else best_result).threshold}
        if best_step == step:
            thresholds[BEST_WEIGHTS] = best_result.threshold
        with self._train_step.update.use_ema_weights():
            for name, threshold in thresholds.items():
                save_weights(self._run.path / name, replace(network.spec, threshold=threshold), network.state_dict())
        if self.best_evaluator:
            self.best_evaluator.save(self._run.path / VALIDATION)
            self.best_evaluator = None
        self._directory.update_status(best_step=best_step)


def _load_validations(state: dict[str, Any]) -> tuple[BestCheckpoint, BestCheckpoint]:
    """Return the step-0 validation in `state`, which format 1 lacks, and the best later validation."""
    return BestCheckpoint.from_state_dict(state.get("initial")), BestCheckpoint.from_state_dict(state["best"])


def copy_to_cpu(state: Any) -> Any:
    """Return `state` with separate CPU copies of its tensors, since pickle sends a view's entire storage."""
    if isinstance(state, dict):
        return {key: copy_to_cpu(value) for key, value in state.items()}
    return state.to("cpu", copy=True) if isinstance(state, torch.Tensor) else state
