"""CUDA graph capture. It is a separate class so that CPU tests can substitute a fake recorder."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

GraphFunction = Callable[[], None]

_capture_lock = threading.Lock()


@contextmanager
def _guard_capture() -> Iterator[None]:
    """Block concurrent captures and garbage collection. Either a second capture or freeing a graph aborts a capture."""
    with _capture_lock:
        gc_was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if gc_was_enabled:
                gc.enable()


class CudaGraphRecorder:
    """Captures graphs in one memory pool. Warm-up uses the capture stream, because libraries keep state per stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: GraphFunction) -> None:
        """Run `function` eagerly on the capture stream."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            function()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def capture(self, function: GraphFunction) -> GraphFunction:
        """Capture `function` without executing its kernels, and return the function that replays the graph."""
        graph = torch.cuda.CUDAGraph()
        # Loader threads pin memory during capture, which the default (global) error mode rejects.
        with (
            _guard_capture(),
            torch.cuda.device(self._device),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            function()
        return graph.replay

    def is_memory_low(self) -> bool:
        """Return whether free device memory is less than three times this process's reserved memory."""
        return 3 * torch.cuda.memory_reserved(self._device) > torch.cuda.mem_get_info(self._device)[0]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def release(self) -> None:
        """Free the memory of graphs that are no longer referenced."""
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()
