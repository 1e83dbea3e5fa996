"""Negatives that are pooled over micro-batches, against one large micro-batch."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import SMALL, SMALL_MODERN, write_jsonl
from labelled import create_search_rows

from ernie_mt.backend.session import use_static_mode
from ernie_mt.batching.collator import collate_batch
from ernie_mt.config.schema import CorpusSettings
from ernie_mt.corpus.builder.sources import TableSource
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.distributed.launcher import build_launcher_command
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.tasks import Example, load_task_group
from ernie_mt.tasks.records import load_record
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.training import negative_pool
from ernie_mt.utils.processes import RankInfo

OPTIONS = {"text_column": ["query", "passage"], "negative_column": "negatives"}
OPTIONS |= {"negative_count": 2, "temperature": 0.1}
TASKS = [{"task_name": "retrieval", "table": "unread", "lm_weight": 0, "options": OPTIONS}]
SPLITS = [range(0, 1), range(1, 4), range(4, 6), range(6, 10)]


def create_rows():
    """Passages repeat, and some negatives are the query's own passage."""
    rng, pairs = random.Random(0), create_search_rows(12, 0)[:10]
    return [
        {
            "query": query,
            "passage": passage,
            "negatives": [text for _, text in rng.sample(pairs, index % 3)],
        }
        for index, (query, passage) in enumerate(rng.sample(pairs, len(pairs)))
    ]


@pytest.fixture(scope="module")
def pair_corpus(tokenizer_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pairs")
    table_format = load_task_group(TASKS).tasks[0].table_format
    source = TableSource(
        write_jsonl(directory / "a.jsonl", create_rows()), table_format, CorpusSettings()
    )
    source.build_corpus(load_tokenizer(tokenizer_directory), directory / "corpus", "digest")
    return Corpus(directory / "corpus")


def collate_rows(harness, rows):
    documents, rng = Documents(harness.corpus), np.random.default_rng(rows.start)
    examples = [
        Example(load_record(row, documents).segments, encode_separately=True) for row in rows
    ]
    return collate_batch(examples, harness.group.tasks[0], 0, documents, harness.feed_schema, rng)


def compute_step(harness, splits):
    """Return the step's loss and gradients, which plain SGD would apply."""
    engine, batches = harness.engine, [collate_rows(harness, rows) for rows in splits]
    results = {}

    def capture_gradients(*arguments):
        engine.accumulator.end_step()
        if engine.rank_info.world_size > 1 and not engine.accumulator.can_all_reduce:
            engine._all_reduce()
        results.update(engine.accumulator.read_gradients())

    engine.update_weights = capture_gradients
    harness.train_step(batches)
    count = len(splits) * engine.rank_info.world_size
    loss = np.mean([row["retrieval/loss"] for row in engine.accumulator.read_metrics()])
    return loss, {name: gradient / count for name, gradient in results.items()}


@pytest.mark.parametrize(
    ("config", "options"),
    [(SMALL, {}), (SMALL_MODERN, {"threads": 2}), (SMALL, {"fixed_shapes": True})],
)
def test_pooled_step_matches_one_micro_batch(config, options, pair_corpus, monkeypatch):
    monkeypatch.setattr(negative_pool, "MAX_SCORES_PER_CHUNK", 200)
    expected_loss, expected = compute_step(EngineHarness(config, pair_corpus, TASKS), [range(10)])
    harness = EngineHarness(config, pair_corpus, TASKS, micro_batches=4, **options)
    loss, gradients = compute_step(harness, SPLITS)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_same_gradients(gradients, expected)


def test_both_passes_have_the_same_dropout(pair_corpus):
    """Only then is the gradient that of the reported loss."""
    harness = EngineHarness(SMALL, pair_corpus, TASKS, dropout=True, micro_batches=4, threads=2)
    weights, (_, gradients), losses = harness.read_weights(), compute_step(harness, SPLITS), []
    name, step = "layers.0.attention.value.weight", 3e-3
    direction = gradients[name] / np.linalg.norm(gradients[name])
    for sign in (1, -1):
        harness.set_weights(weights | {name: weights[name] + sign * step * direction})
        losses.append(compute_step(harness, SPLITS)[0])
    slope = (losses[0] - losses[1]) / (2 * step)
    assert slope == pytest.approx(np.linalg.norm(gradients[name]), rel=0.01)


def test_loss_with_hard_negatives_matches_its_definition(pair_corpus):
    harness, rows = EngineHarness(SMALL, pair_corpus, TASKS), create_rows()
    batch = collate_rows(harness, range(10))
    with use_static_mode():
        outputs = harness.engine.accumulator.compute_outputs(batch.feeds, "retrieval")
    texts = [text for row in rows for text in (row["query"], row["passage"], *row["negatives"])]
    vectors = {text: x / np.linalg.norm(x) for text, x in zip(texts, outputs, strict=True)}
    pairs = [(row["query"], row["passage"]) for row in rows]
    queries, passages = map(list, zip(*pairs, strict=True))
    passages += [text for row in rows for text in row["negatives"]]

    def compute_loss(anchor, positive, negatives):
        scores = (
            np.array([vectors[anchor] @ vectors[text] for text in [positive, *negatives]]) / 0.1
        )
        return np.log(np.exp(scores).sum()) - scores[0]

    losses = [compute_loss(q, p, [x for x in passages if (q, x) not in pairs]) for q, p in pairs]
    losses += [compute_loss(p, q, [x for x in queries if (x, p) not in pairs]) for q, p in pairs]
    assert harness.accumulate_batch(batch)["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.slow
def test_pooled_step_on_two_ranks_matches_one_micro_batch(pair_corpus, tmp_path):
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(paths)}
    arguments = [__file__, str(pair_corpus.directory), str(tmp_path)]
    command = [*build_launcher_command(tmp_path / "log", 2), *arguments]
    subprocess.run(command, env=environment, check=True, timeout=300)
    expected_loss, expected = compute_step(EngineHarness(SMALL, pair_corpus, TASKS), [range(10)])
    for rank in range(2):
        gradients = dict(np.load(tmp_path / f"{rank}.npz"))
        assert gradients.pop("loss") == pytest.approx(expected_loss, rel=1e-5)
        assert_same_gradients(gradients, expected)


if __name__ == "__main__":
    _group = ProcessGroup(_rank_info := RankInfo.from_environment())
    _options = {"micro_batches": 4, "rank_info": _rank_info, "process_group": _group}
    _harness = EngineHarness(SMALL, Corpus(Path(sys.argv[1])), TASKS, **_options)
    _loss, _gradients = compute_step(_harness, SPLITS[_rank_info.rank :: 2])
    np.savez(Path(sys.argv[2], f"{_rank_info.rank}.npz"), loss=_loss, **_gradients)
