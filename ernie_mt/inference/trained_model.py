"""A model that is loaded for inference, with its tokenizer."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from ernie_mt.backend.ops import Value
from ernie_mt.checkpoint.model_directory import Pooling, PretrainedModel
from ernie_mt.checkpoint.parameters import HEAD_PREFIXES, LM_BIAS
from ernie_mt.config.downstream import ApplySettings, Role
from ernie_mt.convert.importing import open_any_model
from ernie_mt.convert.task_rows import get_default_task_id
from ernie_mt.inference.forward import EncodedText, InferenceRunner
from ernie_mt.inference.options import EmbedOptions, FillOptions, LoadOptions, PredictOptions
from ernie_mt.inference.texts import (
    Item,
    build_passage_windows,
    build_word_windows,
    encode_items,
    get_text_parts,
    iterate_chunks,
)
from ernie_mt.nn.heads import HeadContext
from ernie_mt.tasks import Task, TaskHead
from ernie_mt.tasks.group import build_task
from ernie_mt.tasks.labelled import LabelledTask
from ernie_mt.tasks.metrics import compute_softmax
from ernie_mt.utils.errors import (
    ConfigError,
    DataError,
    ModelError,
    PluginError,
    parse_config,
    suggest_closest,
)
from ernie_mt.utils.files import PathLike
from ernie_mt.utils.plugins import load_plugins

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """An item's result from `predict` with `probabilities=True`."""

    label: Any
    probabilities: Any  # {label: probability}; for a tagger, one for each word.


