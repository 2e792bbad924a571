"""Passes that convert a trainable model to a faster, inference-only one."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from tercel.models.layers import compute_scale_and_shift, convert_conv, fold_scale_and_shift, get_norm_activation
from tercel.models.passes.batch_norm import find_conv_norm_pairs
from tercel.ops.prepared_conv import PreparedConv2d

ModuleType = TypeVar("ModuleType", bound=nn.Module)


class Reparameterizable(nn.Module):
    """A module that changes its structure for inference, after its BatchNorm layers have been fused."""

    def reparameterize(self) -> None:
        raise NotImplementedError


def fuse_network(network: ModuleType, dtype: torch.dtype = torch.float32) -> ModuleType:
    """Return an inference-only copy of `network`, with fused norms and branches, and with weights in `dtype`."""
    network = copy.deepcopy(network).eval()
    fuse_conv_bn(network)
    for module in reversed(list(network.modules())):  # children before parents
        if isinstance(module, Reparameterizable):
            module.reparameterize()
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.to(dtype)
    return network.to(memory_format=torch.channels_last).requires_grad_(False)


@torch.no_grad()
def fuse_conv_bn(root: nn.Module) -> None:
    """Merge each paired BatchNorm into its convolution's parameters, and leave only the norm's activation."""
    for conv_name, norm_name in find_conv_norm_pairs(root).items():
        conv: Any = root.get_submodule(conv_name)
        fused_conv, norm = convert_conv(conv, nn.Conv2d), root.get_submodule(norm_name)
        parameters = fold_scale_and_shift(conv, *compute_scale_and_shift(norm))
        fused_conv.weight, fused_conv.bias = (nn.Parameter(value.clone()) for value in parameters)
        root.set_submodule(conv_name, fused_conv)
        root.set_submodule(norm_name, get_norm_activation(norm))


def prepare_conv_weights(root: nn.Module) -> None:
    """Replace each `nn.Conv2d` in `root` with a `PreparedConv2d`. The parameters must not change afterwards."""
    for name, module in list(root.named_modules()):
        if type(module) is nn.Conv2d:
            root.set_submodule(name, convert_conv(module, PreparedConv2d))
