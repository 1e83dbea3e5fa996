"""Time and memory against the size of the corpus and the length of the run.

python benchmarks/scale.py prepare TOKENIZER TEXT.jsonl.gz    # the text, and ten copies
python benchmarks/scale.py start CORPUS                       # with 2^32 and 2^36 more tokens
python benchmarks/scale.py steps CORPUS OUT [FLAG...]         # memory during a long run
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import ERNIE_MT, run_python, run_training
from sparse_corpus import prepend_blank_documents
from xopen import xopen

WINDOW_STEPS, POLL_SECONDS = 1000, 2


def report_preparation(tokenizer: str, text_file: str) -> None:
    with TemporaryDirectory() as scratch, xopen(text_file, "rb") as source:
        content, path = source.read(), Path(scratch, "text.jsonl")
        for copy_count in (1, 10):
            with path.open("wb") as file:
                file.writelines([content] * copy_count)
            flags = ["--tokenizer", tokenizer, "--out", Path(scratch, str(copy_count))]
            _, seconds, peak_mb = run_python(*ERNIE_MT, "prepare", path, *flags)
            size_mb = path.stat().st_size / 1e6
            print(f"{size_mb:.0f} MB: {seconds:.1f} s, peak {peak_mb:.0f} MB", flush=True)


def report_startup(corpus: str) -> None:
    settings = {"model": "modern-tiny", "task_group_json": "mlm"}
    settings |= {"num_train_steps": 1, "valid_tokens": 1}
    for token_count in (0, 2**32, 2**36):
        with TemporaryDirectory() as scratch:
            extended = Path(scratch, "corpus")
            prepend_blank_documents(Path(corpus), token_count, extended)
            _, process = run_training(Path(scratch, "run"), corpus=extended, **settings)
        print(
            f"{token_count:,} more tokens: {process.seconds:.1f} s, {process.peak_mb:.0f} MB",
            flush=True,
        )


def report_memory_by_step(corpus: str, run: str, *flags: str) -> None:
    """Print the peak anonymous memory, which excludes the mapped corpus, in each window."""
    command = [sys.executable, *ERNIE_MT, "train", "--corpus", corpus, "--out", run, *flags]
    metrics_file, peak_mb_by_window = Path(run, "metrics.jsonl"), {}
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().split()
            if "RssAnon:" in status and metrics_file.exists() and (log := metrics_file.read_text()):
                window = json.loads(log.splitlines()[-1])["step"] // WINDOW_STEPS
                used_mb = int(status[status.index("RssAnon:") + 1]) // 1024
                peak_mb_by_window[window] = max(peak_mb_by_window.get(window, 0), used_mb)
            time.sleep(POLL_SECONDS)
    for window, peak_mb in peak_mb_by_window.items():
        print(f"from step {window * WINDOW_STEPS:,}: {peak_mb:,} MB")


BENCHMARKS = {
    "prepare": report_preparation,
    "start": report_startup,
    "steps": report_memory_by_step,
}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]](*sys.argv[2:])
