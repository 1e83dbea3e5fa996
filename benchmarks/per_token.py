"""Training throughput in non-padding tokens a second, against each peer, on one core and on all.

    python benchmarks/per_token.py TEXT... [--paddlenlp PYTHON] [--workloads NAME...] [--rounds N]

For each workload, the implementations train in turn, each in a separate process, with the same
model config, examples, masks and tokens per step. Needs Linux, a C++ compiler for torch.compile,
and the `peers` extra. PYTHON is the interpreter of an environment with PaddleNLP. A round takes 15
minutes.
"""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from masked_examples import unpack_batch
from measuring import ALL_CORES, PEERS_DIRECTORY, compute_throughput, run_python, run_training

import ernie_mt
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import DataLoader, build_uniform_mixtures
from ernie_mt.config.model_config import ModelConfig, load_model_config
from ernie_mt.config.presets import get_preset_config
from ernie_mt.config.schema import TextSettings
from ernie_mt.convert.configs import build_external_config
from ernie_mt.corpus.documents import split_held_out
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.text.readers import DocumentReader, find_text_files
from ernie_mt.tasks import load_task_group
from ernie_mt.tokenization.loading import load_tokenizer

DOCUMENT_COUNT, CHUNKED_DOCUMENT_COUNT = 1500, 400
VOCAB_SIZE, UNTIMED_STEPS = 30_522, 3
PEER_STEP_COUNT = 100  # Length-grouped batches are formed from the examples of this many steps.
MINI = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BERT_PEERS = ("bert", "paddlenlp", "tuned", "compiled")
# By corpus, the range of its documents' token counts. The corpus "articles" is not chunked.
CHUNK_LENGTHS = {"ragged": (6, 125), "full": (500, 509)}
# The best FLOP/s of NumPy, PyTorch and Paddle.
PRINT_PEAK_FLOPS = """
import os, timeit, numpy, torch
from ernie_mt.backend.ops import paddle, set_threads
set_threads(len(os.sched_getaffinity(0)))
ones = numpy.ones((2048, 2048), "float32")
matrices = [ones, torch.tensor(ones), paddle.to_tensor(ones)]
seconds = min(min(timeit.repeat(lambda: x @ x, number=1, repeat=8)) for x in matrices)
print(2 * 2048**3 / seconds)
"""

PeerExample = dict[str, Any]


class Workload(NamedTuple):
    architecture: dict[str, Any]
    peers: Sequence[str] = ()
    corpus_name: str = "ragged"
    max_seq_len: int = 128
    batch_size: int = 2048
    task_group: Any = ({"task_name": "sentence_order"},)
    mask_rate: float = 0.15
    step_count: int = 21

    @property
    def model_config(self) -> ModelConfig:
        return load_model_config(self.architecture | {"vocab_size": VOCAB_SIZE})


class Measurement(NamedTuple):
    throughput: float
    peak_mb: float


MODERN = Workload(get_preset_config("modern-mini"), task_group="mlm", mask_rate=0.3)
WORKLOADS = {
    "mini-ragged": Workload(MINI, BERT_PEERS),
    "mini-full": Workload(MINI, BERT_PEERS, "full", 512),
    "base-ragged": Workload(BASE, BERT_PEERS, batch_size=512, step_count=9),
    "modern-ragged": MODERN._replace(peers=["modernbert"]),
    "no-dropout": Workload(MINI | NO_DROPOUT),
    "ragged-at-512": Workload(MINI, max_seq_len=512),
    "mlm": MODERN._replace(corpus_name="articles"),
    "ernie2": MODERN._replace(corpus_name="articles", task_group="ernie2", step_count=42),
}


