"""Recomputation of BatchNorm statistics at the end of a short run (PreciseBN, arXiv 2105.07576).

Running statistics lag behind the weights. After few steps they can describe much earlier weights, and the model then
scores far lower in eval mode than in training mode.
"""

from collections.abc import Iterable
from itertools import chain, count, islice

import torch
from torch import nn

from tercel.data.loader import Loader
from tercel.runtime.device import DeviceContext
from tercel.structures import Batch
from tercel.training.callbacks import Status
from tercel.training.step import TrainStep

MAX_RUN_STEPS = 500
"""In longer runs, the learning rate is low for long enough that the running statistics converge."""
MAX_BATCH_COUNT = 32


def update_final_statistics(train_step: TrainStep, loader: Loader, status: Status, seed: int) -> None:
    """Recompute the saved weights' BatchNorm statistics on `loader`, if the run has at most `MAX_RUN_STEPS` steps."""
    if status.steps > MAX_RUN_STEPS:
        return
    context, optimizer = train_step.device_context, train_step.update
    context.set_seed(seed, status.steps, context.distributed.rank)
    batches = islice(chain.from_iterable(map(loader.batches, count(status.epochs))), min(status.steps, MAX_BATCH_COUNT))
    micro_batches = chain.from_iterable(map(train_step.split_batch, batches))
    with optimizer.use_ema_weights():
        recompute_batch_norm_statistics(train_step.network, micro_batches, context)
        updated_values = optimizer.parameters.values.clone()
    (optimizer.parameters.values if optimizer.ema_weights is None else optimizer.ema_weights).copy_(updated_values)


@torch.no_grad()
def recompute_batch_norm_statistics(network: nn.Module, batches: Iterable[Batch], context: DeviceContext) -> None:
    """Set each training-mode BatchNorm's running statistics to their mean over `batches` and over all ranks."""
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d) and module.training]
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    initial_state = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    for batch_count, batch in enumerate(batches, 1):
        for norm in norms:
            norm.momentum = 1 / batch_count
        with context.autocast():
            network(batch.to(context.device))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    for buffer, initial_value in initial_state:
        if buffer.is_floating_point():
            context.distributed.all_reduce_sum(buffer.div_(context.distributed.world_size))
            buffer.copy_(torch.where(buffer.isfinite(), buffer, initial_value))
        else:
            buffer.copy_(initial_value)  # `num_batches_tracked` counts training steps only.
