"""Tokenizes the start of a long text in memory that does not depend on the text's length."""

from collections.abc import Callable
from itertools import pairwise

import tokenizers

Encode = Callable[[str], tokenizers.Encoding]

_MAX_STEP = 65_536
_MARGIN = 1024  # Characters kept at each end of a span; longer than any vocabulary entry.


def get_window_size(token_count: int) -> int:
    """Return a number of characters that usually holds `token_count` tokens."""
    return max(2048, 8 * token_count)


def encode_prefix(encode: Encode, text: str, token_count: int) -> list[int]:
    """Return `encode(text).ids[:token_count]`.

    Reads `text` in steps, until a further step leaves the first `token_count` ids unchanged.
    """
    step, position = get_window_size(token_count), 0
    prefix, previous_ids = "", None
    while True:
        prefix += text[position : position + step]
        position += step
        encoding = encode(prefix)
        ids = encoding.ids[:token_count]
        if position >= len(text) or (len(ids) == token_count and ids == previous_ids):
            return ids
        shortened = _truncate_spans(prefix, encoding)
        if len(shortened) < len(prefix) and encode(shortened).ids == encoding.ids:
            prefix = shortened
        # A step at least as long as the prefix keeps the total work linear.
        step, previous_ids = max(min(2 * step, _MAX_STEP), len(prefix)), ids


def _truncate_spans(text: str, encoding: tokenizers.Encoding) -> str:
    """Remove the middle of each long span between token boundaries: white space, or an [UNK]."""
    boundaries = sorted({0, len(text), *(offset for span in encoding.offsets for offset in span)})
    spans = (text[start:stop] for start, stop in pairwise(boundaries))
    return "".join(
        span[:_MARGIN] + span[-_MARGIN:] if len(span) > 2 * _MARGIN else span for span in spans
    )
