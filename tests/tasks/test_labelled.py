"""How labelled files are read, paired, shuffled and scored."""

import csv
import gzip
import json
import random

import numpy as np
import pytest
from labelled import infer_task, read_examples, write_tsv
from scipy.stats import spearmanr

from ernie_mt.batching.loader import DataLoader
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.inputs import resolve_inputs
from ernie_mt.tasks import metrics
from ernie_mt.utils.errors import DataError

ROWS = [('He said "no", twice', "neg"), ("好; très bien", "Pos"), ("NA", "neg")]
CONLL = "-DOCSTART- -X- O\n\n" + "# id = 1\n# NN O\nParis NNP B-LOC\nis VB O \n\n\n" * 3


@pytest.mark.parametrize("name", ["a.tsv", "a.CSV", "semicolons.csv", "a.jsonl.gz", "pandas.csv"])
def test_table_in_each_format_gives_the_same_rows(name, tmp_path):
    path = tmp_path / name
    if "json" in name:
        lines = (json.dumps({"id": 1, "Text": text, "mood": mood}) + "\n" for text, mood in ROWS)
        path.write_bytes(gzip.compress("".join(lines).encode()))
    elif "tsv" in name:
        write_tsv(path, ["mood ", "text"], [(), *(row[::-1] for row in ROWS), ("", "")])
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter=";" if "semi" in name else ",")
            writer.writerows([("", "text", "mood"), *((i, *row) for i, row in enumerate(ROWS))])
    assert read_examples(path) == ROWS


@pytest.mark.parametrize(
    ("header", "cell", "task_name", "texts", "label"),
    [
        ("idx sentence label", "{}", "classification", "sentence", "label"),
        ("text topic_id", "{}", "classification", "text", "topic_id"),
        ("text label label_text", "{}.0", "classification", "text", "label"),
        ("headline label", "{}", "classification", "headline", "label"),
        ("text label", "{}.5", "regression", "text", "label"),
        ("text_a text_b score", "{}", "regression", "text_a text_b", "score"),
        ("hypothesis premise gold", "a{}", "classification", "premise hypothesis", "gold"),
        ("query passage title passage_id", "{}", "retrieval", "query passage", None),
        ("query passage relevant", "{}", "classification", "query passage", "relevant"),
    ],
)
def test_header_with_conventional_names_gives_columns_and_task(
    header, cell, task_name, texts, label, tmp_path, capsys
):
    names = header.split()
    rows = [[cell.format(number % 2)] * len(names) for number in range(6)]
    task = infer_task(write_tsv(tmp_path / "a.tsv", names, rows))
    assert (task.spec.task_name, *task.table_format[:2]) == (task_name, texts.split(), label)
    assert f"text from column {texts.replace(' ', ' and ')}" in capsys.readouterr().err


def test_conll_and_json_give_the_same_sentences(tmp_path):
    (conll := tmp_path / "train.txt").write_text(CONLL)
    record = {"id": "1", "tokens": ["#", "Paris", "is"], "ner_tags": ["O", "B-LOC", "O"]}
    (lines := tmp_path / "train.jsonl").write_text((json.dumps(record) + "\n") * 3)
    expected = [("#", "Paris", "is", "O", "B-LOC", "O")] * 3
    assert read_examples(conll) == expected
    assert read_examples(lines) == expected


def test_conll_with_label_column_takes_its_tags(tmp_path):
    (conll := tmp_path / "train.txt").write_text(CONLL)
    assert infer_task(conll, label_column=2).label_names == ["NN", "NNP", "VB"]


@pytest.mark.parametrize(
    ("content", "valid", "message"),
    [
        ("a film\t1\nno film\t0\n", None, "text columns.*--text_column"),
        ("text,a,b\nx,1,2\n", None, "label column.*--label_column"),
        ("text,label\nx,1\ny,\n", None, "line 3: label is empty"),
        ("text,label\nx,1\ny,1\n", None, "1 different label"),
        ("text,label\nx,1.5\ny,2\nz,n/a\n", None, "line 4: the score 'n/a'"),
        ("text,label\nx,1.5\ny,2\nz,nan\n", None, "line 4: the score 'nan'"),
        ("text;label\nx;1\ny;2,5\n", None, "line 3: the score '2,5'"),
        ("text,label\nx,1\n,-\n", None, "1 different label"),
        ("text,label\nx, y,1\n", None, "line 2: 3 columns"),
        ("text,n\n" + "".join(f"x,{i}\n" for i in range(30)), None, "30 different values.*--task"),
        ("text,label\nx,1\ny,0\n", "text,label\nx,0\ny,1.0\n", "line 3: the label '1.0'.*has '1'"),
        ("text,label\nx,1\ny,0\n", "text,label\nx,no\n", "the label 'no'"),
        ('{"tokens": ["a", "b"], "tags": ["O"]}', None, r"line 1: 2 word\(s\), but 1 tag"),
        ('{"text": "a", "label": "x"}\n{"text": "b", "label": ["x"]}', None, "line 2.*multi_label"),
    ],
)
def test_table_with_invalid_or_ambiguous_content_is_rejected(content, valid, message, tmp_path):
    (tmp_path / "train").write_text(content)
    (tmp_path / "valid").write_text(valid or "")
    with pytest.raises(DataError, match=message):
        infer_task(tmp_path / "train", valid and tmp_path / "valid")


