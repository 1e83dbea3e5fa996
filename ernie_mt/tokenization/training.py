"""Trains a tokenizer on a bounded, seeded sample of the text."""

import io
import math
import random
import re
from collections import Counter
from collections.abc import Iterable

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from ernie_mt.tokenization.sentencepiece_model import WORD_PREFIX, convert_sentencepiece
from ernie_mt.tokenization.tokenizer import DEFAULT_SPECIAL_TOKENS, Tokenizer
from ernie_mt.tokenization.wordpiece import build_wordpiece
from ernie_mt.utils.errors import ConfigError, DataError

MAX_DERIVED_VOCAB_SIZE = 32_768
# The second applies if a larger vocabulary is allowed, whose last tokens are rarer.
SAMPLE_SNIPPETS, LARGE_SAMPLE_SNIPPETS = 20_000, 100_000
# Up to 1,000 characters, ending before a space where there is one.
_SNIPPET = re.compile(r".{1,1000}(?=\s|\Z)|.{1,1000}", re.DOTALL)
# The rarest characters, together this fraction of the text, may be left to [UNK].
UNCOVERED_FRACTION = 0.00002


def fit_tokenizer(
    texts: Iterable[str],
    kind: str,
    vocab_size: int | None,
    lowercase: bool,
    max_vocab_size: int | None = None,
) -> Tokenizer:
    """Return a tokenizer trained on a sample of `texts`.

    Args:
        kind: "sentencepiece", "wordpiece" or "char".
        vocab_size: The exact size, or for "char" an upper limit. If None, it is derived from the
            length and alphabet of `texts`.
        max_vocab_size: An upper limit on the derived size, in place of MAX_DERIVED_VOCAB_SIZE.
    """
    limit = max_vocab_size or MAX_DERIVED_VOCAB_SIZE
    sample_size = LARGE_SAMPLE_SNIPPETS if limit > MAX_DERIVED_VOCAB_SIZE else SAMPLE_SNIPPETS
    snippets, total_characters = _sample_snippets(texts, sample_size)
    normalizer = _build_normalizer(kind, lowercase)
    snippets = [text for snippet in snippets if (text := normalizer.normalize_str(snippet).strip())]
    if not snippets:
        raise DataError("the files hold no text to train a tokenizer on")
    counts = Counter("".join(snippets))
    size = vocab_size or _derive_vocab_size(total_characters, len(counts), limit)
    if max_vocab_size and not vocab_size:
        size = min(size, max_vocab_size)
    backend = _TRAINERS[kind](snippets, counts, size)
    backend.normalizer = normalizer
    tokenizer = Tokenizer(backend)
    if vocab_size and tokenizer.vocab_size > vocab_size:
        raise _build_size_error(vocab_size, tokenizer.vocab_size)
    if vocab_size and tokenizer.vocab_size < vocab_size and kind != "char":
        raise ConfigError(
            f"--vocab_size {vocab_size} is more than this text can fill; give at most "
            f"{tokenizer.vocab_size}, or more text"
        )
    return tokenizer


def _sample_snippets(texts: Iterable[str], sample_size: int) -> tuple[list[str], int]:
    """Return a reservoir sample of snippets, and the number of characters in all of `texts`."""
    rng = random.Random(0)
    reservoir: list[str] = []
    character_count = 0
    snippets = (match[0] for text in texts for match in _SNIPPET.finditer(text))
    for index, snippet in enumerate(snippets):
        character_count += len(snippet)
        if index < sample_size:
            reservoir.append(snippet)
        elif (slot := rng.randint(0, index)) < sample_size:
            reservoir[slot] = snippet
    return reservoir, character_count


def _derive_vocab_size(character_count: int, alphabet_size: int, limit: int) -> int:
    """The number of distinct words grows roughly as the square root of a text's length."""
    by_length = min(2 ** int(math.log2(2 * math.sqrt(character_count))), limit)
    return max(by_length, math.ceil(alphabet_size * 2.2 / 512) * 512)


