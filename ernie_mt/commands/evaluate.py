"""`evaluate` and `train --do_test`: score a saved model exactly as validation does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ernie_mt.backend import gpu
from ernie_mt.backend.ops import show_paddle_log
from ernie_mt.backend.session import Session, use_static_mode
from ernie_mt.batching.loader import TaskMixtures
from ernie_mt.checkpoint.model_directory import ModelInfo, PretrainedModel
from ernie_mt.config.downstream import EvaluateSettings, LabelledTableSettings, RetrievalSettings
from ernie_mt.config.schema import TrainSettings
from ernie_mt.convert.importing import open_any_model, open_model
from ernie_mt.corpus.documents import Documents, Mixture, WeightedSource, split_held_out
from ernie_mt.corpus.in_memory import write_in_memory_data
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.run_config import legacy_ernie
from ernie_mt.run_config.data_sources import (
    CorpusCache,
    collect_data_requests,
    find_text_sources,
    resolve_tokenizer,
)
from ernie_mt.run_config.data_splits import DataSplits
from ernie_mt.run_config.retrieval_options import has_retrieval_header
from ernie_mt.tasks import load_task_group
from ernie_mt.tokenization.tokenizer import Tokenizer, check_same_tokenizer
from ernie_mt.training.evaluator import Evaluator
from ernie_mt.training.weights import adapt_tensors
from ernie_mt.utils.errors import ConfigError, DataError, ModelError, parse_config
from ernie_mt.utils.files import PathLike
from ernie_mt.utils.plugins import load_plugins

logger = logging.getLogger(__name__)


def evaluate(model: PathLike, corpus: Any, **settings: Any) -> dict[str, Any]:
    """Return every task's validation metrics on `corpus`.

    Args:
        model: A model directory, a checkpoint, a run directory, or anything that `import` takes.
        corpus: Text, queries with their passages or, for a fine-tuned model, labelled rows; as
            paths, or in memory.
        settings: `evaluate`'s flags.
    """
    with write_in_memory_data({"corpus": corpus}) as paths:
        options = parse_config(EvaluateSettings, settings | {"corpus": corpus} | paths, "settings")
        load_plugins(options.plugin)
        opened = open_any_model(model)
        if entry := _select_labelled_entry(opened, options):
            return _evaluate_labelled_file(opened, entry, options)
        return _evaluate_text(opened, options)


def evaluate_initial_model(settings: TrainSettings) -> dict[str, Any]:
    """`train --do_test`: return the metrics of `init_checkpoint` on the validation data."""
    if not settings.init_checkpoint:
        raise ConfigError("--do_test scores a model; name one with --init_checkpoint")
    return _evaluate_tasks(open_model(settings.init_checkpoint, settings), settings)


def _evaluate_tasks(model: PretrainedModel, settings: TrainSettings) -> dict[str, Any]:
    if settings.task_group_json or legacy_ernie.uses_file_lists(settings):
        group = legacy_ernie.resolve_task_group(settings, model.info, is_resumed=True)
    else:
        group = load_task_group(model.info.task_group)
    legacy_ernie.report_ignored_flags(settings, group)
    updates = {
        "task_group": group.dump_entries(),
        "task_id": group.lm_task_id,
        "max_seq_len": settings.max_seq_len or model.info.max_seq_len,
        "network": model.info.network.grow_embeddings(group.max_segments, len(group)),
    }
    requests = collect_data_requests(group, settings)
    with _open_temporary_cache(resolve_tokenizer(requests, settings, model)) as cache:
        data, info = DataSplits(group, requests, cache), model.info.model_copy(update=updates)
        return _compute_metrics(model, info, data.valid, data.lm_valid, settings, settings.use_cuda)


def select_task_metrics(metrics: dict[str, Any], task_name: str) -> dict[str, Any]:
    """Return a task's metrics other than its loss, without the task's prefix."""
    prefix = f"{task_name}/"
    selected = {
        name.removeprefix(prefix): metrics[name] for name in metrics if name.startswith(prefix)
    }
    selected.pop("loss", None)
    return {get_reported_name(name): value for name, value in selected.items()}


def get_reported_name(metric: str) -> str:
    """Return the key of a head's `metric` in the results of `finetune` and `evaluate`."""
    return "accuracy" if metric == "acc" else metric


def _select_labelled_entry(
    model: PretrainedModel, options: EvaluateSettings
) -> dict[str, Any] | None:
    """Return the task group entry that scores the corpus as labelled rows; None if it is text."""
    info = model.info
    is_search = bool(
        options.task
        or options.model_dump(include=set(RetrievalSettings.model_fields), exclude_none=True)
    )
    task = next(iter(info.labelled_tasks.values()), None) if len(info.task_group) == 1 else None
    if task and (task.pooling or not is_search):
        return info.task_group[0]
    if not (is_search or has_retrieval_header(options.corpus[0], options.encoding)):
        return None
    if not info.pooling:
        raise ModelError(f"the pooling that {model.path} was trained with is not supported")
    # Under a new name, it inherits no options from a task of the model.
    name = "search" if info.get_entry("retrieval") else "retrieval"
    return {
        "task_name": name,
        "task": "retrieval",
        "lm_weight": 0,
        "options": {"pooling": info.pooling},
    }


