"""A DeepLab that predicts as if images were not padded, so that imported weights reproduce torchvision's output."""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.models.base import make_valid_mask
from tercel.models.deeplab.model import DeepLab
from tercel.models.layers import convert_conv
from tercel.models.outputs import ModelOutput
from tercel.models.passes.fuse import Reparameterizable
from tercel.models.spec import ModelSpec
from tercel.structures import Batch

_thread_state = threading.local()
"""Its `batch` attribute is the batch being predicted. The exporter can trace this, unlike a context variable."""


class TorchvisionGridDeepLab(DeepLab, Reparameterizable):
    def __init__(self, spec: ModelSpec, pretrained: bool) -> None:
        super().__init__(spec, pretrained)
        self.reparameterize()

    def reparameterize(self) -> None:
        """Replace 3×3 convolutions and max pooling with masked versions. Call this again after BatchNorm fusion."""
        for name, module in list(self.named_modules()):
            if type(module) is nn.MaxPool2d:
                self.set_submodule(name, _MaskedMaxPool2d(module.kernel_size, module.stride, module.padding))
            elif type(module) is nn.Conv2d and module.kernel_size == (3, 3):
                self.set_submodule(name, convert_conv(module, _MaskedConv2d))

    @torch.no_grad()
    def predict(self, batch: Batch, threshold: float | None = None, limit: int = 100) -> ModelOutput:
        _thread_state.batch = batch
        try:
            logits = self._compute_logits(self.extract_features(batch), batch).float()
        finally:
            _thread_state.batch = None
        y, x = (self._compute_sample_positions(batch, axis, logits.shape[2 + axis]) for axis in (0, 1))
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3)
        return ModelOutput(semantic_logits=F.grid_sample(logits, grid, align_corners=False))

    def _compute_sample_positions(self, batch: Batch, axis: int, length: int) -> Tensor:
        """Return (B, pixels) `grid_sample` coordinates along `axis` that upsample the valid cells to the image size."""
        sizes = batch.sizes[:, axis, None].float()
        cell_counts = (sizes / self.config.output_stride).ceil()
        centers = (torch.arange(batch.images.shape[2 + axis], device=sizes.device) + 0.5) * (cell_counts / sizes)
        return torch.minimum(centers.clamp(min=0.5), cell_counts - 0.5) * 2 / length - 1


class _MaskedConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(_zero_padding(x))


class _MaskedMaxPool2d(nn.MaxPool2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(_zero_padding(x))


def _zero_padding(x: Tensor) -> Tensor:
    """Zero the cells of `x` outside each unpadded image, to match the zero padding of a convolution."""
    if (batch := getattr(_thread_state, "batch", None)) is None:
        return x
    stride = batch.images.shape[2] // x.shape[2]
    row_mask, column_mask = (make_valid_mask(x.shape[2 + axis], batch.sizes[:, axis], stride) for axis in (0, 1))
    return x * (row_mask[:, None, :, None] & column_mask[:, None, None]).to(x.dtype)
