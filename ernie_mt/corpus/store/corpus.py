"""A prepared corpus: memory-mapped, flat little-endian arrays, and their tokenizer."""

import hashlib
import math
import mmap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.corpus.store import version_1
from ernie_mt.corpus.store.held_out import Split, compute_split, select_candidates
from ernie_mt.corpus.store.integrity import (
    BLOCK_BYTES,
    create_corruption_error,
    guard_with_checksums,
    iterate_checksums,
)
from ernie_mt.corpus.store.schema import (
    CONTENT_DTYPES,
    DERIVED_DTYPES,
    OFFSET_TARGETS,
    RecordKind,
    combine_digests,
    read_info,
    write_info,
)
from ernie_mt.corpus.store.shingles import TokenizedText, compute_sketches, iterate_document_ranges
from ernie_mt.outputs.ownership import CORPUS_FILE, TOKENIZER_FILE
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import CorruptFileError, DataError, TokenizerError
from ernie_mt.utils.files import PathLike, hash_file

# Without stored sketches (format_version 1), a search for near-duplicates reads every token.
MAX_UNSKETCHED_TOKENS = 1 << 28
_SCAN_SIZE = 1 << 20
_TEXT_ARRAYS = ("tokens", "flags", "sentences", "documents", "hashes", "sketches")


class Chunk(NamedTuple):
    """Consecutive text, as arrays with `Corpus`'s names. A document may span several chunks.

    Offsets are relative to the chunk. `field_tokens` and `field_flags` are stored after all text.
    """

    arrays: Mapping[str, Any]
    field_names: Iterable[str] = ()
    record_kinds: Iterable[tuple[RecordKind, str]] = ()  # Each with its first file and line.


def is_corpus(path: Path) -> bool:
    """Whether `path` is the directory of a prepared corpus."""
    return (path / CORPUS_FILE).is_file()


