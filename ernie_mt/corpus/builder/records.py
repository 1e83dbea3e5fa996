"""Parses ERNIE's file lists, and the tokenized records in the files that they name."""

import json
import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.corpus.builder.workers import map_in_order
from ernie_mt.corpus.store.corpus import Chunk, hash_content
from ernie_mt.corpus.store.schema import RecordKind
from ernie_mt.tokenization.boundaries import WORD_START
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import read_lines
from ernie_mt.utils.iteration import batch_by_size

MAX_LABEL = 100_000
MAX_SEGMENT_ID = 255
CHUNK_CHARACTERS = 2_000_000
FIELDS = ["token_ids", "sent_ids", "pos_ids", "seg_labels", "label"]


class RecordFile(NamedTuple):
    """A line of a file list."""

    path: Path
    whole_word_prob: float


class TokenizedRecord(NamedTuple):
    """A labelled example, without its [CLS] and [SEP]s."""

    tokens: np.ndarray  # [tokens]
    flags: np.ndarray  # [tokens]
    lengths: list[int]  # Of its segments.
    segment_ids: list[int]
    label: int
    content_hash: int  # Records that share it are held out together.
    whole_word_prob: float
    location: str  # The file and line.
    score: float | None = None
    tags: np.ndarray | None = None  # [tokens]
    fields: dict[str, Any] | None = None  # JSON values, for `Documents.field`.


class _Line(NamedTuple):
    text: str
    file: RecordFile
    number: int


def read_file_list(path: Path) -> list[RecordFile]:
    """Return the files that `path` lists, with their probabilities clipped to [0, 1]."""
    files = []
    for number, line in read_lines(path):
        if not line.strip():
            continue
        location = f"{path}, line {number}"
        try:
            name, value = line.strip().rsplit(maxsplit=1)
            prob = float(value)
        except ValueError:
            prob = math.nan
        if math.isnan(prob):
            raise DataError(
                f"{location}: expected a path, a tab, and the probability of masking whole words"
            )
        if not Path(name).is_file():
            raise DataError(
                f"{location}: there is no file {name}; paths are relative to the working "
                f"directory, {Path.cwd()}"
            )
        files.append(RecordFile(Path(name), min(max(prob, 0.0), 1.0)))
    if not files:
        raise DataError(f"{path} names no record files")
    return files


def encode_records(
    files: list[RecordFile], tokenizer: Tokenizer, old_format: bool, worker_count: int | None
) -> Iterator[tuple[Chunk | None, int]]:
    """Yield each chunk of records, and the number skipped in it for having an empty segment.

    Args:
        old_format: Whether the records lack seg_labels, as for `--hack_old_data`.
        worker_count: The number of processes; None for one on each core.
    """
    lines = (line for file in files for line in _iterate_lines(file))
    batches = batch_by_size(lines, lambda line: len(line.text), CHUNK_CHARACTERS)
    return map_in_order(partial(_encode_lines, tokenizer, old_format), batches, worker_count)


def build_record_chunk(records: list[TokenizedRecord]) -> Chunk:
    """Return `records` as a chunk, in which a record is a document and a segment a sentence."""
    lengths = [length for record in records for length in record.lengths]
    segment_counts = [len(record.lengths) for record in records]
    arrays = {
        "tokens": np.concatenate([record.tokens for record in records]),
        "flags": np.concatenate([record.flags for record in records]),
        "sentences": np.cumsum(lengths) - lengths,
        "documents": np.cumsum(segment_counts) - segment_counts,
        "hashes": np.array([record.content_hash for record in records], np.uint64),
        "labels": [record.label for record in records],
        "segment_ids": [index for record in records for index in record.segment_ids],
        "whole_word_probs": [record.whole_word_prob for record in records],
        "scores": [record.score for record in records if record.score is not None],
        "tags": np.concatenate([[] if record.tags is None else record.tags for record in records]),
    }
    if field_names := list(records[0].fields or ()):
        values = [json.dumps(record.fields, ensure_ascii=False).encode() for record in records]
        arrays["values"] = np.frombuffer(b"".join(values), np.uint8)
        arrays["value_ends"] = np.cumsum(list(map(len, values)))
    kinds: dict[RecordKind, str] = {}
    for record in records:
        kinds.setdefault(RecordKind(record.label, len(record.lengths)), record.location)
    return Chunk(arrays, field_names, list(kinds.items()))