def split_into_chunks(
    texts: list[str], tokenizer_directory: Path, min_tokens: int, max_tokens: int
) -> Iterator[str]:
    """Yield chunks of uniformly random length, each with a paragraph break in the middle."""
    tokenizer, rng = load_tokenizer(tokenizer_directory), random.Random(0)
    words, remaining_tokens = [], max_tokens
    for word in (word for text in texts for word in text.split()):
        token_count = len(tokenizer.encode(word))
        if token_count > remaining_tokens:
            if middle := len(words) // 2:
                yield " ".join(words[:middle]) + "\n\n" + " ".join(words[middle:])
            words, remaining_tokens = [], rng.randint(min_tokens, max_tokens)
        words.append(word)
        remaining_tokens -= token_count


def prepare_corpora(files: list[str], directory: Path) -> None:
    reader = DocumentReader(find_text_files(files, TextSettings()), TextSettings())
    documents = list(islice(reader, DOCUMENT_COUNT))
    text_file, tokenizer = directory / "text.jsonl", directory / "tokenizer"

    def write_records(records: Iterable[dict[str, Any]]) -> None:
        text_file.write_text("".join(json.dumps(record) + "\n" for record in records))

    write_records({"text": document.text, "title": document.title} for document in documents)
    ernie_mt.train_tokenizer(text_file, tokenizer, vocab_size=VOCAB_SIZE)
    ernie_mt.prepare(text_file, tokenizer, directory / "articles")
    texts = [document.text for document in documents[:CHUNKED_DOCUMENT_COUNT]]
    for name, lengths in CHUNK_LENGTHS.items():
        write_records({"text": chunk} for chunk in split_into_chunks(texts, tokenizer, *lengths))
        ernie_mt.prepare(text_file, tokenizer, directory / name)


def iterate_peer_examples(workload: Workload, directory: Path) -> Iterator[PeerExample]:
    """Yield the examples that `ernie-mt train` gets, with the same masks."""
    group = load_task_group(workload.task_group)
    feed_schema = FeedSchema.from_config(
        workload.model_config, group, workload.max_seq_len, workload.batch_size, workload.mask_rate
    )
    documents, _ = split_held_out(Corpus(directory / workload.corpus_name))
    loader = DataLoader(build_uniform_mixtures(documents, group), feed_schema, 0)
    for step in range(1, PEER_STEP_COUNT + 1):
        [batch] = loader.get_batches(step)
        for example, arrays in zip(batch.examples, unpack_batch(batch), strict=True):
            fields = dict(zip(("ids", "labels", "segments"), arrays.tolist(), strict=True))
            yield fields | {"label": example.label or 0, "step": step}


def compute_flops_per_token(config: ModelConfig, examples: list[PeerExample]) -> float:
    """Count the matrix products that a loss depends on, forward and backward."""
    hidden_size, is_gated = config.hidden_size, config.feed_forward == "gated"
    lengths = np.array([len(example["ids"]) for example in examples])
    mask_counts = np.array([sum(label >= 0 for label in example["labels"]) for example in examples])
    multiply_adds = mask_counts * hidden_size * (hidden_size + config.vocab_size)
    for layer, window in enumerate(config.windows, 1):
        query_counts = mask_counts + 1 if layer == config.num_hidden_layers else lengths
        key_counts = lengths if window is None else np.minimum(lengths, 2 * window + 1)
        query_cost = 2 * hidden_size + (2 + is_gated) * config.intermediate_size + 2 * key_counts
        multiply_adds += hidden_size * (query_counts * query_cost + lengths * 2 * hidden_size)
    return 6 * multiply_adds.sum() / lengths.sum()


def write_peer_job(workload: Workload, directory: Path) -> list[PeerExample]:
    """Write the input of `peers/throughput.py`, and return its examples."""
    examples = list(iterate_peer_examples(workload, directory))
    config = build_external_config(workload.model_config) | {"pad_token_id": 0}
    del config["model_type"]
    (directory / "peer.json").write_text(json.dumps({"config": config, "examples": examples}))
    return examples


