"""BatchNorm with statistics over the images of all ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from tercel.distributed.context import DistributedContext
from tercel.models.layers import get_norm_activation


class SyncBatchNorm2d(nn.SyncBatchNorm, nn.BatchNorm2d):
    """Replaces `norm` and shares its tensors. It adds a CPU implementation, which `nn.SyncBatchNorm` lacks."""

    def __init__(self, norm: nn.BatchNorm2d, distributed: DistributedContext) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(norm, name))
        self.act, self.distributed = get_norm_activation(norm), distributed

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self._normalize_on_cpu(x) if self.training and x.is_cpu else super().forward(x))

    def _normalize_on_cpu(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        x_fp32 = x.float()
        variance, mean = (moment.double() for moment in torch.var_mean(x_fp32, (0, 2, 3), correction=0))
        local_sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * x[:, 0].numel()
        count, total, square_total = _AllReduceSum.apply(local_sums, self.distributed)
        mean, variance = (total / count).float(), (square_total / count - (total / count) ** 2).float()
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (count / (count - 1)).float(), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None, None], x_fp32 - mean[:, None, None], scale[:, None, None]).to(x.dtype)


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, distributed: DistributedContext) -> Tensor:
        ctx.distributed, total = distributed, tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce_sum(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduceSum.apply(grad, ctx.distributed), None


def convert_sync_batch_norm(network: nn.Module, distributed: DistributedContext) -> bool:
    """Replace each training-mode BatchNorm of `network` with `SyncBatchNorm2d`. Return whether any was replaced."""
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.BatchNorm2d) and module.training:
            network.set_submodule(name, replacements.setdefault(module, SyncBatchNorm2d(module, distributed)))
    return bool(replacements)
