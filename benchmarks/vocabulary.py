"""The time to add a text's 50,000 most frequent multi-token words, and the effect on encoding.

python benchmarks/vocabulary.py MODEL TEXT.jsonl.gz OTHER_TEXT.jsonl.gz
"""

import json
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import ERNIE_MT, run_python
from xopen import xopen

import ernie_mt
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.tokenization.tokenizer import Tokenizer

WORD_COUNT, ROUND_COUNT = 50_000, 5


def measure_encoding_seconds(tokenizer: Tokenizer, texts: list[str]) -> float:
    start_time = time.perf_counter()
    for text in texts:
        tokenizer.encode_literal(text)
    return time.perf_counter() - start_time


def main() -> None:
    model, text_file, valid_file = sys.argv[1:]
    with TemporaryDirectory() as scratch:
        word_file, extended_model = Path(scratch, "words.txt"), Path(scratch, "model")
        ernie_mt.vocab_suggest(
            model, text_file, word_file, count=WORD_COUNT, valid_corpus=valid_file
        )
        flags = ["--tokens", word_file, "--out", extended_model, "--json"]
        process = run_python(*ERNIE_MT, "vocab", "add", model, *flags)
        print(f"Added {json.loads(process.stdout)['added']:,} tokens in {process.seconds:.1f} s")
        base, extended = load_tokenizer(model), load_tokenizer(extended_model)
    with xopen(valid_file) as file:
        texts = [json.loads(line)["text"] for line in file]
    _warmup, *ratios = (
        measure_encoding_seconds(extended, texts) / measure_encoding_seconds(base, texts)
        for _ in range(ROUND_COUNT + 1)
    )
    print(f"Encoding takes {statistics.median(ratios):.2f} times as long")


if __name__ == "__main__":
    main()
