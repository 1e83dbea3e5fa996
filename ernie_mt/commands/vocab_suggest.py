"""`vocab suggest`: list the words of a corpus that would save the most tokens."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rjieba
from tokenizers.pre_tokenizers import Whitespace

from ernie_mt.commands.vocab_add import MAX_TOKEN_CHARACTERS
from ernie_mt.config.schema import VocabSuggestSettings
from ernie_mt.convert.importing import open_any_model
from ernie_mt.corpus.builder.encoding import CHUNK_CHARACTERS
from ernie_mt.corpus.in_memory import write_in_memory_corpora
from ernie_mt.corpus.store.corpus import is_corpus
from ernie_mt.corpus.text.readers import DocumentReader, find_text_files
from ernie_mt.outputs import OutputKind, open_output_file
from ernie_mt.tokenization.added_tokens import (
    UNSPACED,
    add_tokens,
    normalize_word,
    split_into_pieces,
)
from ernie_mt.tokenization.spans import HAN
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import DataError, parse_config
from ernie_mt.utils.files import PathLike
from ernie_mt.utils.iteration import batch_by_size
from ernie_mt.utils.plugins import load_plugins

_HAN_RUN = re.compile(f"([{HAN}]+)")
# Splits at the boundaries that a whole-word added token requires.
_WORD_SPLITTER = Whitespace()


def vocab_suggest(model: PathLike, corpus: Any, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Write the words that are most worth adding, and return token statistics before and after.

    Args:
        model: A model directory, or any other source that `import` accepts.
        corpus: Text; as paths, or texts in memory. So is the flag `valid_corpus`.
        out: The file to write: one word per line, by descending number of tokens saved.
        settings: `vocab suggest`'s flags.
    """
    settings |= {"corpus": corpus}
    with write_in_memory_corpora(settings) as paths:
        options = parse_config(VocabSuggestSettings, settings | paths, "settings")
        load_plugins(options.plugin)
        inputs = [*options.corpus, *(options.valid_corpus or [])]
        with open_output_file(Path(out), OutputKind.WORD_LIST, options.overwrite, inputs) as file:
            words, metrics = _suggest_words(open_any_model(model).tokenizer, options)
            file.write("".join(f"{word}\n" for word in words).encode())
    return {"suggested": len(words), **metrics, "out": str(out)}


def _suggest_words(
    tokenizer: Tokenizer, options: VocabSuggestSettings
) -> tuple[list[str], dict[str, float]]:
    counts = _count_words(options.corpus, options)
    words = _select_words(counts, tokenizer, options.count)
    if not words:
        raise DataError("no word that occurs twice is split by the tokenizer; nothing to add")
    valid_paths = options.valid_corpus or options.corpus
    word_count = (_count_words(valid_paths, options) if options.valid_corpus else counts).total()
    tokenizers = {"before": tokenizer, "after": add_tokens(tokenizer, words).tokenizer}
    metrics, token_counts = {}, {}
    for stage in tokenizers:
        token_counts[stage], unknown_count = _count_tokens(valid_paths, options, tokenizers[stage])
        metrics[f"tokens_per_word_{stage}"] = token_counts[stage] / word_count
        metrics[f"unknown_rate_{stage}"] = unknown_count / token_counts[stage]
    return words, metrics | {"shorter_by": 1 - token_counts["after"] / token_counts["before"]}


def _read_texts(paths: list[Path], options: VocabSuggestSettings) -> Iterator[str]:
    if prepared := next(filter(is_corpus, paths), None):
        raise DataError(f"{prepared} holds token ids; pass the text that it was prepared from")
    return DocumentReader(find_text_files(paths, options), options).iterate_texts()


def _count_words(paths: list[Path], options: VocabSuggestSettings) -> Counter[str]:
    """Punctuation has a count of zero."""
    chunks = Counter(chunk for text in _read_texts(paths, options) for chunk in text.split())
    counts: Counter[str] = Counter()
    for chunk, count in chunks.items():
        for index, part in enumerate(_HAN_RUN.split(chunk)):  # The odd parts are Chinese.
            spaced_words = (word for word, _ in _WORD_SPLITTER.pre_tokenize_str(part))
            for word in rjieba.cut(part) if index % 2 else spaced_words:
                counts[word] += count * word[0].isalnum()
    if not counts.total():
        raise DataError(f"there are no words in {paths[0]}")
    return counts


def _select_words(counts: Counter[str], tokenizer: Tokenizer, max_count: int) -> list[str]:
    """Return the repeated words that save the most tokens, each in its most frequent spelling."""
    spellings: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for word, count in counts.most_common():
        # Unspaced scripts other than Chinese are not segmented, so their "words" are phrases.
        is_word = not UNSPACED.search(word) or _HAN_RUN.fullmatch(word)
        if is_word and not word.isdigit() and len(word) <= MAX_TOKEN_CHARACTERS:
            merged[spellings.setdefault(normalize_word(tokenizer, word), word)] += count
    words = [word for word, count in merged.items() if count > 1]
    pieces = zip(words, split_into_pieces(tokenizer, words), strict=True)
    savings = Counter({word: merged[word] * (len(ids) - 1) for word, ids in pieces})
    return [word for word, saved in savings.most_common(max_count) if saved > 0]


def _count_tokens(
    paths: list[Path], options: VocabSuggestSettings, tokenizer: Tokenizer
) -> tuple[int, int]:
    """Return the number of tokens, and of unknown tokens."""
    token_count = unknown_count = 0
    for texts in batch_by_size(_read_texts(paths, options), len, CHUNK_CHARACTERS):
        for ids in tokenizer.encode_texts(texts):
            token_count += len(ids)
            unknown_count += ids.count(tokenizer.unk_id)
    return token_count, unknown_count
