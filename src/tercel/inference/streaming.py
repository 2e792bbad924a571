"""Order-preserving batching of a stream of any length, in bounded memory."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from tercel.errors import TercelError
from tercel.utils.concurrency import MAX_BUFFERED_BYTES, Item, Result, iterate_until_error

Key = TypeVar("Key", bound=Hashable)

MAX_PENDING_ITEMS = 128


def map_in_batches(
    function: Callable[[list[Item]], list[Result]],
    items: Iterable[Item],
    get_key: Callable[[Item], Key],
    get_batch_size: Callable[[Key], int],
    get_nbytes: Callable[[Item], int],
) -> Iterator[Result]:
    """Yield each item's result in order, calling `function` on up to `get_batch_size(key)` items with the same key.

    Items are buffered by key, within `MAX_PENDING_ITEMS` and `MAX_BUFFERED_BYTES`, so that mixed keys fill batches.
    """
    batches: dict[Key, dict[int, Item]] = {}
    results: dict[int, Result] = {}
    queue: deque[tuple[int, Key, int]] = deque()
    errors: list[TercelError] = []
    pending_bytes = 0

    def flush_batch(key: Key) -> None:
        batch = batches.pop(key)
        results.update(zip(batch, function(list(batch.values())), strict=True))

    def pop_oldest_result() -> Result:
        nonlocal pending_bytes
        index, key, nbytes = queue.popleft()
        pending_bytes -= nbytes
        if index not in results:
            flush_batch(key)
        return results.pop(index)

    for index, item in enumerate(iterate_until_error(items, errors)):
        queue.append((index, key := get_key(item), get_nbytes(item)))
        pending_bytes += queue[-1][2]
        batches.setdefault(key, {})[index] = item
        if len(batches[key]) >= get_batch_size(key):
            flush_batch(key)
        while queue and (
            queue[0][0] in results or len(queue) > MAX_PENDING_ITEMS or pending_bytes > MAX_BUFFERED_BYTES
        ):
            yield pop_oldest_result()
    while queue:
        yield pop_oldest_result()
    if errors:
        raise errors[0]
