"""Splits the corpora into each task's training and validation documents.

A document that any task validates on is excluded from the training data of all tasks, in every
corpus, and so are its near-duplicates.
"""

import hashlib
import logging
from collections.abc import Iterable
from functools import cache

import numpy as np

from ernie_mt.batching.loader import TaskMixtures
from ernie_mt.batching.probe import UnusableSources, exclude_unusable_sources
from ernie_mt.corpus.documents import Documents, Mixture, WeightedSource, split_documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.store.held_out import find_near_duplicates
from ernie_mt.run_config.data_sources import CorpusCache, DataRequest, DataRequests
from ernie_mt.tasks import TaskGroup
from ernie_mt.utils.errors import DataError


class DataSplits:
    """The training and validation data of `group`'s sampled tasks. Builds any missing corpus.

    Args:
        excludes_near_duplicates: False for a resumed run of format_version 1, which excluded only
            exact copies and must keep its documents.

    Attributes:
        train, valid: Each task's mixture, by task name.
        text: The validation mixture that `lm_loss` is measured on.
        valid_parts: The distinct document sets of `valid` and `text`.
        messages: What was excluded, and its level, for the caller to log.
    """

    def __init__(
        self,
        group: TaskGroup,
        requests: DataRequests,
        corpus_cache: CorpusCache,
        excludes_near_duplicates: bool = True,
    ) -> None:
        self.tokenizer = corpus_cache.tokenizer
        self.unusable_sources: UnusableSources = {}
        self.messages: dict[str, int] = {}
        self._get_corpus = corpus_cache.get_or_build_corpus
        self._excludes_near_duplicates = excludes_near_duplicates
        # Cached, because views are compared by identity: tasks on one corpus share one view.
        self._get_all_documents = cache(Documents)
        self._get_held_out_documents = cache(self._select_held_out_documents)
        get_training_documents = cache(self._select_training_documents)

        specs = {task.spec.task_name: task.spec for task in group.sampled_tasks.values()}
        task_requests = {name: requests.by_task[name] for name in specs}
        for name, request in task_requests.items():
            for source in request.train + request.valid:
                self._get_corpus(source).check_kind(specs[name].reads_records, name)
        self.valid: TaskMixtures = {
            name: self._build_valid_mixture(request) for name, request in task_requests.items()
        }
        text_mixtures = (self.valid[name] for name in specs if not specs[name].reads_records)
        first_text_mixture: Mixture = next(filter(None, text_mixtures), [])
        self.lm_valid = self._build_valid_mixture(requests.run) or first_text_mixture

        self.valid_parts = list_distinct_documents([self.lm_valid, *self.valid.values()])
        self._valid_hashes = _collect_hashes(self.valid_parts)
        self.train: TaskMixtures = {}
        self._stage_mixtures: dict[str, list[Mixture]] = {}
        for name, request in task_requests.items():
            parts = [get_training_documents(self._get_corpus(source)) for source in request.train]
            self.train[name] = _build_mixture(parts, request.weights)
            if rows := request.stage_weights:
                self._stage_mixtures[name] = [_build_mixture(parts, row) for row in rows]

    @property
    def train_parts(self) -> list[Documents]:
        """The distinct document sets of `train`."""
        return list_distinct_documents(self.train.values())

    @property
    def token_count(self) -> int:
        """The number of training tokens."""
        return sum(part.token_count for part in self.train_parts)

    @property
    def record_count(self) -> int:
        """The number of labelled training records."""
        return sum(part.document_count for part in self.train_parts if part.corpus.record_kinds)

    @property
    def epoch_tokens(self) -> int:
        """`tokens` plus the records' [CLS] and [SEP], which are a large part of short records."""
        parts = [part for part in self.train_parts if part.corpus.record_kinds]
        segment_count = sum(len(run) for part in parts for run in part.sentence_runs)
        return self.token_count + self.record_count + segment_count

    @property
    def max_segments(self) -> int:
        """The number of segment ids that the records need."""
        parts = self.train_parts + self.valid_parts
        return max((part.corpus.max_segments for part in parts), default=0)

    def exclude_sources(self, unusable: UnusableSources) -> None:
        """Remove from each task's training mixture the sources at its indices in `unusable`."""
        self.unusable_sources = {name: unusable[name] for name in unusable if name in self.train}
        self.train = exclude_unusable_sources(self.train, unusable)

    def get_source_weights(self, stage_index: int) -> dict[str, list[float]]:
        """Return, by task, the weight of each source of `train` in that stage."""
        mixtures = {name: stages[stage_index] for name, stages in self._stage_mixtures.items()}
        mixtures |= exclude_unusable_sources(mixtures, self.unusable_sources)
        return {
            name: [weight for _, weight in mixtures.get(name, self.train[name])]
            for name in self.train
        }

    def compute_fingerprint(self) -> dict[str, list[tuple[str, str]]]:
        """Return, by task, the digests of each training corpus and of its selected documents."""
        return {
            name: [
                (part.corpus.digest, hashlib.sha256(repr(part.runs).encode()).hexdigest())
                for part, _ in mixture
            ]
            for name, mixture in self.train.items()
        }

    def get_valid_digests(self) -> list[str]:
        """Return the digest of the corpus of each of `valid_parts`."""
        return [part.corpus.digest for part in self.valid_parts]

    def get_held_out_flags(self) -> dict[str, bool]:
        """Return, by text digest, whether a training corpus's validation split is untrained on."""
        flags = {}
        for part in self.train_parts:
            indices = self._get_validation_indices(part.corpus).tolist()
            is_trained_on = any(index in part for index in indices)
            flags[part.corpus.text_digest] = bool(indices) and not is_trained_on
        return flags

    def _get_validation_indices(self, corpus: Corpus) -> np.ndarray:
        return corpus.split.validation if self._excludes_near_duplicates else corpus.candidates

    def _select_held_out_documents(self, corpus: Corpus) -> Documents:
        return split_documents(corpus, self._get_validation_indices(corpus))[1]

    def _build_valid_mixture(self, request: DataRequest) -> Mixture:
        train_corpora = list(map(self._get_corpus, request.train))
        parts = [self._get_all_documents(self._get_corpus(source)) for source in request.valid]
        if parts:
            hashes = _collect_hashes(parts)
            if not (train_corpora and all(corpus.is_subset_of(hashes) for corpus in train_corpora)):
                return _build_mixture(parts, None)
            self._add_message(
                "The validation data contains all the training data, so part is held out instead",
                logging.WARNING,
            )
        held_out = list(map(self._get_held_out_documents, train_corpora))
        mixture = _build_mixture(held_out, request.weights)
        return [source for source in mixture if source.documents.document_count]

    def _select_training_documents(self, corpus: Corpus) -> Documents:
        copies = corpus.find_documents(self._valid_hashes)
        near_duplicates = np.setdiff1d(self._find_near_duplicates(corpus), copies)
        remaining, _ = split_documents(corpus, np.union1d(copies, near_duplicates))
        if not remaining.document_count:
            raise DataError(
                f"every document of {corpus.name} is validation text, or a near-duplicate of "
                "it; give other text"
            )
        held_out_count = sum(
            part.document_count for part in self.valid_parts if part.corpus is corpus
        )
        if len(copies) > held_out_count:
            self._add_message(
                f"Excluded {len(copies) - held_out_count:,} document(s) of {corpus.name} from "
                "training, as copies of validation documents"
            )
        if len(near_duplicates):
            self._add_message(
                f"Excluded {len(near_duplicates):,} document(s) of {corpus.name} from training, "
                "as near-duplicates of validation documents"
            )
        return remaining

    def _find_near_duplicates(self, corpus: Corpus) -> np.ndarray:
        indices = [np.zeros(0, np.int64)]
        for part in self.valid_parts if self._excludes_near_duplicates else []:
            if not corpus.is_searchable:
                self._add_message(
                    f"{corpus.name} has format_version 1 and is too large to search for "
                    "near-duplicates of validation documents at start-up; prepare it again",
                    logging.WARNING,
                )
            elif part.corpus is corpus and part is self._get_held_out_documents(corpus):
                indices.append(corpus.held_out)
            else:
                texts = corpus.tokenized_text, part.corpus.tokenized_text
                indices.append(find_near_duplicates(*texts, part.get_indices()))
        return np.concatenate(indices)

    def _add_message(self, message: str, level: int = logging.INFO) -> None:
        self.messages[message] = level


def list_distinct_documents(mixtures: Iterable[Mixture]) -> list[Documents]:
    """Return the document sets of `mixtures`, each once, in order of first use."""
    return list(dict.fromkeys(documents for mixture in mixtures for documents, _ in mixture))


def _build_mixture(parts: list[Documents], weights: list[float] | None) -> Mixture:
    """`weights` default to the token counts. Those of a repeated part are summed."""
    totals = dict.fromkeys(parts, 0.0)
    for part, weight in zip(parts, weights or [part.token_count for part in parts], strict=True):
        totals[part] += weight
    return [WeightedSource(part, weight) for part, weight in totals.items()]


def _collect_hashes(parts: list[Documents]) -> np.ndarray:
    """Return the sorted, distinct text hashes of the documents of `parts`."""
    hashes = [part.corpus.hashes[run.start : run.stop] for part in parts for run in part.runs]
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *hashes]))
