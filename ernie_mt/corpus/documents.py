"""Views of a corpus: the documents that a task trains or validates on."""

import json
import random
from bisect import bisect_right
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.store.integrity import create_corruption_error
from ernie_mt.tokenization.boundaries import WORD_START
from ernie_mt.utils.errors import DataError

MAX_WORD_TOKENS = 24
_MAX_WINDOW_RUNS = 100
_MAX_SAMPLING_ATTEMPTS = 100

Span = tuple[int, int]  # The half-open range [start, stop) of a corpus's tokens.


class Documents:
    """A subset of a corpus's documents.

    Documents, sentences and tokens are indexed through the whole corpus, not through the subset.

    Args:
        runs: Sorted ranges of document indices; by default, the whole corpus. Ranges keep the
            view's memory independent of the corpus's size.

    Attributes:
        count: The number of documents.
        tokens: The number of their tokens.
        sentence_runs, token_runs: The sentences and the tokens of each of `runs`.
    """

    def __init__(self, corpus: Corpus, runs: list[range] | None = None) -> None:
        self.corpus = corpus
        self.runs = [range(len(corpus))] if runs is None else [run for run in runs if run]
        self.document_count = sum(map(len, self.runs))
        get_first_sentence = corpus.documents.item
        self.sentence_runs = [
            range(get_first_sentence(run.start), get_first_sentence(run.stop)) for run in self.runs
        ]
        self.token_runs = [
            range(self.offset(run.start), self.offset(run.stop)) for run in self.sentence_runs
        ]
        self._cumulative_tokens = list(accumulate(map(len, self.token_runs), initial=0))
        self._cumulative_sentences = list(accumulate(map(len, self.sentence_runs), initial=0))
        self.token_count = self._cumulative_tokens[-1]

    def __contains__(self, document: int) -> bool:
        index = bisect_right(self.runs, document, key=lambda run: run.start) - 1
        return index >= 0 and document in self.runs[index]

    def get_indices(self) -> np.ndarray:
        """Return the sorted indices of the documents, [count]."""
        return np.fromiter(chain.from_iterable(self.runs), np.int64)

    def count_tokens(self) -> np.ndarray:
        """Return each id's occurrences, [vocab_size]. Only the excluded documents are read."""
        counts = self.corpus.counts.copy()
        gap_starts = [0, *(run.stop for run in self.token_runs)]
        gap_stops = [*(run.start for run in self.token_runs), self.corpus.text_token_count]
        for start, stop in zip(gap_starts, gap_stops, strict=True):
            np.subtract.at(counts, self.corpus.tokens[start:stop], 1)
        return counts

    def offset(self, sentence: int) -> int:
        """Return the index of `sentence`'s first token, which ends the previous sentence."""
        return self.corpus.sentences.item(sentence)

    def document_of(self, sentence: int) -> int:
        """Return the document that contains `sentence`."""
        return int(self.corpus.documents.searchsorted(sentence, "right")) - 1

    def sentences_of(self, document: int) -> range:
        """Return the indices of `document`'s sentences."""
        return range(self.corpus.documents.item(document), self.corpus.documents.item(document + 1))

    def span_of(self, document: int) -> Span:
        """Return the span of `document`'s tokens."""
        sentences = self.sentences_of(document)
        return self.offset(sentences.start), self.offset(sentences.stop)

    def find_sentence(self, token: int) -> int:
        """Return the sentence that contains the token with index `token`."""
        return int(self.corpus.sentences.searchsorted(token, "right")) - 1

    def documents_at(self, tokens: np.ndarray) -> np.ndarray:
        """Return the document of each token index in `tokens`; `len(corpus)` for a field's."""
        sentences = self.corpus.sentences.searchsorted(tokens, "right") - 1
        return self.corpus.documents.searchsorted(sentences, "right") - 1

    def field(self, document: int, name: str) -> Any:
        """Return the value of the kept field `name`, or None if `document` lacks it."""
        corpus = self.corpus
        self._require_field(name, corpus.field_names)
        start, stop = _get_bounds(corpus.value_ends, document)
        serialized = corpus.values[start:stop].tobytes()
        try:
            return json.loads(serialized or "{}").get(name)
        except (ValueError, AttributeError):  # Possible without checksums, in format_version 1.
            cause = f"the fields of document {document} are not a JSON object"
            raise create_corruption_error(corpus.directory / "values.bin", cause) from None

    def field_span(self, document: int, name: str) -> Span | None:
        """Return the span of the title or kept field `name`, or None if it has no text."""
        corpus, names = self.corpus, self.corpus.text_fields
        self._require_field(name, names)
        if not len(corpus.field_ends):
            return None
        start, stop = _get_bounds(corpus.field_ends, document * len(names) + names.index(name))
        return (
            (corpus.text_token_count + start, corpus.text_token_count + stop)
            if start < stop
            else None
        )

    def sentence_elsewhere(self, document: int, rng: random.Random) -> int | None:
        """Sample a sentence of a document whose text differs from `document`'s, or return None."""
        hashes = self.corpus.hashes
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            index = rng.randrange(self._cumulative_sentences[-1])
            run_index = bisect_right(self._cumulative_sentences, index) - 1
            sentence = self.sentence_runs[run_index][index - self._cumulative_sentences[run_index]]
            if hashes.item(self.document_of(sentence)) != hashes.item(document):
                return sentence
        return None

    def sample_window(self, token_count: int, rng: random.Random) -> list[range]:
        """Sample a window of up to `token_count` tokens, as one range for each run it covers."""
        start = rng.randrange(max(self.token_count - token_count, 0) + 1)
        first_run = bisect_right(self._cumulative_tokens, start) - 1
        run_offset, ranges = start - self._cumulative_tokens[first_run], []
        for run in self.token_runs[first_run : first_run + _MAX_WINDOW_RUNS]:
            ranges.append(run[run_offset : run_offset + token_count])
            run_offset, token_count = 0, token_count - len(ranges[-1])
            if not token_count:
                break
        return ranges

    def find_word_end(self, start: int, stop: int) -> int:
        """Return the last word boundary in (start, stop] within MAX_WORD_TOKENS, else `stop`."""
        flags = self.corpus.flags
        for end in range(stop, max(start, stop - MAX_WORD_TOKENS), -1):
            if end == len(flags) or flags.item(end) & WORD_START:
                return end
        return stop

    def _require_field(self, name: str, stored_names: list[str]) -> None:
        if name not in stored_names:
            raise DataError(
                f"a task reads the field {name}, which {self.corpus.name} does not store; "
                f"prepare the text with --keep {name}"
            )


class WeightedSource(NamedTuple):
    """One component of a mixture, with its unnormalized sampling weight."""

    documents: Documents
    weight: float


Mixture = list[WeightedSource]


def split_documents(corpus: Corpus, indices: np.ndarray) -> tuple[Documents, Documents]:
    """Return the documents of `corpus` that are not in the sorted `indices`, and those that are."""
    boundaries = np.flatnonzero(np.diff(indices, prepend=-2, append=-2) != 1)
    starts, stops = indices[boundaries[:-1]].tolist(), (indices[boundaries[1:] - 1] + 1).tolist()
    return (
        Documents(corpus, list(map(range, [0, *stops], [*starts, len(corpus)]))),
        Documents(corpus, list(map(range, starts, stops))),
    )


def split_held_out(corpus: Corpus) -> tuple[Documents, Documents]:
    """Return the training and validation documents. The latter's near-duplicates are in neither."""
    training, _ = split_documents(corpus, corpus.split.held_out)
    _, validation = split_documents(corpus, corpus.split.validation)
    return training, validation


def _get_bounds(ends: np.ndarray, index: int) -> tuple[int, int]:
    return ends.item(index - 1) if index else 0, ends.item(index)
