"""No validation document has a near-duplicate in training."""

import csv
import random

import numpy as np
import pytest
from corpus_fixtures import convert_to_version_1
from helpers import SYLLABLES, write_json, write_jsonl

import ernie_mt
from ernie_mt.config.loading import load_settings
from ernie_mt.corpus.builder import shards
from ernie_mt.corpus.documents import split_held_out
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.store.held_out import select_candidates
from ernie_mt.run_config.data_sources import CorpusCache, collect_data_requests
from ernie_mt.run_config.data_splits import DataSplits
from ernie_mt.tasks import load_task_group

FOOTER = " This page was last edited in 2021. Its text is available under a licence."
TEMPLATES = [
    "Ship {} left pier {} at dawn with a load of salt and came back {} in a storm.",
    "The shop {} sold {} pears to a man from the hills {} and closed its doors.",
    "Team {} won {} games in a long season, which ended {} with a great feast for all.",
]


def create_articles(count, word_count=60, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices(SYLLABLES, k=3)) for _ in range(1000)]
    return [" ".join(rng.choices(words, k=word_count)) + "." for _ in range(count)]


def insert_date(text, variant):
    return f"{text[: len(text) // 2]} {variant + 1} May {1990 + variant} {text[len(text) // 2 :]}"


def create_chinese_articles(count):
    rng = random.Random(0)
    words = ["北京", "河流", "历史", "学校", "建立", "人口", "发展", "经济", "城市", "文化", "，"]
    words += ["政府", "山区", "铁路", "研究", "音乐", "电影", "农业", "港口", "大学", "。"]
    return ["".join(rng.choices(words, k=80)) for _ in range(count)]


def create_templated_groups(count, template_count):
    return [
        [
            TEMPLATES[index % template_count].format(index, 7 * index, "at noon")
            + f" Retrieved {year}."
            for year in (2020, 2021)
        ]
        for index in range(count)
    ]


def create_dated_groups(count):
    rng = random.Random(0)
    return [
        [
            TEMPLATES[index % 3].format(index, 7 * index, f"on {date // 99} May {date % 99}")
            for date in rng.sample(range(9999), 2)
        ]
        for index in range(count)
    ]


ARTICLES = create_articles(100)
DATED = [insert_date(text, variant) for text in ARTICLES for variant in range(2)]
GROUPS = {
    "date": [DATED[index : index + 2] for index in range(0, len(DATED), 2)],
    "footer": [[text, text + FOOTER] for text in ARTICLES],
    "case": [[text, text.upper()] for text in ARTICLES],
    "chinese": [[text, text + "修订于2021年5月4日。"] for text in create_chinese_articles(100)],
    "many variants": [[insert_date(text, index) for index in range(25)] for text in ARTICLES[:8]],
    "shared boilerplate": [
        [text[:150] + FOOTER * 2 + ARTICLES[0] + year for year in (" 2020", " 2021")]
        for text in ARTICLES[1:]
    ],
    "one template": create_templated_groups(60, 1),
    "three templates": create_templated_groups(60, 3),
    "large template": create_templated_groups(500, 1),
    "dated templates": create_dated_groups(1200),
}


@pytest.fixture
def load_data(tmp_path, corpus):
    def build_splits(task=None, excludes_near_duplicates=True, **settings):
        group = load_task_group([task or {"task_name": "mlm"}])
        requests = collect_data_requests(group, load_settings(None, settings))
        cache = CorpusCache(corpus.tokenizer, tmp_path / "prepared")
        return DataSplits(group, requests, cache, excludes_near_duplicates)

    return build_splits


def list_excluded(documents):
    return sorted(set(range(len(documents.corpus))) - set(documents.get_indices().tolist()))