def build_table_loader(task_name, table, model, cache_directory):
    """Return the loader of a task that reads `table`, and its tokenizer."""
    group = [{"task_name": task_name, "table": str(table), "lm_weight": 0}]
    settings = TrainSettings(task_group_json=group, init_checkpoint=model)
    inputs = resolve_inputs(settings, cache_directory)
    return DataLoader(inputs.data.train, inputs.feed_schema, 0), inputs.data.tokenizer


@pytest.fixture(scope="module")
def retrieval_batch(trained_run, tmp_path_factory):
    """The feeds and the texts of a micro-batch in which queries and passages repeat."""
    rng, directory = random.Random(0), tmp_path_factory.mktemp("retrieval")
    pairs = {(f"ka {rng.randrange(12)}", f"lo {rng.randrange(12)}") for _ in range(30)}
    table = write_tsv(directory / "a.tsv", ["query", "passage"], sorted(pairs))
    loader, tokenizer = build_table_loader("retrieval", table, trained_run, directory / "cache")
    feeds = loader.get_batches(1)[0].feeds
    sequences = np.split(feeds["src_ids"], np.flatnonzero(feeds["pos_ids"] == 0)[1:])
    return feeds, [tokenizer.backend.decode(ids.tolist()).strip() for ids in sequences]


def test_retrieval_batch_has_only_segment_zero(retrieval_batch):
    feeds, _ = retrieval_batch
    assert not feeds["sent_ids"].any()


def test_retrieval_batch_with_repeated_texts_has_no_false_negatives(retrieval_batch):
    feeds, texts = retrieval_batch
    pairs = set(zip(texts[::2], texts[1::2], strict=True))
    assert len(set(texts[1::2])) < len(pairs)
    for i, j in np.ndindex(len(texts), len(texts)):
        is_positive = j == i ^ 1
        is_negative = i % 2 != j % 2 and tuple(sorted([texts[i], texts[j]])) not in pairs
        assert feeds["pair_partners"][i, j] == is_positive
        assert feeds["pair_candidates"][i, j] == (is_negative or is_positive)


def test_large_table_sorted_by_label_is_shuffled_from_the_first_steps(trained_run, tmp_path):
    # It fills the shuffle buffer four times, and each label spans a shuffle block of plain text.
    rows = [(f"{'ka ' * 60}{number}", number // 64) for number in range(64_000)]
    table = write_tsv(tmp_path / "a.tsv", ["text", "label"], rows)
    loader, _ = build_table_loader("classification", table, trained_run, tmp_path / "cache")
    batches = (loader.get_batches(step)[0] for step in range(1, 150))
    assert len({example.label for batch in batches for example in batch.examples}) > 950


def find_entities(tags):
    """Return each entity's start, stop and type, as the CoNLL script finds them."""
    entities, start = set(), None
    for index, tag in enumerate([*tags, "O"]):
        if start is not None and tag != f"I-{tags[start][2:]}":
            entities.add((start, index, tags[start][2:]))
            start = None
        if start is None and tag != "O":
            start = index
    return entities


def test_tag_f1_with_bio_tags_counts_entities_within_sentences():
    rng, names = np.random.default_rng(0), ["O", "B-X", "I-X", "B-Y", "I-Y"]
    targets, sentence_ids = rng.integers(5, size=500), np.sort(rng.integers(80, size=500))
    predictions = np.where(rng.random(500) < 0.2, rng.integers(5, size=500), targets)
    expected, actual = (
        {
            (sentence_id, *entity)
            for sentence_id in np.unique(sentence_ids)
            for entity in find_entities([names[tag] for tag in tags[sentence_ids == sentence_id]])
        }
        for tags in (targets, predictions)
    )
    precision, recall = len(expected & actual) / len(actual), len(expected & actual) / len(expected)
    f1 = metrics.compute_tag_f1(targets, predictions, sentence_ids, names)
    assert f1 == pytest.approx(2 * precision * recall / (precision + recall))


def test_tag_f1_with_bioes_tags_ends_entities_at_s_and_e():
    # S-X S-X is two entities, and B-X E-X is one.
    names, targets, predictions = ["S-X", "B-X", "E-X"], np.array([0, 0, 0]), np.array([0, 1, 2])
    assert metrics.compute_tag_f1(targets, predictions, np.zeros(3), names) == 0.4


def test_spearman_with_ties_matches_scipy():
    targets, predictions = np.random.default_rng(0).integers(5, size=(2, 200))
    expected = spearmanr(targets, predictions)[0]
    assert metrics.compute_spearman(targets, predictions) == pytest.approx(expected)


def test_search_rank_with_ties_is_the_worst_rank():
    assert metrics.compute_search_ranks(np.ones((1, 2)), np.ones((30, 2)), np.array([0])) == [30]
