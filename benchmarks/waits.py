"""The latency of --help, `prepare`, the first training step and a checkpoint save.

    python benchmarks/waits.py TOKENIZER TEXT.jsonl.gz [TOKENIZER TEXT.jsonl.gz ...]

The training runs use the first text.
"""

import json
import statistics
import subprocess
import sys
import time
from itertools import batched, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import (
    ERNIE_MT,
    compute_throughput,
    format_flags,
    measure_seconds,
    run_python,
    run_training,
)
from xopen import xopen

import ernie_mt
from ernie_mt.run_config.defaults import MIN_SAVE_STEPS
from ernie_mt.tokenization.loading import load_tokenizer

EXCERPT_DOCUMENTS, TOKENIZER_BATCH_SIZE, SAVE_RUN_STEPS = 200, 1000, 60


def run_bare_tokenizer(tokenizer: str, text_file: Path) -> None:
    """Encode `text_file` with only the tokenizers library, on all cores."""
    backend = load_tokenizer(tokenizer).backend
    with xopen(text_file) as file:
        while texts := [json.loads(line)["text"] for line in islice(file, TOKENIZER_BATCH_SIZE)]:
            for encoding in backend.encode_batch(texts):
                len(encoding.ids)


def measure_preparation(tokenizer: str, text_file: Path, corpus: Path) -> str:
    bare_seconds = measure_seconds(run_bare_tokenizer, tokenizer, text_file)
    api_seconds = measure_seconds(ernie_mt.prepare, text_file, tokenizer, corpus, overwrite=True)
    flags = ["--tokenizer", tokenizer, "--out", corpus, "--overwrite", "--json"]
    process = run_python(*ERNIE_MT, "prepare", text_file, *flags)
    return (
        f"{json.loads(process.stdout)['tokens']:,} tokens; bare tokenizer {bare_seconds:.1f} s, "
        f"Python {api_seconds:.1f} s ({bare_seconds / api_seconds:.0%} of its throughput), "
        f"command {process.seconds:.1f} s"
    )


def measure_first_steps(model: str, corpus: Path, run: Path) -> str:
    settings = {"model": model, "corpus": corpus, "out": run, "skip_steps": 1}
    settings |= {"num_train_steps": 9, "max_seq_len": 128, "batch_size": 512}
    command = [sys.executable, *ERNIE_MT, "train", *format_flags(settings)]
    metrics_file, start_time, end_times = run / "metrics.jsonl", time.perf_counter(), []
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while len(end_times) < 2:
            assert process.poll() is None, f"training {model} ended early"
            time.sleep(0.01)
            if metrics_file.exists() and metrics_file.read_text().count("\n") > len(end_times):
                end_times.append(time.perf_counter())
        process.kill()
    first, second = end_times
    return f"first step ends at {first - start_time:.1f} s; a step takes {second - first:.1f} s"


def measure_save(corpus: Path, run: Path) -> str:
    """Compare the time outside the steps of a run that saves every step and one that saves once."""
    settings = {"corpus": corpus, "num_train_steps": SAVE_RUN_STEPS, "valid_tokens": 1}
    overheads = []
    for interval in (1, SAVE_RUN_STEPS):
        records, process = run_training(run, **settings, save_steps=interval)
        overheads.append(process.seconds - records[-1]["seconds"])
    save_seconds = (overheads[0] - overheads[1]) / (SAVE_RUN_STEPS - 1)
    step_seconds = records[-1]["tokens"] / SAVE_RUN_STEPS / compute_throughput(records)
    fraction = save_seconds / (MIN_SAVE_STEPS * step_seconds)
    return f"{save_seconds:.2f} s, at most {fraction:.2%} of a default run"


def main() -> None:
    help_seconds = statistics.median(run_python(*ERNIE_MT, "--help").seconds for _ in range(7))
    print(f"--help: {help_seconds:.2f} s")
    with TemporaryDirectory() as scratch:
        excerpt = Path(scratch, "excerpt.jsonl")
        for index, (tokenizer, text_file) in enumerate(batched(sys.argv[1:], 2, strict=True)):
            with xopen(text_file) as file:
                excerpt.write_text("".join(islice(file, EXCERPT_DOCUMENTS)))
            for source in (excerpt, Path(text_file)):
                summary = measure_preparation(tokenizer, source, Path(scratch, f"corpus_{index}"))
                print(f"prepare: {summary}", flush=True)
        corpus = Path(scratch, "corpus_0")
        for model in ("modern-tiny", "ernie-tiny", "modern-base", "ernie-base"):
            summary = measure_first_steps(model, corpus, Path(scratch, model))
            print(f"{model}: {summary}", flush=True)
        print(f"A save: {measure_save(corpus, Path(scratch, 'run'))}")


if __name__ == "__main__":
    main()
