"""WordPiece tokenizers, from a list of tokens or a BERT or ERNIE `vocab.txt`."""

import re
import unicodedata
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from ernie_mt.tokenization.tokenizer import SPECIAL_TOKENS
from ernie_mt.utils.errors import TokenizerError
from ernie_mt.utils.files import read_lines

_BRACKETED = re.compile(r"\[.+\]|<.+>")
_TOKEN_AND_ID = re.compile(r"(.*)\t([0-9]+)\s*")


def build_wordpiece(tokens: list[str], normalizer: normalizers.Normalizer) -> tokenizers.Tokenizer:
    """Return a tokenizer whose ids index `tokens`.

    A repeated token keeps its last id, as in BERT. Its other ids get unreachable placeholders.
    """
    vocab = {token: token_id for token_id, token in enumerate(tokens) if token}
    vocab |= {f"[vacant{index}]": index for index in set(range(len(tokens))) - set(vocab.values())}
    unknown = next(token for token in SPECIAL_TOKENS["unk"] if token in vocab)
    backend = tokenizers.Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def read_vocab(path: Path) -> tokenizers.Tokenizer:
    """Return the tokenizer in `path`, which has one token, or `token<TAB>id`, per line."""
    lines = [line for _, line in read_lines(path)]
    while lines and not lines[-1].strip():
        lines.pop()
    if lines and _TOKEN_AND_ID.fullmatch(lines[0]):
        tokens = _parse_numbered_tokens(lines, path)
    else:
        tokens = [line.strip(" \t") for line in lines]
    if not set(SPECIAL_TOKENS["unk"]) & set(tokens):
        raise TokenizerError(
            f"{path} has no [UNK] token, so it is not a WordPiece vocabulary; expected one token "
            "per line, or token<TAB>id"
        )
    cased = any(token != token.lower() and not _BRACKETED.fullmatch(token) for token in tokens)
    strip_accents = False if not cased and _has_accented_letters(tokens) else None
    normalizer = normalizers.BertNormalizer(lowercase=not cased, strip_accents=strip_accents)
    return build_wordpiece(tokens, normalizer)


def _has_accented_letters(tokens: list[str]) -> bool:
    """Whether stripping accents would make a word unreachable, as it would が, é or 한."""
    text = " ".join(token for token in tokens if any(map(str.isalpha, token)))
    return unicodedata.normalize("NFD", text) != text or any(
        unicodedata.category(character) == "Mn" for character in set(text)
    )


def _parse_numbered_tokens(lines: list[str], path: Path) -> list[str]:
    tokens: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        match = _TOKEN_AND_ID.fullmatch(line)
        if not match:
            raise TokenizerError(f"{path}, line {number}: expected token<TAB>id, as on line 1")
        token_id = int(match[2])
        if token_id in tokens or token_id >= 2 * len(lines) + 1000:
            raise TokenizerError(
                f"{path}, line {number}: id {token_id} is repeated or far past the file's length; "
                "the second column must number the tokens"
            )
        tokens[token_id] = match[1]
    return [tokens.get(token_id, "") for token_id in range(max(tokens) + 1)]
