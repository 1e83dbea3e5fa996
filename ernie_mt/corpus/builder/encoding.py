"""Tokenizes a stream of documents into the chunks that a corpus is written from."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.corpus.builder.workers import map_in_order
from ernie_mt.corpus.store.corpus import Chunk, create_content_digest
from ernie_mt.corpus.store.schema import TITLE
from ernie_mt.tokenization.boundaries import split_sentences, tokenize_documents
from ernie_mt.tokenization.document import Document, normalize_text, slice_document
from ernie_mt.tokenization.spans import Lexicon
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.iteration import batch_by_size

# Tokenizing takes over 100 bytes per character, so long documents are split into parts.
PART_CHARACTERS = 50_000
CHUNK_CHARACTERS = 250_000


class _Part(NamedTuple):
    content: Document  # Only a document's first part has its title and fields.
    document_hash: int | None  # None if the part continues the previous one's document.


def encode_documents(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    lexicon: Lexicon | None,
    text_fields: Sequence[str],
    worker_count: int | None,
) -> Iterator[Chunk]:
    """Yield `documents` as tokenized chunks, in order.

    Args:
        lexicon: Phrases to mark as spans.
        text_fields: The title and the kept fields, whose strings are tokenized too.
        worker_count: The number of processes; None for one on each core.
    """
    parts = (part for document in documents for part in _split_document(document))
    batches = batch_by_size(parts, _count_characters, CHUNK_CHARACTERS)
    encode = partial(_encode_parts, tokenizer=tokenizer, lexicon=lexicon, text_fields=text_fields)
    return map_in_order(encode, batches, worker_count)


def hash_text(text: str) -> int:
    """Return `hash_content` of `text` with white space collapsed, in bounded memory."""
    digest, has_words, has_pending_space = create_content_digest(), False, False
    for start in range(0, len(text), PART_CHARACTERS):
        part = text[start : start + PART_CHARACTERS]
        if words := part.split():
            if has_words and (has_pending_space or part[0].isspace()):
                digest.update(b" ")
            digest.update(" ".join(words).encode())
            has_words = True
        has_pending_space = part[-1].isspace()
    return int.from_bytes(digest.digest(), "little")


def _count_characters(part: _Part) -> int:
    text, title, fields, *_ = part.content
    return len(text) + len(title) + (len(str(fields)) if fields else 0)


def _split_document(document: Document) -> Iterator[_Part]:
    text, start, is_first = document.text, 0, True
    while start < len(text):
        content = slice_document(document, start, start + PART_CHARACTERS)
        if start + PART_CHARACTERS < len(text):
            content = slice_document(document, start, start + _find_split_offset(content))
        if is_first:
            content = content._replace(title=document.title, fields=dict(document.fields))
        if not content.text.isspace():
            yield _Part(content, hash_text(text) if is_first else None)
        start, is_first = start + len(content.text), False


def _find_split_offset(content: Document) -> int:
    """Split before the last sentence, which may be incomplete, or else before the last word."""
    text = content.text
    if content.sentence_starts is not None:
        return int(np.asarray(content.sentence_starts).max(initial=0)) or len(text)
    for suffix in (split_sentences(text)[-1], text.rpartition(" ")[2]):
        if offset := len(text.removesuffix(suffix).rstrip()):
            return offset
    return len(text)


def _encode_parts(
    parts: list[_Part], tokenizer: Tokenizer, lexicon: Lexicon | None, text_fields: Sequence[str]
) -> Chunk:
    tokenized = tokenize_documents([part.content for part in parts], tokenizer, lexicon)
    first_parts = [index for index, part in enumerate(parts) if part.document_hash is not None]
    documents = [parts[index].content for index in first_parts]
    serialized_fields = [
        json.dumps(document.fields, default=str).encode() if document.fields else b""
        for document in documents
    ]
    field_values = [
        document.title if name == TITLE else document.fields.get(name)
        for document in documents
        for name in text_fields
    ]
    arrays = {
        "tokens": tokenized.ids,
        "flags": tokenized.flags,
        "sentences": tokenized.sentence_starts,
        "documents": tokenized.text_starts[first_parts],
        "hashes": np.array([parts[index].document_hash for index in first_parts], np.uint64),
        "values": np.frombuffer(b"".join(serialized_fields), np.uint8),
        "value_ends": np.cumsum(list(map(len, serialized_fields)), dtype=np.int64),
    }
    field_names = {name for document in documents for name in document.fields}
    return Chunk(arrays | _encode_fields(field_values, tokenizer, lexicon), field_names)


def _encode_fields(
    values: list[Any], tokenizer: Tokenizer, lexicon: Lexicon | None
) -> dict[str, np.ndarray]:
    """Tokenize each non-blank string of `values` as one sentence. Other values get no tokens."""
    indices = [i for i, value in enumerate(values) if isinstance(value, str) and value.strip()]
    sizes = np.zeros(len(values), np.int64)
    if not indices:
        return {"field_ends": sizes}
    texts = [Document(normalize_text(values[i].strip()), sentence_starts=[]) for i in indices]
    tokens = tokenize_documents(texts, tokenizer, lexicon)
    sizes[indices] = np.diff(tokens.sentence_starts, append=len(tokens.ids))
    return {"field_tokens": tokens.ids, "field_flags": tokens.flags, "field_ends": sizes.cumsum()}
