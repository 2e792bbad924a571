"""Gradual magnitude pruning (arXiv 1710.01878): a dense phase, a phase of rising sparsity, and a fine-tuning phase."""

import torch

from tercel.config import TrainConfig
from tercel.training.optimizer import OptimizerStep

ROUND_COUNT = 50
INITIAL_FRACTION = 0.2
"""The fraction of the target sparsity that the first round reaches."""


class MagnitudePruner:
    """Gradually zeroes the smallest-magnitude weights, until the sparsity reaches `config.prune`.

    Pruning is resumable: the sparsity depends only on the step, and the mask is part of the optimizer's state.
    """

    def __init__(self, config: TrainConfig, total_steps: int, optimizer: OptimizerStep) -> None:
        self.target_sparsity, self._update = config.prune, optimizer
        self._is_pointwise_only = config.prune_layers == "pointwise"
        self._start, self._end = (min(int(fraction * total_steps), total_steps - 1) for fraction in config.prune_during)

    def get_sparsity(self, step: int) -> float:
        """Return the fraction of each pruned layer's weights that is zero during the zero-based `step`."""
        if step >= self._end:
            return self.target_sparsity
        if step < self._start:
            return 0.0
        progress = (step - self._start) * ROUND_COUNT // (self._end - self._start) / ROUND_COUNT
        return self.target_sparsity * (1 - (1 - INITIAL_FRACTION) * (1 - progress) ** 3)

    @torch.no_grad()
    def prune_weights(self, step: int) -> None:
        """Prune the smallest weights of each regularized parameter, if `step` begins a pruning round."""
        optimizer, parameters, sparsity = self._update, self._update.parameters, self.get_sparsity(step)
        if optimizer.pruning_mask is None or sparsity == self.get_sparsity(step - 1):
            return
        masks, values = parameters.get_views(optimizer.pruning_mask), parameters.get_views(parameters.values)
        for name in (name for group, _ in parameters.groups if group.is_regularized for name in group.parameters):
            if (mask := masks[name]).shape[2:] == (1, 1) or not self._is_pointwise_only:
                magnitudes = torch.where(mask, values[name].abs(), -1).flatten()
                indices = magnitudes.argsort(stable=True)[: round(sparsity * len(magnitudes))]
                mask.copy_(mask.new_ones(len(magnitudes)).index_fill_(0, indices, False).view(mask.shape))
        for buffer in (parameters.values, optimizer.ema_weights):
            if buffer is not None:
                buffer[: len(optimizer.pruning_mask)].mul_(optimizer.pruning_mask)
