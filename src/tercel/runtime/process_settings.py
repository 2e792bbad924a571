"""Process-wide settings that speed up a long computation."""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MIN_SECONDS_TO_TRIM = 5
"""After a shorter computation, freed blocks are retained, so that the next call does not page-fault on them."""
_allocator_lock = threading.Lock()


@contextmanager
def apply_process_settings(device: torch.device, thread_count: int | None, tune_allocator: bool) -> Iterator[None]:
    """Set `thread_count`, the CUDA `device` and, if `tune_allocator`, allocator options. Restore them on exit."""
    with ExitStack() as stack:
        if thread_count:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(thread_count)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        elif device.type == "cpu":
            # oneDNN compiles each layer per input shape, and its default cache holds about six shapes. It reads these
            # variables once, at the process's first convolution, so they are not restored.
            for variable_name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(variable_name, "8192")
            if tune_allocator:
                stack.enter_context(_retain_freed_memory())
        yield


@contextmanager
def _retain_freed_memory() -> Iterator[None]:
    """Stop glibc from unmapping freed blocks, which page-fault on reuse. Nested calls have no effect."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_MAX_" in os.environ or not _allocator_lock.acquire(False):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    start_time = time.monotonic()
    try:
        yield
    finally:  # Restore the values that glibc's dynamic thresholds converge to.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        _allocator_lock.release()
        if time.monotonic() - start_time > _MIN_SECONDS_TO_TRIM:
            libc.malloc_trim(0)
