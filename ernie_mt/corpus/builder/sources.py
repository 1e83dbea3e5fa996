"""The inputs that a corpus is built from: text files, ERNIE's records, or a labelled table."""

import hashlib
import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ernie_mt.config.schema import CorpusSettings, VocabularySettings
from ernie_mt.corpus.builder.encoding import encode_documents
from ernie_mt.corpus.builder.labelled import TableFormat, read_rows
from ernie_mt.corpus.builder.questions import read_question_rows
from ernie_mt.corpus.builder.records import encode_records, read_file_list
from ernie_mt.corpus.builder.row_encoding import encode_rows
from ernie_mt.corpus.builder.shards import Job, ShardStore
from ernie_mt.corpus.builder.statistics import Statistics, compute_unknown_rate, report_statistics
from ernie_mt.corpus.store.corpus import Chunk, Corpus, write_corpus
from ernie_mt.corpus.store.schema import TITLE
from ernie_mt.corpus.text.readers import READER_REGISTRY, DocumentReader, TextFile
from ernie_mt.outputs import OutputKind, stage_directory
from ernie_mt.tokenization.document import Document
from ernie_mt.tokenization.spans import read_lexicon
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.tokenization.training import fit_tokenizer
from ernie_mt.utils.console import show_progress
from ernie_mt.utils.errors import ConfigError, DataError, InputError, TokenizerError
from ernie_mt.utils.files import hash_file

logger = logging.getLogger(__name__)

# Low, because SentencePiece turns a whole run of unknown characters into one token.
MAX_UNKNOWN_RATE = 0.2
# Shards of an interrupted `prepare` are reused only by a version that reads files the same way.
_READER_VERSION = 2


class Source(ABC):
    """The files `paths`, and the `settings` with which they are built into one corpus."""

    def __init__(self, paths: Sequence[Path], settings: CorpusSettings) -> None:
        self.paths, self.settings = paths, settings
        self.lexicon = read_lexicon(settings.lexicon) if settings.lexicon else None

    def __str__(self) -> str:
        other_count = len(self.paths) - 1
        return f"{self.paths[0]}" + (f" and {other_count} more file(s)" if other_count else "")

    @abstractmethod
    def iterate_texts(self) -> Iterator[str]:
        """Yield the texts to train a tokenizer on."""

    @abstractmethod
    def _write_corpus(
        self, directory: Path, tokenizer: Tokenizer, digest: str | None
    ) -> Statistics:
        """Write the corpus into `directory`, and return the statistics specific to this source."""

    @abstractmethod
    def _get_dependencies(self) -> tuple[Any, list[Path]]:
        """Return the settings, and the files other than `paths`, that the corpus depends on.

        Stored runs find their corpus by a digest of the settings' `ascii()`, so it must not change.
        """

    def get_prepare_arguments(self) -> list[str] | None:
        """Return the arguments with which `ernie-mt prepare` reads this source, if it can."""
        return None

    def compute_digest(self) -> str:
        """Return the SHA-256 of the files and of the settings that affect the corpus."""
        settings, extra_paths = self._get_dependencies()
        digest = hashlib.sha256(ascii(settings).encode())
        for path in [*self.paths, *extra_paths]:
            digest.update(f" {path.stat().st_size} ".encode())
            hash_file(path, digest)
        return digest.hexdigest()

    def build_corpus(
        self, tokenizer: Tokenizer, directory: Path, digest: str | None = None
    ) -> Statistics:
        """Write the corpus to `directory` atomically, and return its statistics.

        Args:
            digest: The result of `compute_digest`, stored for a cache to find the corpus by.
        """
        with stage_directory(directory, OutputKind.CORPUS) as staging_directory:
            statistics = self._write_corpus(staging_directory, tokenizer, digest)
            corpus = Corpus(staging_directory)
            if (unknown_rate := compute_unknown_rate(corpus)) > MAX_UNKNOWN_RATE:
                raise TokenizerError(
                    f"{unknown_rate:.0%} of the tokens in {self} are unknown to the tokenizer; use "
                    "one made for this language, or train one with `ernie-mt tokenizer train`"
                )
        return {
            "documents": len(corpus),
            "sentences": len(corpus.sentences) - 1,
            "tokens": corpus.text_token_count,
            "unknown_rate": unknown_rate,
            **statistics,
            "out": str(directory),
        }

    def _write_records(
        self,
        directory: Path,
        encoded: Iterable[tuple[Chunk | None, int]],
        tokenizer: Tokenizer,
        digest: str | None,
    ) -> Statistics:
        """`encoded` pairs each chunk of records with the number of records skipped in it."""
        record_count = skipped_count = 0

        def iterate_chunks() -> Iterator[Chunk]:
            nonlocal record_count, skipped_count
            for chunk, blank_count in encoded:
                skipped_count += blank_count
                if chunk:
                    record_count += len(chunk.arrays["labels"])
                    yield chunk
            if not record_count:
                raise DataError(f"there are no records with text in {self}")

        logger.info(f"Reading {self}")
        write_corpus(directory, iterate_chunks(), tokenizer, digest)
        if skipped_count:
            logger.warning(
                f"Skipped {skipped_count:,} of {record_count + skipped_count:,} records, which "
                "have an empty segment"
            )
        return {"blank_records": skipped_count}


