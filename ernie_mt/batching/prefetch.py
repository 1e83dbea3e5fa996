"""Prefetching on a thread, which overlaps with the executor because that releases the GIL."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

PREFETCH_DEPTH = 3


def prefetch[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items` in order, computing up to PREFETCH_DEPTH of them ahead on a thread.

    An exception from `items` is raised in the consumer. An item that is None ends the iteration.
    """

    def get_next_item() -> Item | None:
        return next(items, None)

    executor = ThreadPoolExecutor(1, "prefetch")
    try:
        futures = deque(executor.submit(get_next_item) for _ in range(PREFETCH_DEPTH))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(get_next_item))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
