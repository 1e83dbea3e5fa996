"""`vocab add`: extend a model's tokenizer, and initialize the new tokens' embeddings."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ernie_mt.checkpoint.parameters import LM_BIAS, WORD_EMBEDDING
from ernie_mt.commands.vocab_change import VocabularyEditor
from ernie_mt.config.schema import VocabAddSettings
from ernie_mt.corpus.builder.labelled import parse_number
from ernie_mt.outputs import OutputKind, claim_directory
from ernie_mt.tokenization.added_tokens import AddedTokens, add_tokens, normalize_word
from ernie_mt.tokenization.document import normalize_text
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import DataError, parse_config
from ernie_mt.utils.files import PathLike, read_lines

MAX_TOKEN_CHARACTERS = 1000
_SUBWORD_PREFIX = re.compile(r"(##|▁|Ġ)\w")


def vocab_add(model: PathLike, tokens: PathLike, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Write a copy of `model` with more tokens, and return their counts and the new `vocab_size`.

    Args:
        model: A model directory, or any other source that `import` accepts.
        tokens: A file with one token per line.
        out: The model directory to write.
        settings: `vocab add`'s flags.
    """
    options = parse_config(VocabAddSettings, settings, "settings")
    with claim_directory(Path(out), OutputKind.MODEL, options.overwrite, [model, tokens]):
        editor = VocabularyEditor(model, Path(out))
        return _extend_model(editor, Path(tokens), options) | {"out": str(out)}


def _extend_model(
    editor: VocabularyEditor, tokens_path: Path, options: VocabAddSettings
) -> dict[str, Any]:
    tokenizer, info = editor.model.tokenizer, editor.model.info
    old_size, width = info.network.vocab_size, info.network.embedding_width
    words = _read_words(tokens_path, options.encoding, tokenizer)
    added = add_tokens(tokenizer, words, old_size, options.special, options.fill_unused)
    new_size = max(old_size, added.tokenizer.vocab_size)
    vectors = None
    if path := options.vectors:
        vectors = _read_vectors(path, options.encoding, words, added.word_indices, width)

    tensors, rng = {}, np.random.default_rng(options.seed)
    for name, tensor in editor.vocab_tensors.items():
        padding = np.zeros_like(tensor, shape=(new_size - old_size, *tensor.shape[1:]))
        tensors[name] = np.concatenate([tensor, padding])
        if vectors is not None and name == WORD_EMBEDDING:
            tensors[name][added.ids] = vectors
        elif options.init == "distribution":
            tensors[name][added.ids] = _sample_rows(tensor, tokenizer, len(added.ids), name, rng)
        else:
            tensors[name][added.ids] = _compute_mean_rows(tensor, added)
    untrained_ids = [] if editor.model.is_checkpoint else info.new_tokens
    editor.save_model(added.tokenizer, tensors, sorted({*untrained_ids, *added.ids}))
    return {
        "added": len(added.ids),
        "filled_unused": sum(token_id < old_size for token_id in added.ids),
        "already_there": added.existing_count,
        "duplicates": added.duplicate_count,
        "vocab_size": new_size,
    }


def _read_words(path: Path, encoding: str, tokenizer: Tokenizer) -> list[str]:
    words = []
    for number, line in read_lines(path, encoding):
        if not (word := normalize_text(" ".join(line.split()))):
            continue
        for reason, applies in {
            "it has a tab; write one token per line, with no other column": "\t" in line.strip(),
            "it is a subword, but added tokens match whole words": _SUBWORD_PREFIX.match(word),
            f"it is over {MAX_TOKEN_CHARACTERS} characters": len(word) > MAX_TOKEN_CHARACTERS,
            "it is empty after the tokenizer's normalization": not normalize_word(tokenizer, word),
        }.items():
            if applies:
                raise DataError(f"{path}, line {number}: cannot add {word[:40]!r}: {reason}")
        words.append(word)
    if not words:
        raise DataError(f"{path} has no tokens; write one per line")
    return words


def _compute_mean_rows(tensor: np.ndarray, added: AddedTokens) -> np.ndarray:
    """Return [added tokens, ...]: the mean of the rows of each token's old pieces."""
    means = [tensor[pieces].mean(axis=0) for pieces in added.old_pieces]
    return np.reshape(means, (len(means), *tensor.shape[1:]))


def _sample_rows(
    tensor: np.ndarray, tokenizer: Tokenizer, count: int, name: str, rng: np.random.Generator
) -> np.ndarray:
    """Sample a normal distribution with the mean and covariance of the ordinary tokens' rows."""
    rows = tensor[tokenizer.ordinary_ids]
    if name == LM_BIAS:
        return rows.mean()
    return rng.multivariate_normal(rows.mean(axis=0), np.cov(rows.T), count, method="eigh")


def _read_vectors(
    path: Path, encoding: str, words: list[str], indices: list[int], width: int
) -> np.ndarray:
    """Return [indices, width], from a .npy with a row per word or from word2vec's text."""
    if path.suffix.lower() != ".npy":
        return _read_word2vec(path, encoding, [words[index] for index in indices], width)
    try:
        vectors = np.load(path).astype(np.float32)
    except (ValueError, EOFError) as error:
        raise DataError(f"{path} is not an array of numbers: {error}") from None
    if vectors.shape != (len(words), width) or not np.isfinite(vectors).all():
        raise DataError(
            f"{path} has shape {list(vectors.shape)}; it needs {width} finite numbers for "
            f"each of the {len(words)} tokens listed"
        )
    return vectors[indices]


def _read_word2vec(path: Path, encoding: str, words: list[str], width: int) -> np.ndarray:
    vectors: dict[str, Any] = dict.fromkeys(words)
    for _, line in read_lines(path, encoding):
        word, *numbers = normalize_text(line).rsplit(maxsplit=width) or [""]
        if word in vectors and len(numbers) == width:
            vectors[word] = list(map(parse_number, numbers))
    for word, vector in vectors.items():
        if not vector or None in vector:
            raise DataError(f"{path} needs a line with {word[:40]!r} and {width} numbers")
    return np.reshape(list(vectors.values()), (len(words), width))
