"""A network's mutable tensors as views of one flat buffer.

Gradient clipping, the optimizer and the EMA then each make one pass over one tensor, at constant addresses.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tercel.models.base import Network

ALIGNMENT = 64


class FlatParameters:
    """Stores a network's parameters and gradients in the flat buffers `values` and `grads`.

    `values` holds the trainable parameters, ordered by parameter group, then BatchNorm's running statistics.
    """

    def __init__(self, network: Network) -> None:
        norms = {path: module for path, module in network.named_modules() if isinstance(module, nn.BatchNorm2d)}
        buffer_names = ("running_mean", "running_var")
        statistics = {f"{path}.{name}": getattr(norm, name) for path, norm in norms.items() for name in buffer_names}
        self._layout: dict[str, tuple[Tensor, int]] = {}
        self._length = 0
        self.groups = [(group, self._assign_offsets(group.parameters)) for group in network.get_parameter_groups()]
        """Each parameter group, with its slice of `values` and `grads`."""
        self.grads = network.pixel_mean.new_zeros(self._length)
        statistics_slice = self._assign_offsets(statistics)
        self.values = self.grads.new_zeros(self._length)
        self.statistics = self.values[statistics_slice]
        for name, view in self.get_views(self.values).items():
            self._layout[name][0].data = view.copy_(self._layout[name][0].detach())
        for name, view in self.get_views(self.grads).items():
            self._layout[name][0].grad = view

    def _assign_offsets(self, tensors: Mapping[str, Tensor]) -> slice:
        """Append `tensors` to the layout, and return the slice that they occupy."""
        start = self._length
        for name, tensor in tensors.items():
            self._layout[name] = tensor, self._length
            self._length += -(-tensor.numel() // ALIGNMENT) * ALIGNMENT
        return slice(start, self._length)

    def get_views(self, buffer: Tensor) -> dict[str, Tensor]:
        """Return views of a `buffer` with the layout of `values` or `grads`, with each tensor's name and strides."""
        layout = ((name, tensor, offset) for name, (tensor, offset) in self._layout.items() if offset < len(buffer))
        return {name: buffer.as_strided(tensor.shape, tensor.stride(), offset) for name, tensor, offset in layout}

    @torch.no_grad()
    def load_buffer(self, buffer: Tensor, tensors: dict[str, Tensor]) -> None:
        """Copy the named `tensors` into their views of `buffer`."""
        for name, view in self.get_views(buffer).items():
            view.copy_(tensors[name])
