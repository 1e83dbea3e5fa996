"""A labelled file is read correctly, or rejected with the flag that resolves its ambiguity."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from labelled import CONLLU, infer_task, read_examples, write_tsv
from pyarrow import parquet

from ernie_mt.checkpoint.model_directory import ModelInfo
from ernie_mt.corpus.builder.labelled import TableFormat, read_rows
from ernie_mt.corpus.builder.row_encoding import encode_rows
from ernie_mt.run_config.schema_inference import infer_task_options
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.utils.errors import DataError

TAG_NAMES = ["O", "B-PER", "I-PER"]
CONLL_WITH_WORD_IDS = "# a\n1\tKa\tB-PER\tO\n2\tsat\tO\tO\n\n1\tno\tO\tO\n"
INTEGER_TAGS = '{"tokens": ["Ka", "sat"], "ner_tags": [1, 0]}'
AMBIGUOUS_MARKERS = [labels.split() for labels in ("-1 0 1", "-1 1 2", "NA EU US", "? no yes")]
AMBIGUOUSLY_QUOTED_ROWS = [('"ka', "0"), ('lo"', "1"), ("mi", "0")]


def write_labels(path, labels):
    rows = [(f"film {number}", label) for number, label in enumerate(labels * 4)]
    return write_tsv(path, ["text", "label"], rows)


def write_parquet(path, columns, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table(columns, metadata=metadata), path)
    return path


@pytest.mark.parametrize("name", ["a.conllu", "a.conll", "a.txt"])
@pytest.mark.parametrize("options", [{}, {"text_column": 2, "label_column": 4}])
def test_conllu_gives_forms_and_upos_without_ranges_or_empty_nodes(name, options, tmp_path):
    (tmp_path / name).write_text(CONLLU)
    assert read_examples(tmp_path / name, **options) == [
        ("We", "do", "n't", "sleep", "PRON", "AUX", "PART", "VERB"),
        ("Cats", "sleep", "NOUN", "VERB"),
    ]


def test_conll_with_word_ids_and_two_tag_columns_requires_label_column(tmp_path):
    (path := tmp_path / "a.iob2").write_text(CONLL_WITH_WORD_IDS)
    with pytest.raises(DataError, match=r"3, 4 .*--label_column"):
        infer_task(path)


def test_conll_with_word_ids_takes_words_from_the_second_column(tmp_path):
    (path := tmp_path / "a.iob2").write_text(CONLL_WITH_WORD_IDS)
    assert read_examples(path, label_column=3) == [("Ka", "sat", "B-PER", "O"), ("no", "O")]


@pytest.mark.parametrize("separator", ["\x02", " "])
def test_one_tag_per_word_in_a_cell_is_tagging(separator, tmp_path):
    rows = [("去青山", ["O", "B-LOC", "I-LOC"]), ("去了", ["O", "O"])] * 2
    cells = [map(separator.join, row) for row in rows]
    path = write_tsv(tmp_path / "a.tsv", ["text_a", "label"], cells)
    assert read_examples(path) == [(*words, *tags) for words, tags in rows]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("yes no maybe -", "maybe no yes"),
        ("0 1 2 -1", "0 1 2"),
        ("0.0 1.0 2.0 -1.0", "0.0 1.0 2.0"),
        ("0 1 NA", "0 1"),
        ("-1 1", "-1 1"),
        ("-1 0 +1", "-1 0 +1"),
        ("-2 -1 0 1 2", "-2 -1 0 1 2"),
        ("+ - 0", "0 + -"),
        ("none spam", "none spam"),
        ("01 1", "01 1"),
    ],
)
def test_no_label_markers_are_not_classes(labels, expected, tmp_path):
    task = infer_task(write_labels(tmp_path / "a.tsv", labels.split()))
    assert task.label_names == expected.split()


@pytest.mark.parametrize("labels", AMBIGUOUS_MARKERS)
def test_ambiguous_marker_requires_skip_unlabelled(labels, tmp_path):
    path = write_labels(tmp_path / "a.tsv", labels)
    with pytest.raises(DataError, match=r"line 2: .*--skip_unlabelled"):
        infer_task(path)


@pytest.mark.parametrize("labels", AMBIGUOUS_MARKERS)
def test_ambiguous_marker_with_skip_unlabelled_follows_the_flag(labels, tmp_path):
    path = write_labels(tmp_path / "a.tsv", labels)
    assert infer_task(path, skip_unlabelled=True).label_names == labels[1:]
    assert set(infer_task(path, skip_unlabelled=False).label_names) == set(labels)


def test_minus_one_among_scores_requires_skip_unlabelled(tmp_path):
    path = write_labels(tmp_path / "a.tsv", [-1.0, 0.5, 4.5])
    with pytest.raises(DataError, match="--skip_unlabelled"):
        infer_task(path)


def test_minus_one_among_scores_with_skip_unlabelled_is_excluded_from_the_mean(tmp_path):
    path = write_labels(tmp_path / "a.tsv", [-1.0, 0.5, 4.5])
    assert infer_task(path, skip_unlabelled=True).options.mean == 2.5


def test_marker_in_validation_file_alone_is_not_a_class(tmp_path):
    valid = write_labels(tmp_path / "valid.tsv", ["no", "-"])
    task = infer_task(write_labels(tmp_path / "a.tsv", ["no", "yes"]), valid)
    assert task.label_names == ["no", "yes"]


def test_minus_one_in_a_class_label_column_is_a_marker(tmp_path):
    columns = {"text": ["ka", "lo", "mi"], "label": [0, 1, -1]}
    path = write_parquet(tmp_path / "a.parquet", columns, {"label": {"names": ["neg", "pos"]}})
    assert read_examples(path) == [("ka", "0"), ("lo", "1")]


def test_markers_and_repeated_headers_are_skipped_and_counted(
    tokenizer_directory, tmp_path, capsys
):
    (path := tmp_path / "a.tsv").write_text("\ufefftext\tlabel\nka\ta\nlo\tb\nmi\t-\n" * 3)
    table_format, tokenizer = infer_task(path).table_format, load_tokenizer(tokenizer_directory)
    [(chunk, _)] = encode_rows(
        read_rows(path, table_format, "utf-8-sig"), table_format, tokenizer, None, 1
    )
    assert chunk.arrays["labels"] == [0, 1] * 3
    log = capsys.readouterr().err
    assert "Skipped 3 row(s) without a label" in log
    assert "Skipped 2 row(s) that repeat" in log


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1", "0", "1.0"], r"line 4: .*'1.0'.*'1'"),
        (["Pos", "neg", "pos"], "'pos'.*'Pos'.*--label_names"),
        (["True", "False", "true"], "'true'.*'True'"),
        (["0", "1", "0 1"], "multi_label.*--task classification"),
        (["joy", "joy,fear", "anger"], "multi_label"),
        (["joy|fear", "fear|anger"], "multi_label"),
        (["['joy']", "['fear']"], "multi_label"),
        ([f"{'a long answer ' * 4}{number}" for number in range(3)], "long texts.*--task"),
        (list(range(1950, 1990)), "40 numbers from 1950 to 1989.*--task"),
    ],
)
def test_labels_that_are_not_classes_are_rejected(labels, message, tmp_path):
    with pytest.raises(DataError, match=message):
        infer_task(write_labels(tmp_path / "a.tsv", labels))


@pytest.mark.parametrize(
    "labels", [["good", "very good", "bad"], ["Sci/Tech", "World"], list(map(str, range(77)))]
)
def test_ordinary_class_sets_need_no_flag(labels, tmp_path):
    assert set(infer_task(write_labels(tmp_path / "a.tsv", labels)).label_names) == set(labels)


def test_label_names_with_case_variants_are_distinct_classes(tmp_path):
    path = write_labels(tmp_path / "a.tsv", ["a", "A"])
    assert read_examples(path, label_names=["a", "A"])[:2] == [("film 0", "a"), ("film 1", "A")]


AMBIGUOUS_TABLES = [
    (
        "text,sentiment,score",
        "film {number},{answer},0.{number}1",
        "sentiment, score .*--label_column",
        {"task": "regression"},
        (["text"], "score"),
    ),
    (
        "text,class,target",
        "film {number},{answer},{number}",
        "class, target .*--label_column",
        {"label_column": "class"},
        (["text"], "class"),
    ),
    (
        "question,answer",
        "is {number} odd,{answer}",
        "answer .*--task classification",
        {"task": "classification"},
        (["question"], "answer"),
    ),
    (
        "context,question,answer",
        "it was ka{number} who left,who left {number},ka{number}",
        "spans of the text.*--task question_answering",
        {"task": "retrieval"},
        (["question", "context"], None),
    ),
]


def write_templated_csv(path, header, row):
    rows = [row.format(number=number, answer=["no", "yes"][number % 2]) for number in range(8)]
    path.write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize(("header", "row", "message"), [case[:3] for case in AMBIGUOUS_TABLES])
def test_ambiguous_table_is_rejected_with_the_deciding_flag(header, row, message, tmp_path):
    with pytest.raises(DataError, match=message):
        infer_task(write_templated_csv(tmp_path / "a.csv", header, row))


@pytest.mark.parametrize("case", AMBIGUOUS_TABLES)
def test_ambiguous_table_with_the_deciding_flag_selects_its_columns(case, tmp_path):
    header, row, _, options, expected = case
    path = write_templated_csv(tmp_path / "a.csv", header, row)
    assert infer_task(path, **options).table_format[:2] == expected


GLUE = {
    "QQP": ("id|qid1|qid2|question1|question2|is_duplicate", "question1|question2|is_duplicate"),
    "MRPC": ("\ufeffQuality|#1 ID|#2 ID|#1 String|#2 String", "#1 String|#2 String|Quality"),
    "MNLI": (
        "index|promptID|pairID|genre|sentence1_parse|sentence1|sentence2|label1|gold_label",
        "sentence1|sentence2|gold_label",
    ),
    "QNLI": ("index|question|sentence|label", "question|sentence|label"),
    "RTE": ("index|sentence1|sentence2|label", "sentence1|sentence2|label"),
    "STS-B": (
        "index|genre|filename|year|old_index|source1|source2|sentence1|sentence2|score",
        "sentence1|sentence2|score",
    ),
    "SST-2": ("sentence|label", "sentence|label"),
}


@pytest.mark.parametrize(("header", "expected"), GLUE.values(), ids=GLUE)
def test_glue_headers_are_recognised(header, expected, tmp_path):
    rows = [[number % 2] * len(header.split("|")) for number in range(6)]
    table_format = infer_task(write_tsv(tmp_path / "a.tsv", header.split("|"), rows)).table_format
    assert [*table_format.texts, table_format.label] == expected.split("|")


def test_unused_columns_are_reported(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("title,text,label,score\nka,lo,0,0.5\nmi,tu,1,0.7\n")
    infer_task(tmp_path / "a.csv")
    assert "Unused column(s): title, score" in capsys.readouterr().err


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_a_table(indent, tmp_path):
    records = [{"text": "ka", "label": 0}, {"text": "lo", "label": 1}]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent))
    assert read_examples(tmp_path / "a.json") == [("ka", "0"), ("lo", "1")]


def test_error_in_json_array_names_the_line(tmp_path):
    (tmp_path / "a.json").write_text('\n[\n{"text": "ka",\n"label": 0},\n{"text": "lo"}\n]')
    with pytest.raises(DataError, match="line 5: no label"):
        infer_task(tmp_path / "a.json")


def test_tsv_written_by_pandas_is_unquoted(tmp_path):
    rows = [("a warm film\nand long", "1"), ("a\tb", "0"), ('"no"', "0")]
    frame = pd.DataFrame(rows, columns=["text", "label"])
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert read_examples(tmp_path / "a.tsv") == rows


@pytest.mark.parametrize(
    "texts", [['"Ka," he said', "lo"], ['"ka"', "lo"], ['"ka', "lo", 'mi"'], ["ka", '"lo', "mi"]]
)
def test_literal_quotation_marks_in_tsv_are_text(texts, tmp_path):
    rows = [(text, str(index % 2)) for index, text in enumerate(texts)]
    assert read_examples(write_tsv(tmp_path / "a.tsv", ["text", "label"], rows)) == rows


def test_tsv_valid_with_both_quotings_requires_the_flag(tmp_path):
    path = write_tsv(tmp_path / "a.tsv", ["text", "label"], AMBIGUOUSLY_QUOTED_ROWS)
    with pytest.raises(DataError, match=r"line 2: .*--quoting"):
        infer_task(path)


def test_tsv_valid_with_both_quotings_follows_the_flag(tmp_path):
    path = write_tsv(tmp_path / "a.tsv", ["text", "label"], AMBIGUOUSLY_QUOTED_ROWS)
    assert read_examples(path, quoting="none") == AMBIGUOUSLY_QUOTED_ROWS
    assert read_examples(path, quoting="csv") == [("ka\t0\nlo", "1"), ("mi", "0")]


def test_integer_tags_require_label_names(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(INTEGER_TAGS)
    with pytest.raises(DataError, match="--label_names"):
        infer_task(path)


def test_integer_tags_with_label_names_are_named(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(INTEGER_TAGS)
    assert read_examples(path, label_names=TAG_NAMES) == [("Ka", "sat", "B-PER", "O")]


def test_integer_tag_beyond_label_names_is_rejected(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"tokens": ["Ka", "sat"], "ner_tags": [3, 0]}')
    with pytest.raises(DataError, match="line 1: the label 3"):
        infer_task(path, label_names=TAG_NAMES)


@pytest.mark.parametrize("feature", [{"feature": {"names": TAG_NAMES}}, [{"names": TAG_NAMES}]])
def test_parquet_metadata_names_integer_tags(feature, tmp_path):
    columns = {"tokens": [["Ka", "sat"]], "ner_tags": [[1, 0]]}
    path = write_parquet(tmp_path / "a.parquet", columns, {"ner_tags": feature})
    assert read_examples(path) == [("Ka", "sat", "B-PER", "O")]


def test_tag_outside_the_bio_scheme_is_rejected(tmp_path):
    (tmp_path / "a.conll").write_text("Ka B-PER\nsat O\nhere 0\n")
    with pytest.raises(DataError, match="the tag '0'"):
        infer_task(tmp_path / "a.conll")


def test_lists_written_as_strings_are_not_split_into_words(tmp_path):
    pd.DataFrame({"tokens": [["Ka", "sat"]], "tags": [["B", "O"]]}).to_csv(tmp_path / "a.csv")
    with pytest.raises(DataError, match="lists written as strings"):
        infer_task(tmp_path / "a.csv", task="tagging", text_column="tokens")


@pytest.mark.parametrize(
    ("content", "texts", "label", "first_example"),
    [
        (
            "怎么打开\t如何打开\t1\n今天好吗\t明天好吗\t0\n",
            [1, 2],
            3,
            ("怎么打开", "如何打开", "1"),
        ),
        ('gj04\t1\t\t"Go," we said.\ngj04\t0\t*\tWent we.\n', 4, 2, ('"Go," we said.', "1")),
        ("ka lo\tpos\nmi tu\tneg\nsa vo\tpos\n", 1, 2, ("ka lo", "pos")),
        ("line\tmood\nka lo\tpos\nmi tu\tneg\n", 1, 2, ("ka lo", "pos")),
    ],
)
def test_columns_are_selected_by_number(content, texts, label, first_example, tmp_path):
    (path := tmp_path / "a.tsv").write_text(content)
    assert read_examples(path, text_column=texts, label_column=label)[0] == first_example


def test_column_number_matches_the_stored_name_on_resume(tmp_path):
    path = write_labels(tmp_path / "a.tsv", ["no", "yes"])
    stored = infer_task(path, text_column=1).spec
    model = ModelInfo.model_construct(task_group=[stored.model_dump()])
    requested = stored.model_copy(update={"options": {"text_column": ["1"]}})
    assert infer_task_options(requested, "utf-8-sig", model, is_resumed=True) == stored


def test_default_read_options_keep_the_cache_key_of_stored_corpora():
    assert ascii(TableFormat(["text"], "label", "class", ["é", "b"])) == (
        "TableFormat(texts=['text'], label='label', kind='class', labels=['\\xe9', 'b'])"
    )


def test_unset_read_options_are_not_stored(tmp_path):
    options = infer_task(write_labels(tmp_path / "a.tsv", ["no", "yes"])).spec.options
    assert options == {"text_column": ["text"], "label_column": "label", "labels": ["no", "yes"]}


def test_label_names_in_another_order_than_parquet_metadata_are_rejected(tmp_path):
    columns = {"text": ["ka", "lo"], "label": [0, 1]}
    path = write_parquet(tmp_path / "a.parquet", columns, {"label": {"names": ["neg", "pos"]}})
    with pytest.raises(DataError, match="label_names: neg,pos"):
        infer_task(path, label_names=["pos", "neg"])
