"""Iteration helpers."""

from collections.abc import Callable, Iterable, Iterator


def batch_by_size[Item](
    items: Iterable[Item], get_size: Callable[[Item], int], min_size: int
) -> Iterator[list[Item]]:
    """Yield consecutive `items` in batches, each ended by the item that reaches `min_size`."""
    batch, batch_size = [], 0
    for item in items:
        batch.append(item)
        batch_size += get_size(item)
        if batch_size >= min_size:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch
