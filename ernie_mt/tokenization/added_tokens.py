"""Adds words to a tokenizer, as added tokens that stock Transformers encodes identically."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ernie_mt.tokenization.spans import HAN
from ernie_mt.tokenization.tokenizer import ADDED_TOKEN_PREFIX, Tokenizer, TokenizerJson, list_steps
from ernie_mt.utils.errors import TokenizerError

# Scripts that put no spaces between words: Chinese, kana, Thai, Lao, Burmese and Khmer.
UNSPACED = re.compile(f"[{HAN}\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
_PLACEHOLDER = re.compile(r"\[(unused|vacant)\d+\]")
_WORD_AT_AN_END = re.compile(r"^\w|\w$")
_REMOVE_PREFIX = {"type": "Replace", "pattern": {"String": ADDED_TOKEN_PREFIX}, "content": ""}


class AddedTokens(NamedTuple):
    """The result of `add_tokens`. Each list has an item for each added word."""

    tokenizer: Tokenizer
    ids: list[int]
    word_indices: list[int]  # Into the requested words.
    old_pieces: list[list[int]]  # The word's ids in the old tokenizer.
    existing_count: int  # Of the words that were one token already.
    duplicate_count: int


def split_into_pieces(tokenizer: Tokenizer, words: Sequence[str]) -> list[list[int]]:
    """Return the ids that each word has in the middle of a text."""
    tokenizer_json = tokenizer.dump_json()
    _set_prepend_scheme(tokenizer_json, "never")
    space = "" if _has_space_token(tokenizer_json) else " "
    texts = [word if UNSPACED.search(word) else space + word for word in words]
    return Tokenizer.from_json(tokenizer_json).encode_texts(texts)


def normalize_word(tokenizer: Tokenizer, word: str) -> str:
    """Return `word` as the tokenizer's normalizer rewrites it, stripped."""
    normalizer = tokenizer.backend.normalizer
    return (normalizer.normalize_str(word) if normalizer else word).strip()


def add_tokens(
    tokenizer: Tokenizer,
    words: Sequence[str],
    embedding_rows: int = 0,
    special: bool = False,
    fill_unused: bool = False,
) -> AddedTokens:
    """Return a copy of `tokenizer` in which each of `words` is one token.

    Args:
        embedding_rows: The model's row count, which may exceed the tokenizer's size. New ids start
            after both.
        special: Whether the new tokens are special.
        fill_unused: Whether the ids of `[unusedN]` placeholders are assigned before new ones.
    """
    tokenizer_json, vocabulary = tokenizer.dump_json(), tokenizer.backend.get_vocab()
    first_indices: dict[str, int] = {}  # By normalized word.
    for index, word in enumerate(words):
        first_indices.setdefault(normalize_word(tokenizer, word), index)
    pieces = split_into_pieces(tokenizer, words)
    indices = _select_new_words(tokenizer, words, first_indices, pieces, special)
    new_words = [words[index] for index in indices]

    size = max(embedding_rows, tokenizer.vocab_size)
    vacant = {f"[vacant{index}]": index for index in range(tokenizer.vocab_size, size)}
    for name, token_id in vacant.items():
        tokenizer_json["added_tokens"].append(_build_entry(name, token_id, True, normalized=False))
    unused_ids = sorted(
        token_id for name, token_id in (vocabulary | vacant).items() if _PLACEHOLDER.fullmatch(name)
    )
    ids = [*(unused_ids if fill_unused else []), *range(size, size + len(indices))][: len(indices)]
    lstrip, entries = not _has_space_token(tokenizer_json), {}
    for token_id, word in zip(ids, new_words, strict=True):
        # Without the prefix, the token would share its id with the model's piece of that name.
        name = ADDED_TOKEN_PREFIX + word if word in vocabulary or token_id < size else word
        is_word = bool(_WORD_AT_AN_END.search(word)) and not UNSPACED.search(word)
        entries[token_id] = _build_entry(
            name, token_id, special, single_word=is_word, lstrip=lstrip
        )
    _insert_entries(tokenizer_json, entries)

    extended = Tokenizer.from_json(tokenizer_json)
    for word, token_id, actual in zip(
        new_words, ids, extended.encode_texts(new_words), strict=True
    ):
        if actual != [token_id]:
            raise TokenizerError(f"the tokenizer cannot make {word[:60]!r} one token; remove it")
    existing_count = len(first_indices) - len(indices)
    duplicate_count = len(words) - len(first_indices)
    old_pieces = [pieces[index] for index in indices]
    return AddedTokens(extended, ids, indices, old_pieces, existing_count, duplicate_count)


