"""Inference-only float32 CPU convolution, with weights transformed once into the layout of the fastest algorithm."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tercel.ops import convolution, winograd
from tercel.runtime.torch_internals import pack_onednn_weight, run_onednn_conv_silu

MAX_WINOGRAD_CHANNEL_PRODUCT = 256 * 256
"""The limit on in_channels × out_channels. A wider layer's transformed weights would occupy tens of megabytes."""


class PreparedConv2d(nn.Conv2d):
    """A convolution that caches its transformed weights. Its parameters must not change after the first call."""

    @cached_property
    def _winograd_weight(self) -> Tensor:
        return winograd.prepare_weight(self.weight)

    @cached_property
    def _onednn_weight(self) -> Tensor:
        return pack_onednn_weight(self)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches, so that a copy recomputes them from its parameters."""
        return {name: value for name, value in vars(self).items() if name not in ("_winograd_weight", "_onednn_weight")}

    def supports_input(self, x: Tensor) -> bool:
        """Return whether `run_prepared` accepts `x` in the current autograd and autocast modes."""
        if not convolution.supports_cpu_algorithms(x, self) or not torch.backends.mkldnn.is_available():
            return False
        return x.dtype == torch.float32 and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")

    def run_prepared(self, x: Tensor, apply_silu: bool) -> Tensor:
        """Return the convolution of `x`, followed by SiLU if `apply_silu`."""
        fits_cache = self.in_channels * self.out_channels <= MAX_WINOGRAD_CHANNEL_PRODUCT
        if fits_cache and convolution.is_winograd_faster(x, self, is_prepared=True):
            output = winograd.prepared_conv2d(x, self._winograd_weight, self.bias, self.dilation[0])
        elif apply_silu and not convolution.is_winograd_faster(x, self):
            return run_onednn_conv_silu(self, x, self._onednn_weight)
        else:
            output = convolution.conv2d(x, self, self.weight, self.bias)
        return F.silu(output, inplace=True) if apply_silu else output