class TrainedModel:
    """Fills masks, embeds texts and predicts labels. `load` creates one.

    Attributes:
        max_seq_len: As trained.
        truncated: The number of texts that the last `embed` or `predict` truncated.
    """

    def __init__(self, model: PretrainedModel, threads: int | None = None) -> None:
        self.tokenizer, self.config = model.tokenizer, model.info.network
        self.max_seq_len, self.truncated = model.info.max_seq_len, 0
        self._path, self._info = model.path, model.info
        options = parse_config(LoadOptions, {"threads": threads}, "load").model_dump()
        self.runner = InferenceRunner(model, **options)
        self._should_warn_of_lm_head = not self.runner.has_trained_lm_head

    def logits(self, token_ids: ArrayLike, positions: np.ndarray | None = None) -> np.ndarray:
        """Return masked LM's [positions, vocab_size] logits.

        Args:
            token_ids: [tokens] of one text, [CLS] and [SEP] included.
            positions: Default: all.
        """
        ids = np.asarray(token_ids)
        if LM_BIAS not in self.runner.tensor_names:
            raise ModelError(f"{self._path} has no masked-LM head; use the model it was tuned from")
        if not len(ids) or ids.min() < 0 or ids.max() >= self.config.vocab_size:
            raise DataError(f"expected ids from 0 to {self.config.vocab_size - 1}")
        self.config.check_length(len(ids), "the text")
        if self._should_warn_of_lm_head:
            self._should_warn_of_lm_head = False
            logger.warning(
                f"The masked-LM head of {self._path} was never trained, so its predictions are "
                "meaningless; train it with `train --init_checkpoint`"
            )
        output_positions = range(len(ids)) if positions is None else list(positions)
        text = EncodedText(ids.tolist(), [0] * len(ids), output_positions)
        [logits] = self.runner(build_lm_logits, [text], self._info.task_id, np.asarray)
        return logits

    def fill(self, text: str, top: int = 5) -> list[list[dict[str, Any]]]:
        """Return, for each [MASK] in `text`, the `top` most probable tokens, best first.

        Each has its `token`, its probability as `score`, and its `id`.
        """
        options = parse_config(FillOptions, {"text": text, "top": top}, "fill")
        tokenizer, limit = self.tokenizer, self.config.max_position_embeddings
        text_ids = tokenizer.encode(options.text.replace("[MASK]", tokenizer.mask_token), limit)
        if len(text_ids) + 2 > limit:
            raise DataError(
                f"the text is longer than the model's max_position_embeddings; keep it to {limit} "
                "tokens, [CLS] and [SEP] included"
            )
        ids = np.array([tokenizer.cls_id, *text_ids, tokenizer.sep_id])
        positions = np.flatnonzero(ids == tokenizer.mask_id)
        if not len(positions):
            raise DataError("the text has no [MASK]; write one where a token should be filled in")
        probabilities = compute_softmax(self.logits(ids, positions))
        candidates = tokenizer.ordinary_ids
        order = np.argsort(-probabilities[:, candidates], kind="stable")[:, : options.top]
        return [
            [{"token": tokenizer.format_token(i), "score": float(row[i]), "id": i} for i in top_ids]
            for row, top_ids in zip(probabilities, candidates[order].tolist(), strict=True)
        ]

    def embed(self, texts: Iterable[str], **options: Any) -> np.ndarray:
        """Return [texts, hidden_size] embeddings. Options: `pooling`, `max_seq_len`, `role`."""
        empty = np.zeros((0, self.config.hidden_size), np.float32)
        return np.concatenate([empty, *self.embed_stream(texts, **options)])

    def embed_stream(
        self,
        texts: Iterable[Item],
        pooling: Pooling | None = None,
        max_seq_len: int | None = None,
        role: Role | None = None,
        **unknown: Any,
    ) -> Iterator[np.ndarray]:
        """Yield `embed`'s result in [rows, hidden_size] chunks."""
        options = {"pooling": pooling, "max_seq_len": max_seq_len, "role": role} | unknown
        return self._iterate_vectors(texts, **dict(parse_config(EmbedOptions, options, "embed")))

    def _iterate_vectors(
        self,
        texts: Iterable[Item],
        pooling: Pooling | None,
        max_seq_len: int | None,
        role: Role | None,
    ) -> Iterator[np.ndarray]:
        pooling = pooling or self._info.pooling
        if pooling not in get_args(Pooling):
            raise ModelError(
                f"the pooling that {self._path} was trained with is not supported; choose "
                "--pooling mean or cls"
            )
        build_outputs = _apply_pooler if pooling == "pooler" else get_states
        task_id = self._info.vector_task_id
        if (prefixes := self._info.prefixes) and not role:
            raise ConfigError(
                f"{self._path} was trained with the prefixes {prefixes}; pass --role query or "
                "--role passage, or --role none to add neither"
            )
        chunks = iterate_chunks(texts)
        if prefix := prefixes.get(role or ""):
            chunks = ([prefix + get_text_parts(item, 1)[0] for item in chunk] for chunk in chunks)
        for _, encoded in self._encode_chunks(chunks, 1, max_seq_len, pooling == "mean"):
            vectors = self.runner(build_outputs, encoded, task_id, partial(np.mean, axis=0))
            norms = np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
            yield np.stack(vectors) / (norms if self._info.unit_vectors else 1)

    def predict(self, items: Iterable[Item], **options: Any) -> list[Any]:
        """Return the head's result for each text, pair or list of words: a label, score or tags.

        For a question and its passage, it is the answer. The options are `head`, `max_seq_len`,
        `unanswerable`, `max_answer_tokens` and `probabilities`, which makes each a `Prediction`.
        """
        return list(self.predict_stream(items, **options))

    def predict_stream(
        self,
        items: Iterable[Item],
        head: str | None = None,
        max_seq_len: int | None = None,
        **unknown: Any,
    ) -> Iterator[Any]:
        """Yield `predict`'s results one at a time."""
        options = {"head": head, "max_seq_len": max_seq_len} | unknown
        return self._iterate_labels(items, **dict(parse_config(PredictOptions, options, "predict")))

    def _iterate_labels(
        self,
        items: Iterable[Item],
        head: str | None,
        max_seq_len: int | None,
        probabilities: bool,
        **overrides: Any,
    ) -> Iterator[Any]:
        task_head = self.get_head(head)
        task, build_outputs = task_head.task, task_head.build_inference_outputs
        task_head = _override_options(task_head, overrides)
        if probabilities and not task_head.has_probabilities:
            raise ConfigError(f"the task {task.spec.task_name} has no probabilities")
        task_id, width = get_default_task_id(self._info, task.spec.task_name), task.num_labels or 1
        chunks = iterate_chunks(items, width)
        for chunk, windows in self._encode_windows(chunks, task_head, max_seq_len):
            texts = [text for item_windows in windows for text in item_windows]
            window_outputs = iter(self.runner(build_outputs, texts, task_id, np.asarray))
            for item, item_windows in zip(chunk, windows, strict=True):
                parts = list(islice(window_outputs, len(item_windows)))
                outputs = np.concatenate(parts or [np.zeros((0, width))])
                label = task_head.decode_predictions(outputs, item)
                if probabilities:
                    yield Prediction(label, task_head.decode_probabilities(outputs, item))
                else:
                    yield label

    @cached_property
    def heads(self) -> dict[str, TaskHead]:
        """The heads that can predict, by task name: those of labelled files and loaded plugins."""
        tasks = self._info.build_tasks(_is_downstream_task).items()
        return {name: task.head for name, task in tasks if task.head and task.head.prediction_level}

    def get_head(self, name: str | None = None) -> TaskHead:
        """Return the head of the task `name`, by default the only one of `heads`."""
        if name in self.heads or (not name and len(self.heads) == 1):
            return self.heads[name or next(iter(self.heads))]
        names = (tensor for tensor in self.runner.tensor_names if tensor.startswith(HEAD_PREFIXES))
        unloaded = {tensor.split(".")[1] for tensor in names} & set(self._info.unregistered_tasks)
        if name in unloaded or (unloaded and not self.heads):
            del self.heads  # The caller may load the plugin and try again.
            raise PluginError(
                f"the task {name if name in unloaded else min(unloaded)} of {self._path} is not "
                "registered; pass --plugin with the file that defines it"
            )
        if not self.heads:
            raise ModelError(
                f"{self._path} has learnt no labels to predict; see `finetune`, or `embed` for "
                "vectors"
            )
        raise ConfigError(
            f"name one of the tasks with --head; {suggest_closest(name or '', self.heads)}"
        )

    def _encode_windows(
        self, chunks: Iterable[list[Item]], head: TaskHead, max_seq_len: int | None
    ) -> Iterator[tuple[Sequence[Any], Sequence[list[EncodedText]]]]:
        """Yield chunks of items, as `head` decodes them, with each item's sequences."""
        level = head.prediction_level
        if level not in ("word", "span"):
            text_count = len(head.text_columns) or (1 if self.config.type_vocab_size == 1 else None)
            arguments = (text_count, max_seq_len, level == "token")
            for chunk, texts in self._encode_chunks(chunks, *arguments):
                yield chunk, [[text] for text in texts]
            return
        self.truncated, total, length = 0, 0, self._resolve_length(max_seq_len)
        for chunk in chunks:
            if level == "span":
                encoded = (
                    build_passage_windows(item, self.tokenizer, length, self.config.separator_count)
                    for item in chunk
                )
                passages, windows, truncated = zip(*encoded, strict=True)
                self.truncated, total = self.truncated + sum(truncated), total + len(chunk)
                yield passages, windows
                continue
            split = (head.split_words(item) if isinstance(item, str) else item for item in chunk)
            sentences = map(get_text_parts, split)
            yield chunk, [build_word_windows(words, self.tokenizer, length) for words in sentences]
        self._report_truncation(f"{total:,} questions", length)

    def _encode_chunks(
        self,
        chunks: Iterable[list[Item]],
        text_count: int | None,
        max_seq_len: int | None,
        every_token: bool,
    ) -> Iterator[tuple[list[Item], list[EncodedText]]]:
        """Yield chunks of items, of `text_count` texts each, with their truncated sequences."""
        self.truncated, total, length = 0, 0, self._resolve_length(max_seq_len)
        for chunk in chunks:
            texts, truncated = encode_items(
                chunk, text_count, self.tokenizer, length, every_token, self.config.separator_count
            )
            self.truncated, total = self.truncated + truncated, total + len(texts)
            yield chunk, texts
        self._report_truncation(f"{total:,} texts", length)

    def _report_truncation(self, total: str, length: int) -> None:
        if self.truncated:
            logger.warning(
                f"Truncated {self.truncated:,} of {total} to max_seq_len, {length} tokens"
            )

    def _resolve_length(self, max_seq_len: int | None) -> int:
        self.config.check_length(max_seq_len or self.max_seq_len, "max_seq_len")
        return max_seq_len or self.max_seq_len


