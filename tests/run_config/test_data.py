"""Each task's data: per-task corpora, mixtures, optional tasks, tables and validation splits."""

import csv
import re
from collections import Counter
from contextlib import redirect_stderr
from io import StringIO

import pytest
from helpers import decode_span, find_origins, make_documents, write_json, write_jsonl

import ernie_mt
from ernie_mt.batching.loader import DataLoader
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.config.loading import load_settings
from ernie_mt.run_config.inputs import resolve_inputs
from ernie_mt.tasks import load_task_group
from ernie_mt.utils.errors import ConfigError, DataError, InputError

DOCUMENTS = make_documents(400, sentences=(4, 12))
MLM = [{"task_name": "mlm"}]
OPTIONAL_TASKS = ["discourse_relation", "ir_relevance", "capitalisation"]
CLICK_ROWS = [(f'ka "{index // 2}", lo', f"mi {index}", index % 2) for index in range(600)]


@pytest.fixture(scope="module")
def write_text(tmp_path_factory):
    directory = tmp_path_factory.mktemp("texts")

    def write_range(start, stop, has_titles=False):
        texts = DOCUMENTS[start:stop]
        records = [{"text": text, "title": text[8:30] if has_titles else ""} for text in texts]
        return str(write_jsonl(directory / f"{start}-{stop}.jsonl", records))

    return write_range


@pytest.fixture
def load_inputs(tmp_path, tokenizer_directory):
    def resolve_group(group, **flags):
        flags |= {"task_group_json": write_json(tmp_path / "group.json", group)}
        flags |= {"tokenizer": tokenizer_directory, "max_seq_len": 64, "batch_size": 512}
        return resolve_inputs(load_settings(None, flags), tmp_path / "prepared")

    return resolve_group


def train_with_log(settings):
    """Return the result of `train`, and what it logged."""
    with redirect_stderr(StringIO()) as log:
        return ernie_mt.train(**settings), log.getvalue()


def iterate_trained_documents(inputs, step_count):
    """Yield each micro-batch's task name, and the indices of the documents in it."""
    loader = DataLoader(inputs.data.train, inputs.feed_schema, 0)
    for step in range(1, step_count + 1):
        [batch] = loader.get_batches(step)
        ids = batch.feeds["src_ids"].copy()
        ids[batch.feeds["mask_pos"][: batch.masked]] = batch.feeds["mask_label"][: batch.masked]
        text = inputs.data.tokenizer.backend.decode(ids.tolist())
        yield batch.spec.task_name, set(map(int, re.findall(r"\bat (\d+) \d", text)))


def collect_validation_documents(inputs):
    return {
        document
        for part in inputs.data.valid_parts
        for run in part.token_runs
        for document, _ in find_origins(part.corpus, (run.start, run.stop))
    }


def test_loader_with_task_corpus_and_weights_samples_sources_in_proportion(load_inputs, write_text):
    source_ranges = [range(50), range(100, 300), range(300, 400)]
    paths = [write_text(indices.start, indices.stop) for indices in source_ranges]
    group = [{"task_name": "mlm", "prob": 3}, {"task_name": "next_sentence", "corpus": paths[2]}]
    inputs = load_inputs(group, corpus=paths[:2], corpus_weights=[3, 1])
    sources = {index: source for source, indices in enumerate(source_ranges) for index in indices}
    counts = Counter(
        (task_name, *{sources[index] for index in documents})
        for task_name, documents in iterate_trained_documents(inputs, 800)
    )
    expected = {("mlm", 0): 450, ("mlm", 1): 150, ("next_sentence", 2): 200}
    assert counts == pytest.approx(expected, abs=40)


def test_loader_without_weights_samples_prepared_corpora_by_size(load_inputs, build_corpus):
    small, large = build_corpus(DOCUMENTS[:80], "a"), build_corpus(DOCUMENTS[80:], "b")
    inputs = load_inputs(MLM, corpus=[small.directory, large.directory])
    batches = iterate_trained_documents(inputs, 500)
    assert sum(max(documents) < 80 for _, documents in batches) == pytest.approx(100, abs=25)