def _build_normalizer(kind: str, lowercase: bool) -> normalizers.Normalizer:
    if kind == "wordpiece":
        return normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    one_space = normalizers.Replace(tokenizers.Regex(r"\s{2,}|[^\S ]"), " ")
    if kind == "char":
        steps = [normalizers.NFC(), one_space]
    else:  # The left is not stripped: the space after a [MASK] belongs to the next word.
        steps = [normalizers.NFKC(), one_space, normalizers.Strip(left=False)]
    return normalizers.Sequence(steps + [normalizers.Lowercase()] * lowercase)


def _build_size_error(size: int, min_size: int) -> ConfigError:
    return ConfigError(
        f"--vocab_size {size} cannot hold this text's characters; give at least {min_size}"
    )


def _train_sentencepiece(
    snippets: list[str], counts: Counter[str], size: int
) -> tokenizers.Tokenizer:
    model = io.BytesIO()
    pad, unk, cls, sep, mask = DEFAULT_SPECIAL_TOKENS
    # Rare characters are dropped here rather than by `character_coverage`, so that the
    # smallest size that works is known beforehand.
    alphabet = {*_select_alphabet(counts), " "}
    if size < (min_size := len(alphabet) + len(DEFAULT_SPECIAL_TOKENS)):
        raise _build_size_error(size, min_size)
    rare = dict.fromkeys(map(ord, counts.keys() - alphabet), " ")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(snippet.translate(rare) for snippet in snippets),
        model_writer=model,
        model_type="bpe",  # Compresses as well as "unigram", and trains ten times faster.
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=1 << 16,
        **{"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3},
        **{"pad_piece": pad, "unk_piece": unk, "bos_piece": cls, "eos_piece": sep},
        control_symbols=[mask],
        minloglevel=2,
    )
    return convert_sentencepiece(model.getvalue())


def _train_wordpiece(snippets: list[str], counts: Counter[str], size: int) -> tokenizers.Tokenizer:
    backend = build_wordpiece(DEFAULT_SPECIAL_TOKENS, normalizers.Sequence([]))
    words = {word for text in snippets for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)}
    # The trainer assigns ids to "##x" in hash order and breaks ties by id. Listing them first
    # makes their ids deterministic.
    continuations = sorted({f"##{character}" for word in words for character in word[1:]})
    trainer = trainers.WordPieceTrainer(
        vocab_size=size, special_tokens=DEFAULT_SPECIAL_TOKENS + continuations, show_progress=False
    )
    backend.train_from_iterator(snippets, trainer)
    vocab = backend.get_vocab()
    return build_wordpiece(sorted(vocab, key=vocab.get), backend.normalizer)


def _train_char(snippets: list[str], counts: Counter[str], size: int) -> tokenizers.Tokenizer:
    alphabet = sorted({WORD_PREFIX, *counts} - {" "})
    vocab = {token: token_id for token_id, token in enumerate(DEFAULT_SPECIAL_TOKENS + alphabet)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [], unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(WORD_PREFIX, prepend_scheme="never")
    backend.decoder = decoders.Metaspace(WORD_PREFIX, prepend_scheme="never")
    # A space is a token of its own here, so a mask must not absorb the one before it.
    backend.add_special_tokens(DEFAULT_SPECIAL_TOKENS)
    return backend


_TRAINERS = {
    "sentencepiece": _train_sentencepiece,
    "wordpiece": _train_wordpiece,
    "char": _train_char,
}


def _select_alphabet(counts: Counter[str]) -> list[str]:
    """Return all but the rarest characters. ASCII characters are always kept."""
    budget = counts.total() * UNCOVERED_FRACTION
    kept = []
    for character, count in reversed(counts.most_common()):
        budget -= count
        if budget < 0 or character.isascii():
            kept.append(character)
    return kept
