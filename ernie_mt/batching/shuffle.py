"""A stateless shuffle of passages, whose cost does not depend on the corpus size.

The text is split into small blocks. Each epoch assigns the blocks to shuffle buffers at random, and
each buffer's passages are shuffled together. Building a buffer reads only its own blocks.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from math import ceil

import numpy as np

from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.corpus import hash_content
from ernie_mt.tasks import Passage

BLOCK_TOKENS = 4096
BUFFER_BLOCKS = 256
# The `block_divisor` for a table, which may be sorted by label: a block is then about one row.
TABLE_BLOCK_DIVISOR = 64
# A document up to this length stays in one block, so its passages do not depend on its offset.
WHOLE_DOCUMENT_TOKENS = 65_536


class Shuffle:
    """Splits `documents` into passages, and shuffles them differently in each epoch.

    Args:
        passage_tokens: The maximum length of a passage.
        key: The string from which all seeds derive.
        shard_count: The number of data shards that read the buffers in turn.
        block_divisor: Divides the block size. The size of a buffer in tokens stays the same.
    """

    def __init__(
        self,
        documents: Documents,
        passage_tokens: int,
        key: str,
        shard_count: int = 1,
        block_divisor: int = 1,
    ) -> None:
        self.documents, self.passage_tokens, self.key = documents, passage_tokens, key
        self._block_tokens = BLOCK_TOKENS // block_divisor
        block_counts = (ceil(len(run) / self._block_tokens) for run in documents.token_runs)
        self._block_offsets = list(accumulate(block_counts, initial=0))  # By token run.
        self._block_count = self._block_offsets[-1]
        # A multiple of `shard_count`, so that every shard gets an equal part of each epoch.
        buffers_per_shard = ceil(self._block_count / (BUFFER_BLOCKS * block_divisor * shard_count))
        self.buffers_per_epoch = min(buffers_per_shard * shard_count, self._block_count)

    def build_buffer(self, index: int) -> np.ndarray:
        """Return shuffle buffer `index`, counted across epochs, as [passages, 5] integers.

        `unpack_passage` converts a row to a Passage.
        """
        epoch, index_in_epoch = divmod(index, self.buffers_per_epoch)
        slots = range(index_in_epoch, self._block_count, self.buffers_per_epoch)
        epoch_key = f"{self.key}/{epoch}"
        blocks = sorted(permute_index(slot, self._block_count, epoch_key) for slot in slots)
        rows = [row for block in blocks for row in self._iterate_passages(block)]
        rng = np.random.default_rng(derive_seed(f"{self.key}/pool/{index}"))
        return np.array(rows, np.int64).reshape(-1, 5)[rng.permutation(len(rows))]

    def _iterate_passages(self, block: int) -> Iterator[tuple[int, int, int, int, int]]:
        """Yield each passage's document, sentence start and stop, and token start and stop."""
        run_index = bisect_right(self._block_offsets, block) - 1
        run = self.documents.token_runs[run_index]
        start = run.start + (block - self._block_offsets[run_index]) * self._block_tokens
        first, stop = self._find_block_boundary(start), start + self._block_tokens
        run_stop = self.documents.sentence_runs[run_index].stop
        last = run_stop if stop >= run.stop else self._find_block_boundary(stop)

        # The block is the sentences in range(first, last). The indices below count from `first`.
        offsets = self.documents.corpus.sentences[first : last + 1].tolist()
        document = self.documents.document_of(first)
        index = 0
        while first + index < last:
            document_end = min(self.documents.sentences_of(document).stop, last) - first
            while index < document_end:
                start = offsets[index]
                end = (
                    bisect_right(offsets, start + self.passage_tokens, index, document_end + 1) - 1
                )
                if end > index:
                    yield document, first + index, first + end, start, offsets[end]
                else:
                    for span in self._split_sentence(start, offsets[index + 1]):
                        yield document, first + index, first + index, *span
                index = max(end, index + 1)
            document += 1

    def _find_block_boundary(self, token: int) -> int:
        """Return the first sentence of `token`'s document or, if that is long, its sentence."""
        sentence = self.documents.find_sentence(token)
        sentences = self.documents.sentences_of(self.documents.document_of(sentence))
        length = self.documents.offset(sentences.stop) - self.documents.offset(sentences.start)
        is_long = length > max(WHOLE_DOCUMENT_TOKENS, self.passage_tokens)
        return sentence if is_long else sentences.start

    def _split_sentence(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        while stop - start > self.passage_tokens:
            end = self.documents.find_word_end(start, start + self.passage_tokens)
            yield start, end
            start = end
        yield start, stop


def unpack_passage(row: np.ndarray) -> Passage:
    """Convert one [5] row of a shuffle buffer to a Passage."""
    document, sentence_start, sentence_stop, start, stop = row.tolist()
    return Passage(document, range(sentence_start, sentence_stop), (start, stop))


def derive_seed(key: str) -> int:
    """Return an integer seed that depends only on `key`."""
    return hash_content(key.encode())


def permute_index(index: int, size: int, key: str) -> int:
    """Map `index` through the pseudorandom permutation of `range(size)` that `key` selects.

    The permutation is a Feistel network with cycle walking, so it needs no memory.
    """
    half_bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_index in range(4):
            left, right = right, left ^ (derive_seed(f"{key}/{round_index}/{right}") & mask)
        index = left << half_bits | right
        if index < size:
            return index
