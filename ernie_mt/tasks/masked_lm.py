"""Masked language modelling without another objective."""

import random

from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks.base import Example, Passage, Task, register


@register("mlm")
class MaskedLM(Task):
    """Uses each passage as an unlabelled example. The collator samples the masks."""

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example:
        return Example([passage.span])


@register("knowledge_masking")
class KnowledgeMasking(MaskedLM):
    """Masked LM with whole-word and whole-span masking in every example."""

    whole_word_prob = whole_span_prob = 1.0
