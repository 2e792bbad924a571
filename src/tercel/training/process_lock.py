"""Mutual exclusion of `train` calls in threads, which share torch's random generators and thread settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class ProcessLock:
    """A lock that a run holds except during callbacks, which may start or wait for another run.

    Another run can therefore execute between any two steps. Results are unaffected: each step is seeded separately.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._run_count = self._caller_thread_count = 0

    @contextmanager
    def hold(self) -> Iterator[int | None]:
        """Acquire the lock. Yield torch's original thread count if another run is in progress, or else None."""
        with self._lock:
            is_first = self._run_count == 0
            if is_first:
                self._caller_thread_count = torch.get_num_threads()
            self._run_count += 1
            try:
                yield None if is_first else self._caller_thread_count
            finally:
                self._run_count -= 1

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Release the lock temporarily. Call this within `hold`."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()


process_lock = ProcessLock()