def _evaluate_labelled_file(
    model: PretrainedModel, entry: dict[str, Any], options: EvaluateSettings
) -> dict[str, Any]:
    if len(options.corpus) > 1:
        raise ConfigError("a fine-tuned model is scored on one labelled file; give one to --corpus")
    entry = entry | {"valid_table": str(options.corpus[0])}
    if "passages" in entry["options"]:  # The collection of training belongs to other queries.
        entry["options"] = entry["options"] | {"passages": None}
    table_flags = set(LabelledTableSettings.model_fields)
    if "table" not in entry:  # An imported head, whose columns are inferred from this file.
        entry["table"] = entry["valid_table"]
        entry["options"] = {
            key: value for key, value in entry["options"].items() if "column" not in key
        }
    entry["options"] = entry["options"] | options.model_dump(include=table_flags, exclude_none=True)
    flags = options.model_dump(include={"encoding", "threads", "verbose"})
    metrics = _evaluate_tasks(model, TrainSettings(task_group_json=[entry], do_test=True, **flags))
    return select_task_metrics(metrics, entry["task_name"]) | metrics


def _evaluate_text(model: PretrainedModel, options: EvaluateSettings) -> dict[str, Any]:
    info, unregistered = _replace_unregistered_tasks(model.info)
    specs = [task.spec for task in load_task_group(info.task_group).sampled_tasks.values()]
    record_tasks = [spec.task_name for spec in specs if spec.reads_records]
    sources = find_text_sources(options.corpus, options)
    for source in sources:
        if isinstance(source, Corpus):
            check_same_tokenizer(model.tokenizer, model.path, source.tokenizer, source.directory)
    with _open_temporary_cache(model.tokenizer) as cache:
        splits = [
            _select_unseen(cache.get_or_build_corpus(source), model.info) for source in sources
        ]
        text = [WeightedSource(documents, documents.token_count) for documents in splits]
        for reason, names in (
            ("their code is not loaded (see --plugin)", unregistered),
            ("they read records (see --do_test)", record_tasks),
        ):
            if names:
                logger.warning(f"Not scored, as {reason}: {', '.join(names)}")
        unscored = unregistered + record_tasks
        mixtures = {spec.task_name: text for spec in specs if spec.task_name not in unscored}
        metrics = _compute_metrics(model, info, mixtures, text, options, use_cuda=None)
    return metrics | ({"not_scored": unscored} if unscored else {})


@contextmanager
def _open_temporary_cache(tokenizer: Tokenizer) -> Iterator[CorpusCache]:
    with TemporaryDirectory() as directory:
        yield CorpusCache(tokenizer, Path(directory))


def _compute_metrics(
    model: PretrainedModel,
    info: ModelInfo,
    mixtures: TaskMixtures,
    text: Mixture,
    options: EvaluateSettings | TrainSettings,
    use_cuda: bool | None,
) -> dict[str, float]:
    with use_static_mode(), show_paddle_log(options.verbose):
        session = Session(options.threads, gpu.resolve_use_gpu(use_cuda))
        evaluator = Evaluator(session, info, mixtures, text, options.valid_tokens, options.encoding)
        if not evaluator.has_data:
            raise DataError("there is too little text to mask any; give more")
        token_count = evaluator.lm_token_count
        if token_count > options.valid_tokens and not evaluator.group.is_finetuning:
            logger.info(
                f"Scoring a fixed sample of {options.valid_tokens:,} of the {token_count:,} "
                "tokens; --valid_tokens changes that"
            )
        parameters = evaluator.eval_program.model.parameters
        session.write_variables(
            parameters, adapt_tensors(model, parameters, evaluator.group), model.path
        )
        return evaluator()


def _replace_unregistered_tasks(info: ModelInfo) -> tuple[ModelInfo, list[str]]:
    """A task whose code is not loaded is replaced by masked LM, so that task ids stay the same."""
    entries, unregistered = [], info.unregistered_tasks
    for entry in info.task_group:
        name = entry["task_name"]
        if name in unregistered:
            stages = [other["stages"] for other in info.task_group if "stages" in other]
            zero_weight = {"stages": [0] * len(stages[0])} if stages else {"prob": 0}
            weight = {key: entry[key] for key in ("prob", "stages") if key in entry}
            entry = {"task_name": name, "task": "mlm"} | (weight or zero_weight)
        entries.append(entry)
    return info.model_copy(update={"task_group": entries}), unregistered


def _select_unseen(corpus: Corpus, info: ModelInfo) -> Documents:
    corpus.check_kind(False, "evaluate")
    if info.held_out.get(corpus.text_digest):
        logger.info("This is the model's training corpus; scoring the documents held out of it")
        return split_held_out(corpus)[1]
    if corpus.text_digest in info.held_out:
        logger.warning("This is the model's training corpus, and none of it was held out")
    return Documents(corpus)
