import random

import pytest

from ernie_mt.checkpoint.parameters import compute_encoder_shapes
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.config.presets import get_preset_config
from ernie_mt.config.schema import TrainSettings
from ernie_mt.optim.layout import ParameterLayout, partition_in_order
from ernie_mt.run_config.builders import build_optimizer_config


@pytest.mark.parametrize("seed", range(20))
def test_partition_in_order_keeps_every_key_within_the_part_limit(seed):
    rng = random.Random(seed)
    costs = {str(index): rng.paretovariate(1) for index in range(rng.randint(1, 40))}
    count = rng.randint(1, 20)
    parts = partition_in_order(costs, count)
    assert [key for part in parts for key in part] == list(costs)
    assert all(parts) and len(parts) <= count


def test_partition_in_order_of_equal_costs_has_equal_parts():
    assert list(map(len, partition_in_order(dict.fromkeys("abcdefghijkl", 1), 4))) == [3] * 4


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3, 8, 12, 512])
def test_each_rank_owns_consecutive_segments(world_size, overlap):
    shapes = compute_encoder_shapes(ModelConfig(**get_preset_config("modern-base"), vocab_size=999))
    config = build_optimizer_config(TrainSettings(optimizer="muon"))
    parameter_layout = ParameterLayout(config, shapes, world_size, overlap)
    owners = [parameter_layout.get_owner(index) for index in range(len(parameter_layout.segments))]
    assert sorted(parameter_layout.shapes) == sorted(shapes)
    assert owners == sorted(owners) and owners[-1] < world_size
    assert len(set(owners)) == min(world_size, 16)
