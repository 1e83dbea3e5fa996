"""Searches a file of passages for retrieval's validation. Only their hashes are held in memory."""

from collections.abc import Collection, Iterator
from itertools import batched, islice

import numpy as np

from ernie_mt.batching.feed_schema import MIN_VIEW_TOKENS, FeedSchema
from ernie_mt.batching.tiles import Feeds
from ernie_mt.config.downstream import ApplySettings
from ernie_mt.corpus.inference_input import open_input
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.graph.eval_program import EvalProgram
from ernie_mt.tasks.heads.pair import PairHead, hash_tokens
from ernie_mt.tokenization.document import normalize_text
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.iteration import batch_by_size

_TEXTS_PER_CHUNK = 256


class PassageCollection:
    """The file that the option `passages` of `head`'s task names, read as `embed` reads a file."""

    def __init__(
        self,
        head: PairHead,
        tokenizer: Tokenizer,
        encoding: str,
        eval_program: EvalProgram,
        feed_schema: FeedSchema,
        process_group: ProcessGroup,
    ) -> None:
        self._head, self._tokenizer, self._encoding = head, tokenizer, encoding
        self._eval_program, self._feed_schema = eval_program, feed_schema
        self._process_group, self._path = process_group, head.task.options.passages
        if not next(self._iterate_texts(), None):
            raise DataError(f"{self._path} has no passages; give one on each line")

    def count_better_passages(
        self, queries: np.ndarray, target_scores: np.ndarray, known_hashes: Collection[int]
    ) -> tuple[np.ndarray, int]:
        """A `CollectionSearch`, and a collective: the ranks embed the passages round-robin."""
        schema, (rank, world_size, *_) = self._feed_schema, self._process_group.rank_info
        batches = batch_by_size(
            self._iterate_sequences(set(known_hashes)),
            lambda ids: max(len(ids), MIN_VIEW_TOKENS),
            schema.batch_size - schema.max_seq_len,
        )
        local_batches = islice(batches, rank, None, world_size)
        counts, passage_count = np.zeros(len(queries), np.int64), 0
        for chunk in batched(local_batches, len(self._eval_program.session_pool), strict=False):
            feeds = map(self._build_feeds, chunk)
            results = self._eval_program(feeds, self._head.task.spec.task_name)
            for batch, (_, [outputs]) in zip(chunk, results, strict=True):
                scores = queries @ self._head.reduce_outputs(outputs[: len(batch)]).T
                counts += len(batch) - (scores < target_scores[:, None]).sum(axis=1)
                passage_count += len(batch)
        all_counts, totals = zip(
            *self._process_group.all_gather((counts, passage_count)), strict=True
        )
        return np.sum(all_counts, axis=0), sum(totals)

    def _iterate_texts(self) -> Iterator[str]:
        with open_input(self._path, ApplySettings(encoding=self._encoding)) as (_, items):
            yield from filter(None, (normalize_text(str(item).strip()) for item in items))

    def _iterate_sequences(self, seen_hashes: set[int]) -> Iterator[list[int]]:
        """Yield the truncated ids of each passage that is not a copy of another."""
        tokenizer, prefix = self._tokenizer, self._head.task.prefixes.get("passage", "")
        for texts in batched(self._iterate_texts(), _TEXTS_PER_CHUNK, strict=False):
            for ids in tokenizer.encode_texts([prefix + text for text in texts]):
                if (digest := hash_tokens(ids := ids or [tokenizer.unk_id])) not in seen_hashes:
                    seen_hashes.add(digest)
                    text_ids = ids[: self._feed_schema.max_seq_len - 2]
                    yield [tokenizer.cls_id, *text_ids, tokenizer.sep_id]

    def _build_feeds(self, sequences: list[list[int]]) -> Feeds:
        ids, lengths = np.concatenate(sequences), np.array(list(map(len, sequences)))
        task_ids, masks = np.full_like(ids, self._head.task_id), np.zeros([len(lengths)] * 2)
        feeds = {"src_ids": ids, "sent_ids": np.zeros_like(ids), "task_ids": task_ids}
        feeds |= {"pair_candidates": masks, "pair_partners": masks}
        return self._feed_schema.complete_feeds(
            feeds | self._head.collate_pooling(lengths), lengths
        )
