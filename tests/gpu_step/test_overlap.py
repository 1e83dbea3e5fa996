"""The all-reduce within the backward pass, which two CPU ranks run with the GPU's programs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from engine_harness import EngineHarness
from helpers import SMALL_MODERN

from ernie_mt.backend.session import use_static_mode
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.distributed.checks import find_overlap_error
from ernie_mt.distributed.launcher import build_launcher_command
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.nn.layers import ComputeConfig
from ernie_mt.utils.processes import RankInfo

MICRO_BATCHES = 4


def train_weights(corpus, rank_info, recompute):
    options = {"optimizer": "muon", "micro_batches": MICRO_BATCHES, "rank_info": rank_info}
    compute = ComputeConfig(native_operators=True, recompute=recompute)
    harness = EngineHarness(SMALL_MODERN, corpus, compute=compute, **options)
    assert harness.engine.accumulator.can_all_reduce == (rank_info.world_size > 1)
    for step in (1, 2, 3):
        shards = range(rank_info.rank, MICRO_BATCHES, rank_info.world_size)
        batches = [harness.build_batch(shard % 3, seed=step + 10 * shard) for shard in shards]
        harness.train_step(batches, step, learning_rate=0.01)
    return harness.read_weights()


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_overlapped_all_reduce_on_sharded_ranks_matches_one_rank(recompute, corpus, tmp_path):
    arguments = [__file__, str(corpus.directory), str(tmp_path), json.dumps(recompute)]
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(paths)}
    command = [*build_launcher_command(tmp_path / "log", 2), *arguments]
    subprocess.run(command, env=environment, check=True, timeout=600)
    expected = train_weights(corpus, RankInfo(), recompute)
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in range(2))
    for name, weight in expected.items():
        np.testing.assert_equal(first[name], second[name])
        np.testing.assert_allclose(first[name], weight, atol=1e-4, err_msg=name)


if __name__ == "__main__":
    _corpus, _output_directory, _recompute = sys.argv[1:]
    _group = ProcessGroup(RankInfo.from_environment())
    with use_static_mode():
        _reason = find_overlap_error(_group, on_gpu=False)
    assert _reason is None, _reason
    _weights = train_weights(Corpus(Path(_corpus)), _group.rank_info, json.loads(_recompute))
    np.savez(Path(_output_directory, f"{_group.rank_info.rank}.npz"), **_weights)
