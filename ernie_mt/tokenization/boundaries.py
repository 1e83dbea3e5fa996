"""Tokenizes text and finds where its sentences, words and spans start, for any tokenizer.

Boundaries are found in the characters and mapped to the tokens by their offsets, so the ids
are exactly those of encoding the text in one piece.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import rjieba
import sentencex

from ernie_mt.tokenization.document import Document
from ernie_mt.tokenization.spans import (
    HAN,
    UNSEGMENTED,
    CharacterSpan,
    Lexicon,
    find_capitalised_runs,
    find_chinese_names,
)
from ernie_mt.tokenization.tokenizer import Tokenizer

# The bits of a token's flags.
WORD_START = 1
CAPITALISED = 2
CONTINUES_SPAN = 4  # In the same phrase or entity as the previous token.

_HAN_RUN = re.compile(f"[{HAN}]+")
_UNSEGMENTED_SCRIPT = re.compile(f"[{UNSEGMENTED}]")
_SPACE, _SYMBOL, _LETTER, _CAPITAL, _UNSEGMENTED_LETTER = range(5)


class TokenizedTexts(NamedTuple):
    """The concatenated tokens of several texts, and their boundaries."""

    ids: np.ndarray  # [tokens]
    flags: np.ndarray  # [tokens] WORD_START | CAPITALISED | CONTINUES_SPAN
    sentence_starts: np.ndarray  # [sentences] the index of each sentence's first token
    text_starts: np.ndarray  # [texts] the index of each text's first sentence


def split_sentences(text: str) -> list[str]:
    """Return sentences that concatenate to `text`. The English rules cover Chinese punctuation."""
    return sentencex.segment("en", text) or [text]


def tokenize_documents(
    documents: Sequence[Document], tokenizer: Tokenizer, lexicon: Lexicon | None = None
) -> TokenizedTexts:
    """Tokenize `documents` as one batch, which amortizes NumPy's overhead. None may be blank.

    The phrases are a document's `spans` and the matches of `lexicon`; without either, they are
    runs of capitalised words and Chinese names.
    """
    texts = [document.text for document in documents]
    joined = "\n".join(texts)
    text_offsets = np.cumsum([0] + [len(text) + 1 for text in texts[:-1]])
    ids: list[int] = []
    offsets: list[tuple[int, int]] = []
    token_counts: list[int] = []
    sentence_offsets: list[int] = []
    chinese_boundaries: list[int] = []
    phrases: list[CharacterSpan] = []
    for document, text_offset in zip(documents, text_offsets.tolist(), strict=True):
        encoding = tokenizer.encode_literal(document.text)
        # A text of control characters alone normalizes to nothing; it counts as unknown.
        ids += encoding.ids or [tokenizer.unk_id]
        offsets += encoding.offsets or [(0, 1)]
        token_counts.append(len(encoding) or 1)
        sentence_offsets += (text_offset + start for start in _find_sentence_starts(document))
        words = _find_chinese_words(document.text)
        chinese_boundaries += [
            text_offset + offset for start, stop, _ in words for offset in (start, stop)
        ]
        local_phrases = _find_phrases(document, words, lexicon)
        phrases += ((text_offset + start, text_offset + stop) for start, stop in local_phrases)
    spans = np.fromiter(chain.from_iterable(offsets), np.int64, 2 * len(ids)).reshape(-1, 2)
    spans += np.repeat(text_offsets, token_counts)[:, None]

    # Each token's first and last character; a space belongs to the word after it.
    kinds = _classify_characters(joined)
    visible = np.flatnonzero(kinds != _SPACE)
    first_chars = visible[np.minimum(np.searchsorted(visible, spans[:, 0]), len(visible) - 1)]
    last_chars = np.maximum(spans[:, 1] - 1, first_chars)

    first_tokens = np.cumsum([0, *token_counts[:-1]])
    sentence_ids = np.searchsorted(sentence_offsets, first_chars, "right")  # [tokens]
    starts_sentence = np.diff(sentence_ids, prepend=0) > 0
    starts_sentence[first_tokens] = True
    sentence_starts = np.flatnonzero(starts_sentence)

    starts_word = _mark_word_starts(kinds, chinese_boundaries)
    word_ids = np.cumsum(starts_word) - 1  # [characters]
    flags = (kinds[starts_word] == _CAPITAL)[word_ids[first_chars]] * np.uint8(CAPITALISED)
    flags[starts_sentence] |= WORD_START
    flags[1:][word_ids[first_chars[1:]] > word_ids[last_chars[:-1]]] |= WORD_START
    phrase_ids = _assign_phrase_ids(phrases, len(joined))
    flags[1:][phrase_ids[first_chars[1:]] == phrase_ids[last_chars[:-1]]] |= CONTINUES_SPAN
    return TokenizedTexts(
        np.array(ids, np.uint32), flags, sentence_starts, sentence_starts.searchsorted(first_tokens)
    )


def _find_sentence_starts(document: Document) -> list[int]:
    if document.sentence_starts is not None:
        return [0, *np.asarray(document.sentence_starts).tolist()]
    return list(accumulate(map(len, split_sentences(document.text)[:-1]), initial=0))


def _find_chinese_words(text: str) -> list[tuple[int, int, str]]:
    """Return each Chinese word's start, stop and part of speech."""
    words = []
    for run in () if text.isascii() else _HAN_RUN.finditer(text):
        stop = run.start()
        for word, tag in rjieba.tag(run[0]):
            start, stop = stop, stop + len(word)
            words.append((start, stop, tag))
    return words


