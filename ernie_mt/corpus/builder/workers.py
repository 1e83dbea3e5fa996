"""Maps a function over a stream of batches in worker processes, preserving their order."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import loky

from ernie_mt.utils.processes import exit_with_parent

_MIN_PARALLEL_BATCHES = 8  # With fewer, starting the workers costs more than it saves.

_worker_function: Callable[[Any], Any]


def map_in_order[Item, Result](
    function: Callable[[Item], Result], batches: Iterator[Item], worker_count: int | None
) -> Iterator[Result]:
    """Yield `function(batch)` for each of `batches`.

    Args:
        function: Pickled once for each worker, so it may hold a tokenizer.
        worker_count: The number of processes; None for one on each core.
    """
    worker_count = worker_count or loky.cpu_count()
    head = list(islice(batches, _MIN_PARALLEL_BATCHES))
    if worker_count == 1 or len(head) < _MIN_PARALLEL_BATCHES:
        yield from map(function, chain(head, batches))
        return
    # Unlike multiprocessing, loky neither forks Paddle's threads nor re-runs the caller's script.
    pool = loky.ProcessPoolExecutor(worker_count, initializer=_start_worker, initargs=(function,))
    try:
        pending: deque[loky.Future] = deque()
        for batch in chain(head, batches):
            pending.append(pool.submit(_run_in_worker, batch))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    exit_with_parent()
    gc.set_threshold(1_000_000)  # A batch allocates a tuple for each token, and none is in a cycle.
    _worker_function = function


def _run_in_worker(batch: Any) -> Any:
    return _worker_function(batch)
