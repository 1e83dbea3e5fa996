import numpy as np
import paddle
import pytest
from engine_harness import EngineHarness
from helpers import SMALL

from ernie_mt.backend.session import Session
from ernie_mt.batching.dropout import DropoutSite, draw_dropout_masks
from ernie_mt.batching.slices import slice_batch
from ernie_mt.nn.dropout import Dropout

RATE, HEAD_COUNT = 0.25, 4

pytestmark = pytest.mark.usefixtures("static")


def test_dropout_sites_are_numbered_in_call_order():
    with Session(1).build_program():
        dropout = Dropout(paddle.zeros([1]), fed_masks=True)
        for _ in range(2):
            dropout.apply_to_states(paddle.ones([1, 100]), RATE)
    assert dropout.sites == {
        "dropout_1_0": (DropoutSite(1, RATE, 100), 0),
        "dropout_2_0": (DropoutSite(2, RATE, 100), 0),
    }


def test_fed_masks_drop_each_value_independently_at_the_rate(corpus):
    harness, session = EngineHarness(SMALL, corpus), Session(1)
    feeds, schema = harness.build_batch(0).feeds, harness.feed_schema
    [batch_slice] = slice_batch(feeds, schema, 1)
    shapes = [
        [
            HEAD_COUNT,
            *feeds[f"global_queries_{index}"].shape,
            feeds[f"global_keys_{index}"].shape[1],
        ]
        for index in range(3)
    ]
    with session.build_program() as (program, _):
        dropout = Dropout(paddle.zeros([1]), fed_masks=True)
        states = paddle.ones([len(feeds["src_ids"]), 100])
        outputs = [dropout.apply_to_states(states, RATE) for _ in range(2)]
        weights = [paddle.ones(shape) for shape in shapes]
        outputs += dropout.apply_to_attention(weights, RATE, schema.tile_plans[0], HEAD_COUNT)
    mask_feeds = draw_dropout_masks(dropout.sites, feeds, batch_slice, schema)
    first, second, *group_masks = session.run_program(program, mask_feeds, outputs)
    # [heads, queries, 8]: the first 8 keys of each query that attends to as many.
    attention_mask = np.concatenate(
        [
            mask[:, feeds[f"global_to_{index}"] >= 8][..., :8]
            for index, mask in enumerate(group_masks)
            if mask.shape[3] >= 8
        ],
        axis=1,
    )
    adjacent_pairs = [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]
    adjacent_pairs += [(np.roll(attention_mask, 1, axis), attention_mask) for axis in range(3)]
    for mask, adjacent in adjacent_pairs:
        assert np.unique(mask) == pytest.approx([0, 1 / (1 - RATE)])
        assert np.mean(mask == 0) == pytest.approx(RATE, abs=0.012)
        assert np.mean((mask == 0) & (adjacent == 0)) == pytest.approx(RATE**2, abs=0.008)
