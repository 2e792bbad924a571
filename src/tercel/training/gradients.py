"""The forward and backward passes of one micro-batch."""

import torch
from torch import Tensor

from tercel.models.base import Network
from tercel.runtime.device import DeviceContext
from tercel.structures import Batch, Losses
from tercel.training.metrics import MetricAccumulator, grow_buffer


class GradientAccumulator:
    """Accumulates gradients over micro-batches and ranks.

    Call `forward`, `all_reduce_normalizers` and `backward` in this order for each micro-batch.

    A normalizer is the count that a loss term was divided by. Each term is weighted by this rank's fraction of the
    summed normalizers, so the sum of the ranks' gradients equals the gradient of one large batch.
    """

    def __init__(self, network: Network, device_context: DeviceContext, loss_scale: Tensor) -> None:
        self._network, self._device_context, self._loss_scale = network, device_context, loss_scale
        self._distributed, self.metrics = device_context.distributed, MetricAccumulator(device_context)
        self.batch_fraction, self._normalizers = loss_scale.new_ones(()), loss_scale.new_zeros(0)
        self.pending_losses: Losses | None = None
        self.all_reduce_count = self._term_count = 0

    def forward(self, batch: Batch) -> None:
        with self._device_context.autocast():
            self.pending_losses = losses = self._network(batch)
        if self._distributed.world_size > 1:
            self._normalizers = grow_buffer(self._normalizers, len(losses.losses))
            self._normalizers.copy_(stack_normalizers(losses))

    def all_reduce_normalizers(self) -> None:
        if not self._term_count:  # A rank whose first forward pass ran out of memory has not sized its buffer yet.
            (self._term_count,) = self._distributed.all_reduce_max(len(self._normalizers))
            self._normalizers = grow_buffer(self._normalizers, self._term_count)
        if self._term_count:
            self._distributed.all_reduce_sum(self._normalizers)
        self.all_reduce_count += 1

    def backward(self) -> None:
        """Accumulate the gradients and metrics of `pending_losses`, weighted by `batch_fraction`."""
        assert self.pending_losses
        losses, self.pending_losses = self.pending_losses, None
        terms = torch.stack([*losses.losses.values()])
        if self._distributed.world_size > 1:
            terms = terms * stack_normalizers(losses).clamp(min=1) / self._normalizers.clamp(min=1)
            self._normalizers.zero_()
        (terms.sum() * (self.batch_fraction * self._loss_scale)).backward()
        self.metrics.add_metrics(losses.named(), self.batch_fraction)


def stack_normalizers(losses: Losses) -> Tensor:
    """Return the count that each term of `losses` was divided by, or 1 for a term without a count."""
    default_counts = {name: torch.ones_like(term) for name, term in losses.losses.items() if name not in losses.counts}
    return torch.stack([(losses.counts | default_counts)[name].float() for name in losses.losses])