def _find_phrases(
    document: Document, chinese_words: list[tuple[int, int, str]], lexicon: Lexicon | None
) -> list[CharacterSpan]:
    """Return the spans that the user marked or listed, or else those of likely names."""
    if document.spans is None and lexicon is None:
        chinese_names = find_chinese_names(document.text, chinese_words)
        return find_capitalised_runs(document.text) + chinese_names
    marked = [] if document.spans is None else np.asarray(document.spans).tolist()
    return [*marked, *(lexicon.find_phrases(document.text) if lexicon else ())]


def _assign_phrase_ids(phrases: list[CharacterSpan], length: int) -> np.ndarray:
    """Return [length] ids, equal within a phrase and unique elsewhere. Overlaps merge."""
    bounds = np.array(phrases, np.int64).reshape(-1, 2)
    starts, stops = bounds[bounds[:, 0] < bounds[:, 1]].T
    depth = np.bincount(starts + 1, minlength=length + 1) - np.bincount(stops, minlength=length + 1)
    return np.cumsum(np.cumsum(depth) == 0)


def _mark_word_starts(kinds: np.ndarray, chinese_boundaries: list[int]) -> np.ndarray:
    """Return a [characters] mask of the first character of each word.

    A word is a run of letters and digits, one symbol, or a word of the Chinese segmenter. In an
    UNSEGMENTED script a run is a clause, so each letter with its marks counts as a word.
    """
    is_letter = kinds >= _LETTER
    continues_word = np.zeros(len(kinds) + 1, bool)
    continues_word[1:-1] = is_letter[1:] & is_letter[:-1] & (kinds[1:] != _UNSEGMENTED_LETTER)
    continues_word[chinese_boundaries] = False
    return (kinds != _SPACE) & ~continues_word[:-1]


def _classify_characters(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    kind_cache = _get_kind_cache()
    for code in set(codes[kind_cache[codes] < 0].tolist()):
        kind_cache[code] = _classify_character(chr(code))
    return kind_cache[codes]


@cache
def _get_kind_cache() -> np.ndarray:
    """Each code point's kind, or -1 until its first use: filling all of it takes half a second."""
    return np.full(0x110000, -1, np.int8)


def _classify_character(character: str) -> int:
    if character.isspace():
        return _SPACE
    category = unicodedata.category(character)
    if category in ("Lu", "Lt"):
        return _CAPITAL
    if category[0] == "L" and _UNSEGMENTED_SCRIPT.match(character):
        return _UNSEGMENTED_LETTER
    return _LETTER if category[0] in "LNM" else _SYMBOL
