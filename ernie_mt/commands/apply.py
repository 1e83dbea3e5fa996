"""`embed` and `predict`: stream a file through a model, and keep its order in the results."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice, tee
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, TextIO

import numpy as np

from ernie_mt.config.downstream import EmbedSettings, PredictSettings
from ernie_mt.corpus.inference_input import open_input
from ernie_mt.corpus.tables.base import Cell
from ernie_mt.corpus.tables.conll import ConllTable
from ernie_mt.inference.options import PredictOptions
from ernie_mt.inference.trained_model import load
from ernie_mt.outputs import OutputKind, open_output_file
from ernie_mt.utils.errors import parse_config
from ernie_mt.utils.files import PathLike


def embed_file(model: PathLike, file: PathLike, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Write [texts, hidden] embeddings of `file` to the .npy `out`. Keywords are `embed`'s flags.

    Returns:
        The number of `texts`, their `dimensions`, the number `truncated`, and `out`.
    """
    options = parse_config(EmbedSettings, settings, "settings")
    with (
        open_input(Path(file), options) as (_, texts),
        open_output_file(Path(out), OutputKind.VECTORS, options.overwrite, [file]) as target,
    ):
        loaded = load(model, options.threads, options.plugin)
        rows, width = 0, loaded.config.hidden_size
        _write_header(target, rows, width)
        for vectors in loaded.embed_stream(
            texts, options.pooling, options.max_seq_len, options.role
        ):
            target.write(vectors.astype("<f4").tobytes())
            rows += len(vectors)
        _write_header(target, rows, width)
    return {"texts": rows, "dimensions": width, "truncated": loaded.truncated, "out": str(out)}


def predict_file(
    model: PathLike, file: PathLike, write: Callable[[str], None] | None = None, **settings: Any
) -> dict[str, Any]:
    """Predict for each item of `file`. Keywords are `predict`'s flags.

    Returns:
        The number of items `truncated`. Unless `write` takes the labels as lines, also the `labels`
        and, if the head has them, `probabilities`.
    """
    predictor = _FilePredictor(model, file, settings)
    if write:
        predictor.write_lines(write)
        return {"truncated": predictor.model.truncated}
    rows = list(predictor.iterate_rows())
    columns = {key: [row[index] for row in rows] for index, key in enumerate(predictor.keys)}
    return columns | {"truncated": predictor.model.truncated}


def dump_predictions(model: PathLike, file: PathLike, output: TextIO, **settings: Any) -> None:
    """Write the result of `predict_file` to `output` as one line of JSON, in bounded memory."""
    predictor = _FilePredictor(model, file, settings)
    with ExitStack() as stack:
        buffers = [stack.enter_context(TemporaryFile("w+")) for _ in predictor.keys]
        for index, row in enumerate(predictor.iterate_rows()):
            for buffer, value in zip(buffers, row, strict=True):
                buffer.write((", " if index else "") + json.dumps(value))
        output.write("{")
        for key, buffer in zip(predictor.keys, buffers, strict=True):
            buffer.seek(0)
            output.write(f'"{key}": [')
            shutil.copyfileobj(buffer, output)
            output.write("], ")
        output.write(f'"truncated": {predictor.model.truncated}}}\n')


class _FilePredictor:
    """Runs the head that `settings` select over the items of `file`."""

    def __init__(self, model: PathLike, file: PathLike, settings: dict[str, Any]) -> None:
        options = parse_config(PredictSettings, settings, "settings")
        self.model = load(model, options.threads, options.plugin)
        self._head = head = self.model.get_head(options.head)
        self.keys = ["labels", *["probabilities"] * head.has_probabilities]
        self._is_tagger = head.prediction_level == "word"
        self._input = open_input(Path(file), options, head.text_columns or None, self._is_tagger)
        flags = options.model_dump(include=set(PredictOptions.model_fields))
        self._predict: Callable[..., Iterator[Any]] = partial(self.model.predict_stream, **flags)

    def iterate_rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield each item's values for `keys`."""
        with self._input as (_, items):
            if self._head.has_probabilities:
                yield from self._predict(items, probabilities=True)
            else:
                yield from zip(self._predict(items))

    def write_lines(self, write: Callable[[str], None]) -> None:
        """Pass each item's label to `write`."""
        with self._input as (table, items):
            inputs, echoed = tee(items)
            results = zip(echoed, self._predict(inputs), strict=True)
            if self._is_tagger and isinstance(table, ConllTable):
                _write_conll(table, results, write)
            else:
                delimiter = self._head.label_delimiter
                for item, label in results:
                    write(_format_label(label, delimiter) if any(map(str.strip, item)) else "")


def _write_conll(
    table: ConllTable, results: Iterable[tuple[Cell, list[str]]], write: Callable[[str], None]
) -> None:
    """Write each word and its tag on the word's own line number, and leave other lines blank."""
    line_count = 0
    for sentence, (words, tags) in zip(table.read_sentences(), results, strict=True):
        for (number, _), word, tag in zip(sentence, words, tags, strict=True):
            write("\n" * (number - 1 - line_count) + f"{word}\t{tag}")
            line_count = number
    for _ in islice(table.read_lines(), line_count, None):
        write("")


def _format_label(label: Any, delimiter: str) -> str:
    """Return one line: a list's elements separated by `delimiter`, and a dict as JSON."""
    if isinstance(label, float):
        return np.format_float_positional(label, precision=7, fractional=False, trim="0")
    if isinstance(label, list | tuple):
        return delimiter.join(_format_label(element, delimiter) for element in label)
    if isinstance(label, str):
        return label.replace("\n", "\\n")
    return json.dumps(label, ensure_ascii=False)


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    """NumPy pads the header, so its length does not depend on `rows`."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)