class TextSource(Source):
    """Unlabelled text. With `job`, `build` does only that job's part of `prepare --shard`."""

    def __init__(
        self, files: list[TextFile], settings: CorpusSettings, job: Job | None = None
    ) -> None:
        super().__init__([file.path for file in files], settings)
        self.files, self.job = files, job or Job()
        self._text_fields = list(dict.fromkeys([TITLE, *(settings.keep or [])]))

    def get_prepare_arguments(self) -> list[str]:
        fields = set(CorpusSettings.model_fields)
        settings = self.settings.model_dump(include=fields, exclude_defaults=True)
        flags = [f"--{name}={item}" for name, value in settings.items() for item in np.ravel(value)]
        return [*dict.fromkeys(str(file.argument) for file in self.files), *flags]

    def iterate_texts(self) -> Iterator[str]:
        reader = DocumentReader(self.files, self.settings)
        yield from (document.text for document in _iterate_with_progress("Sampling", reader))
        if not reader.document_count:
            raise self._create_empty_error()

    def build_corpus(
        self, tokenizer: Tokenizer, directory: Path, digest: str | None = None
    ) -> Statistics:
        self._shards = shards = ShardStore(directory, self.files, self._get_shard_key(tokenizer))
        try:
            self._write_shards(tokenizer, self.job)
        except BaseException:
            shards.remove_empty_directories()
            raise
        with shards.finish_job(self.job) as unfinished_count:
            if unfinished_count:
                logger.info(
                    f"This job's shards are written; the last of the {self.job.world_size} jobs "
                    "to finish merges them"
                )
                return {"jobs_left": unfinished_count, "out": str(directory)}
            self._write_shards(tokenizer, Job())  # Of the files that have changed meanwhile.
            try:
                statistics = super().build_corpus(tokenizer, directory, digest)
            except InputError:
                shards.remove_shards()
                raise
            shards.remove_shards()
        return statistics

    def _get_shard_key(self, tokenizer: Tokenizer) -> str:
        # The files' rules are omitted, as each batch's key has those of its files.
        (_, *settings), extra_paths = self._get_dependencies()
        key = ascii([_READER_VERSION, settings, tokenizer.backend.to_str()])
        return key + "".join(hash_file(path, hashlib.sha256()).hexdigest() for path in extra_paths)

    def _write_shards(self, tokenizer: Tokenizer, job: Job) -> None:
        batches = self._shards.list_pending_batches(job)
        encode = partial(
            encode_documents,
            tokenizer=tokenizer,
            lexicon=self.lexicon,
            text_fields=self._text_fields,
            worker_count=self.settings.threads,
        )
        for number, batch in enumerate(batches, 1):
            reader = DocumentReader(batch.files, self.settings, self.settings.keep or [])
            part = f" part {number} of {len(batches)}" if len(batches) > 1 else ""
            documents = _iterate_with_progress(f"Preparing{part}", reader)
            self._shards.write_batch(batch, job, documents, encode, reader.get_summary)

    def _create_empty_error(self) -> DataError:
        return DataError(f"the corpus is empty: there is no text in {self}")

    def _get_dependencies(self) -> tuple[Any, list[Path]]:
        settings = self.settings
        rules = [(rule, path.suffixes) for path, rule, _ in self.files]
        plugin_path = settings.reader and inspect.getsourcefile(READER_REGISTRY[settings.reader])
        extra_paths = map(Path, filter(None, [settings.lexicon, plugin_path]))
        # Version 0.1.0 has no `sentences`, so it is omitted when unset.
        sentences = [settings.sentences] if settings.sentences else []
        values = rules, settings.encoding, settings.keep, settings.reader, settings.text_field
        return (*values, *sentences), list(filter(Path.is_file, extra_paths))

    def _write_corpus(
        self, directory: Path, tokenizer: Tokenizer, digest: str | None
    ) -> Statistics:
        summaries = self._shards.read_summaries()
        if not any(summary["shards"] for summary in summaries):
            raise self._create_empty_error()
        write_corpus(directory, self._shards.iterate_chunks(), tokenizer, digest, self._text_fields)
        corpus = Corpus(directory)
        for name in self.settings.keep or []:
            if name not in corpus.field_names:
                raise ConfigError(f"--keep {name}: no record in {self} has that field")
        return report_statistics(corpus, summaries)


