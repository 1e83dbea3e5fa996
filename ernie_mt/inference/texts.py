"""Tokenizes and truncates inference inputs in the same way as training examples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from ernie_mt.batching.sampler import truncate_lengths
from ernie_mt.inference.forward import EncodedText
from ernie_mt.tasks.answer_spans import WindowedPassage, split_windows
from ernie_mt.tokenization.document import normalize_text
from ernie_mt.tokenization.offsets import NormalizedText
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import INVALID_CHARACTERS
from ernie_mt.utils.iteration import batch_by_size

CHUNK_CHARACTERS = 200_000

Item = str | Sequence[str]  # A text; or a pair's texts, or a sentence's words.


def iterate_chunks(items: Iterable[Item], output_width: int = 0) -> Iterator[list[Item]]:
    """Return `items` in lists of about `CHUNK_CHARACTERS`; shorter for a large `output_width`."""
    if isinstance(items, str):
        raise DataError("expected a list of texts, not one string; put it in a list")
    if not isinstance(items, Iterable):
        raise DataError(f"expected a list of texts, not {type(items).__name__}")
    overhead = 20 + output_width // 50
    return batch_by_size(
        items, lambda item: overhead + sum(map(len, get_raw_parts(item))), CHUNK_CHARACTERS
    )


def get_raw_parts(item: Item, count: int | None = None) -> list[str]:
    """Return the texts of `item`, or raise a DataError unless they are `count` valid texts."""
    is_sequence = isinstance(item, Iterable) and not isinstance(item, str | Mapping)
    parts = list(item) if is_sequence else [item]
    if not all(isinstance(part, str) and not INVALID_CHARACTERS.search(part) for part in parts):
        raise DataError(f"expected text, not {ascii(item)[:60]}")
    if count and len(parts) != count:
        expected = "pairs of texts" if count == 2 else "single texts"
        raise DataError(f"the model takes {expected}, not {ascii(parts)[:60]}")
    return list(map(str, parts))


def get_text_parts(item: Item, count: int | None = None) -> list[str]:
    """Like `get_raw_parts`, with each text stripped and normalized."""
    return [normalize_text(part.strip()) for part in get_raw_parts(item, count)]


def encode_items(
    items: Sequence[Item],
    segment_count: int | None,
    tokenizer: Tokenizer,
    max_seq_len: int,
    outputs_all_tokens: bool,
    separator_count: int,
) -> tuple[list[EncodedText], int]:
    """Return `items` as [CLS] A [SEP] or [CLS] A [SEP] B [SEP], and how many were truncated.

    Args:
        segment_count: The number of texts that each item must have; None for one or two.
        outputs_all_tokens: Whether the output positions are all tokens, or only [CLS].
    """
    item_texts = [get_text_parts(item, segment_count or _count_texts(item)) for item in items]
    texts = [text for parts in item_texts for text in parts]
    tokenized = zip(tokenizer.encode_prefixes(texts, max_seq_len), texts, strict=True)
    # A text that is not empty but has no tokens becomes [UNK].
    all_segments = ([tokenizer.unk_id] if text and not ids else ids for ids, text in tokenized)
    encoded, truncated_count = [], 0
    for parts in item_texts:
        segments = list(islice(all_segments, len(parts)))
        lengths = list(map(len, segments))
        kept_lengths = truncate_lengths(lengths, max_seq_len, separator_count)
        truncated_count += kept_lengths != lengths
        ids, segment_ids = [tokenizer.cls_id], [0]
        for segment_id, (segment, length) in enumerate(zip(segments, kept_lengths, strict=True)):
            count = separator_count if segment_id + 1 < len(segments) else 1
            ids += [*segment[:length], *[tokenizer.sep_id] * count]
            segment_ids += [segment_id] * (length + count)
        encoded.append(EncodedText(ids, segment_ids, range(len(ids) if outputs_all_tokens else 1)))
    return encoded, truncated_count


def _count_texts(item: Item) -> int:
    return 2 if len(get_raw_parts(item)) > 1 else 1


def build_word_windows(
    words: Sequence[str], tokenizer: Tokenizer, max_seq_len: int
) -> list[EncodedText]:
    """Split `words` into windows of `max_seq_len` tokens that output each word's first token."""
    ids, word_starts = tokenizer.encode_words(words, max_seq_len)
    max_text_tokens, offsets = max_seq_len - 2, [*word_starts, len(ids)]
    windows, start = [], 0
    for end in range(1, len(words) + 1):
        if end == len(words) or offsets[end + 1] - offsets[start] > max_text_tokens:
            text_ids = ids[offsets[start] : offsets[end]][:max_text_tokens]
            window_ids = [tokenizer.cls_id, *text_ids, tokenizer.sep_id]
            positions = [1 + offset - offsets[start] for offset in offsets[start:end]]
            windows.append(EncodedText(window_ids, [0] * len(window_ids), positions))
            start = end
    return windows


def build_passage_windows(
    item: Item, tokenizer: Tokenizer, max_seq_len: int, separator_count: int
) -> tuple[WindowedPassage, list[EncodedText], bool]:
    """Encode a question with each window of its passage, to output [CLS] and the passage.

    The last result is whether the question was truncated.
    """
    question, raw_passage = get_raw_parts(item, 2)
    [question_ids] = tokenizer.encode_prefixes(get_text_parts(question), max_seq_len)
    question_ids = question_ids or [tokenizer.unk_id]
    passage = NormalizedText(raw_passage)
    passage_ids, offsets = tokenizer.encode_with_offsets(passage.text)
    windows = split_windows(len(question_ids), len(passage_ids), max_seq_len + 1 - separator_count)
    texts, is_truncated = [], False
    for window in windows:
        length, _ = truncate_lengths([len(question_ids), len(window)], max_seq_len, separator_count)
        is_truncated |= length < len(question_ids)
        prefix = [tokenizer.cls_id, *question_ids[:length], *[tokenizer.sep_id] * separator_count]
        ids = [*prefix, *passage_ids[window.start : window.stop], tokenizer.sep_id]
        segment_ids = [0] * len(prefix) + [1] * (len(window) + 1)
        texts.append(EncodedText(ids, segment_ids, [0, *range(len(prefix), len(ids) - 1)]))
    return WindowedPassage(passage, offsets, windows), texts, is_truncated
