"""An ordered, bounded map over a thread pool."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tercel.errors import TercelError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PREFETCHED_ITEMS = 48
"""The item count of three GPU batches, so that the worker threads are not idle while a batch runs."""
MAX_BUFFERED_BYTES = 256 << 20


def get_default_worker_count() -> int:
    return min(os.cpu_count() or 1, 8)


def iterate_until_error(items: Iterable[Item], errors: list[TercelError]) -> Iterator[Item]:
    """Yield `items`. A `TercelError` is appended to `errors`, so that the caller can finish earlier items first."""
    try:
        yield from items
    except TercelError as error:
        errors.append(error)


def prefetch_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    get_nbytes: Callable[[Item], int] | None = None,
    workers: int | None = None,
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order, computing ahead in threads. An error is raised at its item's position.

    Args:
        function: Must be safe to call from any thread.
        items: Consumed lazily, in the calling thread.
        get_nbytes: Estimates an item's memory. With it, up to `MAX_PREFETCHED_ITEMS` items are pending, within
            `MAX_BUFFERED_BYTES`. Without it, one item per worker is pending.
        workers: The thread count. Default: `get_default_worker_count()`.
    """
    workers = workers or get_default_worker_count()
    max_pending = MAX_PREFETCHED_ITEMS if get_nbytes else workers
    pool = ThreadPoolExecutor(workers, thread_name_prefix="tercel")
    pending_futures: deque[tuple[Future[Result], int]] = deque()
    errors: list[TercelError] = []
    pending_bytes = 0
    try:
        for item in iterate_until_error(items, errors):
            pending_futures.append((pool.submit(function, item), get_nbytes(item) if get_nbytes else 0))
            pending_bytes += pending_futures[-1][1]
            while pending_futures and (len(pending_futures) > max_pending or pending_bytes > MAX_BUFFERED_BYTES):
                pending_bytes -= pending_futures[0][1]
                yield pending_futures.popleft()[0].result()
        while pending_futures:
            yield pending_futures.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
    if errors:
        raise errors[0]
