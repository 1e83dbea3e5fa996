"""Verifies corpora of format_version 1, which have digests but no block checksums."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np

from ernie_mt.corpus.store import integrity
from ernie_mt.corpus.store.integrity import create_corruption_error, guard_with_validator
from ernie_mt.corpus.store.schema import NO_LABEL, OFFSET_TARGETS, CorpusInfo, combine_digests
from ernie_mt.utils.files import hash_file

MAX_DIGESTED_BYTES = 1 << 28


def guard_arrays(
    directory: Path, arrays: dict[str, np.ndarray], info: CorpusInfo
) -> dict[str, np.ndarray]:
    """Return `arrays`, verified against the digest or, if large, by value range on first read."""
    paths = {name: directory / f"{name}.bin" for name in arrays}
    if sum(array.nbytes for array in arrays.values()) <= MAX_DIGESTED_BYTES:
        digests = (hash_file(path, hashlib.sha256()) for path in paths.values())
        if combine_digests(digests) != info.digest:
            cause = "its .bin files do not match the digest in corpus.json"
            raise create_corruption_error(directory, cause)
        if hash_file(paths["hashes"], hashlib.sha256()).hexdigest() != info.text_digest:
            raise create_corruption_error(directory, "text_digest in corpus.json is incorrect")
        return arrays
    if (
        arrays["hashes"].nbytes <= integrity.MAX_EAGER_BYTES
        and hash_file(paths["hashes"], hashlib.sha256()).hexdigest() != info.text_digest
    ):
        raise create_corruption_error(paths["hashes"], "it does not match text_digest")
    if arrays["counts"].sum() != arrays["sentences"][-1]:
        raise create_corruption_error(directory, "counts.bin and sentences.bin disagree")
    return {
        name: guard_with_validator(paths[name], array, partial(_is_valid, name, arrays, info))
        for name, array in arrays.items()
    }


def _is_valid(
    name: str, arrays: dict[str, np.ndarray], info: CorpusInfo, start: int, stop: int
) -> bool:
    values, text_token_count = arrays[name][start:stop], arrays["sentences"].item(-1)
    if name in OFFSET_TARGETS:
        values = arrays[name][max(start - 1, 0) : stop + 1]
        steps = np.diff(values)
        limit = {
            "sentences": text_token_count,
            "documents": len(arrays["sentences"]) - 1,
            "field_ends": len(arrays["tokens"]) - text_token_count,
            "value_ends": len(arrays.get("values", ())),
        }[name]
        is_valid = _is_within(values, 0, limit) and _is_within(steps, 0, limit)
        if name in ("sentences", "documents"):  # No sentence or document is empty.
            is_valid = is_valid and bool(steps.all()) and (start > 0 or values[0] == 0)
        return is_valid and (stop < len(arrays[name]) or values[-1] == limit)
    match name:
        case "tokens":
            text_tokens = values[: max(text_token_count - start, 0)]
            is_in_vocabulary = _is_within(values, 0, len(arrays["counts"]) - 1)
            return is_in_vocabulary and bool(arrays["counts"][text_tokens].all())
        case "flags":
            return _is_within(values, 0, 7)
        case "held_out":
            is_sorted = bool((np.diff(values) > 0).all())
            return is_sorted and _is_within(values, 0, len(arrays["hashes"]) - 1)
        case "labels":
            labels = [kind.label for kind, _ in info.record_kinds]
            return bool(np.isin(values, labels).all())
        case "segment_ids":
            return _is_within(values, 0, info.max_segments - 1)
        case "whole_word_probs":
            return _is_within(values, 0, 1)
        case "tags":
            return _is_within(values, NO_LABEL, np.inf)
        case "values":  # JSON, in ASCII.
            return _is_within(values, 0x20, 0x7F)
    return bool(np.isfinite(values).all())


def _is_within(values: np.ndarray, minimum: float, maximum: float) -> bool:
    return bool(((values >= minimum) & (values <= maximum)).all())