def load(
    model: PathLike, threads: int | None = None, plugin: PathLike | Sequence[PathLike] | None = None
) -> TrainedModel:
    """Load a model for inference.

    Args:
        model: A model directory, a checkpoint, a run directory, or anything that `import` takes.
        threads: The number of cores to use; default: all.
        plugin: The Python files or modules that register the model's own tasks.
    """
    load_plugins(parse_config(ApplySettings, {"plugin": plugin}, "load").plugin)
    return TrainedModel(open_any_model(model), threads)


def get_states(graph: HeadContext, states: Value) -> Value:
    """The output function that returns the [rows, hidden] `states` unchanged."""
    return states


def build_lm_logits(graph: HeadContext, states: Value) -> Value:
    """The output function that returns [rows, vocab_size] logits."""
    return graph.apply_lm_head(states)[:, : graph.config.vocab_size]


def _apply_pooler(graph: HeadContext, states: Value) -> Value:
    return graph.pooler(states)


def _override_options(head: TaskHead, overrides: dict[str, Any]) -> TaskHead:
    """Return a head like `head` whose task has those of the options `overrides` that are set."""
    if not (options := {key: value for key, value in overrides.items() if value is not None}):
        return head
    spec = head.task.spec
    task = build_task(spec.model_copy(update={"options": spec.options | options}), head.task_id)
    assert task.head
    return task.head


def _is_downstream_task(task_class: type[Task]) -> bool:
    """Whether it is anything but a built-in pretraining task."""
    return issubclass(task_class, LabelledTask) or not task_class.__module__.startswith("ernie_mt.")
