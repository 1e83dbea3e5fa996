"""Extractive question answering: the answer is a span of the passage, or there is none."""

import logging
import random
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks.answer_metrics import score_answer
from ernie_mt.tasks.answer_spans import Answer, WindowedPassage, find_best_answer, split_windows
from ernie_mt.tasks.base import Example, Passage, register
from ernie_mt.tasks.heads.span import NO_SPAN, SpanHead
from ernie_mt.tasks.labelled import LabelledTask, LabelOptions
from ernie_mt.tasks.records import load_record
from ernie_mt.tokenization.offsets import NormalizedText

logger = logging.getLogger(__name__)

DEFAULT_ANSWER_TOKENS = 30


class AnswerOptions(LabelOptions):
    """The options of question answering. They affect decoding, and not training."""

    unanswerable: bool = False  # Whether an answer may be empty.
    max_answer_tokens: PositiveInt = DEFAULT_ANSWER_TOKENS


class AnswerHead(SpanHead):
    """Decodes a question's answer from all its windows, and scores it as text."""

    metric_names = ("f1", "exact_match")
    has_probabilities = True

    def compute_metrics(
        self, examples: Sequence[Example], predictions: np.ndarray, documents: Documents | None
    ) -> dict[str, float]:
        assert documents is not None  # A task has one validation table.
        spans = [range(*example.segments[1]) for example in examples]
        logits = np.split(predictions, np.cumsum([1 + len(span) for span in spans])[:-1])
        records = documents.documents_at(np.array([span.start for span in spans])).tolist()
        by_record = defaultdict(list)
        for index, record in enumerate(records):
            by_record[record].append(index)
        scores = []
        for record, indices in by_record.items():
            text = documents.field(record, "passage")
            _, offsets = documents.corpus.tokenizer.encode_with_offsets(text)
            start = load_record(record, documents).segments[1][0]
            windows = [range(spans[i].start - start, spans[i].stop - start) for i in indices]
            item = WindowedPassage(NormalizedText(text), offsets, windows)
            answer = self.decode_predictions(np.concatenate([logits[i] for i in indices]), item)
            scores.append(score_answer(answer, documents.field(record, "answer_texts"), text))
        if not self.task.options.unanswerable and (
            count := sum(not documents.field(record, "answer_texts") for record in by_record)
        ):
            logger.warning(
                f"{count:,} question(s) have no answer, which the head predicts only with "
                "--unanswerable true"
            )
        exact_match, f1 = np.mean(scores, axis=0)
        return {"f1": f1, "exact_match": exact_match, "count": len(scores)}

    def decode_predictions(self, outputs: np.ndarray, item: WindowedPassage) -> str:
        return self._find_answer(outputs, item).text

    def decode_probabilities(self, outputs: np.ndarray, item: WindowedPassage) -> dict[str, float]:
        return dict([self._find_answer(outputs, item)])

    def _find_answer(self, outputs: np.ndarray, item: WindowedPassage) -> Answer:
        options = self.task.options
        return find_best_answer(outputs, item, options.max_answer_tokens, options.unanswerable)


@register("question_answering")
class QuestionAnswering(LabelledTask):
    """One example for each window of the passage. A window without the answer is labelled so."""

    kind, Options, head_class = "span", AnswerOptions, AnswerHead
    text_counts = (2,)

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> list[Example]:
        question, (start, stop) = load_record(passage.document, documents).segments
        windows = split_windows(len(range(*question)), stop - start, max_seq_len)
        first, last = documents.field(passage.document, "answer_tokens") or NO_SPAN
        # An answer that no window holds whole is truncated in the last one that it starts in.
        last = min(last, max((window[-1] for window in windows if first in window), default=last))
        return [
            Example(
                [question, (start + window.start, start + window.stop)],
                (first - window.start, last - window.start)
                if first in window and last in window
                else NO_SPAN,
            )
            for window in windows
        ]
