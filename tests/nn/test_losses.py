import math

import numpy as np
import paddle
import pytest

from ernie_mt.backend.session import Session
from ernie_mt.nn.losses import compute_contrastive_loss


def test_contrastive_loss_on_two_pairs_matches_the_analytic_value(static):
    # Unit vectors a = (1, 0), b = (0, 1), a' = (0.8, 0.6), b' = (0.6, 0.8). Cosines / 0.05:
    # a·a' = b·b' = 16, a·b' = b·a' = 12, a·b = 0, a'·b' = 19.2.
    first_view_loss = math.log(math.exp(16) + math.exp(12) + 1) - 16
    second_view_loss = math.log(math.exp(16) + math.exp(12) + math.exp(19.2)) - 16
    vectors = [[2, 0], [0, 5], [4, 3], [3, 4]]
    candidates, positives = 1 - np.eye(4), np.roll(np.eye(4), 2, axis=1)
    session = Session()
    with session.build_program() as (program, _):
        inputs = (paddle.assign(np.float32(array)) for array in (vectors, candidates, positives))
        loss = compute_contrastive_loss(*inputs)
    expected = (first_view_loss + second_view_loss) / 2
    assert session.run_program(program, fetches=[loss])[0] == pytest.approx(expected, rel=1e-5)
