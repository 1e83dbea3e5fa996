"""A plugin for character grids, such as game levels: the reader `grid`, the task `grid_regions`.

A grid is read column by column, bottom to top, and each column is a sentence.
"""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import Field

from ernie_mt import InputError
from ernie_mt.corpus import Document, Documents, register_reader
from ernie_mt.tasks import Example, PackedTokens, Passage, Task, TaskOptions, register

SPACE = "␣"  # Tokenizers collapse whitespace, and each tile must remain one token.


def read_grid(path: Path) -> np.ndarray:
    """Return the grid in the file `path` as [rows, columns] characters."""
    try:
        rows = path.read_text(encoding="utf-8-sig").lstrip("\n").rstrip().split("\n")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; convert it to UTF-8") from None
    rows = [row.rstrip(" ") for row in rows]
    width = max(map(len, rows))
    # Editors add and strip trailing spaces, so a grid that contains spaces may be ragged.
    has_spaces = any(" " in row for row in rows)
    for number, row in enumerate(rows, 1):
        if not row.isprintable() or (len(row) < width and not has_spaces):
            raise InputError(f"{path}, line {number}: each row of this grid must be {width} tiles")
    return np.array([list(row.ljust(width).replace(" ", SPACE)) for row in rows])


def flatten_grid(grid: np.ndarray) -> np.ndarray:
    """Return the [rows * columns] tiles of `grid`, column by column and bottom to top."""
    return grid[::-1].T.ravel()


@register_reader("grid")
def read_grid_documents(path: Path) -> Iterator[Document]:
    """Yield the grid in `path` as one document. Skip a licence, a README or a JSON legend."""
    if path.suffix != ".json" and not path.name.upper().startswith(("LICEN", "README")):
        grid = read_grid(path)
        column_starts = range(0, grid.size, len(grid) or 1)
        yield Document("".join(flatten_grid(grid)), sentence_starts=column_starts, spans=[])


class GridOptions(TaskOptions):
    """The `options` of a `grid_regions` entry."""

    start_anywhere: bool = False  # Otherwise a window starts at the bottom of a column.
    region_rows: int = Field(5, ge=1)  # The largest region that is masked as a unit.
    region_columns: int = Field(3, ge=1)
    rarity: float = Field(0.0, ge=0)  # A tile's loss weight is frequency ** -rarity.


@register("grid_regions")
class GridRegions(Task):
    """Masked LM on windows of max_seq_len - 2 tiles, with rectangles masked whole."""

    needs = "a grid with as many tiles as a window"
    Options = GridOptions

    def check(self, documents: Documents) -> None:
        tokenizer = documents.corpus.tokenizer
        if tokenizer.lowercases or max(map(len, tokenizer.spellings)) > 1:
            raise InputError("grids need a tokenizer trained with --kind char --lowercase false")

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example | None:
        grid_start, grid_stop = documents.span_of(passage.document)
        stride = 1 if self.options.start_anywhere else _get_height(passage.document, documents)
        length = self.room(max_seq_len)
        if grid_stop - grid_start < length:
            return None
        start = rng.randrange(grid_start, grid_stop - length + 1, stride)
        return Example([(start, start + length)])

    def mask_units(
        self, tokens: PackedTokens, documents: Documents, rng: np.random.Generator
    ) -> np.ndarray:
        """Return [tokens] unit ids that split each window into rectangles of one random size."""
        grids = documents.documents_at(tokens.source[tokens.position == 1]).tolist()
        origins = np.array([documents.span_of(grid)[0] for grid in grids])
        heights = np.array([_get_height(grid, documents) for grid in grids])
        max_sizes = [[self.options.region_columns], [self.options.region_rows]]
        sizes = rng.integers(1, max_sizes, (2, len(grids)), endpoint=True)  # [2, windows]
        offsets = rng.integers(0, sizes)
        window = tokens.example
        coordinates = np.divmod(tokens.source - origins[window], heights[window])  # Column, row.
        region_column, region_row = (coordinates + offsets[:, window]) // sizes[:, window]
        return region_column * (heights[window] + self.options.region_rows) + region_row

    def mask_weights(self, ids: np.ndarray, documents: Documents) -> np.ndarray:
        """Return the [masked] loss weights of the tiles `ids`."""
        return documents.corpus.counts[ids] ** -self.options.rarity


def _get_height(document: int, documents: Documents) -> int:
    column = documents.sentences_of(document).start
    return documents.offset(column + 1) - documents.offset(column)