def _select_new_words(
    tokenizer: Tokenizer,
    words: Sequence[str],
    first_indices: dict[str, int],
    pieces: list[list[int]],
    special: bool,
) -> list[int]:
    """Return those of `first_indices` whose word is not one token yet, or not a `special` one."""
    is_special = {
        normalize_word(tokenizer, entry["content"]): entry["special"]
        for entry in tokenizer.dump_json()["added_tokens"]
    }
    indices = []
    for word, index in first_indices.items():
        if special and is_special.get(word) is False:
            raise TokenizerError(f"{words[index]} is already an added token that is not special")
        needs_token = special or len(pieces[index]) > 1 or pieces[index] == [tokenizer.unk_id]
        if needs_token and word not in is_special:
            indices.append(index)
    return indices


def _build_entry(name: str, token_id: int, special: bool, **flags: bool) -> TokenizerJson:
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True}
    return {"id": token_id, "content": name, "special": special} | defaults | flags


def _insert_entries(tokenizer_json: TokenizerJson, entries: dict[int, TokenizerJson]) -> None:
    """Add `entries`, keyed by id, to `added_tokens`. They replace any tokens with those ids."""
    model, vocab = tokenizer_json["model"], tokenizer_json["model"]["vocab"]
    names = {token_id: entry["content"] for token_id, entry in entries.items()}
    if isinstance(vocab, dict):
        model["vocab"] = {names.get(index, name): index for name, index in vocab.items()}
    else:
        model["vocab"] = [[names.get(i, name), score] for i, (name, score) in enumerate(vocab)]
    by_id = {entry["id"]: entry for entry in tokenizer_json["added_tokens"]} | entries
    tokenizer_json["added_tokens"] = [by_id[token_id] for token_id in sorted(by_id)]
    if entries:  # The text after an added token must not get a word prefix that it lacks.
        _set_prepend_scheme(tokenizer_json, "first")
    if any(name.startswith(ADDED_TOKEN_PREFIX) for name in names.values()):
        for component, key in (("normalizer", "normalizers"), ("decoder", "decoders")):
            steps = list_steps(tokenizer_json[component], key)
            steps = [_REMOVE_PREFIX, *(step for step in steps if step != _REMOVE_PREFIX)]
            tokenizer_json[component] = {"type": "Sequence", key: steps}


def _set_prepend_scheme(tokenizer_json: TokenizerJson, scheme: str) -> None:
    """Set where a Metaspace pre-tokenizer adds its word prefix, unless it never does."""
    steps = list_steps(tokenizer_json["pre_tokenizer"], "pretokenizers")
    if [step["type"] for step in steps] == ["WhitespaceSplit", "Metaspace"]:
        one_space = {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}
        strip = {"type": "Strip", "strip_left": False, "strip_right": True}
        normalizers = [*list_steps(tokenizer_json["normalizer"], "normalizers"), one_space, strip]
        tokenizer_json["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        tokenizer_json["pre_tokenizer"], steps = steps[1], steps[1:]
    if steps and steps[0].get("prepend_scheme") in ("always", "first"):
        steps[0]["prepend_scheme"] = scheme


def _has_space_token(tokenizer_json: TokenizerJson) -> bool:
    """In a character model a space is a token, rather than part of the next word's."""
    return tokenizer_json["model"].get("merges") == []
