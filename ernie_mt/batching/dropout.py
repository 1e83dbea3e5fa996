"""Draws dropout masks for a CPU, several times faster than Paddle's operator does.

Each token of the micro-batch has its own range of each site's random stream, so its masks do not
depend on slices, tiles or padding. The masks are fed as packed bits.
"""

from collections.abc import Mapping
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.slices import BatchSlice
from ernie_mt.batching.tiles import Feeds, TilePlan

_LEVELS, _DRAWS_PER_WORD = 2**16, 4


class DropoutSite(NamedTuple):
    """One application of dropout in the graph."""

    number: int
    rate: float
    width: int  # The size of a token's state or, in attention, the number of heads.
    plan: TilePlan | None = None  # Only in attention.


def draw_dropout_masks(
    sites: Mapping[str, tuple[DropoutSite, int]],
    feeds: Feeds,
    batch_slice: BatchSlice,
    feed_schema: FeedSchema,
) -> Feeds:
    """Return the mask feeds of `batch_slice`, whose other feeds are `feeds`.

    `sites` maps each mask feed's name to its site and its tile group.
    """
    if not sites:
        return {}
    batch_feeds, start, stop = batch_slice
    max_length, seed = int(batch_feeds["pos_ids"].max()) + 1, int(feeds["dropout_seed"][0])
    head_rows = np.concatenate([feeds[name] for name in feed_schema.position_feeds])
    margin = 4 * feed_schema.max_seq_len  # For a tile's unattended keys, whose masks are unused.

    def draw_keep_mask(site: DropoutSite, size: int) -> np.ndarray:
        """Return [tokens, `size` rounded up] booleans, true where a value is kept."""
        word_count, generator = ceil(size / _DRAWS_PER_WORD), np.random.PCG64([seed, site.number])
        generator.advance(start * word_count)
        draws = generator.random_raw((stop - start, word_count)).view(np.uint16)
        return draws >= round(site.rate * _LEVELS)

    @lru_cache(1)
    def draw_attention_mask(site: DropoutSite, key_count: int) -> tuple[np.ndarray, int]:
        """Return the flattened [tokens, heads, keys] mask between margins, and a token's stride."""
        mask = draw_keep_mask(site, site.width * key_count)
        return np.pad(mask.ravel(), margin), mask.shape[1]

    def build_feed(site: DropoutSite, group: int) -> np.ndarray:
        if not (plan := site.plan):
            return np.packbits(draw_keep_mask(site, site.width), axis=1).ravel()
        queries, first_keys, tile_keys = (
            feeds[f"{plan.name}_{part}_{group}"] for part in ("queries", "from", "keys")
        )
        key_count = min(max_length, 2 * plan.window + 1) if plan.window else max_length
        mask, stride = draw_attention_mask(site, key_count)
        rows = head_rows[queries] if plan.strided else queries
        head_offsets = key_count * np.arange(site.width)[:, None, None]
        offsets = margin + rows * stride - first_keys + head_offsets
        return np.packbits(sliding_window_view(mask, tile_keys.shape[1])[offsets])

    return {name: build_feed(site, group) for name, (site, group) in sites.items()}
