"""Plans block-sparse attention over packed tokens, so that its cost follows the example lengths.

Each query attends to one range of keys: its example, narrowed by the layer's window. Queries with
nearly the same keys form a tile. Tiles of similar size are padded into a group, which the graph
computes as one batched matmul.
"""

from typing import NamedTuple

import numpy as np

Feeds = dict[str, np.ndarray]

_MIN_TILE_QUERIES = 16


class TilePlan(NamedTuple):
    """The attention pattern of one or more layers, and the feeds that describe it."""

    name: str  # The prefix of the feed names.
    window: int | None  # Keys on each side of a query; None for the whole example.
    strided: bool  # Whether the outputs are only the rows that heads read.
    fixed_tiles: int | None = None  # The tile count, with --fixed_shapes.
    flash: bool = False  # The flash attention kernel takes only the ranges, and tiles them itself.

    @property
    def has_strided_queries(self) -> bool:
        """Flash attention takes every token as a query, even in a strided layer."""
        return self.strided and not self.flash

    @property
    def group_count(self) -> int:
        """The number of tile groups."""
        return 3 if self.window is None else 1

    @property
    def tile_queries(self) -> int:
        """The maximum number of queries in a tile of windowed attention."""
        assert self.window is not None
        return get_queries_per_tile(self.window)

    def get_feed_shapes(self, token_count: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each feed by name, with -1 for a dynamic dimension."""
        if self.flash:
            return {f"{self.name}_seen_by": (token_count, 2)}
        tile_count = query_count = key_count = -1
        if self.fixed_tiles is not None and self.window is not None:
            tile_count, query_count = self.fixed_tiles, self.tile_queries
            key_count = query_count + 2 * self.window
        shapes: dict[str, tuple[int, ...]] = {f"{self.name}_slots": (token_count,)}
        for group in range(self.group_count):
            shapes[f"{self.name}_keys_{group}"] = (tile_count, key_count)
            for part in ("queries", "from", "to"):
                shapes[f"{self.name}_{part}_{group}"] = (tile_count, query_count)
        return shapes

    def build_feeds(self, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Feeds:
        """Build the feeds of one micro-batch.

        Args:
            rows: [queries] each query's row in the packed tokens.
            starts, stops: [queries] the row range of each query's example.

        Returns:
            For each group, `keys` [tiles, keys] holds key rows, and `queries` [tiles, queries]
            indices into `rows`; `from` and `to` [tiles, queries] are each query's range within its
            tile's keys. `slots` [queries] locates each query in the flattened groups. With `flash`
            there is only `seen_by` [queries, 2], each range's stop and start.
        """
        if self.window is None:
            tile_ids = starts
        else:
            tile_ids = rows // self.tile_queries
            starts = np.maximum(starts, rows - self.window)
            stops = np.minimum(stops, rows + self.window + 1)
        if self.flash:  # The mask is symmetric, so a row's key range is also its query range.
            return {f"{self.name}_seen_by": np.stack([stops, starts], axis=1)}

        order = np.argsort(tile_ids, kind="stable")
        tile_offsets = np.flatnonzero(np.diff(tile_ids[order], prepend=-1))  # Into `order`.
        query_counts = np.diff(tile_offsets, append=len(rows))
        first_keys = np.minimum.reduceat(starts[order], tile_offsets)
        key_counts = np.maximum.reduceat(stops[order], tile_offsets) - first_keys

        feeds: Feeds = {}
        slots = np.empty(len(rows), np.int64)
        slot_offset = 0
        for group, tiles in enumerate(_group_tiles(key_counts, self.group_count)):
            size = self.tile_queries if self.fixed_tiles else query_counts[tiles].max(initial=1)
            is_valid = np.arange(size) < query_counts[tiles, None]  # [tiles, queries]
            queries = order[np.where(is_valid, tile_offsets[tiles, None] + np.arange(size), 0)]
            first_key = first_keys[tiles, None]
            keys = first_key + np.arange(key_counts[tiles].max(initial=1))
            feeds[f"{self.name}_queries_{group}"] = queries
            feeds[f"{self.name}_keys_{group}"] = np.minimum(keys, stops.max() - 1)
            for part, bounds in (("from", starts), ("to", stops)):
                feeds[f"{self.name}_{part}_{group}"] = is_valid * (bounds[queries] - first_key)
            slots[queries[is_valid]] = slot_offset + np.flatnonzero(is_valid)
            slot_offset += max(is_valid.size, 1)  # An empty group is padded to one slot.
        return feeds | {f"{self.name}_slots": slots}


def get_queries_per_tile(window: int) -> int:
    """Return the tile size for attention over `window` keys on each side."""
    return max(_MIN_TILE_QUERIES, window // 2)


def _group_tiles(key_counts: np.ndarray, group_count: int) -> list[np.ndarray]:
    """Return the tile indices as one group, or as the three groups that minimize padding."""
    tile_count = len(key_counts)
    if group_count == 1:
        return [np.arange(tile_count)]
    order = np.argsort(key_counts, kind="stable")
    sizes, counts = np.unique(key_counts, return_counts=True)
    area, ends = sizes**2, np.cumsum(counts)
    # cost[i, j] is the padded area if the first two groups end at sizes[i] and sizes[j].
    low, high = ends[:, None], ends[None, :]
    cost = low * area[:, None] + (high - low) * area[None, :] + (tile_count - high) * area[-1]
    cost = np.where(high >= low, cost, cost.max() + 1)
    return np.split(order, ends[list(np.unravel_index(cost.argmin(), cost.shape))])