@pytest.mark.parametrize("valid", [None, (150, 250), (0, 400)], ids=["held out", "overlap", "all"])
def test_data_splits_with_overlapping_corpora_exclude_validation_from_all_tasks(
    valid, load_inputs, write_text
):
    group = [
        {"task_name": "sentence_distance"},
        {"task_name": "next_sentence", "corpus": write_text(100, 400)},
    ]
    valid_corpus = valid and write_text(*valid)
    inputs = load_inputs(group, corpus=write_text(0, 300), valid_corpus=valid_corpus)
    training = set().union(*(indices for _, indices in iterate_trained_documents(inputs, 600)))
    validation = collect_validation_documents(inputs)
    assert len(validation) >= 15
    assert not training & validation
    assert len(training | validation) == 400


@pytest.fixture(scope="module")
def lowercase_run(fast_settings, tokenizer_directory, tmp_path_factory):
    """The settings and log of `ernie2` on text that yields no examples for OPTIONAL_TASKS."""
    directory = tmp_path_factory.mktemp("lowercase")
    texts = [text.lower().replace(". ", ".\n\n") for text in DOCUMENTS]
    ernie_mt.prepare(texts, tokenizer_directory, directory / "corpus")
    group_path = write_json(directory / "group.json", load_task_group("ernie2").dump_entries())
    settings = fast_settings | {"corpus": directory / "corpus", "out": directory / "run"}
    settings["task_group_json"] = group_path
    return settings, train_with_log(settings)[1]


def test_train_with_unusable_optional_tasks_reports_each_once(lowercase_run):
    _, log = lowercase_run
    reported = re.findall(r"^Excluded the optional task (\w+)", log, re.MULTILINE)
    assert reported == OPTIONAL_TASKS


def test_train_with_unusable_optional_tasks_omits_them_from_the_model(lowercase_run):
    settings, _ = lowercase_run
    assert not set(OPTIONAL_TASKS) & set(ModelDirectory(settings["out"]).info.task_names)


def test_resume_with_unusable_optional_tasks_continues(lowercase_run):
    settings, _ = lowercase_run
    assert ernie_mt.train(**settings | {"num_train_steps": 8})["step"] == 8


@pytest.mark.parametrize("name", OPTIONAL_TASKS)
def test_train_with_unusable_required_task_raises(name, lowercase_run, tmp_path):
    settings, _ = lowercase_run
    group_path = write_json(tmp_path / "group.json", [*MLM, {"task_name": name}])
    with pytest.raises(InputError, match=f"task {name}"):
        ernie_mt.train(**settings | {"task_group_json": group_path, "out": tmp_path / "run"})


@pytest.fixture(scope="module")
def partly_titled_run(fast_settings, write_text, tokenizer_directory, tmp_path_factory):
    """The settings, result and log of `ir_relevance` on two files, of which one has titles."""
    directory = tmp_path_factory.mktemp("partly_titled")
    settings = fast_settings | {
        "corpus": [write_text(0, 200), write_text(200, 400, has_titles=True)],
        "corpus_weights": [9, 1],
        "tokenizer": tokenizer_directory,
        "task_group_json": write_json(directory / "group.json", [{"task_name": "ir_relevance"}]),
        "warmup_steps": 0,
    }
    return settings, *train_with_log(settings | {"out": directory / "run"})


def test_train_with_unusable_source_logs_its_name(partly_titled_run):
    _, _, log = partly_titled_run
    assert re.search(r"/0-200\.jsonl .* task ir_relevance", log)


def test_resume_with_unusable_source_matches_uninterrupted_run(partly_titled_run, tmp_path):
    settings, expected, _ = partly_titled_run
    ernie_mt.train(**settings | {"num_train_steps": 3}, out=tmp_path / "run")
    assert ernie_mt.train(**settings, out=tmp_path / "run")["loss"] == expected["loss"]


