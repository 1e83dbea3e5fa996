"""The document that a reader yields, and its normalization and slicing."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

SLICE_CHARACTERS = 50_000
_WORD_BOUNDARY = re.compile(r"[\s、。，]")
# ASCII and Han characters never compose with the character before them.
_NORMALIZATION_BOUNDARY = re.compile("[\x00-\x7f\u4e00-\u9fff]")
_LINE_BREAK = re.compile("\n+")


class Document(NamedTuple):
    """A text and its annotations. Offsets count characters; those that are None are detected."""

    text: str
    title: str = ""
    fields: Mapping[str, Any] = MappingProxyType({})  # Stored as JSON, for tasks to read.
    spans: ArrayLike | None = None  # (start, stop) of each phrase that is masked as one.
    sentence_starts: ArrayLike | None = None


def normalize_document(document: Document) -> Document:
    """Return `document` stripped and in NFC, with its offsets remapped into sorted arrays."""
    raw = document.text
    text = normalize_text(raw.strip())

    def map_offsets(offsets: np.ndarray) -> np.ndarray:
        if text == raw:
            return offsets
        indent = len(raw) - len(raw.lstrip())
        unique, inverse = np.unique(np.maximum(offsets, indent), return_inverse=True)
        intervals = pairwise([indent, *unique.tolist()])
        lengths = [len(normalize_text(raw[start:stop])) for start, stop in intervals]
        return np.cumsum(lengths, dtype=np.int64)[inverse].reshape(offsets.shape).clip(0, len(text))

    spans, starts = document.spans, document.sentence_starts
    if spans is not None:
        spans = map_offsets(np.asarray(spans, np.int64).reshape(-1, 2))
        spans = spans[spans[:, 0].argsort()]
    if starts is not None:
        starts = np.unique(map_offsets(np.asarray(starts, np.int64)))
    return Document(text, normalize_text(document.title.strip()), document.fields, spans, starts)


def normalize_text(text: str) -> str:
    """Return `text` with LF for CRLF, and in NFC, as macOS often saves accents decomposed."""
    text = text.replace("\r\n", "\n")
    if len(text) <= SLICE_CHARACTERS:
        return unicodedata.normalize("NFC", text)
    # Normalization allocates up to 12 bytes per character, so a long text is processed in slices.
    if all(unicodedata.is_normalized("NFC", piece) for piece in split_text(text)):
        return text
    return "".join(unicodedata.normalize("NFC", piece) for piece in split_text(text))


def split_text(text: str) -> Iterator[str]:
    """Yield slices of about SLICE_CHARACTERS that concatenate to `text`, cut between words."""
    start = 0
    while start < len(text):
        earliest = start + SLICE_CHARACTERS
        boundary = _WORD_BOUNDARY.search(text, earliest, earliest + SLICE_CHARACTERS)
        if not boundary and earliest + SLICE_CHARACTERS < len(text):
            boundary = _NORMALIZATION_BOUNDARY.search(text, earliest)
        stop = boundary.start() if boundary else len(text)
        yield text[start:stop]
        start = stop


def find_line_starts(text: str) -> np.ndarray:
    """Return the offset of every line of `text` but the first."""
    return np.fromiter((match.end() for match in _LINE_BREAK.finditer(text)), np.int64)


def slice_document(document: Document, start: int, stop: int) -> Document:
    """Return the characters `start:stop` of a normalized document, without title or fields."""
    spans, starts = document.spans, document.sentence_starts
    if isinstance(spans, np.ndarray):
        first, last = spans[:, 0].searchsorted([start, stop])
        spans = np.minimum(spans[first:last], stop) - start
    if isinstance(starts, np.ndarray):
        starts = starts[slice(*starts.searchsorted([start, stop]))] - start
    return Document(document.text[start:stop], "", {}, spans, starts)