def measure_ernie_mt(workload: Workload, directory: Path, cores: list[int]) -> Measurement:
    config_file, group_file = directory / "model.json", directory / "tasks.json"
    config_file.write_text(workload.model_config.model_dump_json())
    group_file.write_text(json.dumps(workload.task_group))
    records, process = run_training(
        directory / "run",
        cores,
        corpus=directory / workload.corpus_name,
        ernie_config_path=config_file,
        task_group_json=workload.task_group if isinstance(workload.task_group, str) else group_file,
        max_seq_len=workload.max_seq_len,
        batch_size=workload.batch_size,
        mask_rate=workload.mask_rate,
        num_train_steps=workload.step_count,
        skip_steps=UNTIMED_STEPS,
        valid_tokens=1,
    )
    return Measurement(compute_throughput(records), process.peak_mb)


def measure_peer(peer: str, python: str, directory: Path, cores: list[int]) -> Measurement:
    script = PEERS_DIRECTORY / "throughput.py"
    process = run_python(script, peer, directory, cores=cores, python=python)
    return Measurement(float(process.stdout.split()[-1]), process.peak_mb)


def report_workload(
    workload: Workload, directory: Path, peak_flops: dict[int, float], arguments: argparse.Namespace
) -> None:
    """`peak_flops` has an entry for each number of cores to measure on."""
    pythons = dict.fromkeys(workload.peers, sys.executable) | {"paddlenlp": arguments.paddlenlp}
    peers = [peer for peer in workload.peers if pythons[peer] and peer not in arguments.without]
    flops_per_token = None
    if workload.corpus_name in CHUNK_LENGTHS:
        examples = write_peer_job(workload, directory)
        flops_per_token = compute_flops_per_token(workload.model_config, examples)
        mean_length = statistics.mean(len(example["ids"]) for example in examples)
        print(f"  examples average {mean_length:.0f} tokens")
    for core_count, peak in peak_flops.items():
        cores = ALL_CORES[:core_count]
        measurements = np.array(
            [
                [
                    measure_ernie_mt(workload, directory, cores),
                    *(measure_peer(peer, pythons[peer], directory, cores) for peer in peers),
                ]
                for _ in range(arguments.rounds)
            ]
        )  # [rounds, implementations, 2]
        for index, name in enumerate(["ernie-mt", *peers]):
            throughput, peak_mb = np.median(measurements[:, index], axis=0)
            line = (
                f"  {core_count} core(s), {name:10} {throughput:7,.0f} tokens/s {peak_mb:6,.0f} MB"
            )
            if index:
                speedups = measurements[:, 0, 0] / measurements[:, index, 0]
                line += f"  ernie-mt is {np.median(speedups):.2f}x"
                line += f" ({min(speedups):.2f} to {max(speedups):.2f})"
            elif flops_per_token:
                line += f"  {throughput * flops_per_token / peak:.0%} of the peak FLOP/s"
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--paddlenlp")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--cores", nargs="+", type=int, default=sorted({1, len(ALL_CORES)}))
    parser.add_argument("--without", nargs="+", default=[], help="peers to exclude")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the corpora")
    arguments = parser.parse_args()
    peak_flops = {
        core_count: float(run_python("-c", PRINT_PEAK_FLOPS, cores=ALL_CORES[:core_count]).stdout)
        for core_count in arguments.cores
    }
    for core_count, flops in peak_flops.items():
        print(f"Peak matrix multiplication on {core_count} core(s): {flops / 1e9:.0f} GFLOP/s")
    with TemporaryDirectory() as scratch:
        directory = arguments.keep or Path(scratch)
        if not all((directory / name).exists() for name in CHUNK_LENGTHS):
            directory.mkdir(exist_ok=True)
            prepare_corpora(arguments.files, directory)
        for name in arguments.workloads:
            print(f"\n{name}")
            report_workload(WORKLOADS[name], directory, peak_flops, arguments)


if __name__ == "__main__":
    main()
