"""The weight update: unscaling, clipping, the optimizer step and the EMA, without device-to-host reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tercel.config import TrainConfig
from tercel.runtime.torch_internals import set_optimizer_skip_flag
from tercel.training.parameters import FlatParameters

INITIAL_LOSS_SCALE = 2.0**12
LOSS_SCALE_GROWTH_INTERVAL = 2000


class OptimizerStep:
    """Applies the optimizer update. All mutable state is in device tensors, so that a CUDA graph can replay it."""

    def __init__(self, parameters: FlatParameters, config: TrainConfig, scale_loss: bool) -> None:
        self.parameters, self.config, self.scale_loss = parameters, config, scale_loss
        values = parameters.values
        self.loss_scale, self.lr = values.new_full((), INITIAL_LOSS_SCALE if scale_loss else 1.0), values.new_zeros(())
        self.steps, self.skipped, self.consecutive_skips, self.growth_tracker = (values.new_zeros(()) for _ in range(4))
        """`steps` counts the applied updates, and `skipped` those with a non-finite gradient."""
        self.ema_weights = values.clone() if config.ema_decay else None
        self.pruning_mask = torch.ones_like(parameters.grads, dtype=torch.bool) if config.prune else None
        """False for pruned weights."""
        self._finite_statistics = parameters.statistics.clone()
        # Allocated here as zeros, because state that an optimizer allocates in a skipped first step is uninitialized.
        moment_names = ("exp_avg", "exp_avg_sq") if config.optimizer == "adamw" else ("momentum_buffer",)
        self.moments = {name: torch.zeros_like(parameters.grads) for name in moment_names}
        self.optimizer = self._build_optimizer()
        self.skips_on_device = not values.is_mps
        """The fused MPS optimizers have no skip flag, so on MPS the host decides whether to step."""

    def _build_optimizer(self) -> torch.optim.Optimizer:
        config, groups, state = self.config, [], dict[Tensor, Any]()
        for group, group_slice in self.parameters.groups:
            parameter = nn.Parameter(self.parameters.values[group_slice])
            parameter.grad, step = self.parameters.grads[group_slice], self.steps.clone()
            state[parameter] = {name: moment[group_slice] for name, moment in self.moments.items()} | {"step": step}
            lr_factor = group.lr_scale * ((config.backbone_lr_factor or 0.0) if group.is_backbone else 1.0)
            decay = config.weight_decay if group.is_regularized else 0.0
            groups.append({"params": [parameter], "lr": self.lr.clone(), "lr_factor": lr_factor, "weight_decay": decay})
        optimizer: torch.optim.Optimizer
        if config.optimizer == "adamw":
            optimizer = torch.optim.AdamW(groups, betas=(config.momentum, 0.99), fused=True, capturable=self.lr.is_cuda)
        else:
            optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
        optimizer.state.update(state)
        return optimizer

    @torch.no_grad()
    def __call__(self) -> None:
        """Apply the gradients with the learning rate `self.lr`, and zero them."""
        grads, statistics, config = self.parameters.grads, self.parameters.statistics, self.config
        if self.pruning_mask is not None:
            grads.mul_(self.pruning_mask)
        grad_norm = torch.dot(grads, grads).sqrt() / self.loss_scale
        is_finite = grad_norm.isfinite() & statistics.isfinite().all()
        if config.clip_norm or self.scale_loss:
            clip_factor = (config.clip_norm / (grad_norm + 1e-6)).clamp(max=1) if config.clip_norm else 1
            grads.mul_(clip_factor / self.loss_scale)
        if config.clip_value:
            grads.clamp_(-config.clip_value, config.clip_value)
        for group in self.optimizer.param_groups:
            group["lr"].copy_(self.lr * group["lr_factor"])
        if self.skips_on_device:
            set_optimizer_skip_flag(self.optimizer, ~is_finite)
        if self.skips_on_device or is_finite:
            self.optimizer.step()
        if self.pruning_mask is not None:  # Momentum would make pruned weights non-zero.
            self.parameters.values[: len(grads)].mul_(self.pruning_mask)
        grads.zero_()
        self._finite_statistics.copy_(torch.where(is_finite, statistics, self._finite_statistics))
        statistics.copy_(self._finite_statistics)
        self._update_counters(is_finite)
        if self.ema_weights is not None:
            decay = ((1 + self.steps) / (10 + self.steps)).clamp(max=config.ema_decay)
            self.ema_weights.lerp_(self.parameters.values, (1 - decay) * is_finite)

    def discard_gradients(self) -> None:
        """Discard the gradients and BatchNorm statistics accumulated since the last update."""
        self.parameters.grads.zero_()
        self.parameters.statistics.copy_(self._finite_statistics)

    def _update_counters(self, is_finite: Tensor) -> None:
        self.steps += is_finite
        self.skipped += ~is_finite
        self.consecutive_skips.add_(1).mul_(~is_finite)
        if self.scale_loss:
            should_grow = self.growth_tracker.add_(1).mul_(is_finite) >= LOSS_SCALE_GROWTH_INTERVAL
            self.growth_tracker.mul_(~should_grow)
            self.loss_scale.mul_(0.5 + 0.5 * is_finite + should_grow).clamp_(min=2.0**-4)

    @contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        """Replace the network's weights with their exponential moving average within the context."""
        training_weights = self.parameters.values.clone()
        try:
            if self.ema_weights is not None:
                self.parameters.values.copy_(self.ema_weights)
            yield
        finally:
            self.parameters.values.copy_(training_weights)

    def _get_buffers(self) -> dict[str, Tensor]:
        """Return the flat buffers by their keys in resume.pt."""
        optional_buffers = {"average": self.ema_weights, "mask": self.pruning_mask}
        return self.moments | {key: buffer for key, buffer in optional_buffers.items() if buffer is not None}

    def _get_counters(self) -> dict[str, Tensor]:
        """Return the scalar state by its keys in resume.pt."""
        counters = {"loss_scale": self.loss_scale, "steps": self.steps, "skipped": self.skipped}
        return counters | {"bad_streak": self.consecutive_skips, "good_streak": self.growth_tracker}

    def state_dict(self) -> dict[str, Any]:
        """Return the state with tensors by parameter name, so that it is independent of the flat layout."""
        buffers = {key: self.parameters.get_views(buffer) for key, buffer in self._get_buffers().items()}
        return {**buffers, **self._get_counters(), "scale_loss": self.scale_loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Copy `state` in place, since CUDA graphs hold the tensors' addresses. Load the network's state first."""
        for key, buffer in self._get_buffers().items():
            self.parameters.load_buffer(buffer, state[key])
        for key, counter in self._get_counters().items():
            if key != "loss_scale" or state["scale_loss"] == self.scale_loss:  # The precision may have changed.
                counter.copy_(state[key])
        for group_state in self.optimizer.state.values():
            group_state["step"].copy_(self.steps)
        self._finite_statistics.copy_(self.parameters.statistics)
