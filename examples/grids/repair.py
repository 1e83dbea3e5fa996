"""Fills the tiles of a grid that are marked with *, and prints the grid.

python repair.py MODEL GRID [--mark X]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from grids import SPACE, flatten_grid, read_grid

import ernie_mt


def repair_grid(grid: np.ndarray, mark: str, model: ernie_mt.TrainedModel) -> np.ndarray:
    """Return the [rows, columns] `grid` with each tile that equals `mark` predicted by `model`.

    Decoding is iterative: each pass fills only the tile with the highest probability.
    """
    height = len(grid)
    tiles = flatten_grid(grid).tolist()
    window_columns = max((model.max_seq_len - 2) // height, 1)
    length = window_columns * height
    while mark in tiles:
        # Centre the window on the first marked column.
        first_column = tiles.index(mark) // height - max(window_columns - 2, 0) // 2
        start = max(min(first_column * height, len(tiles) - length), 0)
        window = tiles[start : start + length]
        indices = [start + index for index, tile in enumerate(window) if tile == mark]
        text = "".join("[MASK]" if tile == mark else tile for tile in window)
        best = [top[1] if top[0]["token"] == mark else top[0] for top in model.fill(text, top=2)]
        index, prediction = max(zip(indices, best, strict=True), key=lambda pair: pair[1]["score"])
        tiles[index] = prediction["token"]
    return np.array(tiles).reshape(-1, height).T[::-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("grid", type=Path)
    parser.add_argument("--mark", default="*")
    arguments = parser.parse_args()
    try:
        grid = read_grid(arguments.grid)
        if arguments.mark not in grid:
            raise ernie_mt.InputError(f"{arguments.grid} has no tile marked {arguments.mark}")
        rows = repair_grid(grid, arguments.mark, ernie_mt.load(arguments.model, threads=1))
    except (ernie_mt.InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print("\n".join("".join(row).replace(SPACE, " ") for row in rows))
