"""Samples each step's examples, collates them into feeds, and prefetches them."""

from ernie_mt.batching.feed_iterator import feed_dicts
from ernie_mt.batching.feed_schema import FeedSchema

__all__ = ["FeedSchema", "feed_dicts"]
