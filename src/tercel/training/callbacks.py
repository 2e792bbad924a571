"""The callback interface of training."""

from dataclasses import dataclass, field
from pathlib import Path

from tercel.evaluation.evaluator import Scores


@dataclass
class Status:
    """The state of a run. Every callback method receives the same object."""

    path: Path
    """The run directory."""
    epochs: int
    steps: int
    """The total number of optimizer steps in the run."""
    epoch: int = 0
    """The one-based index of the current epoch."""
    step: int = 0
    """The number of completed optimizer steps."""
    lr: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    """The means of losses and metrics over the last log interval. Reading them each step would synchronize the GPU."""
    logged: bool = False
    """Whether `losses` was updated after the current step."""
    data_seconds: float = 0.0
    """The time that the last step waited for its batch."""
    batch_seconds: float = 0.0
    """The duration of the last step, including `data_seconds`."""
    scores: Scores = field(default_factory=dict)
    """The scores of the last validation."""
    val_loss: float | None = None
    """The loss of the last validation, if `val_loss` is enabled."""
    finished: bool = False
    """False in `on_run_end` if an error or a signal ended the run."""
    stop: bool = False
    """Set this to end the run after the current epoch, which is then validated and saved as the final epoch."""


class Callback:
    """Override any method, and pass an instance in `tercel.train(..., callbacks=[...])`. Only rank 0 calls it."""

    def on_run_start(self, status: Status) -> None: ...

    def on_epoch_start(self, status: Status) -> None: ...

    def on_step_start(self, status: Status) -> None: ...

    def on_step_end(self, status: Status) -> None: ...

    def on_validation_start(self, status: Status) -> None: ...

    def on_validation_end(self, status: Status) -> None: ...

    def on_epoch_end(self, status: Status) -> None: ...

    def on_run_end(self, status: Status) -> None: ...
