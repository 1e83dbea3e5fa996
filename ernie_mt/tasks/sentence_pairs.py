"""Tasks that classify the origin of a second segment: sentence distance and next sentence."""

import random
from abc import abstractmethod

from ernie_mt.corpus.documents import Documents, Span
from ernie_mt.tasks.base import Example, Passage, Task, register


class PairTask(Task):
    """Samples one candidate second segment per label, and then selects a label uniformly.

    The candidates are truncated to one length, and a passage that lacks any of them is skipped,
    so neither lengths nor skipped passages leak the label.
    """

    max_segments = 2

    @abstractmethod
    def sample_candidates(
        self, sentences: range, document: int, documents: Documents, rng: random.Random
    ) -> list[Span | None]:
        """Return, for each label, a span whose prefix can be the second segment, or None.

        Args:
            sentences: The sentence indices of the first segment, which is in `document`.
        """

    def passage_tokens(self, max_seq_len: int) -> int:
        return self.room(max_seq_len) // 2

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example | None:
        sentences = passage.sentences
        if sentences and sentences.stop == documents.sentences_of(passage.document).stop:
            sentences = sentences[: len(sentences) // 2]  # Reserve text for the second segment.
        if not sentences:
            return None
        candidates = self.sample_candidates(sentences, passage.document, documents, rng)
        spans = [span for span in candidates if span and span[0] < span[1]]
        if len(spans) < len(candidates):
            return None
        first_span = documents.offset(sentences.start), documents.offset(sentences.stop)
        max_length = self.room(max_seq_len) - (first_span[1] - first_span[0])
        length = min(max_length, *(stop - start for start, stop in spans))
        label = rng.randrange(len(spans))
        start = spans[label][0]
        return Example([first_span, (start, documents.find_word_end(start, start + length))], label)


def get_following_span(sentences: range, document: int, documents: Documents) -> Span:
    """Return the token span from sentence `sentences.stop` to the end of `document`."""
    return documents.offset(sentences.stop), documents.offset(documents.sentences_of(document).stop)


def sample_negative_span(document: int, documents: Documents, rng: random.Random) -> Span | None:
    """Return the span from a random sentence of another document to its end, or None."""
    sentence = documents.sentence_elsewhere(document, rng)
    if sentence is None:
        return None
    return get_following_span(range(sentence), documents.document_of(sentence), documents)


@register("sentence_distance")
class SentenceDistance(PairTask):
    """Two segments are adjacent (0), elsewhere in one document (1), or from two documents (2)."""

    num_labels = 3
    label_names = ("adjacent", "same document", "other document")
    needs = "two different documents, one of them with three sentences"

    def sample_candidates(
        self, sentences: range, document: int, documents: Documents, rng: random.Random
    ) -> list[Span | None]:
        return [
            get_following_span(sentences, document, documents),
            _sample_nonadjacent_span(sentences, document, documents, rng),
            sample_negative_span(document, documents, rng),
        ]


def _sample_nonadjacent_span(
    sentences: range, document: int, documents: Documents, rng: random.Random
) -> Span | None:
    """Return a span of `document` that at least one sentence separates from `sentences`."""
    bounds = documents.sentences_of(document)
    before, after = range(bounds.start, sentences.start - 1), range(sentences.stop + 1, bounds.stop)
    if not before and not after:
        return None
    [side] = rng.choices([before, after], [len(before), len(after)])
    return documents.offset(rng.choice(side)), documents.offset(side.stop)


@register("next_sentence")
class NextSentence(PairTask):
    """The second segment follows the first (0), or is from another document (1)."""

    num_labels = 2
    label_names = ("follows", "other document")
    needs = "two different documents, one of them with two sentences"

    def sample_candidates(
        self, sentences: range, document: int, documents: Documents, rng: random.Random
    ) -> list[Span | None]:
        return [
            get_following_span(sentences, document, documents),
            sample_negative_span(document, documents, rng),
        ]
