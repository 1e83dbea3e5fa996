"""Token-level tasks: token-document relation, token overlap and capitalisation."""

import numpy as np

from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.schema import NO_LABEL
from ernie_mt.tasks.base import TokenTask, register
from ernie_mt.tasks.packed import PackedTokens

# Searched on each side of a segment. This bounds the cost for long documents.
CONTEXT_TOKENS = 8192


@register("token_document")
class TokenDocument(TokenTask):
    """Whether a token also occurs in its document outside its segment.

    Labels the unmasked tokens of each segment that is only part of its document.
    """

    num_labels = 2
    label_names = ("only here", "elsewhere too")
    needs = "documents longer than one segment"

    def labels(
        self, tokens: PackedTokens, masked_input_ids: np.ndarray, documents: Documents
    ) -> np.ndarray:
        corpus = documents.corpus
        # [segments, 2]: each segment's start and stop in the micro-batch.
        row_bounds = np.flatnonzero(np.diff(tokens.source >= 0)).reshape(-1, 2) + 1
        starts = tokens.source[row_bounds[:, 0]]
        labels = np.full(len(masked_input_ids), NO_LABEL)
        # By token id: the first row of the latest segment whose context contains it.
        seen_by = np.zeros(corpus.tokenizer.vocab_size, np.int32)
        document_indices = documents.documents_at(starts).tolist()
        segments = zip(row_bounds.tolist(), starts.tolist(), document_indices, strict=True)
        for (row_start, row_stop), start, document in segments:
            if document == len(corpus):  # The segment is a title or another field.
                continue
            stop = start + row_stop - row_start
            document_start, document_stop = documents.span_of(document)
            if (start, stop) != (document_start, document_stop):
                before = corpus.tokens[max(document_start, start - CONTEXT_TOKENS) : start]
                after = corpus.tokens[stop : min(document_stop, stop + CONTEXT_TOKENS)]
                # NumPy indexes several times faster with its native integers.
                seen_by[np.concatenate([before, after], dtype=np.intp)] = row_start
                labels[row_start:row_stop] = seen_by[tokens.ids[row_start:row_stop]] == row_start
        return np.where(masked_input_ids == tokens.ids, labels, NO_LABEL)


@register("token_overlap")
class TokenOverlap(TokenTask):
    """Whether an unmasked token also occurs in another segment of its example.

    This is the part of ERNIE 2.0's token-document relation that the input determines. One label per
    pair is too sparse a signal for a small model to learn to compare segments.
    """

    num_labels = 2
    label_names = ("only here", "shared")
    needs = "another task whose examples have several segments"

    def labels(
        self, tokens: PackedTokens, masked_input_ids: np.ndarray, documents: Documents
    ) -> np.ndarray:
        # [tokens]: one key for each distinct (example, token id).
        _, keys = np.unique(tokens.example << 32 | tokens.ids, return_inverse=True)
        any_segment = np.zeros(len(keys), np.int64)  # By key: one segment in which it occurs.
        any_segment[keys] = tokens.segment
        is_shared = np.bincount(keys, tokens.segment != any_segment[keys]) > 0
        is_multi_segment = np.bincount(tokens.example, tokens.segment) > 0
        has_label = is_multi_segment[tokens.example] & (masked_input_ids == tokens.ids)
        return np.where(has_label, is_shared[keys], NO_LABEL)


@register("capitalisation")
class Capitalisation(TokenTask):
    """Labels the tokens that contain cased letters: 1 in a capitalised word, otherwise 0."""

    num_labels = 2
    label_names = ("lower case", "capitalised")
    needs = "text in mixed case and, if the tokenizer is cased, an lm_weight above 0"

    def labels(
        self, tokens: PackedTokens, masked_input_ids: np.ndarray, documents: Documents
    ) -> np.ndarray:
        corpus = documents.corpus
        # ERNIE's records are already tokenized, and have no capitalisation flags.
        has_label = corpus.tokenizer.has_case[tokens.ids] & (not corpus.record_kinds)
        if not corpus.tokenizer.lowercases:  # Any unmasked piece of a word could leak the label.
            word_index = np.cumsum(tokens.starts_word)
            has_label &= np.bincount(word_index, masked_input_ids == tokens.ids)[word_index] == 0
        return np.where(has_label, tokens.capitalised, NO_LABEL)
