"""Turns a SentencePiece model into a `tokenizer.json` that yields the same ids."""

import re
from pathlib import Path

import tokenizers
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece import sentencepiece_model_pb2 as schema
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from ernie_mt.utils.errors import TokenizerError

Piece = schema.ModelProto.SentencePiece
WORD_PREFIX = "▁"
_LAST_PRIVATE_CODE_POINT = 0x10FFFD


def read_sentencepiece(path: Path) -> tokenizers.Tokenizer:
    """Return the tokenizer in the SentencePiece model file `path`."""
    try:
        return convert_sentencepiece(path.read_bytes())
    except (DecodeError, TokenizerError) as error:
        raise TokenizerError(f"{path} is not a usable SentencePiece model: {error}") from None


def convert_sentencepiece(serialized: bytes) -> tokenizers.Tokenizer:
    """Return the equivalent of a `serialized` unigram, BPE or character model."""
    proto = schema.ModelProto.FromString(serialized)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    if not proto.pieces:
        raise TokenizerError("it has no pieces")
    if trainer.treat_whitespace_as_suffix or trainer.model_type == trainer.WORD:
        raise TokenizerError("word models and treat_whitespace_as_suffix are not supported")

    is_unigram = trainer.model_type == trainer.UNIGRAM
    symbols = [piece.piece for piece in proto.pieces if piece.type == Piece.USER_DEFINED]
    # The longest match wins. `Tokenizer` itself matches the mask, in prompts only.
    symbols = sorted(set(symbols) - {"[MASK]", "<mask>"}, key=lambda text: (-len(text), text))
    model = _build_unigram(proto) if is_unigram else _build_bpe(proto, ignore_merges=bool(symbols))
    backend = tokenizers.Tokenizer(model)
    steps = []
    prepend_scheme = "first"
    if normalizer.precompiled_charsmap:
        steps += _exclude_symbols(normalizers.Precompiled(normalizer.precompiled_charsmap), symbols)
        if len(steps) > 1:  # A replaced symbol loses offset 0, which "first" looks for.
            prepend_scheme = "always"
    if normalizer.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip(left=False)]
    backend.normalizer = normalizers.Sequence(steps)
    metaspace_options = {
        "prepend_scheme": prepend_scheme if normalizer.add_dummy_prefix else "never",
        "split": not any(WORD_PREFIX in piece.piece[1:] for piece in proto.pieces),
    }
    backend.pre_tokenizer = pre_tokenizers.Metaspace(WORD_PREFIX, **metaspace_options)
    if symbols and not is_unigram:
        # No merge yields a user-defined symbol, so it is isolated and then looked up whole.
        isolate = pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, isolate])
    backend.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Metaspace(WORD_PREFIX, **metaspace_options)]
    )
    backend.add_special_tokens(
        [
            tokenizers.AddedToken(piece.piece, lstrip=piece.piece in ("[MASK]", "<mask>"))
            for piece in proto.pieces
            if piece.type in (Piece.CONTROL, Piece.UNKNOWN)
        ]
    )
    return backend


def _exclude_symbols(
    normalizer: normalizers.Normalizer, symbols: list[str]
) -> list[normalizers.Normalizer]:
    """Return steps that apply `normalizer` to all but `symbols`, as SentencePiece does."""
    changed = [symbol for symbol in symbols if normalizer.normalize_str(symbol) != symbol]
    placeholders = {symbol: chr(_LAST_PRIVATE_CODE_POINT - i) for i, symbol in enumerate(changed)}
    return [
        *(normalizers.Replace(symbol, placeholder) for symbol, placeholder in placeholders.items()),
        normalizer,
        *(normalizers.Replace(placeholder, symbol) for symbol, placeholder in placeholders.items()),
    ]


def _build_unigram(proto: schema.ModelProto) -> models.Model:
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    return models.Unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)


def _build_bpe(proto: schema.ModelProto, ignore_merges: bool) -> models.Model:
    """SentencePiece merges the adjacent pair with the best score, so every split is a merge."""
    vocab = {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)}
    normal = [piece for piece in proto.pieces if piece.type == Piece.NORMAL]
    merges = [
        (text[:split], text[split:])
        for text in (piece.piece for piece in sorted(normal, key=lambda piece: -piece.score))
        for split in range(len(text) - 1, 0, -1)
        if text[:split] in vocab and text[split:] in vocab
    ]
    return models.BPE(
        vocab,
        merges,
        unk_token=proto.pieces[proto.trainer_spec.unk_id].piece,
        fuse_unk=True,
        ignore_merges=ignore_merges,
        byte_fallback=proto.trainer_spec.byte_fallback,
    )
