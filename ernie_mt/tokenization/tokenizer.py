"""The one tokenizer runtime: whatever its source, a tokenizer runs as a `tokenizer.json`."""

import hashlib
import json
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers.processors import TemplateProcessing

from ernie_mt.outputs.ownership import TOKENIZER_FILE
from ernie_mt.tokenization.truncation import encode_prefix, get_window_size
from ernie_mt.utils.errors import DataError, TokenizerError
from ernie_mt.utils.files import INVALID_CHARACTERS

# Each role's spellings. A tokenizer that has none of them gains the first.
SPECIAL_TOKENS = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>", "<cls>"),
    "sep": ("[SEP]", "</s>", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
}
DEFAULT_SPECIAL_TOKENS = [spellings[0] for spellings in SPECIAL_TOKENS.values()]
# An invisible prefix that makes an added token's name unique. The normalizer removes it.
ADDED_TOKEN_PREFIX = "\U000e0001"

TokenizerJson = dict[str, Any]  # The content of a tokenizer.json.


class Tokenizer:
    """Wraps `backend`, disabling its truncation and padding and adding missing special tokens."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # Published files often truncate, which would silently cut every document.
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        roles = {role: _ensure_special_token(backend, role) for role in SPECIAL_TOKENS}
        ids = {role: backend.token_to_id(token) for role, token in roles.items()}
        self.backend = backend
        self.special_tokens = roles
        self.pad_id: int = ids["pad"]
        self.unk_id: int = ids["unk"]
        self.cls_id: int = ids["cls"]
        self.sep_id: int = ids["sep"]
        self.mask_id: int = ids["mask"]
        self.mask_token = roles["mask"]
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        if backend.post_processor is None:
            self.set_template()

    def set_template(self, separator_count: int = 1, second_segment_id: int = 1) -> None:
        """Make `backend` add [CLS] and [SEP], with `separator_count` between a pair's texts."""
        cls, sep = self.special_tokens["cls"], self.special_tokens["sep"]
        second_text = [f"{piece}:{second_segment_id}" for piece in ("$B", sep)]
        self.backend.post_processor = TemplateProcessing(
            single=[cls, "$A", sep],
            pair=[cls, "$A", *[sep] * separator_count, *second_text],
            special_tokens=[(cls, self.cls_id), (sep, self.sep_id)],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.backend,)

    def encode(self, text: str, max_length: int | None = None) -> list[int]:
        """Return up to `max_length` ids of a prompt, whose special tokens are recognised.

        No [CLS] or [SEP] is added.
        """
        if INVALID_CHARACTERS.search(text):
            raise DataError("the text is not valid UTF-8")
        encode = partial(self.backend.encode, add_special_tokens=False)
        return encode_prefix(encode, text, max_length) if max_length else encode(text).ids

    def encode_literal(self, text: str) -> tokenizers.Encoding:
        """Return the ids and offsets of corpus text, in which "[SEP]" is five plain characters."""
        return self._literal_backend.encode(text, add_special_tokens=False)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids of corpus text and their character spans; [UNK] if it has no token."""
        encoding = self.encode_literal(text)
        return encoding.ids or [self.unk_id], encoding.offsets or [(0, len(text))]

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, as `encode_literal` gives them."""
        encodings = self._literal_backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_prefixes(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        """Return the first `max_length` ids of each text, without tokenizing the rest."""
        limit = 2 * get_window_size(max_length)
        short_ids = iter(self.encode_texts([text for text in texts if len(text) <= limit]))
        return [
            next(short_ids)[:max_length]
            if len(text) <= limit
            else encode_prefix(self.encode_literal, text, max_length)
            for text in texts
        ]

    def encode_words(
        self, words: Sequence[str], max_length: int | None = None
    ) -> tuple[list[int], list[int]]:
        """Return the ids, and the index of each word's first. A word has 1 to `max_length` ids."""
        ids: list[int] = []
        word_starts = []
        for word in words:
            word_starts.append(len(ids))
            text = f" {word}" if ids else word
            if max_length and len(text) > max_length:
                ids += self.encode_prefixes([text], max_length)[0] or [self.unk_id]
            else:
                ids += self._encode_word(text)[:max_length]
        return ids, word_starts

    def get_token(self, token_id: int) -> str:
        """Return the token's vocabulary entry, with its subword prefix if it has one."""
        return (self.tokens[token_id] or "").removeprefix(ADDED_TOKEN_PREFIX)

    def format_token(self, token_id: int) -> str:
        """Return the token as text, without the prefix that marks the start of a word."""
        is_added = self.backend.model.token_to_id(self.get_token(token_id)) != token_id
        text = self.backend.decode([token_id], skip_special_tokens=False).strip()
        return text if text and not is_added else self.get_token(token_id)

    def save(self, directory: Path) -> None:
        """Write `tokenizer.json` into `directory`."""
        (directory / TOKENIZER_FILE).write_text(self.backend.to_str(), encoding="utf-8")

    def dump_json(self) -> TokenizerJson:
        """Return a new copy of the content of `tokenizer.json`."""
        return json.loads(self.backend.to_str())

    @classmethod
    def from_json(cls, tokenizer_json: TokenizerJson) -> Self:
        """Return the tokenizer whose `tokenizer.json` holds `tokenizer_json`."""
        return cls(tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json)))

    def is_same_as(self, other: "Tokenizer") -> bool:
        """Whether `other` has the same vocabulary, special tokens and pipeline, templates aside."""
        return (
            self.vocabulary_digest == other.vocabulary_digest
            and self.special_tokens == other.special_tokens
            and self._describe_pipeline() == other._describe_pipeline()
        )

    def _describe_pipeline(self) -> list[TokenizerJson | None]:
        tokenizer_json = self.dump_json()
        for step in list_steps(tokenizer_json["normalizer"], "normalizers"):
            if step["type"] == "BertNormalizer" and step["strip_accents"] is None:
                step["strip_accents"] = step["lowercase"]
        return [tokenizer_json[part] for part in ("normalizer", "pre_tokenizer", "model")]

    @property
    def lowercases(self) -> bool:
        """Whether the normalizer converts text to lower case."""
        normalizer = self.backend.normalizer
        return normalizer is not None and "a" in normalizer.normalize_str("A")

    @cached_property
    def vocabulary_digest(self) -> str:
        """The SHA-256 of the tokens only, which is independent of the library's serialization."""
        return hashlib.sha256(json.dumps(self.tokens).encode()).hexdigest()

    @cached_property
    def tokens(self) -> list[str | None]:
        """Each id's token. The library's `id_to_token` would normalize an added token."""
        by_id = {token_id: token for token, token_id in self.backend.get_vocab().items()}
        return list(map(by_id.get, range(self.vocab_size)))

    @cached_property
    def is_ordinary(self) -> np.ndarray:
        """[vocab_size] True for every token that is not special."""
        ordinary = np.zeros(self.vocab_size, bool)
        ordinary[list(self.backend.get_vocab().values())] = True
        for token_id, token in self.backend.get_added_tokens_decoder().items():
            ordinary[token_id] = not token.special
        return ordinary

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """The ids of the tokens that are not special, in ascending order."""
        return np.flatnonzero(self.is_ordinary)

    @cached_property
    def spellings(self) -> list[str]:
        """Each token's characters, without spaces or subword prefixes."""
        texts = self.backend.decode_batch([[token_id] for token_id in range(self.vocab_size)])
        prefix = getattr(self.backend.model, "continuing_subword_prefix", None) or ""
        return ["".join(text.split()).removeprefix(prefix) for text in texts]

    @cached_property
    def has_case(self) -> np.ndarray:
        """[vocab_size] True for every token with a letter that could be a capital."""
        return np.array([text.lower() != text.upper() for text in self.spellings])

    @cached_property
    def _encode_word(self) -> Callable[[str], list[int]]:
        return lru_cache(100_000)(lambda word: self.encode_literal(word).ids or [self.unk_id])

    @cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        # The library's own option leaves special tokens in the model's vocabulary, where a
        # unigram model still finds them. A random suffix on their names prevents that.
        tokenizer_json = self.dump_json()
        suffix = uuid.uuid4().hex
        renamed: dict[str, str] = {}
        for token in tokenizer_json["added_tokens"]:
            # The user's own special tokens, which are normalized, are meant to occur in a corpus.
            is_custom = token["normalized"] and token["content"] not in self.special_tokens.values()
            if token["special"] and not is_custom:
                token["content"] = renamed.setdefault(token["content"], token["content"] + suffix)
        model = tokenizer_json["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {renamed.get(token, token): i for token, i in model["vocab"].items()}
        else:
            model["vocab"] = [[renamed.get(token, token), score] for token, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = renamed.get(model["unk_token"], model["unk_token"])
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if not {*pair, "".join(pair)} & renamed.keys()
            ]
        tokenizer_json["post_processor"] = None
        return tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json))


