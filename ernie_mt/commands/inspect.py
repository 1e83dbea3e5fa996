"""`inspect`: each task's examples as the model receives them, and their statistics."""

import random
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from ernie_mt.batching.collator import MicroBatch
from ernie_mt.batching.loader import build_next_batch
from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.config.loading import load_settings
from ernie_mt.config.schema import InspectSettings
from ernie_mt.corpus.in_memory import write_in_memory_corpora
from ernie_mt.run_config.defaults import resolve_output_directory
from ernie_mt.run_config.inputs import RunInputs, resolve_inputs
from ernie_mt.tasks import NO_LABEL, TaskHead
from ernie_mt.tokenization.spans import HAN
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import parse_config
from ernie_mt.utils.files import PathLike
from ernie_mt.utils.plugins import load_plugins

SAMPLED_TOKENS = 100_000  # For each task.
_CHINESE = re.compile(f" ?[{HAN}\u3000-\u303f\uff00-\uffef]")

Report = dict[str, Any]


def inspect(run_file: PathLike | None = None, **settings: Any) -> Report:
    """Sample each task's micro-batches, writing nothing.

    Args:
        run_file: A YAML file of `train`'s settings.
        settings: `train`'s flags, and `examples`, the number to return for each task.

    Returns:
        By name, the statistics, `labels` and `examples` of the `tasks`; and the mean `padding`.
    """
    flags = {key: settings.pop(key) for key in InspectSettings.model_fields if key in settings}
    example_count = parse_config(InspectSettings, flags, "settings").examples
    with write_in_memory_corpora(settings) as paths, TemporaryDirectory() as cache_directory:
        user_settings = load_settings(run_file, settings | paths)
        load_plugins(user_settings.plugin)
        run_directory = RunDirectory(resolve_output_directory(user_settings))
        inputs = resolve_inputs(user_settings, Path(cache_directory), run_directory.prepared)
        group, all_batches = inputs.feed_schema.task_group, []
        reports: dict[str, Report] = {name: {} for name in group.names}
        for task_id in group.sampled_tasks:
            batches, reports[group.names[task_id]] = _sample_batches(task_id, inputs)
            all_batches += batches
        for task in group.tasks:
            spec, head, tokenizer = task.spec, task.head, inputs.data.tokenizer
            batches = [batch for batch in all_batches if spec.is_auxiliary or batch.spec is spec]
            examples = (_describe_examples(batch, head, tokenizer) for batch in batches)
            reports[spec.task_name] |= {
                "labels": _compute_class_balance(head, batches) if head else {},
                "examples": list(islice(chain.from_iterable(examples), example_count)),
            }
    padding = sum(task["share"] * task["padding"] for task in reports.values() if "share" in task)
    return {"tasks": reports, "padding": padding}


def _sample_batches(task_id: int, inputs: RunInputs) -> tuple[list[MicroBatch], Report]:
    schema, seed = inputs.feed_schema, inputs.settings.seed
    group, rng = schema.task_group, random.Random(seed)
    task, mixture = group.tasks[task_id], inputs.data.train[group.names[task_id]]
    samplers = [
        ExampleSampler(
            task, source, schema.max_seq_len, seed, separator_count=schema.separator_count
        )
        for source, _ in mixture
    ]
    batch_count = SAMPLED_TOKENS // schema.batch_size + 1
    batches = [
        batch
        for sampler in rng.choices(samplers, [weight for _, weight in mixture], k=batch_count)
        if (batch := build_next_batch(sampler, task_id, schema, rng, group.auxiliary_ids))
    ]
    token_count = sum(batch.tokens for batch in batches)
    example_count = sum(len(batch.examples) for batch in batches)
    passage_count = sum(sampler.sampled_count for sampler in samplers)
    return batches, {
        "share": group.task_weights[task_id],
        "padding": 1 - token_count / (len(batches) * schema.batch_size),
        "masked": sum(batch.masked for batch in batches) / token_count,
        "skipped": sum(sampler.skipped_count for sampler in samplers) / passage_count,
        "trimmed": sum(sampler.truncated_count for sampler in samplers) / example_count,
    }


def _compute_class_balance(head: TaskHead, batches: list[MicroBatch]) -> dict[str, float]:
    counts: Counter[int] = Counter()
    for batch in batches:
        for (_, label), count in head.count_classes(batch.examples, batch.feeds).items():
            counts[label] += count
    return {head.format_label(label): counts[label] / counts.total() for label in sorted(counts)}


def _describe_examples(
    batch: MicroBatch, head: TaskHead | None, tokenizer: Tokenizer
) -> Iterator[Report]:
    """Decode the examples from the feeds, so that they show what the graph receives."""
    feeds = batch.feeds
    input_ids, masked = feeds["src_ids"], feeds["mask_pos"][: batch.masked]
    ids, is_masked = input_ids.copy(), np.zeros(len(input_ids), bool)
    ids[masked], is_masked[masked] = feeds["mask_label"][: batch.masked], True
    token_labels = head.get_token_labels(feeds) if head else None
    labels = np.full(len(ids), NO_LABEL) if token_labels is None else token_labels
    stop = 0
    for index, example in enumerate(batch.examples):
        rows = slice(stop, stop := stop + example.length)
        if token_labels is not None and (labels[rows] == NO_LABEL).all():
            continue
        pieces = _split_pieces(ids[rows], input_ids[rows], is_masked[rows], labels[rows], tokenizer)
        report: Report = {"text": "".join(piece["text"] for piece in pieces), "pieces": pieces}
        if head and token_labels is None and example.label is not None:
            report["label"] = head.format_label(feeds[head.label_feed][index])
        yield report


def _split_pieces(
    ids: np.ndarray,
    input_ids: np.ndarray,
    is_masked: np.ndarray,
    labels: np.ndarray,
    tokenizer: Tokenizer,
) -> list[Report]:
    """Return the runs of tokens with the same mask action and label. All arrays are [tokens]."""
    conditions = [~is_masked, input_ids == tokenizer.mask_id, input_ids == ids]
    actions = np.select(conditions, ["", "hidden", "kept"], "replaced").tolist()
    texts, pieces = _decode_tokens(ids, tokenizer), []
    for (action, label), run in groupby(range(len(ids)), lambda row: (actions[row], labels[row])):
        rows = list(run)
        piece: Report = {"text": "".join(texts[row] for row in rows)}
        if action:
            piece["masking"] = action
        if action == "replaced":
            piece["shown"] = tokenizer.backend.decode(input_ids[rows].tolist()).strip()
        if label != NO_LABEL:
            piece["label"] = int(label)
        pieces.append(piece)
    return pieces


def _decode_tokens(ids: np.ndarray, tokenizer: Tokenizer) -> list[str]:
    stream = DecodeStream(skip_special_tokens=False)
    texts = [stream.step(tokenizer.backend, token_id) or "" for token_id in ids.tolist()]
    # WordPiece puts a space before every Chinese character.
    return [text.lstrip() if _CHINESE.match(text) else text for text in texts]
