"""Tokenizes the rows of a labelled table into records."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ernie_mt.corpus.builder.encoding import CHUNK_CHARACTERS, hash_text
from ernie_mt.corpus.builder.labelled import Row, TableFormat, parse_relevance, parse_score
from ernie_mt.corpus.builder.records import TokenizedRecord, build_record_chunk, parse_label
from ernie_mt.corpus.builder.workers import map_in_order
from ernie_mt.corpus.store.corpus import Chunk
from ernie_mt.corpus.store.schema import NO_LABEL, RecordKind
from ernie_mt.tokenization.boundaries import WORD_START, tokenize_documents
from ernie_mt.tokenization.document import Document
from ernie_mt.tokenization.spans import Lexicon
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import DataError, suggest_closest
from ernie_mt.utils.iteration import batch_by_size

logger = logging.getLogger(__name__)


def encode_rows(
    rows: Iterable[Row],
    table_format: TableFormat,
    tokenizer: Tokenizer,
    lexicon: Lexicon | None,
    workers: int | None,
) -> Iterator[tuple[Chunk | None, int]]:
    """Tokenize `rows` in `workers` processes, keeping their order.

    Yields each chunk, or None if it has no usable row, and its count of rows with a blank text.
    """
    kept_rows = _drop_skipped(rows)
    batches = batch_by_size(kept_rows, lambda row: 1 + sum(map(len, row.texts)), CHUNK_CHARACTERS)
    return map_in_order(partial(_encode_batch, table_format, tokenizer, lexicon), batches, workers)


def _drop_skipped(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows without a `skip_reason`, then report the others and the corrections."""
    counts: Counter[str] = Counter()
    first_locations: dict[str, str] = {}
    for row in rows:
        if row.skip_reason or row.correction:
            report = f"Skipped # row(s) {row.skip_reason}"
            if not row.skip_reason:
                report = f"Located the answer of # row(s) {row.correction}"
            counts[report] += 1
            first_locations.setdefault(report, row.location)
        if not row.skip_reason:
            yield row
    for report, count in counts.items():
        message = report.replace("#", f"{count:,}", 1)
        logger.warning(f"{message}; the first is {first_locations[report]}")


def _encode_batch(
    table_format: TableFormat, tokenizer: Tokenizer, lexicon: Lexicon | None, batch: list[Row]
) -> tuple[Chunk | None, int]:
    rows = [row for row in batch if row.is_usable(table_format)]
    if not rows:
        return None, len(batch)
    label_ids = {label: index for index, label in enumerate(table_format.labels)}
    if table_format.kind == "tags":
        return build_record_chunk([_encode_tagged(row, label_ids, tokenizer) for row in rows]), 0
    texts = [Document(text, sentence_starts=[]) for row in rows for text in row.texts]
    tokenized = tokenize_documents(texts, tokenizer, lexicon)
    text_offsets = np.append(tokenized.sentence_starts, len(tokenized.ids))
    records, stop, is_pair = [], 0, table_format.kind == "pair"
    for row in rows:
        text_count = len(row.texts)
        row_offsets = text_offsets[stop : (stop := stop + text_count) + 1]
        tokens = slice(row_offsets[0], row_offsets[-1])
        record = TokenizedRecord(
            tokens=tokenized.ids[tokens],
            flags=tokenized.flags[tokens],
            lengths=np.diff(row_offsets).tolist(),
            segment_ids=[0] * text_count if is_pair else list(range(text_count)),
            label=0,
            content_hash=hash_text(" \0 ".join(row.texts[:2])),
            whole_word_prob=0.0,
            location=row.location,
        )
        if table_format.kind == "span":
            record = record._replace(fields=_describe_answer(row, tokenizer))
        records.append(_set_label(record, row, table_format, label_ids))
    chunk = build_record_chunk(records)
    if is_pair:  # A negative is encoded on its own, so it needs no segment embedding.
        chunk = chunk._replace(record_kinds=[(RecordKind(0, 2), rows[0].location)])
    return chunk, len(batch) - len(rows)


def _set_label(
    record: TokenizedRecord, row: Row, table_format: TableFormat, label_ids: dict[str, int]
) -> TokenizedRecord:
    match table_format.kind:
        case "number":  # A click log, which is held out by query.
            label = parse_label(row.labels[0], row.location)
            return record._replace(label=label, content_hash=hash_text(row.texts[0]))
        case "class":
            return record._replace(label=_get_label_ids(row, label_ids)[0])
        case "classes":
            return record._replace(fields={"labels": _get_label_ids(row, label_ids)})
        case "relevance":  # Grouped, and held out, by query.
            relevance = parse_relevance(row.labels[0], row.location)
            return record._replace(score=relevance, content_hash=hash_text(row.texts[0]))
        case "score":
            return record._replace(score=parse_score(row.labels[0], row.location))
    return record


def _describe_answer(row: Row, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the fields that validation reads, and the answer's first and last passage token."""
    passage, tokens = row.texts[1], None
    if row.answer_span:
        start, stop = row.answer_span
        starts, stops = np.array(tokenizer.encode_with_offsets(passage)[1]).T
        first = min(int(stops.searchsorted(start, "right")), len(stops) - 1)
        tokens = [first, max(int(starts.searchsorted(stop)) - 1, first)]
    return {"passage": passage, "answer_texts": row.labels, "answer_tokens": tokens}


def _encode_tagged(row: Row, label_ids: dict[str, int], tokenizer: Tokenizer) -> TokenizedRecord:
    """Each word's tag labels its first token."""
    ids, word_starts = tokenizer.encode_words(row.texts)
    flags, tags = np.zeros(len(ids), np.uint8), np.full(len(ids), NO_LABEL)
    flags[word_starts], tags[word_starts] = WORD_START, _get_label_ids(row, label_ids)
    content_hash = hash_text(" ".join(row.texts))
    return TokenizedRecord(
        np.array(ids), flags, [len(ids)], [0], 0, content_hash, 0.0, row.location, tags=tags
    )


def _get_label_ids(row: Row, label_ids: dict[str, int]) -> list[int]:
    for label in row.labels:
        if label not in label_ids:
            raise DataError(
                f"{row.location}: the label {label[:40]!r} is not one of the task's; "
                f"{suggest_closest(label, label_ids)[:200]}"
            )
    return [label_ids[label] for label in row.labels]
