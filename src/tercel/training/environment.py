"""The software and hardware information that is needed to reproduce a run."""

import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from tercel import __version__
from tercel.runs.directory import RunDirectory
from tercel.runs.format_version import FORMAT_VERSION
from tercel.runtime.device import DeviceContext
from tercel.utils.console import format_command


def collect_environment(device_context: DeviceContext) -> dict[str, str]:
    device, program = device_context.device, Path(sys.argv[0]) if sys.argv else Path()
    # The arguments of a user's script may contain secrets, so only those of the Tercel CLI are recorded.
    is_cli = program.stem == "tercel" or program.parent.name == "tercel"
    return ({"command": format_command(*sys.argv[1:])} if is_cli else {}) | {
        "tercel_format": str(FORMAT_VERSION),
        "tercel": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "timm": version("timm"),
        "system": platform.platform(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": device_context.precision,
        "ranks": str(device_context.distributed.world_size),
        "threads": str(torch.get_num_threads()),
    }


def read_recorded_thread_count(run_path: Path, world_size: int) -> int | None:
    """Return the CPU thread count recorded in `run_path`, or None if this machine does not support it.

    The thread count affects floating-point rounding.
    """
    environment = RunDirectory(run_path).read_environment()
    is_supported = environment.get("ranks") == str(world_size) and int(environment["threads"]) <= (os.cpu_count() or 1)
    return int(environment["threads"]) if is_supported and environment["device"] == "cpu" else None