def parse_label(text: str, location: str) -> int:
    """Return `text` as a class index, or raise a DataError that starts with `location`."""
    try:
        label = float(text)  # Pandas writes 1.0.
    except ValueError:
        label = math.nan
    if not (label.is_integer() and abs(label) < MAX_LABEL):
        raise DataError(f"{location}: the label {text[:40]!r} is not a class index")
    return int(label)


def _iterate_lines(file: RecordFile) -> Iterator[_Line]:
    line = None
    for number, text in read_lines(file.path):
        if text.strip():
            yield (line := _Line(text, file, number))
    if not line:
        raise DataError(f"{file.path} is empty; replace it, or remove it from the file list")


def _encode_lines(
    tokenizer: Tokenizer, old_format: bool, lines: list[_Line]
) -> tuple[Chunk | None, int]:
    records = [_parse_record(line, tokenizer, old_format) for line in lines]
    usable = [record for record in records if all(record.lengths)]
    return build_record_chunk(usable) if usable else None, len(records) - len(usable)


def _parse_record(line: _Line, tokenizer: Tokenizer, old_format: bool) -> TokenizedRecord:
    location = f"{line.file.path}, line {line.number}"
    names = [name for name in FIELDS if not (old_format and name == "seg_labels")]
    texts = line.text.split(";")
    if len(texts) != len(names):
        fixes = {4: "; without seg_labels, pass --hack_old_data", 5: "; drop --hack_old_data"}
        raise DataError(
            f"{location}: {len(texts)} field(s), but a record has {len(names)}: {';'.join(names)}"
            f"{fixes.get(len(texts), '')}"
        )
    fields = {name: text.split() for name, text in zip(names[:-1], texts, strict=False)}
    length = len(fields["token_ids"])
    for name, values in fields.items():
        if len(values) != length:
            raise DataError(f"{location}: {length} token_ids, but {len(values)} {name}")

    ids = _parse_integers(fields, "token_ids", 0, tokenizer.vocab_size - 1, location)
    if not length or ids[0] != tokenizer.cls_id or ids[-1] != tokenizer.sep_id:
        raise DataError(
            f"{location}: token_ids must run from [CLS] (id {tokenizer.cls_id}) to [SEP] (id "
            f"{tokenizer.sep_id}); is --vocab_path the vocabulary that the records were made with?"
        )
    if fields["pos_ids"] != _format_positions(length):
        raise DataError(f"{location}: pos_ids must count up from 0")
    is_text = ids != tokenizer.sep_id
    separators = np.flatnonzero(~is_text).tolist()
    is_text[0] = False
    sizes = [end - start for start, end in pairwise([0, *separators])]  # With each segment's [SEP].
    sent_ids = _parse_integers(fields, "sent_ids", 0, MAX_SEGMENT_ID, location)
    if (sent_ids[1:] != np.repeat(sent_ids[separators], sizes)).any() or sent_ids[0] != sent_ids[1]:
        raise DataError(f"{location}: sent_ids may change only after a [SEP]")
    starts_word = is_text
    if not old_format:
        starts_word = _parse_integers(fields, "seg_labels", -1, 1, location) != 1
    return TokenizedRecord(
        tokens=ids[is_text],
        flags=starts_word[is_text] * np.uint8(WORD_START),
        lengths=[size - 1 for size in sizes],
        segment_ids=sent_ids[separators].tolist(),
        label=parse_label(texts[-1], location),
        content_hash=hash_content(ids.astype("<u4").tobytes()),
        whole_word_prob=line.file.whole_word_prob,
        location=location,
    )


def _parse_integers(
    fields: dict[str, list[str]], name: str, minimum: int, maximum: int, location: str
) -> np.ndarray:
    try:
        values = list(map(int, fields[name]))
    except ValueError:
        raise DataError(f"{location}: {name} must be integers separated by spaces") from None
    for value in (min(values, default=minimum), max(values, default=minimum)):
        if not minimum <= value <= maximum:
            bound = "the vocabulary's ids are" if name == "token_ids" else "they must be"
            raise DataError(f"{location}: {name} has {value}, but {bound} {minimum} to {maximum}")
    return np.array(values, np.int64)


@cache
def _format_positions(length: int) -> list[str]:
    return list(map(str, range(length)))
