"""Finds text files, and streams their documents with a built-in reader or a plugin's."""

import glob
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ernie_mt.config.schema import TextSettings
from ernie_mt.corpus.store.corpus import is_corpus
from ernie_mt.corpus.tables.formats import JSON_SUFFIXES
from ernie_mt.corpus.tables.parquet import PARQUET_SUFFIX
from ernie_mt.corpus.text.formats import FormatReader
from ernie_mt.outputs.locking import LOCK_FILE
from ernie_mt.outputs.ownership import (
    CORPUS_FILE,
    SETTINGS_FILE,
    SHARD_DIRECTORY,
    TOKENIZER_FILE,
    list_output_files,
)
from ernie_mt.tokenization.document import (
    Document,
    find_line_starts,
    normalize_document,
    split_text,
)
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import PathLike, get_suffix
from ernie_mt.utils.plugins import Registry

logger = logging.getLogger(__name__)

# The files that are read from a directory. A file that is named directly may have any suffix.
_TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", "", PARQUET_SUFFIX, *JSON_SUFFIXES}
# A subdirectory with one of these holds an output or a model, or is being written as one.
_OUTPUT_MARKERS = {SETTINGS_FILE, CORPUS_FILE, TOKENIZER_FILE, LOCK_FILE}

Reader = Callable[[Path], Iterable[Document]]
READER_REGISTRY: Registry[Reader] = Registry("reader")


def register_reader(name: str) -> Callable[[Reader], Reader]:
    """Return a decorator that registers a function from a path to documents as `--reader name`."""
    return lambda reader: READER_REGISTRY.register_entry(name, reader)


class TextFile(NamedTuple):
    """A file to read documents from."""

    path: Path
    rule: str  # The value of `--documents` that applies if the file is plain text.
    argument: Path  # The file or directory that the user named.


def find_text_files(sources: Sequence[PathLike], settings: TextSettings) -> list[TextFile]:
    """Return the distinct files of `sources`, which are files, directories or glob patterns."""
    files: dict[Path, TextFile] = {}
    for source in chain.from_iterable(map(_expand_pattern, map(Path, sources))):
        if is_corpus(source):
            raise DataError(f"{source} is a prepared corpus, not text; pass its exact path")
        if (source / SHARD_DIRECTORY).exists():
            raise DataError(f"{source} is partly prepared; run its `ernie-mt prepare` again")
        paths = _list_text_files(source, bool(settings.reader)) if source.is_dir() else [source]
        rule = settings.documents or ("file" if source.is_dir() else "blank_line")
        for path in paths:
            files.setdefault(path.resolve(), TextFile(path, rule, source))
    if sources and not files:
        raise DataError(f"{sources[0]} matches only files that ernie-mt wrote")
    return list(files.values())


class DocumentReader:
    """Iterates over the normalized, non-empty documents of `files`, and counts what it reads.

    Args:
        keep: The fields of a record to store in its document, as for `--keep`.
    """

    def __init__(
        self, files: list[TextFile], settings: TextSettings, keep: Sequence[str] = ()
    ) -> None:
        self.files, self.settings = files, settings
        self._format_reader = FormatReader(settings, keep)
        self._plugin_reader = READER_REGISTRY[settings.reader] if settings.reader else None
        self.total_bytes = sum(file.path.stat().st_size for file in files)
        self.bytes_read = self.document_count = self.blank_count = 0

    def __iter__(self) -> Iterator[Document]:
        for path, rule, _ in self.files:
            start_byte = self.bytes_read
            for document in map(normalize_document, self._read_file(path, rule, start_byte)):
                if not document.text:
                    self.blank_count += 1
                    continue
                if self.settings.sentences == "line" and document.sentence_starts is None:
                    document = document._replace(sentence_starts=find_line_starts(document.text))
                self.document_count += 1
                yield document
            self.bytes_read = start_byte + path.stat().st_size

    def iterate_texts(self) -> Iterator[str]:
        """Yield the documents' text in slices of bounded length, cut between words."""
        return (text for document in self for text in split_text(document.text))

    def get_summary(self) -> dict[str, Any]:
        """Return what `prepare` reports about the files read so far, as JSON values."""
        summary = self._format_reader.get_summary() | {"blank_records": self.blank_count}
        return summary | ({"rules": ["reader"]} if self._plugin_reader else {})

    def _read_file(self, path: Path, rule: str, start_byte: int) -> Iterable[Document]:
        def set_position(position: int) -> None:
            self.bytes_read = start_byte + position

        if self._plugin_reader:
            return self._plugin_reader(path)
        return self._format_reader.read_file(path, rule, set_position)


def _expand_pattern(pattern: Path) -> list[Path]:
    if pattern.exists():
        return [pattern]
    # The directories above the first wildcard may have brackets in their names.
    root = next(parent for parent in pattern.parents if parent.exists())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not names:
        raise DataError(f"{pattern} does not exist")
    return _exclude_outputs([root / name for name in sorted(names)])


def _exclude_outputs(paths: list[Path]) -> list[Path]:
    """Drop the files that ernie-mt wrote, such as the logs of a run in the text's directory."""
    directories = {path.parent for path in paths}
    outputs = {file for directory in directories for file in list_output_files(directory)}
    return [path for path in paths if path not in outputs]


def _list_text_files(directory: Path, accepts_any_suffix: bool) -> list[Path]:
    """Search recursively, except in hidden directories and in those that hold an output."""

    def raise_error(error: OSError) -> None:
        raise error

    paths = []
    for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        outputs = [name for name in subdirectories if _is_output(Path(parent, name))]
        for name in outputs:
            logger.info(f"Skipped {Path(parent, name)}, which holds a run, a corpus or a tokenizer")
        subdirectories[:] = [
            name for name in subdirectories if name[0] != "." and name not in outputs
        ]
        paths += _exclude_outputs([Path(parent, name) for name in names if name[0] != "."])
    text_paths = [
        path for path in paths if accepts_any_suffix or get_suffix(path) in _TEXT_SUFFIXES
    ]
    if not text_paths:
        raise DataError(
            f"{directory} holds no .txt, .md, .jsonl or .parquet file; pass other types by name"
        )
    if skipped := set(paths) - set(text_paths):
        logger.warning(
            f"Skipped {len(skipped)} file(s) of other types in {directory}, such as {min(skipped)}"
        )
    return sorted(text_paths)


def _is_output(directory: Path) -> bool:
    return any((directory / marker).exists() for marker in _OUTPUT_MARKERS)
