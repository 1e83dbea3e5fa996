"""`vocab prune`: remove from a model the tokens that a corpus never uses."""

import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ernie_mt.commands.vocab_change import VocabularyEditor
from ernie_mt.config.schema import VocabPruneSettings
from ernie_mt.corpus.in_memory import write_in_memory_data
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.outputs import OutputKind, claim_directory
from ernie_mt.run_config.data_sources import CorpusCache, find_text_sources
from ernie_mt.tokenization.sentencepiece_model import WORD_PREFIX
from ernie_mt.tokenization.tokenizer import Tokenizer, TokenizerJson, check_same_tokenizer
from ernie_mt.utils.errors import TokenizerError, parse_config
from ernie_mt.utils.files import PathLike
from ernie_mt.utils.plugins import load_plugins

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def vocab_prune(model: PathLike, corpus: Any, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Write a copy of `model` without unused tokens, and return `removed` and `vocab_size`.

    Args:
        model: A model directory, or any other source that `import` accepts.
        corpus: Prepared corpora or text; as paths, or texts in memory.
        out: The model directory to write.
        settings: `vocab prune`'s flags.
    """
    with write_in_memory_data({"corpus": corpus}) as paths:
        settings |= {"corpus": corpus} | paths
        options = parse_config(VocabPruneSettings, settings, "settings")
        load_plugins(options.plugin)
        with claim_directory(Path(out), OutputKind.MODEL, options.overwrite, [model]):
            return _prune_model(VocabularyEditor(model, Path(out)), options) | {"out": str(out)}


def _prune_model(editor: VocabularyEditor, options: VocabPruneSettings) -> dict[str, Any]:
    model, tokenizer = editor.model, editor.model.tokenizer
    is_used = np.zeros(tokenizer.vocab_size, bool)
    with TemporaryDirectory() as cache_directory:
        cache = CorpusCache(tokenizer, Path(cache_directory))
        for source in find_text_sources(options.corpus, options):
            if isinstance(source, Corpus):
                check_same_tokenizer(tokenizer, model.path, source.tokenizer, source.directory)
            corpus = cache.get_or_build_corpus(source)
            is_used |= corpus.counts > 0
            is_used[corpus.tokens[corpus.text_token_count :]] = True  # Titles and other fields.
    pruned_tokenizer, kept_ids = _prune_tokenizer(tokenizer, is_used)
    tensors = {name: tensor[kept_ids] for name, tensor in editor.vocab_tensors.items()}
    new_tokens = np.flatnonzero(np.isin(kept_ids, model.info.new_tokens)).tolist()
    editor.save_model(pruned_tokenizer, tensors, new_tokens)
    return {"removed": model.info.network.vocab_size - len(kept_ids), "vocab_size": len(kept_ids)}


def _prune_tokenizer(tokenizer: Tokenizer, is_used: np.ndarray) -> tuple[Tokenizer, list[int]]:
    """Return the pruned tokenizer, and each of its tokens' old id. `is_used` is [vocab_size]."""
    tokenizer_json, vocabulary = tokenizer.dump_json(), tokenizer.backend.get_vocab()
    model = tokenizer_json["model"]
    prefix = model.get("continuing_subword_prefix") or ""
    kept = {
        token
        for token, token_id in vocabulary.items()
        if is_used[token_id]
        or not tokenizer.is_ordinary[token_id]
        or len(token.removeprefix(prefix).removeprefix(WORD_PREFIX)) <= 1
        or token == prefix
        or _BYTE_TOKEN.fullmatch(token)
    }
    if "merges" in model:
        if prefix or model.get("end_of_word_suffix"):
            raise TokenizerError(
                "a BPE tokenizer with subword prefixes or suffixes cannot be pruned"
            )
        intermediates = _find_intermediate_pieces(kept & model["vocab"].keys(), model["merges"])
        kept |= intermediates & vocabulary.keys()
        model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= kept]
    tokens = sorted(kept, key=vocabulary.__getitem__)
    _assign_ids(tokenizer_json, {token: token_id for token_id, token in enumerate(tokens)})
    return Tokenizer.from_json(tokenizer_json), [vocabulary[token] for token in tokens]


def _find_intermediate_pieces(tokens: Iterable[str], merges: list[list[str]]) -> set[str]:
    """Return every piece that BPE forms while it merges the characters of `tokens`."""
    merge_ranks = {tuple(pair): rank for rank, pair in enumerate(merges)}
    pieces = set()
    for parts in map(list, tokens):
        while pairs := [pair for pair in pairwise(parts) if pair in merge_ranks]:
            index = list(pairwise(parts)).index(min(pairs, key=merge_ranks.__getitem__))
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
            pieces.add(parts[index])
    return pieces


def _assign_ids(tokenizer_json: TokenizerJson, new_ids: dict[str, int]) -> None:
    """Give each token its id in `new_ids`, and remove the tokens that have none."""
    model = tokenizer_json["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {token: new_ids[token] for token in model["vocab"] if token in new_ids}
    else:
        if model["unk_id"] is not None:
            model["unk_id"] = new_ids[model["vocab"][model["unk_id"]][0]]
        model["vocab"] = [[token, score] for token, score in model["vocab"] if token in new_ids]
    added = (entry for entry in tokenizer_json["added_tokens"] if entry["content"] in new_ids)
    tokenizer_json["added_tokens"] = [entry | {"id": new_ids[entry["content"]]} for entry in added]
    tokenizer_json["post_processor"] = None  # `Tokenizer` rebuilds it with the new ids.
