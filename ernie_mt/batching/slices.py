"""Slices a micro-batch between its examples, one slice for each thread.

Every loss is a sum under fed weights, so the slices' losses and gradients add up to the batch's.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ernie_mt.batching.feed_schema import TOKEN_FEEDS, FeedSchema
from ernie_mt.batching.tiles import Feeds


class BatchSlice(NamedTuple):
    """The tokens from `start` to `stop` of the micro-batch with `batch_feeds`."""

    batch_feeds: Feeds
    start: int
    stop: int

    def build_feeds(self, feed_schema: FeedSchema) -> Feeds:
        """Return the slice's feeds. Each head's are sliced as its `FeedSpec.rows` declares."""
        batch, start, stop = self
        if stop - start == len(batch["src_ids"]):
            return batch
        feeds = batch | {name: batch[name][start:stop] for name in TOKEN_FEEDS}
        kept = {
            name: (start <= batch[name]) & (batch[name] < stop)
            for name in feed_schema.position_feeds
        }
        feeds |= {name: batch[name][mask] - start for name, mask in kept.items()}
        feeds["gather_idx"] = np.arange(len(feeds["cls_pos"]))
        for name, spec in feed_schema.feeds.items():
            if spec.rows:
                values = batch[name][:, kept[spec.columns]] if spec.columns else batch[name]
                parts = np.split(values, np.cumsum([len(kept[key]) for key in spec.rows[:-1]]))
                feeds[name] = feed_schema.join_rows(
                    {key: part[kept[key]] for key, part in zip(spec.rows, parts, strict=True)}
                )
        example_starts = np.flatnonzero(feeds["pos_ids"] == 0)
        return feed_schema.complete_feeds(feeds, np.diff(example_starts, append=stop - start))


def slice_batch(feeds: Feeds, feed_schema: FeedSchema, max_count: int) -> list[BatchSlice]:
    """Return up to `max_count` slices of similar length; one if a loss relates the examples."""
    token_count = len(feeds["src_ids"])
    relates_examples = any(
        feeds[name].any()
        for name, spec in feed_schema.head_feeds.items()
        if -1 in spec.shape and not (spec.rows or spec.is_position)
    )
    if max_count == 1 or relates_examples or feed_schema.fixed_shapes:
        return [BatchSlice(feeds, 0, token_count)]
    boundaries = np.append(np.flatnonzero(feeds["pos_ids"] == 0), token_count)
    targets = np.linspace(0, token_count, max_count + 1)
    nearest = np.abs(boundaries - targets[:, None]).argmin(axis=1)
    return [
        BatchSlice(feeds, *bounds) for bounds in pairwise(boundaries[np.unique(nearest)].tolist())
    ]
