"""The timer of a benchmark worker: a process that warms up, then times one round for each line on standard input.

A worker calls `record_step` after each step of an endless loop, so it can be a library's own loop with one callback.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

HAS_GPU = torch.cuda.is_available()


def get_peak_gigabytes():
    if HAS_GPU:
        return torch.cuda.max_memory_reserved() / 1e9
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1e6


def get_synchronized_time():
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class RoundTimer:
    """Create this after the imports: start-up time and memory are measured from its construction."""

    def __init__(self):
        self.job = SimpleNamespace(**json.loads(sys.argv[1]))
        self._driver_pipe = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._report_and_wait({})
        self._initial_gigabytes, self._steps = get_peak_gigabytes(), self._time_rounds(time.perf_counter())

    def record_step(self, *_):
        next(self._steps)

    def repeat_step(self, run_step):
        while True:
            run_step()
            self.record_step()

    def _report_and_wait(self, result):
        """Send `result` to run.py, and block until it starts the next round."""
        print(json.dumps(result), file=self._driver_pipe)
        if not sys.stdin.readline():
            os._exit(0)

    def _time_rounds(self, start):
        job = self.job
        yield from range(job.warmup_steps - 1)
        result = {"startup": get_synchronized_time() - start}
        if HAS_GPU:  # Exclude cuDNN autotuning, which allocates all available memory.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        while True:
            self._report_and_wait(result)
            yield from range(job.untimed_steps)  # Drain the batches that were prefetched during the pause.
            start = get_synchronized_time()
            yield from range(job.steps)
            rate = job.steps * job.batch / (get_synchronized_time() - start)
            result = {"rate": rate, "memory": get_peak_gigabytes() - self._initial_gigabytes}
