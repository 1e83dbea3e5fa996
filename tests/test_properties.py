"""Properties that hold for any input, checked on seeded random inputs."""

import csv
import json
import random
import textwrap
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_documents
from xopen import xopen

from ernie_mt.batching.collator import collate_batch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.config.loading import load_settings
from ernie_mt.config.schema import TextSettings
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.text.readers import DocumentReader, find_text_files
from ernie_mt.run_config.inputs import resolve_inputs
from ernie_mt.tasks import load_task_group
from ernie_mt.tasks.masking import mask_tokens
from ernie_mt.tasks.stages import Stage, scale_stage_ends

WORDS = ["a", "Été", '"quoted"', "it's", "x,y", "p;q", "1e-4", "null", "{b}", "\\n", "#", "😀", "ß"]
parametrize_seed = pytest.mark.parametrize("seed", range(30))


def format_lines(texts, file_format, ensure_ascii, rng):
    """Return the lines of a file that holds `texts`, with random wrapping or a random delimiter."""
    lines = []
    if file_format == "txt":
        for text in texts:
            lines += textwrap.wrap(text, rng.randint(10, 80), break_on_hyphens=False)
            lines += rng.choices(["", " ", "\t"], k=rng.randint(1, 3))
    elif file_format == "jsonl":
        lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=ensure_ascii) for text in texts]
    else:
        sink = SimpleNamespace(write=lines.append)
        writer = csv.writer(sink, delimiter=rng.choice(",;\t"), lineterminator="")
        writer.writerows([("id", "text"), *enumerate(texts)])
    return lines


@parametrize_seed
def test_document_reader_with_any_format_and_encoding_round_trips(seed, tmp_path):
    rng = random.Random(seed)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(1, 30))) for _ in range(rng.randint(1, 20))]
    file_format = ["txt", "jsonl", "csv"][seed % 3]
    extension = rng.choice([file_format, file_format.upper()])
    compression = rng.choice(["", ".gz", ".bz2", ".xz", ".zst"])
    path = tmp_path / f"文 本.{extension}{compression}"
    newline, encoding = rng.choice(["\n", "\r\n"]), rng.choice(["utf-8", "utf-8-sig", "gb18030"])
    lines = format_lines(texts, file_format, seed % 2 == 1, rng)
    with xopen(path, "wb") as file:
        file.write((newline.join(lines) + rng.choice(["", newline])).encode(encoding))
    settings = TextSettings(encoding=encoding) if encoding == "gb18030" else TextSettings()
    reader = DocumentReader(find_text_files([path], settings), settings)
    assert [document.text for document in reader] == texts


@parametrize_seed
def test_mask_tokens_selects_whole_units_until_none_fits_budget(seed, corpus):
    tokenizer, rng = corpus.tokenizer, np.random.default_rng(seed)
    ids = rng.integers(0, rng.choice([7, tokenizer.vocab_size]), rng.integers(1, 400))
    units, mask_rate = np.cumsum(rng.random(len(ids)) < rng.random()), rng.uniform(0.01, 0.99)
    masked_input_ids, positions = mask_tokens(ids, units, mask_rate, tokenizer, rng)

    maskable = np.flatnonzero(tokenizer.is_ordinary[ids])
    unused_budget = round(mask_rate * len(maskable)) - len(positions)
    assert unused_budget >= 0
    assert set(np.flatnonzero(masked_input_ids != ids)) <= set(positions) <= set(maskable)
    selected_counts = Counter(units[positions])
    for unit, size in Counter(units[maskable]).items():
        if unit in selected_counts:
            assert selected_counts[unit] == size
        else:
            assert size > unused_budget


@parametrize_seed
def test_mlm_batches_over_one_epoch_contain_each_token_once(seed, corpus):
    rng, tokenizer = random.Random(seed), corpus.tokenizer
    max_seq_len, first = rng.randint(8, 200), rng.randrange(300)
    group, batch_size = load_task_group("mlm"), rng.randint(max_seq_len, 900)
    [task] = group.tasks
    schema = FeedSchema(group, [None], tokenizer.vocab_size, max_seq_len, batch_size, 0.3)
    documents = Documents(corpus, [range(first, first + 9), range(first + 12, first + 30)])
    sampler = ExampleSampler(task, documents, max_seq_len, seed, one_epoch=True)
    offsets = []
    while examples := sampler.take_examples(*schema.get_capacity(task), rng):
        feeds = collate_batch(examples, task, 0, documents, schema, np.random.default_rng(0)).feeds
        ids = feeds["src_ids"].copy()
        ids[feeds["mask_pos"]] = feeds["mask_label"]
        assert len(ids) <= batch_size
        sequences = np.split(ids, np.flatnonzero(feeds["pos_ids"] == 0)[1:])
        for sequence, example in zip(sequences, examples, strict=True):
            [(start, stop)] = example.segments
            assert len(sequence) <= max_seq_len
            assert [*sequence] == [tokenizer.cls_id, *corpus.tokens[start:stop], tokenizer.sep_id]
            offsets += range(start, stop)
    assert sorted(offsets) == [offset for run in documents.token_runs for offset in run]


@parametrize_seed
def test_scale_stage_ends_gives_proportional_nonempty_stages(seed):
    rng = random.Random(seed)
    weights = [rng.choice([0.001, 1, 7, 50_000]) for _ in range(rng.randint(1, 8))]
    total_steps = len(weights) + rng.choice([0, 3, 1000, 10**7])
    ends = scale_stage_ends([Stage([weight], frozenset()) for weight in weights], total_steps)
    lengths = np.diff([0, *ends, total_steps])
    assert lengths.min() >= 1
    expected = np.divide(weights, sum(weights)) * total_steps
    assert lengths == pytest.approx(expected, abs=len(weights))


@pytest.mark.parametrize("seed", range(8))
def test_resolve_inputs_training_split_excludes_only_validation_text(seed, build_corpus, tmp_path):
    def list_contents(documents):
        spans = (documents.span_of(document) for run in documents.runs for document in run)
        return [documents.corpus.tokens[slice(*span)].tobytes() for span in spans]

    rng, texts = random.Random(seed), make_documents(120)
    directories = [
        build_corpus(rng.choices(texts, k=rng.randint(9, 90)), f"part{index}").directory
        for index in range(3)
    ]
    flags = {"corpus": directories[: 1 + seed % 2], "task_group_json": "mlm"}
    if seed % 4 > 1:
        flags["valid_corpus"] = directories[2]
    data = resolve_inputs(load_settings(None, flags), tmp_path / "prepared").data

    validation_texts = {text for part in data.valid_parts for text in list_contents(part)}
    assert validation_texts
    for part in data.train_parts:
        all_texts = list_contents(Documents(part.corpus))
        assert list_contents(part) == [text for text in all_texts if text not in validation_texts]