class RecordSource(Source):
    """ERNIE's tokenized records, in the files that `file_lists` name."""

    def __init__(self, file_lists: Sequence[Path], settings: CorpusSettings) -> None:
        self.files = [file for path in file_lists for file in read_file_list(path)]
        super().__init__([file.path for file in self.files], settings)
        self.file_lists = file_lists

    def get_prepare_arguments(self) -> list[str]:
        flags = ["--hack_old_data"] if self.settings.hack_old_data else []
        return [*map(str, self.file_lists), *flags, "--filelist=true"]

    def iterate_texts(self) -> Iterator[str]:
        raise ConfigError(f"{self} holds token ids; give their vocabulary to --vocab_path")

    def _get_dependencies(self) -> tuple[Any, list[Path]]:
        # The corpus stores file names for messages about a record's label, so they count too.
        files = [(str(file.path), file.whole_word_prob) for file in self.files]
        return (files, self.settings.hack_old_data), []

    def _write_corpus(
        self, directory: Path, tokenizer: Tokenizer, digest: str | None
    ) -> Statistics:
        settings = self.settings
        encoded = encode_records(self.files, tokenizer, settings.hack_old_data, settings.threads)
        return self._write_records(directory, encoded, tokenizer, digest)


class TableSource(Source):
    """The labelled rows of the table at `path`."""

    def __init__(self, path: Path, table_format: TableFormat, settings: CorpusSettings) -> None:
        super().__init__([path], settings)
        self.table_format = table_format
        read = read_question_rows if table_format.kind == "span" else read_rows
        self._read_rows = partial(read, path, table_format, settings.encoding)

    def iterate_texts(self) -> Iterator[str]:
        return (text for row in self._read_rows() for text in row.texts)

    def _get_dependencies(self) -> tuple[Any, list[Path]]:
        lexicon_path = self.settings.lexicon
        return (self.table_format, self.settings.encoding), [lexicon_path] if lexicon_path else []

    def _write_corpus(
        self, directory: Path, tokenizer: Tokenizer, digest: str | None
    ) -> Statistics:
        rows, worker_count = self._read_rows(), self.settings.threads
        encoded = encode_rows(rows, self.table_format, tokenizer, self.lexicon, worker_count)
        return self._write_records(directory, encoded, tokenizer, digest)


def fit_tokenizer_on_sources(
    sources: Iterable[Source],
    settings: VocabularySettings,
    kind: str = "sentencepiece",
    limit: int | None = None,
) -> Tokenizer:
    """Train a tokenizer of `kind` on the text of `sources`.

    Args:
        limit: The maximum vocabulary size, such as that of a model config.
    """
    # A list, so that a source without text raises before any other is read.
    iterators = [source.iterate_texts() for source in sources]
    texts = (text for iterator in iterators for text in iterator)
    return fit_tokenizer(texts, kind, settings.vocab_size, settings.lowercase is not False, limit)


def _iterate_with_progress(title: str, reader: DocumentReader) -> Iterator[Document]:
    reported_bytes = -1
    with show_progress(title, reader.total_bytes) as update_progress:
        for document in reader:
            if reported_bytes < reader.bytes_read < reader.total_bytes:
                reported_bytes = reader.bytes_read
                update_progress(reported_bytes, f"{reader.document_count:,} documents")
            yield document
        if reader.document_count:
            update_progress(reader.total_bytes, f"{reader.document_count:,} documents")
