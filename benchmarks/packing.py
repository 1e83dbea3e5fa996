"""The packing efficiency of micro-batches, and the throughput of one thread that builds them.

python benchmarks/packing.py CORPUS
"""

import sys
import time

from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import DataLoader, build_uniform_mixtures
from ernie_mt.config.model_config import load_model_config
from ernie_mt.config.presets import get_preset_config
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import load_task_group

BATCH_SIZE, STEP_COUNT, MASK_RATE = 8192, 300, 0.3


def measure_packing(corpus: Corpus, group_name: str, max_seq_len: int) -> str:
    preset = get_preset_config("modern-tiny")
    config = load_model_config(preset | {"vocab_size": corpus.tokenizer.vocab_size})
    group = load_task_group(group_name)
    feed_schema = FeedSchema.from_config(config, group, max_seq_len, BATCH_SIZE, MASK_RATE)
    loader = DataLoader(build_uniform_mixtures(Documents(corpus), group), feed_schema, 0)
    start_time = time.perf_counter()
    token_counts = [loader.get_batches(step)[0].tokens for step in range(1, STEP_COUNT + 1)]
    throughput = sum(token_counts) / (time.perf_counter() - start_time)
    mean_fill, min_fill = (
        sum(token_counts) / STEP_COUNT / BATCH_SIZE,
        min(token_counts) / BATCH_SIZE,
    )
    return f"{mean_fill:10.1%} {min_fill:9.1%} {throughput:10,.0f}"


def main() -> None:
    corpus = Corpus(sys.argv[1])
    print("group   length  mean fill  min fill   tokens/s")
    for group_name in ("mlm", "bert", "ernie2"):
        for max_seq_len in (128, 512):
            measurements = measure_packing(corpus, group_name, max_seq_len)
            print(f"{group_name:7} {max_seq_len:6} {measurements}")


if __name__ == "__main__":
    main()
