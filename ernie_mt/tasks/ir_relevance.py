"""IR relevance: whether a query's result was clicked (0), shown only (1), or is random (2).

Without a click table the labels are weak, and a document's title is the query. The document's text
counts as clicked, and another document's as shown if it contains a rare token of the title.
"""

import random
from bisect import bisect_right
from itertools import accumulate

import numpy as np

from ernie_mt.corpus.documents import Documents, Span
from ernie_mt.corpus.store.schema import TITLE
from ernie_mt.tasks.base import Example, Passage, Task, register
from ernie_mt.tasks.records import WHOLE_RECORD, check_labels, load_record, sample_other_record
from ernie_mt.tasks.sentence_pairs import get_following_span, sample_negative_span

CLICKED, NOT_CLICKED, RANDOM = range(3)
MAX_RARE_FREQUENCY = 1 / 500  # As a fraction of the corpus's tokens.
SEARCH_WINDOW_TOKENS = 65_536
_MAX_ATTEMPTS = 10


@register("ir_relevance")
class IRRelevance(Task):
    """Builds (query, result) pairs from the entry's `table`, or else from document titles."""

    num_labels = 3
    label_names = ("clicked", "shown", "random")
    max_segments = 2
    needs = 'a table, or JSON Lines documents with a "title"'
    columns = ("query", "title")

    def check(self, documents: Documents) -> None:
        check_labels(self, documents)

    def passage_tokens(self, max_seq_len: int) -> int:
        return WHOLE_RECORD if self.spec.table else self.room(max_seq_len) // 2

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example | None:
        if self.spec.table:
            return _build_table_example(passage.document, documents, rng)
        document, max_length = passage.document, self.passage_tokens(max_seq_len)
        title = documents.field_span(document, TITLE)
        if not title or title[1] - title[0] > max_length:
            return None
        rare_ids = _list_rare_tokens(title, documents)

        def has_rare_token(start: int, stop: int) -> bool:
            return not set(rare_ids).isdisjoint(documents.corpus.tokens[start:stop].tolist())

        for _ in range(_MAX_ATTEMPTS):
            negative = sample_negative_span(document, documents, rng)
            if negative and not has_rare_token(
                negative[0], min(negative[1], negative[0] + max_length)
            ):
                break
        else:
            return None
        sentence = rng.choice(documents.sentences_of(document))
        spans = {
            CLICKED: get_following_span(range(sentence), document, documents),
            RANDOM: negative,
        }
        if hit := _search_documents(rare_ids, max_length, document, documents, rng):
            spans[NOT_CLICKED] = hit

        # All candidates are truncated to one length, so that the length does not leak the label.
        length = min(max_length, *(stop - start for start, stop in spans.values()))
        for label, (start, _) in spans.items():
            spans[label] = start, documents.find_word_end(start, start + length)
        if hit and not has_rare_token(*spans[NOT_CLICKED]):
            del spans[NOT_CLICKED]
        label = rng.choice(list(spans))
        return Example([title, spans[label]], label)


def _build_table_example(row: int, documents: Documents, rng: random.Random) -> Example:
    """If the table has no random results, pair a third of its queries with another row's title."""
    record = load_record(row, documents)
    has_random = any(kind.label == RANDOM for kind in documents.corpus.record_kinds)
    is_negative = not has_random and rng.random() < 1 / 3
    if is_negative and (other := sample_other_record(row, documents, rng)):
        return Example([record.segments[0], other.segments[1]], RANDOM)
    return record


def _list_rare_tokens(title: Span, documents: Documents) -> list[int]:
    """Return the ids of the title's rare tokens, rarest first. The rarest is always included."""
    corpus = documents.corpus
    token_ids = set(corpus.tokens[slice(*title)].tolist())
    by_count = sorted((corpus.counts.item(token_id), token_id) for token_id in token_ids)
    max_count = max(MAX_RARE_FREQUENCY * corpus.text_token_count, by_count[0][0])
    return [token_id for count, token_id in by_count if count <= max_count]


def _search_documents(
    token_ids: list[int], max_length: int, document: int, documents: Documents, rng: random.Random
) -> Span | None:
    """Return a span outside `document` whose first `max_length` tokens include one of `token_ids`.

    The span starts at a sentence. Only a random window of the corpus is searched.
    """
    corpus = documents.corpus
    runs = documents.sample_window(SEARCH_WINDOW_TOKENS, rng)
    window = np.concatenate([corpus.tokens[run.start : run.stop] for run in runs])
    run_offsets = list(accumulate(map(len, runs), initial=0))
    for token_id in token_ids:
        hits = np.flatnonzero(window == token_id)
        for _ in range(min(len(hits), _MAX_ATTEMPTS)):
            window_index = hits.item(rng.randrange(len(hits)))
            run_index = bisect_right(run_offsets, window_index) - 1
            offset = runs[run_index][window_index - run_offsets[run_index]]
            sentence = documents.find_sentence(offset)
            hit_document = documents.document_of(sentence)
            is_different = corpus.hashes[hit_document] != corpus.hashes[document]
            if is_different and offset - documents.offset(sentence) < max_length:
                return get_following_span(range(sentence), hit_document, documents)
    return None
