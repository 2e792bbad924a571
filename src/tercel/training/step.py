"""One optimizer step. On an accelerator it has static shapes and never synchronizes with the host."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tercel.config import TrainConfig
from tercel.models.base import Network
from tercel.runtime.cuda_graph import CudaGraphRecorder
from tercel.runtime.device import DeviceContext, is_out_of_memory
from tercel.structures import Batch
from tercel.training.executors import CudaGraphExecutor, EagerExecutor, StepStages
from tercel.training.gradients import GradientAccumulator
from tercel.training.optimizer import OptimizerStep
from tercel.training.parameters import FlatParameters
from tercel.training.sync_batch_norm import convert_sync_batch_norm
from tercel.utils.console import log

MIN_VALIDATION_BYTES = 6e9
MIN_STEPS_FOR_AUTOTUNING = 10_000


class TrainStep:
    """Moves `network` to the device, and trains it on one batch per call. `config` must be fully resolved.

    Each batch is split into `micro_batch_count` micro-batches. That count increases after an out-of-memory error.
    """

    def __init__(self, network: Network, config: TrainConfig, device_context: DeviceContext) -> None:
        device, distributed = device_context.device, device_context.distributed
        self.network, self.device_context = network.to(device).train(), device_context
        self.micro_batch_count = config.accumulate
        if config.freeze_backbone:
            network.backbone.requires_grad_(False).eval()
        needs_sync_norm = distributed.world_size > 1 and config.sync_norm
        self.has_sync_norm = needs_sync_norm and convert_sync_batch_norm(network, distributed)
        if device.type == "mps":
            force_contiguous_inputs(network)
        self.update = OptimizerStep(FlatParameters(network), config, scale_loss=device_context.precision == "fp16")
        self.gradients = gradients = GradientAccumulator(network, device_context, self.update.loss_scale)
        self._stages = StepStages(gradients.forward, gradients.all_reduce_normalizers, gradients.backward, self.update)
        self.executor = EagerExecutor(self._stages, device)
        # A collective inside a graph bypasses NCCL's watchdog, and hangs unless all ranks capture at the same step.
        if config.graph and device.type == "cuda" and not self.has_sync_norm and network.supports_cuda_graphs(device):
            self.enable_cuda_graphs(CudaGraphRecorder(device))

    def enable_cuda_graphs(self, recorder: CudaGraphRecorder) -> None:
        is_padding_invariant = not len(self.update.parameters.statistics)
        self.executor = CudaGraphExecutor(self._stages, self.device_context.device, recorder, is_padding_invariant)

    def __call__(self, batch: Batch, lr: float, progress: float = 1.0) -> None:
        """Train on `batch` with the learning rate `lr`. `progress` is the completed fraction of the run."""
        if self.network.set_progress(progress):
            self.executor.reset()
        distributed, parameters = self.device_context.distributed, self.update.parameters
        self._run_micro_batches(batch)
        distributed.all_reduce_sum(parameters.grads)
        if distributed.world_size > 1 and not self.has_sync_norm and len(parameters.statistics):
            distributed.all_reduce_sum(parameters.statistics.div_(distributed.world_size))
        self.update.lr.fill_(lr)
        self.executor.run_update()

    def split_batch(self, batch: Batch) -> list[Batch]:
        micro_batch_size = -(-len(batch) // self.micro_batch_count)
        return [batch[start : start + micro_batch_size] for start in range(0, len(batch), micro_batch_size)]

    def _run_micro_batches(self, batch: Batch) -> None:
        """Accumulate the gradients of `batch`. After an out-of-memory error, halve the micro-batch size."""
        micro_batches, self.gradients.all_reduce_count = self.split_batch(batch), 0
        size = len(micro_batches[0])
        try:
            for micro_batch in micro_batches:
                self.gradients.batch_fraction.fill_(len(micro_batch) / len(batch))
                self.executor.run_forward_backward(micro_batch)
            return
        except RuntimeError as error:
            if not is_out_of_memory(error) or size == 1 or self.has_sync_norm:
                raise
        # Memory is freed outside the `except` block, where the traceback references the failed step's tensors.
        self.micro_batch_count, self.gradients.pending_losses = -(-len(batch) // (size // 2)), None
        gc.collect()
        self.executor.reset()
        self.update.discard_gradients()
        log.warning(f"Out of memory at micro-batch size {size}. Using {self.micro_batch_count} micro-batches.")
        if self.device_context.distributed.world_size == 1:
            self._run_micro_batches(batch)
            return
        # The other ranks have continued. Match their collectives, and make every rank skip this update.
        for _ in micro_batches[self.gradients.all_reduce_count :]:
            self.gradients.all_reduce_normalizers()
        self.update.parameters.grads.fill_(torch.nan)

    @contextmanager
    def configure_device(self, total_steps: int) -> Iterator[None]:
        """Set cuDNN autotuning for a run of `total_steps`. On exit, release the graphs if validation needs memory."""
        # cuDNN takes seconds to autotune a shape, which is amortized only in a long run where graphs limit the shapes.
        use_autotuning = isinstance(self.executor, CudaGraphExecutor) and total_steps >= MIN_STEPS_FOR_AUTOTUNING
        was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, use_autotuning
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = was_enabled
        if isinstance(self.executor, CudaGraphExecutor) and torch.cuda.mem_get_info()[0] < MIN_VALIDATION_BYTES:
            self.executor.release_graphs()

    def read_metrics(self) -> dict[str, float]:
        """Return each loss's and metric's mean over the finite steps since the last read. Synchronizes the device."""
        return self.gradients.metrics.read_means()

    def state_dict(self) -> dict[str, Any]:
        sums = self.gradients.metrics.sums
        return {"network": self.network.state_dict(), "update": self.update.state_dict(), "unread": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.update.load_state_dict(state["update"])
        self.gradients.metrics.load_sums(state["unread"])


def force_contiguous_inputs(network: Network) -> None:
    """Make norm and pooling inputs contiguous. Their channels-last backward fails on MPS (PyTorch 175189, 175190)."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d | nn.MaxPool2d | nn.AvgPool2d):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