def write_click_log(path):
    if path.suffix == ".jsonl":
        columns = ("query", "title", "label")
        return write_jsonl(path, [dict(zip(columns, row, strict=True)) for row in CLICK_ROWS])
    rows = [("Label", "id", "Query", "Title")]
    rows += [(label, 0, query, title) for query, title, label in CLICK_ROWS]
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        if path.name == "a.tsv":
            file.writelines("\t".join(map(str, row)) + "\n" for row in [*rows, ()])
        else:
            delimiter = {"semi.csv": ";", "excel.tsv": "\t"}.get(path.name, ",")
            csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


@pytest.fixture(scope="module", params=["a.tsv", "excel.tsv", "a.csv", "semi.csv", "a.jsonl"])
def click_log(request, tmp_path_factory):
    """One batch's (query, title) pairs with their labels, and the validation documents."""
    directory = tmp_path_factory.mktemp("clicks")
    task = {"task_name": "ir_relevance", "table": str(write_click_log(directory / request.param))}
    flags = {"task_group_json": write_json(directory / "group.json", [task])}
    inputs = resolve_inputs(load_settings(None, flags), directory / "prepared")
    [batch] = DataLoader(inputs.data.train, inputs.feed_schema, 0).get_batches(1)
    [(validation, _)] = inputs.data.valid["ir_relevance"]
    examples = [
        (tuple(decode_span(validation.corpus, span) for span in example.segments), example.label)
        for example in batch.examples
    ]
    return examples, validation


def test_ir_relevance_with_click_log_adds_random_titles_as_third_class(click_log):
    examples, _ = click_log
    labels = {(query, title): label for query, title, label in CLICK_ROWS}
    assert [label for _, label in examples] == [labels.get(pair, 2) for pair, _ in examples]
    assert {label for _, label in examples} == {0, 1, 2}


def test_ir_relevance_with_click_log_holds_out_whole_queries(click_log):
    examples, validation = click_log
    held_out = {text for row in validation.get_indices() for text in CLICK_ROWS[row][:2]}
    assert len(held_out) == 45
    assert not held_out & {text for pair, _ in examples for text in pair}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("query\ttitle\tlabel\nka\tlo\t0\nka\tmi\t3\n", "line 3: .*label.* 3"),
        ("query\ttitle\tlabel\nka\tlo\n", "line 2: .*2 columns"),
        ("query,title,label\nka,lo,yes\n", "line 2: the label 'yes'"),
        ('query,title,label\n"ka,lo,1\n', "line 2: unexpected end"),
        ("ka\tlo\t0\n", "no column query"),
        ('{"query": "ka", "label": 0}', "no column title"),
        ("query,title,label\n", "no records with text"),
    ],
)
def test_resolve_inputs_with_invalid_table_raises(content, message, load_inputs, tmp_path):
    (tmp_path / "clicks").write_text(content)
    with pytest.raises(InputError, match=message):
        load_inputs([{"task_name": "ir_relevance", "table": str(tmp_path / "clicks")}])


def test_resolve_inputs_without_corpus_raises(load_inputs):
    with pytest.raises(ConfigError, match=r"mlm.*--corpus"):
        load_inputs(MLM)


def test_resolve_inputs_with_more_weights_than_corpora_raises(load_inputs, write_text):
    with pytest.raises(ConfigError, match="2 corpus_weights"):
        load_inputs(MLM, corpus=write_text(0, 9), corpus_weights=[1, 2])


def test_resolve_inputs_with_lexicon_for_prepared_corpus_raises(load_inputs, corpus, tmp_path):
    (tmp_path / "lexicon.txt").write_text("ka lo")
    with pytest.raises(ConfigError, match="--lexicon to `prepare`"):
        load_inputs(MLM, corpus=corpus.directory, lexicon=tmp_path / "lexicon.txt")


def test_resolve_inputs_with_text_corpus_as_file_list_raises(load_inputs, corpus):
    with pytest.raises(DataError, match="holds text, but a reads records"):
        load_inputs([{"task_name": "a", "train_filelist": str(corpus.directory)}])
