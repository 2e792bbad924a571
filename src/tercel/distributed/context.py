"""Process groups and collectives. A single process is a job with world size 1."""

import atexit
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tercel.distributed.network_interface import find_gloo_interface
from tercel.errors import ResourceError
from tercel.utils.console import use_log_level

COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""The timeout is long because a rank may be validating a large dataset. A terminated rank is detected immediately."""

T = TypeVar("T")


class RankLostError(ResourceError):
    """A collective failed because another rank failed or exited."""


def is_under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if is_under_torchrun() else 0


def get_local_world_size() -> int:
    """Return the number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", get_local_rank() + 1)) if is_under_torchrun() else 1


@dataclass(frozen=True)
class DistributedContext:
    """A rank and its collectives, which all ranks must call in the same order."""

    rank: int = 0
    world_size: int = 1
    cpu_group: Any = None
    """A Gloo group for Python values, so that exchanging them never synchronizes a GPU."""

    def __deepcopy__(self, _: Any) -> "DistributedContext":
        return self

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        if self.world_size > 1:
            with _translate_collective_error():
                dist.all_reduce(tensor)

    def all_reduce_max(self, *values: int) -> list[int]:
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        with _translate_collective_error():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.cpu_group)
        return tensor.tolist()

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's `value`."""
        values = [value]
        if self.world_size > 1:
            with _translate_collective_error():
                dist.broadcast_object_list(values, 0, self.cpu_group, torch.device("cpu"))
        return values[0]

    def gather_object(self, value: T) -> list[T]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        values = [value] * self.world_size if self.is_main_process else None
        if self.world_size > 1:
            with _translate_collective_error():
                dist.gather_object(value, values, 0, self.cpu_group)
        return values or []

    @contextmanager
    def local_main_process_first(self) -> Iterator[None]:
        """Run the context on local rank 0 first, so that it populates the caches that the node's other ranks read."""
        if get_local_rank():
            self.barrier()
        yield
        if not get_local_rank():
            self.barrier()


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join the job that torchrun or the caller has set up, if any. Only rank 0 logs within the context."""
    if not (is_under_torchrun() or (dist.is_available() and dist.is_initialized())):
        yield DistributedContext()
        return
    is_multi_node = int(os.environ.get("WORLD_SIZE", 1)) > get_local_world_size()
    if is_multi_node and (interface_name := find_gloo_interface()):
        os.environ["GLOO_SOCKET_IFNAME"] = interface_name
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" and sys.platform != "win32" else "gloo"
        with _explain_connection_error(backend):
            dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
        atexit.register(_destroy_process_group)
    with _explain_connection_error("gloo"):
        context = DistributedContext(dist.get_rank(), dist.get_world_size(), _get_cpu_group(dist.group.WORLD))
    try:
        with use_log_level(logging.NOTSET if context.is_main_process else logging.ERROR):
            yield context
    except BaseException:
        atexit.unregister(_destroy_process_group)  # It would deadlock with ranks that wait in a collective.
        raise


@contextmanager
def _explain_connection_error(backend: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        env_name = f"{backend.upper()}_SOCKET_IFNAME"
        remedy = (
            f"Check that every node reaches MASTER_ADDR ({os.environ.get('MASTER_ADDR', 'unset')}), and set {env_name} "
            f"(now {os.environ.get(env_name, 'unset')}) to a network interface that connects the nodes."
        )
        if "Duplicate GPU" in str(error):
            remedy = "Each rank requires its own GPU: pass --device auto, and start at most one rank per GPU."
        reason = " ".join(str(error).split("\nException raised from")[0].split())[:500]
        message = f"Failed to connect the ranks with {backend}: {reason}\n{remedy}"
        raise ResourceError(message, parameter=env_name, value=os.environ.get(env_name)) from None


@cache
def _get_cpu_group(world_group: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


def _destroy_process_group() -> None:
    """Destroy the process group at exit only: torchrun cannot reinitialize it, and a script may call `train` twice."""
    _get_cpu_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _translate_collective_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0][:200]
        raise RankLostError(f"Rank {dist.get_rank()} aborted because another rank failed or exited: {reason}") from None
