"""The learning rate as a function of the step."""

import math

import msgspec

from tercel.config import TrainConfig

POLY_POWER = 0.9


class LRSchedule(msgspec.Struct, frozen=True, kw_only=True):
    """A linear warm-up from `warmup_factor × lr`, then a decay. The fields are resolved settings of `TrainConfig`."""

    schedule: str
    lr: float
    epochs: int
    steps_per_epoch: int
    warmup_steps: int
    warmup_factor: float
    lr_decay_epochs: tuple[int, ...] = ()
    lr_decay: float = 0.1

    @classmethod
    def from_config(cls, config: TrainConfig, steps_per_epoch: int) -> "LRSchedule":
        """Build the schedule from `config`. Raise `msgspec.ValidationError` if a setting is unresolved."""
        return msgspec.convert(vars(config) | {"steps_per_epoch": steps_per_epoch}, cls)

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            progress = step / self.warmup_steps
            return self.lr * (self.warmup_factor * (1 - progress) + progress)
        if self.schedule == "step":
            decay_count = sum(step >= epoch * self.steps_per_epoch for epoch in self.lr_decay_epochs)
            return self.lr * self.lr_decay**decay_count
        progress = min((step - self.warmup_steps) / max(self.epochs * self.steps_per_epoch - self.warmup_steps, 1), 1)
        factor = (1 - progress) ** POLY_POWER if self.schedule == "poly" else (1 + math.cos(math.pi * progress)) / 2
        return self.lr * factor
