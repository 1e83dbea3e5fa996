"""Samples one task's examples from one data shard of one corpus, a micro-batch at a time."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from ernie_mt.batching.feed_schema import MIN_EXAMPLE_TOKENS
from ernie_mt.batching.shuffle import TABLE_BLOCK_DIVISOR, Shuffle, unpack_passage
from ernie_mt.corpus.documents import Documents, Span
from ernie_mt.tasks import Example, Task
from ernie_mt.utils.errors import PluginError

# Examples that do not fit carry over to the next micro-batch, while shorter ones fill this one.
MAX_CARRYOVER = 16
MIN_FILL_RATIO = 0.995
MAX_CONSECUTIVE_SKIPS = 200_000
_ATTRIBUTE_BY_STATE_KEY = {
    "pool_number": "buffer_index",
    "position": "position",
    "drawn": "sampled_count",
    "skipped": "skipped_count",
    "trimmed": "truncated_count",
}


class ExampleSampler:
    """Reads every `shard_count`-th shuffle buffer, from `shard_index` on.

    Attributes:
        position: The index of the next passage in shuffle buffer `buffer_index`.
        sampled_count: The passages that the task has received.
        skipped_count: Those for which it returned no example.
        truncated_count: The examples that were longer than `max_seq_len`.
    """

    def __init__(
        self,
        task: Task,
        documents: Documents,
        max_seq_len: int,
        seed: int,
        shard_index: int = 0,
        shard_count: int = 1,
        one_epoch: bool = False,
        separator_count: int = 1,
    ) -> None:
        self.task, self.documents, self.seed = task, documents, seed
        self.shard_count, self.one_epoch = shard_count, one_epoch
        self.separator_count = separator_count
        self._buffer: np.ndarray | None = None
        self.set_max_seq_len(max_seq_len)
        self.buffer_index, self.position = shard_index, 0
        self.carryover: list[Example] = []
        self.sampled_count = self.skipped_count = self.truncated_count = 0
        # A stored record may have more segments than the task declares.
        self._max_segments = max(task.max_segments, documents.corpus.max_segments)

    def set_max_seq_len(self, max_seq_len: int) -> None:
        """Split the text into passages for `max_seq_len`. The cursor does not move."""
        spec, self.max_seq_len, self._buffer = self.task.spec, max_seq_len, None
        key, split = f"{self.seed}/{spec.task_name}", TABLE_BLOCK_DIVISOR if spec.table else 1
        # A task counts one [SEP] for each segment.
        self._task_seq_len = max_seq_len - (self.separator_count - 1) * (self.task.max_segments - 1)
        passage_tokens = self.task.passage_tokens(self._task_seq_len)
        self.shuffle = Shuffle(self.documents, passage_tokens, key, self.shard_count, split)

    def start_next_buffer(self) -> None:
        """Skip the rest of a partly read shuffle buffer, including the carryover."""
        if self.position:
            self.buffer_index += self.shard_count
        self._buffer, self.position, self.carryover = None, 0, []

    def state_dict(self) -> dict[str, Any]:
        """Return the cursor, the counts and the carryover, under a checkpoint's keys."""
        state = {key: getattr(self, name) for key, name in _ATTRIBUTE_BY_STATE_KEY.items()}
        return state | {"waiting": list(self.carryover)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state_dict`, in which JSON may have turned the examples into lists."""
        for key, name in _ATTRIBUTE_BY_STATE_KEY.items():
            setattr(self, name, state[key])
        self.carryover = [Example(*example) for example in state["waiting"]]
        self._buffer = None  # Cached for the previous buffer_index.

    def take_examples(
        self, max_tokens: int, max_examples: int, rng: random.Random
    ) -> list[Example]:
        """Return examples within both limits; none once the data is exhausted."""
        examples: list[Example] = []
        free_tokens = max_tokens
        stack, self.carryover = self.carryover[::-1], []
        while len(examples) < max_examples and len(self.carryover) < MAX_CARRYOVER:
            if free_tokens < max(MIN_EXAMPLE_TOKENS, max_tokens * (1 - MIN_FILL_RATIO)):
                break
            if not (stack := stack or self._sample_passage(rng)[::-1]):
                break
            example = stack.pop()
            if (length := example.length) <= free_tokens:
                examples.append(example)
                free_tokens -= length
            else:
                self.carryover.append(example)
        self.carryover += stack[::-1]
        return examples

    def _sample_passage(self, rng: random.Random) -> list[Example]:
        """Return the examples of the next passage that the task does not skip."""
        for _ in range(MAX_CONSECUTIVE_SKIPS):
            while self._buffer is None or self.position >= len(self._buffer):
                if self._buffer is not None:
                    self.buffer_index += self.shard_count
                    self._buffer, self.position = None, 0
                if self.one_epoch and self.buffer_index >= self.shuffle.buffers_per_epoch:
                    return []
                self._buffer = self.shuffle.build_buffer(self.buffer_index)
            passage = unpack_passage(self._buffer[self.position])
            self.position += 1
            self.sampled_count += 1
            if result := self.task.example(passage, self.documents, self._task_seq_len, rng):
                examples = result if isinstance(result, list) else [result]
                return list(map(self._normalize_example, examples))
            self.skipped_count += 1
        return []

    def _normalize_example(self, example: Example) -> Example:
        """Validate and truncate it. The graph would silently train on a plugin's invalid one."""
        _, label, segment_ids, is_separate, _ = example
        segments = [(int(start), int(stop)) for start, stop in example.segments]
        corpus_size, head = len(self.documents.corpus.tokens), self.task.head
        max_segments = (self.max_seq_len + self.separator_count - 2) // (1 + self.separator_count)
        limit = self.task.max_texts if is_separate else min(self._max_segments, max_segments)
        if is_separate != bool(self.task.pooling):
            error = f"encode_separately {is_separate}, where pooling is {self.task.pooling}"
        elif not is_separate < len(segments) <= limit:
            error = f"{len(segments)} segments, where max_segments and max_seq_len allow {limit}"
        elif not all(0 <= start < stop <= corpus_size for start, stop in segments):
            error = f"a segment that is empty or outside the corpus: {segments}"
        elif segment_ids and not (
            len(segment_ids) == len(segments)
            and all(segment_id in range(self._max_segments) for segment_id in segment_ids)
        ):
            error = f"segment_ids {segment_ids}, where each segment needs one below max_segments"
        elif not head and label is not None:
            error = f"label {label}, but it has no head; set num_labels"
        else:
            try:
                label = head and head.parse_label(label)
            except (TypeError, ValueError) as reason:
                error = f"label {label}: {reason}"
            else:
                segments = self._truncate_segments(segments, is_separate)
                return Example(segments, label, segment_ids, is_separate, self.separator_count)
        raise PluginError(f"task {self.task.spec.task_name} made an example with {error}")

    def _truncate_segments(self, segments: list[Span], is_separate: bool) -> list[Span]:
        lengths = [stop - start for start, stop in segments]
        texts = [[length] for length in lengths] if is_separate else [lengths]
        limits = self.max_seq_len, self.separator_count
        kept = [length for text in texts for length in truncate_lengths(text, *limits)]
        self.truncated_count += kept != lengths
        return [(start, start + size) for (start, _), size in zip(segments, kept, strict=True)]


def truncate_lengths(
    lengths: Sequence[int], max_seq_len: int, separator_count: int = 1
) -> list[int]:
    """Return segment `lengths`, truncated longest first to fit with [CLS] and each [SEP]."""
    kept = [min(length, max_seq_len) for length in lengths]
    for _ in range(2 + separator_count * (len(kept) - 1) + sum(kept) - max_seq_len):
        kept[kept.index(max(kept))] -= 1
    return kept
