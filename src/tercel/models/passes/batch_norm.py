"""Passes over BatchNorm layers and the convolutions that feed them.

A module declares its pairs in `conv_norm_pairs`, which maps a convolution's name to that of the norm that follows it.
"""

import torch
from torch import nn

from tercel.models.layers import FoldedConv2d, FrozenBatchNorm2d, GroupNorm


def find_conv_norm_pairs(root: nn.Module) -> dict[str, str]:
    """Return the names, relative to `root`, of each convolution and its BatchNorm (trainable or frozen)."""
    pairs = {}
    for name, module in root.named_modules():
        prefix = f"{name}." if name else ""
        for conv_name, norm_name in getattr(module, "conv_norm_pairs", {}).items():
            if isinstance(module.get_submodule(norm_name), nn.BatchNorm2d | FrozenBatchNorm2d):
                pairs[prefix + conv_name] = prefix + norm_name
    return pairs


def find_batch_norms(root: nn.Module) -> dict[str, nn.BatchNorm2d]:
    return {name: module for name, module in root.named_modules() if isinstance(module, nn.BatchNorm2d)}


def freeze_and_fold_batch_norm(root: nn.Module) -> None:
    """Freeze every BatchNorm, and fold each paired one into its convolution, which remains trainable."""
    conv_names = {norm_name: conv_name for conv_name, norm_name in find_conv_norm_pairs(root).items()}
    for name, norm in find_batch_norms(root).items():
        root.set_submodule(name, frozen_norm := FrozenBatchNorm2d(norm))
        if name in conv_names:
            conv = root.get_submodule(conv_names[name])
            assert isinstance(conv, nn.Conv2d)
            root.set_submodule(conv_names[name], FoldedConv2d.from_conv(conv, frozen_norm))


def replace_batch_norm_with_group_norm(root: nn.Module) -> None:
    for name, norm in find_batch_norms(root).items():
        root.set_submodule(name, GroupNorm(norm))


@torch.no_grad()
def rescale_conv_weights(root: nn.Module) -> None:
    """Scale large convolution weights down to He-initialization size, and compensate in the following BatchNorm.

    The outputs do not change. Some pretraining recipes yield weights seven times larger than others, which lowers the
    effective learning rate; after this pass, one learning rate applies to all recipes.
    """
    for conv_name, norm_name in find_conv_norm_pairs(root).items():
        conv, norm = (root.get_submodule(name) for name in (conv_name, norm_name))
        assert isinstance(conv, nn.Conv2d) and isinstance(norm.running_var, torch.Tensor)
        factor = ((2 / conv.weight[0].numel()) / conv.weight.square().mean()).sqrt().clamp(max=1)
        for tensor in (conv.weight, conv.bias, norm.running_mean):
            if isinstance(tensor, torch.Tensor):
                tensor.mul_(factor)
        norm.running_var.add_(norm.eps).mul_(factor**2).sub_(norm.eps)  # type: ignore[arg-type]
        if isinstance(norm, FrozenBatchNorm2d):
            norm.update_scale_and_shift()