class Corpus:
    """The prepared corpus in `directory`, read-only. Its length is its number of documents.

    Opening it takes bounded time: large arrays are verified as they are read.

    Args:
        name: What messages call it; by default, `directory`.
    """

    def __init__(self, directory: PathLike, name: str | None = None) -> None:
        self.directory = Path(directory)
        self.name = name or str(directory)
        if not is_corpus(self.directory):
            raise DataError(f"{directory} is not a prepared corpus; run `ernie-mt prepare` first")
        self.format_version, info = read_info(self.directory / CORPUS_FILE)
        self.digest, self.text_digest, self.source = info.digest, info.text_digest, info.source
        self.tokenizer = load_tokenizer(self.directory)
        if self.tokenizer.vocabulary_digest != info.vocabulary_digest:
            raise TokenizerError(
                f"{directory} was prepared with another tokenizer than its tokenizer.json; "
                "prepare it again"
            )
        if info.tokenizer_digest not in (None, _hash_tokenizer(self.directory)):
            cause = "it does not match tokenizer_digest in corpus.json"
            raise create_corruption_error(self.directory / TOKENIZER_FILE, cause)
        maps = _MemoryMaps(self.directory)
        arrays = {
            name: maps.open_array(name, stored.dtype, stored.length)
            for name, stored in info.arrays.items()
        }
        if self.format_version == 1:
            arrays = version_1.guard_arrays(self.directory, arrays, info)
            arrays["candidates"] = arrays.pop("held_out", np.zeros(0, np.int64))
        else:
            arrays = _guard_arrays(self.directory, arrays)
        dtypes = CONTENT_DTYPES | DERIVED_DTYPES
        arrays = {name: np.zeros(0, dtype) for name, dtype in dtypes.items()} | arrays
        self._arrays, self._maps = arrays, maps
        self.tokens = arrays["tokens"]  # [tokens] ids: the text's, then the text fields'.
        self.flags = arrays["flags"]  # [tokens] WORD_START | CAPITALISED | CONTINUES_SPAN
        self.sentences = arrays["sentences"]  # [sentences + 1] token offsets
        self.documents = arrays["documents"]  # [documents + 1] sentence offsets
        self.hashes = arrays["hashes"]  # [documents] of the text
        self.candidates = arrays["candidates"][:]  # Sorted indices of documents, for validation.
        self.counts = arrays["counts"][:]  # [vocab_size] occurrences in the text
        self.text_token_count: int = self.sentences.item(-1)

        self.text_fields = info.text_fields
        self.field_ends = arrays["field_ends"]  # [documents × text fields] offsets from text_tokens
        self.field_names = info.field_names
        self.values = arrays["values"]  # Each document's fields, as a JSON object.
        self.value_ends = arrays["value_ends"]  # [documents]

        # In a corpus of labelled records, a document is a record and a sentence is a segment.
        self.record_kinds = dict(info.record_kinds)
        self.max_segments = info.max_segments  # Or one past the highest segment id.
        self.labels = arrays["labels"]  # [documents]
        self.segment_ids = arrays["segment_ids"]  # [sentences]
        self.whole_word_probs = arrays["whole_word_probs"]  # [documents]
        self.scores = arrays["scores"]  # [documents]
        self.tags = arrays["tags"]  # [tokens] NO_LABEL within a word

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.directory, self.name)

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def tokenized_text(self) -> TokenizedText:
        """The arrays that near-duplicate detection reads."""
        return self._maps.create_text(self._arrays, bool(self.record_kinds))

    @property
    def is_searchable(self) -> bool:
        """Whether near-duplicates can be found without a long delay at start-up."""
        return len(self._arrays["sketches"]) > 0 or self.text_token_count <= MAX_UNSKETCHED_TOKENS

    @cached_property
    def split(self) -> Split:
        """The validation split: as stored or, in format_version 1, as `prepare` would store it."""
        if len(self._arrays["sketches"]):
            return Split(self._arrays["validation"][:], self._arrays["held_out"][:])
        if self.is_searchable:
            return compute_split(self.tokenized_text, self.candidates)
        return Split(self.candidates, self.candidates)

    @property
    def held_out(self) -> np.ndarray:
        """The sorted indices of the validation documents and their near-duplicates."""
        return self.split.held_out

    def check_kind(self, reads_records: bool, task_name: str) -> None:
        """Raise DataError unless the corpus holds what the task reads: records, or else text."""
        if bool(self.record_kinds) != reads_records:
            actual, expected = ("text", "records") if reads_records else ("records", "text")
            raise DataError(
                f"{self.name} holds {actual}, but {task_name} reads {expected}; pass a corpus of "
                "records as train_filelist, and one of text as corpus"
            )

    def find_documents(self, hashes: np.ndarray) -> np.ndarray:
        """Return the sorted indices of the documents whose hash is in the sorted `hashes`."""
        # `candidates` has every copy of its documents, so most runs need no scan.
        candidate_hashes = self.hashes[self.candidates]
        if np.isin(hashes, candidate_hashes).all():
            return self.candidates[np.isin(candidate_hashes, hashes)]
        blocks = self._scan_hashes(hashes)
        return np.concatenate([start + np.flatnonzero(is_match) for start, is_match in blocks])

    def is_subset_of(self, hashes: np.ndarray) -> bool:
        """Whether every document's hash is in the sorted `hashes`."""
        return all(is_match.all() for _, is_match in self._scan_hashes(hashes))

    def _scan_hashes(self, hashes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each block's first document, and whether each of its hashes is in `hashes`."""
        for start in range(0, len(self), _SCAN_SIZE):
            block = self.hashes[start : start + _SCAN_SIZE]
            yield start, hashes.take(hashes.searchsorted(block), mode="clip") == block


def write_corpus(
    directory: Path,
    chunks: Iterable[Chunk],
    tokenizer: Tokenizer,
    source_digest: str | None,
    text_fields: Sequence[str] = (),
) -> None:
    """Write `chunks`, their validation split, checksums and `tokenizer` into `directory`.

    Args:
        source_digest: Identifies the input files, so that a run can detect changes to them.
        text_fields: The fields whose tokens the chunks hold, in order.
    """
    dtypes = {"tokens": "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"} | CONTENT_DTYPES
    dtypes |= DERIVED_DTYPES
    paths = {name: directory / f"{name}.bin" for name in dtypes}
    # The fields' tokens are buffered in temporary files, and appended after all the text.
    deferred = {"field_tokens": "tokens", "field_flags": "flags"}
    dtypes |= {name: dtypes[final] for name, final in deferred.items()}
    lengths: Counter[str] = Counter()
    digests = {name: hashlib.sha256() for name in dtypes}
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    field_names: set[str] = set()
    segment_id_count = 0
    record_kinds: dict[RecordKind, str] = {}
    with ExitStack() as stack:
        files = {name: stack.enter_context(path.open("wb")) for name, path in paths.items()}
        buffers = {name: stack.enter_context(TemporaryFile(dir=directory)) for name in deferred}

        def append_arrays(**arrays: Any) -> None:
            for name, values in arrays.items():
                data = np.asarray(values, dtypes[name]).tobytes()
                (buffers[name] if name in buffers else files[name]).write(data)
                digests[name].update(data)
                lengths[name] += len(values)

        for arrays, names, kinds in chunks:
            counts += np.bincount(arrays["tokens"], minlength=len(counts))
            offsets = {
                name: arrays[name] + lengths[target]
                for name, target in OFFSET_TARGETS.items()
                if name in arrays
            }
            append_arrays(**{**arrays, **offsets})
            field_names.update(names)
            segment_id_count = max(segment_id_count, max(arrays.get("segment_ids", [-1])) + 1)
            for kind, location in kinds:
                record_kinds.setdefault(kind, location)
        append_arrays(
            sentences=[lengths["tokens"]], documents=[lengths["sentences"]], counts=counts
        )
        for name, buffer in buffers.items():
            buffer.seek(0)
            while block := buffer.read(_SCAN_SIZE):
                append_arrays(**{deferred[name]: np.frombuffer(block, dtypes[name])})

        def map_text() -> TokenizedText:
            maps = _MemoryMaps(directory)
            for file in files.values():
                file.flush()
            arrays = {
                name: maps.open_array(name, dtypes[name], lengths[name]) for name in _TEXT_ARRAYS
            }
            return maps.create_text(arrays, bool(record_kinds))

        text = map_text()
        for documents in iterate_document_ranges(text):
            append_arrays(sketches=compute_sketches(text, documents).ravel())
        candidates = select_candidates(text.hashes)
        append_arrays(candidates=candidates, **compute_split(map_text(), candidates)._asdict())

        # Empty arrays are omitted, and so are the offsets into them.
        stored = [
            name for name in paths if lengths[name] and lengths[OFFSET_TARGETS.get(name, name)]
        ]
        for name in stored:
            files[name].flush()
            append_arrays(checksums=np.fromiter(iterate_checksums(paths[name]), np.uint32))
        stored.append("checksums")

    for name in paths.keys() - stored:
        paths[name].unlink()
    tokenizer.save(directory)
    info = {
        "digest": combine_digests(digests[name] for name in stored if name not in DERIVED_DTYPES),
        "text_digest": digests["hashes"].hexdigest(),
        "vocabulary_digest": tokenizer.vocabulary_digest,
        "tokenizer_digest": _hash_tokenizer(directory),
        "source": source_digest,
        "arrays": {name: {"dtype": dtypes[name], "length": lengths[name]} for name in stored},
        "text_fields": list(text_fields),
        "field_names": sorted(field_names),
        "max_segments": max([segment_id_count, *(kind.segment_count for kind in record_kinds)]),
        "record_kinds": list(record_kinds.items()),
    }
    write_info(directory / CORPUS_FILE, info)


def create_content_digest(content: bytes = b"") -> hashlib.blake2b:
    """Return the incremental form of `hash_content`."""
    return hashlib.blake2b(content, digest_size=8)


def hash_content(content: bytes) -> int:
    """Return the 64-bit BLAKE2b hash of `content`."""
    return int.from_bytes(create_content_digest(content).digest(), "little")


def _hash_tokenizer(directory: Path) -> str:
    return hash_file(directory / TOKENIZER_FILE, hashlib.sha256()).hexdigest()


def _guard_arrays(directory: Path, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Pair each array with its part of checksums.bin, which follows the order of `arrays`."""
    checksums, guarded = arrays.pop("checksums"), {}
    for name, array in arrays.items():
        array_checksums, checksums = np.split(checksums, [math.ceil(array.nbytes / BLOCK_BYTES)])
        guarded[name] = guard_with_checksums(directory / f"{name}.bin", array, array_checksums)
    return guarded


class _MemoryMaps:
    """The mapped .bin files of a corpus directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._maps: list[mmap.mmap] = []

    def open_array(self, name: str, dtype: str, length: int) -> np.ndarray:
        path = self._directory / f"{name}.bin"
        if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
            raise CorruptFileError(
                f"{path} is missing or truncated; copy or prepare the corpus again"
            )
        if not length:
            return np.zeros(0, dtype)
        with path.open("rb") as file:
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
        return np.frombuffer(self._maps[-1], dtype)

    def create_text(self, arrays: dict[str, np.ndarray], has_records: bool) -> TokenizedText:
        selected = {name: arrays[name] for name in _TEXT_ARRAYS}
        return TokenizedText(**selected, has_records=has_records, release_pages=self.release_pages)

    def release_pages(self) -> None:
        for memory_map in self._maps:
            memory_map.madvise(mmap.MADV_DONTNEED)
