"""Tile plans are equivalent to the dense attention mask."""

from dataclasses import replace

import numpy as np
import pytest

from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.tasks import load_task_group


def build_schema(windows, max_seq_len=64, batch_size=512, fixed_shapes=False):
    group = load_task_group("mlm")
    return FeedSchema(group, windows, 300, max_seq_len, batch_size, 0.15, fixed_shapes)


def build_dense_mask(plan, feeds, token_count):
    """Return the [queries, tokens] mask that the plan's feeds describe."""
    slots = []  # Each slot's query index and key rows.
    for group in range(plan.group_count):
        parts = (feeds[f"{plan.name}_{part}_{group}"] for part in ("queries", "keys", "from", "to"))
        for queries, keys, starts, stops in zip(*parts, strict=True):
            for query, start, stop in zip(queries, starts, stops, strict=True):
                slots.append((query, keys[start:stop]))
    query_slots = feeds[f"{plan.name}_slots"][:token_count]
    mask = np.zeros((len(query_slots), token_count), int)
    for query, slot in enumerate(query_slots):
        slot_query, key_rows = slots[slot]
        assert slot_query == query
        np.add.at(mask[query], key_rows, 1)
    return mask


@pytest.mark.parametrize("seed", range(40))
def test_tile_plan_with_random_lengths_matches_dense_mask(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(rng.choice([1, 30, 64]), 65, rng.integers(1, 9))
    token_count = lengths.sum()
    windows = [[None, 1, 2, 40, 64][i] for i in rng.integers(0, 5, 3)]
    schema = build_schema(windows, fixed_shapes=seed % 2 == 1)
    head_rows = np.sort(rng.choice(token_count, token_count // 7 + 1, replace=False))
    feeds = schema.complete_feeds({"mask_pos": head_rows[1:], "cls_pos": head_rows[:1]}, lengths)
    all_rows, example = np.arange(token_count), np.repeat(np.arange(len(lengths)), lengths)
    for plan, window in zip(schema.tile_plans, windows, strict=True):
        rows = np.r_[feeds["mask_pos"], feeds["cls_pos"]] if plan.strided else all_rows
        in_window = np.abs(rows[:, None] - all_rows) <= (window or 64)
        expected = in_window & (example[rows, None] == example)
        np.testing.assert_array_equal(build_dense_mask(plan, feeds, token_count), expected)


def test_tile_plan_with_global_attention_pads_under_50_percent():
    lengths = np.random.default_rng(0).integers(8, 128, 100)
    feeds = build_schema([None] * 2, 512, 8192).complete_feeds({}, lengths)
    shapes = [feeds[f"global_keys_{group}"].shape for group in range(3)]
    padded_area = sum(tile_count * key_count**2 for tile_count, key_count in shapes)
    assert padded_area < 1.5 * (lengths**2).sum()


@pytest.mark.parametrize("seed", range(10))
def test_tile_plan_with_flash_attention_matches_dense_mask(seed):
    lengths = np.random.default_rng(seed).integers(1, 65, 8)
    schema = replace(build_schema([None, 2, 40, None]), flash=True)
    feeds, example = schema.complete_feeds({}, lengths), np.repeat(np.arange(8), lengths)
    query = np.arange(len(example))[:, None]
    for plan, window in zip(schema.tile_plans, [64, 2, 40], strict=False):
        stop, start = feeds[f"{plan.name}_seen_by"].T
        expected = (example[query] == example) & (abs(query - query.T) <= window)
        np.testing.assert_array_equal((start <= query) & (query < stop), expected)
