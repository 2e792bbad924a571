"""Device and precision selection."""

import os
import re
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from tercel.config import DeviceConfig, make_range_error
from tercel.distributed.context import DistributedContext, get_local_rank, get_local_world_size, is_under_torchrun
from tercel.errors import ConfigError, ResourceError, make_unknown_choice_error
from tercel.runtime.process_settings import apply_process_settings
from tercel.runtime.torch_internals import has_native_cpu_bf16
from tercel.utils.console import log

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_REINSTALL_TORCH = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/"


@dataclass(frozen=True)
class DeviceContext:
    """A validated device and precision."""

    device: torch.device
    precision: str
    threads: int | None = None
    distributed: DistributedContext = field(default_factory=DistributedContext)
    """This process's rank in the job."""

    @classmethod
    def from_config(cls, config: DeviceConfig) -> "DeviceContext":
        device = _select_device(config.device)
        if config.threads is not None and config.threads < 1:
            raise make_range_error("threads", config.threads, "at least 1")
        precision = _select_precision(device) if config.precision == "auto" else config.precision
        return cls(device, precision, config.threads)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def set_seed(self, *key: int) -> None:
        """Seed the generators of the CPU and this device from `key`. Other devices are unaffected."""
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def autocast(self) -> AbstractContextManager[Any]:
        # A cast cached from before a CUDA graph's capture would freeze the weights in it.
        is_mixed_precision = self.precision != "fp32"
        dtype = self.dtype if is_mixed_precision else None
        return torch.autocast(self.device.type, dtype, enabled=is_mixed_precision, cache_enabled=False)

    def apply_process_settings(self, tune_allocator: bool = True) -> AbstractContextManager[None]:
        """Apply the thread count, current GPU and, if `tune_allocator`, the allocator's options in the context."""
        return apply_process_settings(self.device, self.threads, tune_allocator)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def _make_device_error(device_names: str, problem: str) -> ConfigError:
    return ConfigError(f"--device {device_names}{problem}", parameter="device", value=device_names)


def check_devices(names: str) -> None:
    """Raise `ConfigError` unless the comma-separated `names` are distinct GPUs or are all "cpu"."""
    devices = [_resolve_device(name.strip()) for name in names.split(",")]
    gpus = {device for device in devices if device.type == "cuda"}
    if len(gpus) < len(devices) and any(device.type != "cpu" for device in devices):
        raise _make_device_error(names, " must list different GPUs, such as 0,1, or only CPUs, such as cpu,cpu.")


def get_job_device(setting: str, is_from_file: bool = False) -> str:
    """Return the `device` setting for a rank of a torchrun job, so that the ranks of a node get one GPU each.

    A `setting` of GPU 0 maps to the local rank's GPU, as does a list with fewer GPUs than ranks if `is_from_file`,
    since all ranks read the same file. Any other index is kept, because the caller may have set it per rank.
    """
    indices = [name.strip().removeprefix("cuda:") for name in setting.split(",")]
    if len(indices) >= get_local_world_size():
        return setting
    if is_from_file and set(indices) == {"cpu"}:
        return "cpu"
    is_shared = indices == ["0"] or (is_from_file and all(index.isdecimal() for index in indices))
    if not is_shared or torch.cuda.device_count() < 2:  # CUDA_VISIBLE_DEVICES may assign each rank its own GPU 0.
        return setting
    if get_local_rank() == 0:
        log.info(f"--device {setting} has too few GPUs for {get_local_world_size()} ranks. Local rank i uses GPU i.")
    return "cuda"


def _select_device(setting: str) -> torch.device:
    """Return this process's device. Under torchrun, the local rank indexes the comma-separated `setting`."""
    if "," not in setting:
        return _resolve_device(setting)
    if not is_under_torchrun():
        raise _make_device_error(setting, ": only `train` and `eval` use several devices. Specify one device.")
    check_devices(setting)
    if get_local_rank() >= len(devices := setting.split(",")):
        raise _make_device_error(setting, f" has no device for local rank {get_local_rank()}. Use --device auto.")
    return _resolve_device(devices[get_local_rank()].strip())


def _resolve_device(name: str) -> torch.device:
    make_error = partial(ResourceError, parameter="device", value=name)
    if name == "auto":
        # MPS is never the default: torch has computed wrong gradients there without an error.
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and (problem := _diagnose_missing_cuda()):
            log.warning(f"Using the CPU. {problem}")
        elif name == "cuda" and not is_under_torchrun() and (problem := _diagnose_missing_kernels(0)):
            log.warning(f"Using the CPU. {problem}")
            name = "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise make_error("--device mps: torch detects no Apple GPU. Use --device cpu.")
        return torch.device("mps")
    gpu_index = str(get_local_rank()) if name == "cuda" else name.removeprefix("cuda:")
    if not gpu_index.isdecimal():
        hint = "Specify auto, cpu, cuda, mps or GPU indices."
        raise make_unknown_choice_error("device", name, ["auto", "cpu", "cuda", "mps"], hint)
    if not torch.cuda.is_available() or int(gpu_index) >= torch.cuda.device_count():
        gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        remedy = None if gpu_count else _diagnose_missing_cuda()
        if gpu_count and is_under_torchrun():
            remedy = f"Start torchrun with --nproc-per-node {gpu_count} and --device auto."
        remedy = remedy or "Use --device auto or cpu."
        raise make_error(f"There is no GPU {gpu_index}: torch detects {gpu_count} CUDA GPUs. {remedy}")
    if problem := _diagnose_missing_kernels(int(gpu_index)):
        raise make_error(f"{problem}\nTo run on the CPU, pass --device cpu.")
    return torch.device("cuda", int(gpu_index))


def _diagnose_missing_cuda() -> str | None:
    """Return why torch finds no GPU although an NVIDIA driver is installed, or None if that is expected."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.version.cuda is None:
        remedy = f"To use the GPU, run: {_REINSTALL_TORCH}cu130 (cu126 for compute capability below 7.5)"
        return f"This machine has an NVIDIA driver, but the installed torch is a CPU-only build. {remedy}"
    remedy = f"If nvidia-smi shows an older CUDA version, update the driver, or run: {_REINSTALL_TORCH}cu126"
    return f"This machine has an NVIDIA driver, but torch cannot start CUDA {torch.version.cuda}. {remedy}"


def _diagnose_missing_kernels(gpu_index: int) -> str | None:
    """Return why the installed torch cannot run on GPU `gpu_index` and the remedy, or None if it can."""
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # ROCm
        return None
    major, minor = torch.cuda.get_device_capability(gpu_index)
    capability = 10 * major + minor
    # A binary (sm) runs on later GPUs of its major version, and PTX (compute) on all later GPUs.
    versions = [int(version) for target, version in targets if target == "compute" or int(version) // 10 == major]
    if any(version <= capability for version in versions):
        return None
    remedy = f"To use it, run: {_REINSTALL_TORCH}{'cu126' if capability < 75 else 'cu130'}"
    gpu_text = f"GPU {gpu_index} ({torch.cuda.get_device_name(gpu_index)}, compute capability {major}.{minor})"
    remedy = remedy if capability >= 50 else "No build of torch supports a compute capability below 5.0."
    return f"torch {torch.__version__} has no kernels for {gpu_text}. {remedy}"


def _select_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    # oneDNN also runs bf16 on plain AVX-512, but by emulation, which is slower than fp32.
    return "bf16" if device.type == "cpu" and has_native_cpu_bf16() else "fp32"