def check_same_tokenizer(
    first: Tokenizer, first_name: object, other: Tokenizer, other_name: object
) -> None:
    """Raise a TokenizerError with both names unless the two tokenizers are the same."""
    if first.is_same_as(other):
        return
    if first.vocabulary_digest == other.vocabulary_digest:
        raise TokenizerError(
            f"the tokenizer of {other_name} differs from that of {first_name} in its casing, "
            "accents, word splitting or special tokens, though not in its vocabulary; to continue "
            "a run, model or prepared corpus with the tokenizer that it stores, omit --tokenizer, "
            "or else prepare the text again"
        )
    raise TokenizerError(
        f"the tokenizer of {other_name} ({other.vocab_size:,} tokens) differs from that of "
        f"{first_name} ({first.vocab_size:,} tokens) in its vocabulary; use one tokenizer "
        "throughout, and prepare the text again with it. To resume a run, omit --tokenizer"
    )


def list_steps(component: TokenizerJson | None, key: str) -> list[TokenizerJson]:
    """Return the steps of a pipeline component, which a Sequence holds under `key`."""
    return component.get(key, [component]) if component else []


def _ensure_special_token(backend: tokenizers.Tokenizer, role: str) -> str:
    """Return the token for `role`, after registering it as special if it is not yet."""
    spellings = SPECIAL_TOKENS[role]
    if role == "unk" and getattr(backend.model, "unk_token", None):
        spellings = (backend.model.unk_token,)
    special = {
        token.content for token in backend.get_added_tokens_decoder().values() if token.special
    }
    existing = [spelling for spelling in spellings if backend.token_to_id(spelling) is not None]
    # MPNet's vocabulary has BERT's spellings too, as ordinary tokens.
    token = next(filter(special.__contains__, existing), [*existing, *spellings][0])
    if token not in special:
        # A mask stands for a whole piece, the space before it included.
        backend.add_special_tokens([tokenizers.AddedToken(token, lstrip=role == "mask")])
    return token
