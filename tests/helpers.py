"""Made-up text whose sentences say where they come from, and ways to run the product."""

import gzip
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import ernie_mt
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import DataLoader, build_uniform_mixtures
from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.config.presets import get_preset_config
from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks import load_task_group

ROOT = Path(__file__).parent.parent
SYLLABLES = ["ka", "lo", "mi", "ren", "tu", "sa", "vo", "pel", "dor", "ni", "bu", "zet"]
SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 300}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SMALL_MODERN = get_preset_config("modern-tiny") | SMALL | {"attention_windows": [2, None]}
EXAMPLE_TASKS = [
    {"task_name": "mlm", "whole_word_prob": 0.5},
    {"task_name": "sentence_distance", "contrastive": True, "lm_weight": 0.5, "loss_weight": 2.0},
    {"task_name": "sentence_reordering"},
]
ALL_TASKS = [*EXAMPLE_TASKS, {"task_name": "token_overlap", "loss_weight": 3.0}]


def make_documents(count, seed=0, sentences=(1, 14), words=(2, 12)):
    """Sentence s of document d starts "At d s"."""
    rng = random.Random(seed)
    lexicon = ["".join(rng.choices(SYLLABLES, k=rng.randint(1, 3))) for _ in range(200)]
    return [
        " ".join(
            f"At {document} {sentence} {' '.join(rng.choices(lexicon, k=rng.randint(*words)))}."
            for sentence in range(rng.randint(*sentences))
        )
        for document in range(count)
    ]


def write_jsonl(path, documents):
    records = ({"text": item} if isinstance(item, str) else item for item in documents)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def decode_span(corpus, span):
    return corpus.tokenizer.backend.decode(corpus.tokens[span[0] : span[1]].tolist()).strip()


def find_origins(corpus, span):
    """The (document, sentence) of each sentence in the span, read from its text."""
    matches = re.findall(r"\bat (\d+) (\d+) ", decode_span(corpus, span))
    return [(int(document), int(sentence)) for document, sentence in matches]


def sample_one_epoch(name, documents, max_seq_len=96, **entry):
    [task] = load_task_group([{"task_name": name} | entry]).tasks
    task.check(documents)
    sampler = ExampleSampler(task, documents, max_seq_len, 0, one_epoch=True)
    examples = sampler.take_examples(10**9, 10**9, random.Random(0))
    assert not sampler.take_examples(10**9, 10**9, random.Random(0))
    return examples


def build_loader(corpus, feed_schema, seed=0, **options):
    return DataLoader(
        build_uniform_mixtures(Documents(corpus), feed_schema.task_group),
        feed_schema,
        seed,
        **options,
    )


def build_batches(entries, corpus, steps=1, max_seq_len=96, batch_size=4096, mask_rate=0.2):
    group, vocab_size = load_task_group(entries), corpus.tokenizer.vocab_size
    loader = build_loader(
        corpus, FeedSchema(group, [None], vocab_size, max_seq_len, batch_size, mask_rate)
    )
    return [loader.get_batches(step)[0] for step in range(1, steps + 1)]


def get_labelled_rows(feeds, index):
    """The rows of the stream that token-level task `index` is scored on."""
    return np.r_[feeds["mask_pos"], feeds["token_pos"]][feeds[f"token_weight_{index}"] > 0]


def list_token_labels(batch, index):
    """Each labelled token's offset in the corpus, its row in the stream, and its label."""
    offsets = []
    for example in batch.examples:
        offsets += [None, *(item for span in example.segments for item in [*range(*span), None])]
    feeds = batch.feeds
    labels = feeds[f"task_label_{index}"][feeds[f"token_weight_{index}"] > 0]
    rows = get_labelled_rows(feeds, index)
    return [(offsets[row], row, label) for row, label in zip(rows, labels, strict=True)]


def write_vocab(path, words):
    """Ids as in ERNIE's Chinese vocabulary; ordinary ones start at 5."""
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *dict.fromkeys(words)]
    path.write_text("\n".join(tokens))
    return path


def format_record(segments, label, sent_ids=None, old=False):
    """Each even token continues a word."""
    ids = [1, *(token for segment in segments for token in [*segment, 2])]
    numbers = sent_ids or range(len(segments))
    sent = [n for n, segment in zip(numbers, segments, strict=True) for _ in [*segment, 2]]
    words = [-1 if token < 3 else 1 - token % 2 for token in ids]
    fields = [ids, sent[:1] + sent, range(len(ids)), *([] if old else [words]), [label]]
    return ";".join(" ".join(map(str, field)) for field in fields)


def write_records(directory, name, lines, whole_word_prob=1.1):
    """Returns the file list."""
    path = directory / f"{name}.gz.1560940366"
    path.write_bytes(gzip.compress("".join(line + "\n" for line in lines).encode()))
    (directory / f"{name}_filelist").write_text(f"{path}\t{whole_word_prob}\n")
    return directory / f"{name}_filelist"


def compute_logits(model, ids):
    return ernie_mt.load(model, threads=1).logits(ids)


def read_metrics(run, split):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == split]


def run_cli(*arguments, cwd=None):
    command = [sys.executable, "-m", "ernie_mt", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)
