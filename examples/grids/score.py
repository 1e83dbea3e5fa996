"""Repairs random regions of held-out grids, and prints the accuracy and the majority baseline.

python score.py MODEL GRID...
"""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from grids import read_grid
from repair import repair_grid

import ernie_mt

MARK, ROWS, COLUMNS, TILES_PER_REGION = "\ue000", 4, 3, 25

model, rng = ernie_mt.load(sys.argv[1], threads=1), np.random.default_rng(0)
targets, predictions = [], []
for grid in map(read_grid, map(Path, sys.argv[2:])):
    max_corner, region_count = (
        np.subtract(grid.shape, (ROWS, COLUMNS)),
        grid.size // TILES_PER_REGION,
    )
    for top, left in rng.integers(0, max_corner, (region_count, 2), endpoint=True):
        region, masked_grid = np.s_[top : top + ROWS, left : left + COLUMNS], grid.copy()
        masked_grid[region] = MARK
        targets += grid[region].ravel().tolist()
        predictions += repair_grid(masked_grid, MARK, model)[region].ravel().tolist()

[(majority_tile, majority_count)] = Counter(targets).most_common(1)
is_correct = np.equal(targets, predictions)
metrics = {
    "accuracy": is_correct.mean(),
    "commonest_tile": majority_count / len(targets),
    "accuracy_on_other_tiles": is_correct[np.not_equal(targets, majority_tile)].mean(),
    "tiles": len(targets),
}
print(json.dumps(metrics))