def list_pairs(indices):
    return sorted({index // 2 * 2 + offset for index in indices.tolist() for offset in range(2)})


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_split_with_near_duplicates_keeps_each_group_on_one_side(groups, tmp_path):
    path = write_jsonl(tmp_path / "text.jsonl", [text for group in groups for text in group])
    ernie_mt.train_tokenizer(path, tmp_path / "tokenizer", kind="char")
    ernie_mt.prepare(path, tmp_path / "tokenizer", tmp_path / "corpus")
    corpus = Corpus(tmp_path / "corpus")
    training, validation = split_held_out(corpus)
    training_groups, validation_groups = (
        set(part.get_indices() // len(groups[0])) for part in (training, validation)
    )
    assert not training_groups & validation_groups
    assert validation.document_count >= 2
    assert training.document_count >= 0.75 * len(corpus)


def test_split_of_one_template_holds_out_exactly_the_candidate_pairs(build_corpus):
    corpus = build_corpus([text for group in GROUPS["one template"] for text in group])
    held_out = np.fromfile(corpus.directory / "held_out.bin", "<i8")
    assert len(corpus.candidates) == 6
    assert held_out.tolist() == list_pairs(corpus.candidates)


def test_split_of_distinct_documents_holds_out_only_the_candidates(build_corpus):
    corpus = build_corpus(ARTICLES)
    assert corpus.held_out.tolist() == corpus.candidates.tolist()
    assert corpus.split.validation.tolist() == corpus.candidates.tolist()


@pytest.mark.parametrize("name", ["date", "many variants"])
def test_split_with_near_duplicates_validates_on_subset_of_candidates(name, build_corpus):
    corpus = build_corpus([text for group in GROUPS[name] for text in group])
    validation = set(split_held_out(corpus)[1].get_indices())
    assert validation
    assert validation <= set(select_candidates(corpus.hashes))


def test_prepare_with_shard_writes_identical_split_files(
    build_corpus, tokenizer_directory, tmp_path, monkeypatch
):
    expected, actual = build_corpus(DATED, "single").directory, tmp_path / "sharded"
    monkeypatch.setattr(shards, "SHARD_CHARACTERS", 10_000)
    for shard in ("0/2", "1/2"):
        ernie_mt.prepare(tmp_path / "single.jsonl", tokenizer_directory, actual, shard=shard)
    for path in [*expected.glob("*.bin"), expected / "corpus.json"]:
        assert (actual / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.parametrize("version", [1, 2])
def test_data_splits_of_new_run_exclude_reported_near_duplicates(version, build_corpus, load_data):
    corpus = build_corpus(DATED)
    expected = list_pairs(corpus.candidates)
    if version == 1:
        convert_to_version_1(corpus.directory)
    data = load_data(corpus=corpus.directory)
    assert list_excluded(data.train_parts[0]) == expected
    assert f"Excluded {len(expected) - 10} document(s)" in "".join(data.messages)


@pytest.mark.parametrize("version", [1, 2])
def test_data_splits_with_valid_corpus_exclude_its_near_duplicates(
    version, build_corpus, load_data
):
    directories = [
        build_corpus(ARTICLES, "train").directory,
        build_corpus(DATED[:120:2], "valid").directory,
    ]
    training, validation = map(convert_to_version_1, directories) if version == 1 else directories
    data = load_data(corpus=training, valid_corpus=validation)
    assert list_excluded(data.train_parts[0]) == list(range(60))


def test_data_splits_with_templated_valid_corpus_exclude_only_its_pairs(build_corpus, load_data):
    texts = [text for group in GROUPS["one template"] for text in group]
    training, validation = build_corpus(texts[::2], "train"), build_corpus(texts[1:20:2], "valid")
    data = load_data(corpus=training.directory, valid_corpus=validation.directory)
    assert list_excluded(data.train_parts[0]) == list(range(10))


def test_data_splits_of_mixture_exclude_near_duplicates_across_corpora(build_corpus, load_data):
    first, second = build_corpus(DATED[::2], "first"), build_corpus(DATED[1::2], "second")
    data = load_data(corpus=[first.directory, second.directory])
    expected = np.union1d(first.candidates, second.candidates).tolist()
    assert list(map(list_excluded, data.train_parts)) == [expected, expected]


def test_data_splits_of_oversized_version_1_corpus_report_skipped_search(
    build_corpus, load_data, monkeypatch
):
    corpus = build_corpus(DATED)
    expected = corpus.candidates.tolist()
    monkeypatch.setattr("ernie_mt.corpus.store.corpus.MAX_UNSKETCHED_TOKENS", 100)
    data = load_data(corpus=convert_to_version_1(corpus.directory))
    assert list_excluded(data.train_parts[0]) == expected
    assert "prepare it again" in "".join(data.messages)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("has_valid_corpus", [False, True])
def test_data_splits_of_version_1_run_keep_its_training_documents(
    version, has_valid_corpus, build_corpus, load_data, monkeypatch
):
    directory = build_corpus(DATED).directory
    settings = {"corpus": convert_to_version_1(directory) if version == 1 else directory}
    if has_valid_corpus:
        settings["valid_corpus"] = build_corpus(ARTICLES[:10], "valid").directory
    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "is_searchable", False)
        expected = load_data(**settings).compute_fingerprint()
    assert load_data(**settings).compute_fingerprint() != expected
    assert load_data(excludes_near_duplicates=False, **settings).compute_fingerprint() == expected


@pytest.mark.parametrize("shares_only_premise", [False, True])
def test_data_splits_of_labelled_rows_exclude_only_matches_in_every_segment(
    shares_only_premise, load_data, tmp_path
):
    hypotheses = create_articles(200, word_count=5, seed=1)
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        rows = [
            (premise, hypotheses[index if shares_only_premise else index // 2], index // 2 % 2)
            for index, premise in enumerate(DATED)
        ]
        csv.writer(file).writerows([("query", "title", "label"), *rows])
    task = {"task_name": "ir_relevance", "table": str(tmp_path / "rows.csv")}
    data = load_data(task, task_group_json=write_json(tmp_path / "group.json", [task]))
    validation = data.valid_parts[0].get_indices()
    expected = validation.tolist() if shares_only_premise else list_pairs(validation)
    assert len(validation) == 10
    assert list_excluded(data.train_parts[0]) == expected
