"""Selection of the kernels behind the custom operators: Triton on CUDA, else the reference implementation."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch

from tercel.ops import reference_kernels
from tercel.utils.console import log


@cache
def has_triton(device: torch.device) -> bool:
    """Return whether Triton runs on `device`. It also needs a C compiler, so this launches test kernels."""
    if device.type != "cuda":
        return False
    try:
        from tercel.ops import triton_kernels

        triton_kernels.nms(torch.zeros(1, 1, 4, device=device), torch.ones(1, 1, dtype=torch.bool, device=device), 0.5)
        table, planes = torch.zeros(2, 16, device=device), torch.ones(1, 3, dtype=torch.int64, device=device)
        triton_kernels.roi_align(table, table[:1, :4], planes, 2)
    except Exception as error:  # a missing compiler, driver library or GPU feature each raise a different type
        log.warning(f"Triton failed on {device} ({error}). Using slower PyTorch operators, without CUDA graphs.")
        return False
    return True


def get_kernels(device: torch.device) -> ModuleType:
    """Return the module that implements `nms`, `roi_align` and `roi_align_backward` on `device`."""
    if has_triton(device):
        from tercel.ops import triton_kernels

        return triton_kernels
    return reference_kernels


def requires_static_shapes(device: torch.device) -> bool:
    """Return whether shapes on `device` must not depend on tensor values: always, except in eager mode on a CPU."""
    return device.type != "cpu" or torch.compiler.is_compiling()


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which operators compute in the dtype of their inputs."""
    is_enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_enabled else nullcontext()
