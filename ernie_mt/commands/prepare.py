"""`tokenizer train` and `prepare`: build a tokenizer or a corpus from text."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ernie_mt.config.fields import resolve_path
from ernie_mt.config.schema import (
    CorpusSettings,
    PrepareSettings,
    TextSettings,
    TokenizerSettings,
)
from ernie_mt.corpus.builder.shards import Job
from ernie_mt.corpus.builder.sources import RecordSource, TextSource, fit_tokenizer_on_sources
from ernie_mt.corpus.in_memory import write_in_memory_data
from ernie_mt.corpus.text.readers import find_text_files
from ernie_mt.outputs import OutputKind, claim_directory, stage_output
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.utils.errors import ConfigError, parse_config
from ernie_mt.utils.files import PathLike
from ernie_mt.utils.plugins import load_plugins

TextInput = PathLike | Iterable[Any]
_FILE_ONLY_FLAGS = ("reader", "filelist", "shard")


def train_tokenizer(files: TextInput, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Train a tokenizer, and return its `vocab_size`, `kind` and `out`.

    Args:
        files: Files, directories or patterns; or texts or records in memory.
        out: The directory to write.
        settings: `tokenizer train`'s flags.
    """
    options = parse_config(TokenizerSettings, settings, "settings")
    load_plugins(options.plugin)
    corpus_settings = CorpusSettings(**options.model_dump(include=set(TextSettings.model_fields)))
    with _open_input(files, options) as paths:
        inputs = [path for path in paths if path.is_file()]
        with stage_output(out, OutputKind.TOKENIZER, options.overwrite, inputs) as directory:
            source = TextSource(find_text_files(paths, options), corpus_settings)
            tokenizer = fit_tokenizer_on_sources([source], options, options.kind)
            tokenizer.save(directory)
    return {"vocab_size": tokenizer.vocab_size, "kind": options.kind, "out": str(out)}


def prepare(
    files: TextInput, tokenizer: PathLike, out: PathLike, **settings: Any
) -> dict[str, Any]:
    """Tokenize text into a corpus, and return its statistics.

    With `shard`, every job but the last to finish returns only `jobs_left` and `out`.

    Args:
        files: Files, directories or patterns; or texts or records in memory.
        tokenizer: A tokenizer, or a directory that contains one.
        out: The directory to write.
        settings: `prepare`'s flags.
    """
    options = parse_config(PrepareSettings, settings, "settings")
    load_plugins(options.plugin)
    if options.filelist and options.shard:
        raise ConfigError("--shard applies to text, not to the records of --filelist; drop it")
    job_number, job_count = map(int, (options.shard or "1/1").split("/"))
    job = Job(job_number % job_count, job_count)  # Jobs may be numbered from 0 or from 1.
    directory, is_shared = Path(out), job_count > 1
    with _open_input(files, options) as paths:
        inputs = [tokenizer, options.lexicon, *paths]
        with claim_directory(directory, OutputKind.CORPUS, options.overwrite, inputs, is_shared):
            loaded_tokenizer = load_tokenizer(tokenizer, options.lowercase)
            if options.filelist:
                return RecordSource(paths, options).build_corpus(loaded_tokenizer, directory)
            source = TextSource(find_text_files(paths, options), options, job)
            return source.build_corpus(loaded_tokenizer, directory)


@contextmanager
def _open_input(files: Any, options: TextSettings) -> Iterator[list[Path]]:
    """Yield the paths in `files`, or that of a temporary file with the data in `files`."""
    with write_in_memory_data({"files": files}) as replacements:
        files = replacements.get("files", files)
        is_in_memory = isinstance(replacements.get("files"), Path)
        flags = [flag for flag in _FILE_ONLY_FLAGS if getattr(options, flag, None)]
        if is_in_memory and flags:
            raise ConfigError(f"--{flags[0]} applies to files, not to data in memory; drop it")
        paths = [files] if isinstance(files, str | os.PathLike) else list(files)
        if not paths:
            raise ConfigError("files is empty; expected paths, texts or records")
        for path in paths:
            resolve_path(path)  # Rejects a string that cannot be a path.
        yield list(map(Path, paths))
