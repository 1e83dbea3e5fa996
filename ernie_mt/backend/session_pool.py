"""Data parallelism over threads that share a session's variables.

Few of Paddle's CPU operators are multithreaded, so a model runs faster on several inputs at once.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import wait
from math import ceil

from ernie_mt.backend.session import Session

MAX_WORKERS = 16  # Each holds the activations of its own input.


class SessionPool:
    """Divides `session`'s threads among up to `max_workers` workers.

    On a GPU, or with threads for only one worker, that worker is `session` itself.
    """

    def __init__(self, session: Session, max_workers: int = MAX_WORKERS) -> None:
        worker_threads = ceil(session.threads / max_workers)
        count = 1 if session.on_gpu else session.threads // worker_threads
        self.session, self.workers = session, [session]
        if count > 1:
            self.workers = [session.create_worker(index, worker_threads) for index in range(count)]

    def __len__(self) -> int:
        return len(self.workers)

    def map[Item, Result](
        self, function: Callable[[Session, Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Return `function(worker, item)` for each of `items`, which are assigned round-robin.

        A single item runs on the session itself, with all its threads.
        """
        items, count = list(items), len(self)
        if len(items) == 1 or count == 1:
            return [function(self.session, item) for item in items]

        def run_worker(index: int) -> list[Result]:
            return [function(self.workers[index], item) for item in items[index::count]]

        futures = [self.session.thread_pool.submit(run_worker, index) for index in range(1, count)]
        try:
            by_worker = [run_worker(0), *(future.result() for future in futures)]
        finally:
            wait(futures)
        return [by_worker[index % count][index // count] for index in range(len(items))]
