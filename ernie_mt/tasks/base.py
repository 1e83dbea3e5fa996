"""The `Task` interface: a task turns passages into examples, or labels their tokens."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.config.fields import Settings
from ernie_mt.corpus.builder.labelled import TableFormat
from ernie_mt.corpus.documents import Documents, Span
from ernie_mt.tasks.heads.base import TaskHead
from ernie_mt.tasks.heads.contrastive import DEFAULT_TEMPERATURE
from ernie_mt.tasks.heads.example import ClassificationHead, RegressionHead
from ernie_mt.tasks.heads.pair import PairHead
from ernie_mt.tasks.heads.token import TokenHead
from ernie_mt.tasks.masking import compute_mask_units
from ernie_mt.tasks.packed import PackedTokens
from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.utils.errors import PluginError, parse_config
from ernie_mt.utils.plugins import Registry


class Passage(NamedTuple):
    """As many consecutive sentences of a document as fit in the task's `passage_tokens`."""

    document: int
    sentences: range  # Empty for a part of a sentence that is too long.
    span: Span


class Example(NamedTuple):
    """The model reads [CLS], then each segment followed by [SEP].

    Checkpoints store the fields by position.
    """

    segments: Sequence[Span]
    label: Any = None  # What the task's head accepts: a class index, a score or an array.
    segment_ids: Sequence[int] | None = None  # Default: 0, 1, 2, ...
    encode_separately: bool = False  # Each segment is a separate text, with its own [CLS].
    separator_count: int = 1  # The [SEP] tokens between two segments. The sampler sets it.

    @property
    def length(self) -> int:
        """In tokens, [CLS] and [SEP] included."""
        # Each segment but the first starts with [CLS], or with the repeated [SEP].
        prefix_length = 1 if self.encode_separately else self.separator_count - 1
        token_count = sum(stop - start + 1 for start, stop in self.segments)
        return 1 + prefix_length * (len(self.segments) - 1) + token_count


class TaskOptions(Settings):
    """The base of a task's `Options`, which parses the `options` of its task group entry."""


class Task(ABC):
    """Builds examples, whose labels its head predicts.

    Attributes:
        num_labels: The head's output width. For the default head, the number of classes, 1 for a
            score, or None for no head.
        head_class: Replaces the default head.
        head: Set when the task group is built.
        pooling: "mean", "cls" or "pooler", for examples whose texts are encoded separately: a
            query, its passage and, up to `max_texts` in all, its hard negatives.
        temperature: With `pooling`, it divides the cosines.
        prefixes: With `pooling`, the text that starts each "query" or "passage".
        max_segments: The maximum number of segments in an example.
        needs: What the data must contain, for the message when it yields no examples.
        columns: The text columns of a `table`, if the task can read one.
        whole_word_prob: The default fraction of examples whose words are masked whole.
        whole_span_prob: The same for spans.
    """

    num_labels: int | None = None
    head_class: type[TaskHead] | None = None
    head: TaskHead | None = None
    pooling: str | None = None
    max_texts, temperature = 2, DEFAULT_TEMPERATURE
    prefixes: Mapping[str, str] = {}
    label_names: Sequence[str] = ()
    max_segments = 1
    needs = "text that it can use"
    columns: Sequence[str] = ()
    whole_word_prob = whole_span_prob = 0.0
    Options: type[TaskOptions] = TaskOptions

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec
        self.options: Any = parse_config(self.Options, spec.options, "options")

    @property
    def table_format(self) -> TableFormat:
        return TableFormat(self.columns, "label", "number")

    def create_head(self, task_id: int) -> TaskHead | None:
        """Return a `head_class`, or else the head that `pooling` or `num_labels` implies."""
        if self.head_class:
            return self.head_class(self, task_id)
        if self.pooling:
            return PairHead(self, task_id)
        if self.num_labels:
            return (RegressionHead if self.num_labels == 1 else ClassificationHead)(self, task_id)
        return None

    def get_label_name(self, index: int) -> str | int:
        """Return the name of class `index`, or `index` if it has none."""
        return self.label_names[index] if index < len(self.label_names) else index

    def format_class(self, index: int) -> str:
        """Return `index`, followed by the class's name if it has one."""
        return " ".join(map(str, [index, *self.label_names[index : index + 1]]))

    def check(self, documents: Documents) -> None:  # noqa: B027  Most tasks accept any text.
        """Raise InputError, before training starts, if `documents` are invalid for the task."""

    def room(self, max_seq_len: int) -> int:
        """Return the number of tokens in an example other than [CLS] and [SEP]."""
        return max_seq_len - 1 - self.max_segments

    def passage_tokens(self, max_seq_len: int) -> int:
        """Return the maximum length of the passages that `example` receives."""
        return self.room(max_seq_len)

    @abstractmethod
    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example | list[Example] | None:
        """Return the examples of `passage`, or None to skip it. Use only `rng` for randomness."""

    def mask_units(
        self, tokens: PackedTokens, documents: Documents, rng: np.random.Generator
    ) -> np.ndarray:
        """Return [tokens] unit ids. Tokens of an example with the same id are masked together."""
        word_prob, span_prob = self.spec.whole_word_prob, self.spec.whole_span_prob
        word_probs = self.whole_word_probs(tokens, documents) if word_prob is None else word_prob
        return compute_mask_units(
            tokens, word_probs, self.whole_span_prob if span_prob is None else span_prob, rng
        )

    def whole_word_probs(self, tokens: PackedTokens, documents: Documents) -> float | np.ndarray:
        """Return the probability of whole-word masking, as a scalar or as [examples]."""
        return self.whole_word_prob

    def mask_weights(self, ids: np.ndarray, documents: Documents) -> np.ndarray:
        """Return [masked] relative weights in the LM loss, from the [masked] original `ids`."""
        return np.ones(len(ids))


class TokenTask(Task):
    """Labels tokens: as an auxiliary task, or with `prob` or `stages`, of its own passages."""

    head_class: type[TokenHead] = TokenHead
    head: TokenHead
    every_token = False  # Whether the head reads all labelled tokens, [UNK] too, or a sample.

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example | list[Example] | None:
        return Example([passage.span])

    @abstractmethod
    def labels(
        self, tokens: PackedTokens, masked_input_ids: np.ndarray, documents: Documents, /
    ) -> np.ndarray:
        """Return [tokens] classes or NO_LABEL. `masked_input_ids` is the model's [tokens] input.

        The head is trained on the labelled tokens that are masked, and a sample of the others.
        """


TASK_REGISTRY: Registry[type[Task]] = Registry("task")


def register[TaskClass: type[Task]](name: str) -> Callable[[TaskClass], TaskClass]:
    """Return a class decorator that makes the task available to task groups as `name`."""

    def add_task(task: TaskClass) -> TaskClass:
        if not issubclass(task, Task) or task.__abstractmethods__:
            raise PluginError(f"{name} must be a Task with example(), or a TokenTask with labels()")
        if task.head_class and (missing := task.head_class.__abstractmethods__):
            raise PluginError(f"the head_class of {name} must define {', '.join(sorted(missing))}")
        TASK_REGISTRY.register_entry(name, task)
        return task

    return add_task
