"""Finds the data that each task reads, and its tokenizer, and prepares files into corpora."""

import logging
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ernie_mt.checkpoint.model_directory import PretrainedModel
from ernie_mt.config.model_config import load_model_config
from ernie_mt.config.presets import GPU_VOCAB_SIZE
from ernie_mt.config.schema import CorpusSettings, TrainSettings, VocabularySettings
from ernie_mt.corpus.builder.sources import (
    RecordSource,
    Source,
    TableSource,
    TextSource,
    fit_tokenizer_on_sources,
)
from ernie_mt.corpus.store.corpus import Corpus, is_corpus
from ernie_mt.corpus.store.schema import FORMAT_VERSION
from ernie_mt.corpus.text.readers import TextFile, find_text_files
from ernie_mt.outputs import OutputKind, claim_directory
from ernie_mt.outputs.staging import remove_output
from ernie_mt.tasks import Task, TaskGroup
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.tokenization.tokenizer import Tokenizer, check_same_tokenizer
from ernie_mt.tokenization.training import MAX_DERIVED_VOCAB_SIZE
from ernie_mt.utils.errors import ConfigError, TokenizerError
from ernie_mt.utils.processes import RankInfo

logger = logging.getLogger(__name__)

MAX_WAIT_BYTES = 100_000_000  # About a minute of preparing.

DataSource = Corpus | Source  # Prepared already, or files to prepare.
SourceCheck = Callable[[Source], None]  # Raises if the source must not be read now.


class DataRequest(NamedTuple):
    """What a task reads. Without `valid`, documents are held out of `train`."""

    train: list[DataSource]
    valid: list[DataSource]
    weights: list[float] | None = None  # None: by size.
    stage_weights: list[list[float]] | None = None  # In training, they replace `weights`.


class DataRequests(NamedTuple):
    """The requests of `--corpus` and `--valid_corpus`, and of each sampled task."""

    run: DataRequest
    by_task: dict[str, DataRequest]


class CorpusCache:
    """Tokenized corpora in `cache_directory` or `read_only_cache`, keyed by source digest."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        cache_directory: Path,
        read_only_cache: Path | None = None,
        check_source: SourceCheck | None = None,
        is_resumed: bool = False,
    ) -> None:
        # Earlier versions read some files differently, so only their own runs reuse their corpora.
        self._min_format_version = 1 if is_resumed else FORMAT_VERSION
        self.tokenizer, self._directory = tokenizer, cache_directory
        self._search_path = list(filter(None, [cache_directory, read_only_cache]))
        self._check_source = check_source
        self._by_source: dict[DataSource, Corpus] = {}
        self._by_digest: dict[str, Corpus] = {}

    def get_or_build_corpus(self, source: DataSource) -> Corpus:
        """Return the corpus of `source`. Equal corpora are one object."""
        if source not in self._by_source:
            self._by_source[source] = (
                source if isinstance(source, Corpus) else self._build_corpus(source)
            )
        corpus = self._by_source[source]
        return self._by_digest.setdefault(corpus.digest, corpus)

    def remove_unused(self, tokenizer_path: Path | None) -> None:
        """Remove what an earlier attempt prepared from files that have changed since."""
        used = {corpus.directory for corpus in self._by_source.values()} | {tokenizer_path}
        for path in self._directory.glob("*"):
            if path not in used and is_corpus(path) and Corpus(path).source:
                remove_output(path, OutputKind.CORPUS)

    def _build_corpus(self, source: Source) -> Corpus:
        digest = source.compute_digest()
        for directory in self._search_path:
            for path in filter(is_corpus, directory.glob(f"*-{digest[:12]}")):
                cached = Corpus(path, str(source))
                is_current = cached.format_version >= self._min_format_version
                if (
                    is_current
                    and cached.source == digest
                    and cached.tokenizer.is_same_as(self.tokenizer)
                ):
                    return cached
        if self._check_source:
            self._check_source(source)
        path = self._directory / f"{source.paths[0].name.partition('.')[0][:40]}-{digest[:12]}"
        with claim_directory(path, OutputKind.CORPUS, overwrite=True):
            source.build_corpus(self.tokenizer, path, digest)
        return Corpus(path, str(source))


def collect_data_requests(group: TaskGroup, settings: TrainSettings) -> DataRequests:
    """Return what the run and each sampled task of `group` read. No file is prepared yet."""
    weights, stage_weights = settings.corpus_weights, settings.stage_corpus_weights
    if stage_weights:  # The held-out text is mixed by the mean of the stages' fractions.
        weights = np.mean([np.divide(row, sum(row)) for row in stage_weights], axis=0).tolist()
    run = _build_text_request(settings.corpus, weights, settings.valid_corpus, settings)
    run = run._replace(stage_weights=stage_weights)
    by_task = {
        task.spec.task_name: _build_task_request(task, run, settings)
        for task in group.sampled_tasks.values()
    }
    for name, request in by_task.items():
        if not (request.train or (settings.do_test and request.valid)):
            raise ConfigError(
                f"nothing to train {name} on; give text files or a prepared corpus to --corpus"
            )
    return DataRequests(run, by_task)


def find_text_sources(
    paths: Sequence[Path], settings: CorpusSettings, valid_sources: Iterable[DataSource] = ()
) -> list[DataSource]:
    """Return each prepared corpus, and all other `paths` as one source without `valid_sources`."""
    settings = settings.select_settings(CorpusSettings)
    sources: list[DataSource] = [Corpus(path) for path in dict.fromkeys(paths) if is_corpus(path)]
    if files := find_text_files([path for path in paths if not is_corpus(path)], settings):
        sources.append(TextSource(_exclude_validation_files(files, valid_sources), settings))
    return sources


def resolve_tokenizer(
    requests: DataRequests,
    settings: TrainSettings,
    model: PretrainedModel | None,
    check_source: SourceCheck | None = None,
    on_gpu: bool = False,
) -> Tokenizer:
    """Return the tokenizer that `model`, the flags and the corpora share, or else train one."""
    all_requests = [requests.run, *requests.by_task.values()]
    train = list(dict.fromkeys(source for request in all_requests for source in request.train))
    valid = [source for request in all_requests for source in request.valid]
    tokenizers: list[tuple[Tokenizer, object]] = [(model.tokenizer, model.path)] if model else []
    if path := settings.tokenizer:
        tokenizers.append((load_tokenizer(path, settings.lowercase), path))
    corpora = (source for source in dict.fromkeys(train + valid) if isinstance(source, Corpus))
    tokenizers += [(corpus.tokenizer, corpus.directory) for corpus in corpora]
    for other in tokenizers[1:]:
        check_same_tokenizer(*tokenizers[0], *other)
    if tokenizers:
        _check_tokenizer_flags(*tokenizers[0], settings)
        return tokenizers[0][0]
    limit = GPU_VOCAB_SIZE if on_gpu else None
    if config_path := settings.ernie_config_path:
        limit = min(load_model_config(config_path).vocab_size, limit or MAX_DERIVED_VOCAB_SIZE)
    sources = [source for source in train if isinstance(source, Source)]
    if check_source:
        for source in sources:
            check_source(source)
    return fit_tokenizer_on_sources(
        sources, settings.select_settings(VocabularySettings), limit=limit
    )


def build_wait_check(settings: TrainSettings, rank_info: RankInfo) -> SourceCheck:
    """Return a check that rejects a source for which the other ranks would wait, and time out."""

    def check_wait(source: Source) -> None:
        if rank_info.world_size == 1:
            return
        arguments = source.get_prepare_arguments()
        is_large = sum(path.stat().st_size for path in source.paths) > MAX_WAIT_BYTES
        if not (is_large or (arguments and rank_info.node_count > 1)):
            return
        fix = "start the run once on one rank, or with --nproc, which prepares it"
        if arguments:
            commands = _build_prepare_commands(arguments, settings)
            script = " && ".join(shlex.join(["ernie-mt", *command]) for command in commands)
            fix = f"run `{script}`, and name `corpus` instead"
        raise ConfigError(
            f"{rank_info.world_size} ranks would wait while {source} is prepared; {fix}"
        )

    return check_wait


def _build_prepare_commands(arguments: list[str], settings: TrainSettings) -> list[list[str]]:
    casing = [f"--lowercase={settings.lowercase}"] * (settings.lowercase is not None)
    tokenizer, commands = settings.tokenizer or settings.init_checkpoint, []
    if tokenizer and not tokenizer.is_absolute():
        tokenizer, commands = None, [["import", str(tokenizer), "--out", "tokenizer"]]
    elif not tokenizer:
        text = [
            argument for argument in arguments if not argument.startswith(("--lexicon", "--keep"))
        ]
        size = [f"--vocab_size={settings.vocab_size}"] * bool(settings.vocab_size)
        commands = [["tokenizer", "train", *text, *size, *casing, "--out", "tokenizer"]]
    tokenizer_flag = f"--tokenizer={tokenizer or 'tokenizer'}"
    return [*commands, ["prepare", *arguments, tokenizer_flag, *casing, "--out", "corpus"]]


def _build_task_request(task: Task, run: DataRequest, settings: TrainSettings) -> DataRequest:
    spec = task.spec

    def open_records(path: Path | None) -> list[DataSource]:
        if path is None or is_corpus(path):
            return [Corpus(path)] if path else []
        if spec.table:
            return [TableSource(path, task.table_format, settings.select_settings(CorpusSettings))]
        return [RecordSource([path], settings.select_settings(CorpusSettings))]

    if spec.reads_records:
        valid = open_records(spec.valid_table or spec.valid_filelist)
        if settings.do_test and valid:
            return DataRequest([], valid)
        return DataRequest(open_records(spec.table or spec.train_filelist), valid)
    if spec.corpus:
        return _build_text_request(spec.corpus, spec.corpus_weights, spec.valid_corpus, settings)
    if spec.valid_corpus:
        return run._replace(valid=find_text_sources(spec.valid_corpus, settings))
    return run


def _build_text_request(
    train_paths: list[Path] | None,
    weights: list[float] | None,
    valid_paths: list[Path] | None,
    settings: TrainSettings,
) -> DataRequest:
    paths, valid = train_paths or [], find_text_sources(valid_paths or [], settings)
    if weights and len(weights) != len(paths):
        raise ConfigError(
            f"{len(weights)} corpus_weights for {len(paths)} corpus path(s); give one each"
        )
    if settings.lexicon and (prepared := next(filter(is_corpus, paths), None)):
        raise ConfigError(f"{prepared} is prepared already; give --lexicon to `prepare` instead")
    if settings.do_test and valid:
        return DataRequest([], valid)
    path_groups = [[path] for path in paths] if weights else [paths]
    train = [
        source for group in path_groups for source in find_text_sources(group, settings, valid)
    ]
    return DataRequest(train, valid, weights)


def _exclude_validation_files(files: list[TextFile], valid: Iterable[DataSource]) -> list[TextFile]:
    """A directory of texts often holds the validation file too."""
    sources = (source for source in valid if isinstance(source, Source))
    valid_paths = {path.resolve() for source in sources for path in source.paths}
    remaining = [file for file in files if file.path.resolve() not in valid_paths]
    if 0 < len(remaining) < len(files):
        logger.info(f"Excluded {len(files) - len(remaining)} validation file(s) from training")
    return remaining or files


def _check_tokenizer_flags(tokenizer: Tokenizer, origin: object, settings: TrainSettings) -> None:
    # A run resumed from its own trained tokenizer passes: that was trained with these flags.
    for flag, requested, actual in (
        ("vocab_size", settings.vocab_size, tokenizer.vocab_size),
        ("lowercase", settings.lowercase, tokenizer.lowercases),
    ):
        if requested not in (None, actual):
            raise TokenizerError(
                f"--{flag} is {requested}, but {actual} in the tokenizer of {origin}; drop the flag"
            )
