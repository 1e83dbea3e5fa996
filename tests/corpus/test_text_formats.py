"""Published corpus formats, sentence boundaries, and the diagnostics for misread files."""

import bz2
import json
import textwrap
import tracemalloc
import unicodedata

import numpy as np
import pytest
from helpers import decode_span, make_documents, write_jsonl

import ernie_mt
from ernie_mt.config.schema import CorpusSettings
from ernie_mt.corpus.builder import encoding
from ernie_mt.corpus.builder.sources import TextSource
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.text.readers import DocumentReader, find_text_files
from ernie_mt.tokenization import document as document_module
from ernie_mt.tokenization.boundaries import WORD_START, tokenize_documents
from ernie_mt.tokenization.document import Document, normalize_text, split_text
from ernie_mt.tokenization.training import fit_tokenizer
from ernie_mt.utils.errors import DataError

DOCUMENTS = make_documents(12, seed=4, sentences=(3, 6))
SENTENCE_LINES = ["ka lo mi\nren tu. Sa vo\npel dor ni bu\nzet ka", "lo lo\nmi ren tu sa"]
BERT_FLAGS = ["--sentences line", "--documents blank_line"]
WIKIEXTRACTOR = """\
<doc id="7" url="https://example.org/wiki?curid=7" title="Salt &amp; "Pepper"">
Salt &amp; "Pepper"

Salt &lt; pepper.&lt;br&gt;See &lt;a href="Spice"&gt;spices&lt;/a&gt; at ?a=1&copy=2.
History
&lt;templatestyles src="List.css" /&gt;
It is old.

</doc>
<doc id="8" url="https://example.org/wiki?curid=8" title="Redirect">
Redirect


</doc>
<doc id="9" url="https://example.org/wiki?curid=9" title="Rye">
Rye is a grass.
</doc>
"""
ARTICLES = [
    ('Salt & "Pepper"', "Salt < pepper. See spices at ?a=1&copy=2.\n\nHistory\n\nIt is old."),
    ("Rye", "Rye is a grass."),
]
WIKITEXT = (
    " \n = Rye = \n \n Rye is cold @-@ hardy . \n \n = = Yield = = \n \n About 1 @,@ 000 kg . W \n"
    " = Wet ; D = \n Dry . \n \n \n = Oat = \n \n Oat is 1 @.@ 5 m tall . \n"
)
WIKITEXT_ARTICLES = [
    ("Rye", "Rye is cold-hardy .\n\nYield\n\nAbout 1,000 kg . W\n\n= Wet ; D =\n\nDry ."),
    ("Oat", "Oat is 1.5 m tall ."),
]


def create_reader(path, **settings):
    settings = CorpusSettings(**settings)
    return DocumentReader(find_text_files([path], settings), settings)


def read_articles(path, **settings):
    return [(document.title, document.text) for document in create_reader(path, **settings)]


def read_texts(path, **settings):
    return [document.text for document in create_reader(path, **settings)]


def list_sentences(corpus):
    starts = corpus.sentences
    return [decode_span(corpus, starts[index:]) for index in range(len(starts) - 1)]


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bz2.compress(text.encode()) if path.suffix == ".bz2" else text.encode())
        return path

    return write_text


@pytest.fixture
def run_prepare(tmp_path, tokenizer_directory):
    def prepare_path(path, **settings):
        return ernie_mt.prepare(path, tokenizer_directory, tmp_path / "out", **settings)

    return prepare_path


@pytest.mark.parametrize("name", ["wiki_00", "wiki_00.bz2"])
def test_reader_with_wikiextractor_directory_yields_clean_articles(name, write_file, tmp_path):
    write_file(f"text/AA/{name}", WIKIEXTRACTOR)
    write_file(f"text/AB/{name}", WIKIEXTRACTOR)
    assert read_articles(tmp_path / "text") == ARTICLES * 2


@pytest.mark.parametrize(("extra", "prefix"), [({"revid": "3"}, ""), ({}, "Rye\n\n")])
def test_reader_with_wikiextractor_json_yields_clean_articles(extra, prefix, write_file):
    record = {"id": "1", "url": "", "title": "Rye", "text": f"{prefix}Uses\nBread &amp; ale."}
    path = write_file("wiki_00", json.dumps(record | extra))
    assert read_articles(path) == [("Rye", "Uses\n\nBread & ale.")]


def test_reader_with_other_records_keeps_text_verbatim(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"title": "Rye", "text": "Rye\nWrite &amp;."}])
    assert read_texts(path) == ["Rye\nWrite &amp;."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WIKIEXTRACTOR.removesuffix("</doc>\n"), "line 15: <doc> has no </doc>"),
        (WIKIEXTRACTOR.replace("</doc>", "", 1), "line 1: <doc> has no </doc>"),
        (WIKIEXTRACTOR + "Notes", "line 18: text outside a <doc>"),
    ],
    ids=["truncated", "unclosed", "outside"],
)
def test_reader_with_malformed_wikiextractor_file_raises(text, message, write_file):
    with pytest.raises(DataError, match=message):
        read_texts(write_file("wiki_00", text))


def test_reader_with_wikitext_yields_clean_articles(write_file):
    assert read_articles(write_file("wiki.train.raw", WIKITEXT)) == WIKITEXT_ARTICLES


def test_reader_with_wikitext_record_per_line_yields_articles(tmp_path):
    lines = [f"{line}\n" if line.strip() else "" for line in WIKITEXT.splitlines()]
    assert read_articles(write_jsonl(tmp_path / "a.jsonl", lines)) == WIKITEXT_ARTICLES


def test_reader_with_documents_line_splits_articles_into_paragraphs(write_file):
    texts = read_texts(write_file("wiki_00", WIKIEXTRACTOR), documents="line")
    assert texts == [line for _, text in ARTICLES for line in text.split("\n\n")]


@pytest.mark.parametrize("separator", ["\n<|endoftext|>\n", "<|endoftext|>", " <|endoftext|>\n\n"])
def test_reader_with_endoftext_splits_documents_there(separator, write_file):
    texts = ["One.\n\nTwo.", '"Three."', 'The token "<|endoftext|>" is special.']
    assert read_texts(write_file("a.txt", separator.join(["", *texts, ""]))) == texts


def test_reader_with_only_final_endoftext_splits_at_blank_lines(write_file):
    assert read_texts(write_file("a.txt", "One.\n\nTwo.\n<|endoftext|>\n")) == ["One.", "Two."]


NON_PROSE_FILES = [
    ("a.txt", "-DOCSTART- -X- -X- O\n\nRye NNP B-NP O\n"),
    ("a.txt", "Ka\tB-PER\nsaw\tO\n\nLo\tB-PER\n.\tO\n"),
    ("a.txt", "Rye NN\ngrows VBZ\nwell RB\n. .\n"),
    ("a.txt", "# text = Rye\n1\tRye\trye\tNOUN\t_\t_\t0\troot\t_\t_\n"),
    ("a.conll", "Rye plant\n"),
    ("a.xml", '<mediawiki xml:lang="en">\n<page>\n'),
    ("a.wet", "WARC/1.0\nWARC-Type: warcinfo\n"),
]


@pytest.mark.parametrize(("name", "text"), NON_PROSE_FILES)
def test_reader_with_non_prose_file_raises(name, text, write_file):
    with pytest.raises(DataError, match=r"is (CoNLL|a MediaWiki|a WARC).*pass --documents"):
        read_texts(write_file(name, text))


@pytest.mark.parametrize(("name", "text"), NON_PROSE_FILES)
def test_reader_with_documents_flag_reads_non_prose_as_text(name, text, write_file):
    assert read_texts(write_file(name, text), documents="file")[0].split() == text.split()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_prepare_with_sentences_line_splits_only_at_line_breaks(name, write_file, run_prepare):
    records = "\n".join(json.dumps({"text": text}) for text in SENTENCE_LINES)
    path = write_file(name, "\n\n".join(SENTENCE_LINES) if name == "a.txt" else records)
    run_prepare(path, sentences="line")
    corpus = Corpus(path.parent / "out")
    assert list_sentences(corpus) == "\n".join(SENTENCE_LINES).lower().split("\n")
    assert corpus.documents.tolist() == [0, 4, 6]


@pytest.mark.parametrize(
    ("name", "text", "settings", "expected"),
    [
        ("a.txt", "\n\n".join(SENTENCE_LINES).replace(".", ""), {}, BERT_FLAGS),
        ("a.txt", "\n\n".join(DOCUMENTS).replace(". ", ".\n"), {}, BERT_FLAGS),
        ("a.txt", "\n\n".join(SENTENCE_LINES), {"sentences": "line"}, BERT_FLAGS[1:]),
        ("a.txt", "\n\n".join(["\n".join(DOCUMENTS)] * 2), {}, ["--documents line"]),
        ("a.txt", f"{DOCUMENTS[0] * 1000}\n{DOCUMENTS[1]}", {}, ["--documents line"]),
        ("a.jsonl", json.dumps({"text": SENTENCE_LINES[1]}), {}, ["--sentences line"]),
        ("a.txt", "lo lo\nmi\n\nka\ntu", {"sentences": "punctuation"}, []),
        ("a.txt", "\n\n".join(textwrap.fill(text, 60) for text in DOCUMENTS), {}, []),
        ("a.txt", textwrap.fill(" ".join(DOCUMENTS), 60), {}, []),
        ("a.jsonl", json.dumps({"text": "\n".join(DOCUMENTS)}), {}, []),
        ("a.txt", "\n".join(DOCUMENTS), {}, ["--documents line"]),
        ("a.txt", "\n".join(DOCUMENTS), {"documents": "file"}, []),
        ("a.txt", "1\tKa lo.\n2\tMi ren.\n", {"documents": "line"}, ["--text_field"]),
        ("a.txt", f"<html>\n\n{DOCUMENTS[0]}", {}, ["--reader"]),
        (
            "a.jsonl",
            json.dumps({"text": f"{DOCUMENTS[0]}<|endoftext|>"}),
            {},
            ["one record for each document"],
        ),
        ("a.txt", "Ka" + f'\n\n{{"text": "{DOCUMENTS[0]}"}}' * 3, {}, ["before the first record"]),
        ("a.txt", "Ka.<|endoftext|>Lo.", {"documents": "file"}, ["--documents is ignored"]),
    ],
    ids=range(17),
)
def test_prepare_with_ambiguous_files_warns_once_per_flag(
    name, text, settings, expected, write_file, run_prepare, capsys
):
    write_file(f"texts/second_{name}", text)
    run_prepare(write_file(f"texts/{name}", text).parent, **settings)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert len(warnings) == len(expected)
    for warning, flag in zip(warnings, expected, strict=True):
        assert f"{name} and 1 more file(s)" in warning
        assert flag in warning


def test_prepare_with_sentences_line_keeps_boundaries_across_parts(
    write_file, run_prepare, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoding, "PART_CHARACTERS", 40)
    text = "\n".join(SENTENCE_LINES * 5)
    run_prepare(write_file("a.txt", text), sentences="line")
    assert list_sentences(Corpus(tmp_path / "out")) == text.lower().split("\n")


def test_prepare_with_empty_file_warns(write_file, run_prepare, capsys):
    run_prepare([write_file("a.txt", "Ka lo."), write_file("b.txt", "\n")])
    assert "b.txt: the file is empty" in capsys.readouterr().err


def compute_source_digest(path, sentences):
    settings = CorpusSettings(sentences=sentences)
    return TextSource(find_text_files([path], settings), settings).compute_digest()


def test_source_digest_without_sentences_matches_first_release(write_file):
    # Runs of version 0.1.0 find their cached corpus by this digest.
    expected = "dc8acb386e25a40feac0a0da9960fa0912f17e8b8a6ebe44fab548805b58bdd1"
    assert compute_source_digest(write_file("a.txt", "Ka lo.\n"), None) == expected


def test_source_digest_with_sentences_differs_for_each_value(write_file):
    path = write_file("a.txt", "Ka lo.\n")
    assert len({compute_source_digest(path, value) for value in (None, "line", "punctuation")}) == 3


@pytest.mark.parametrize("field", ["text", "content"])
def test_prepare_with_null_texts_counts_them_as_blank_records(field, run_prepare, tmp_path):
    values = [None, "Ka lo.", float("nan"), "", [], "Mi ren."]
    records = [{"author": "Tu"}, *({"author": "Tu", field: value} for value in values), {}]
    result = run_prepare(write_jsonl(tmp_path / "a.jsonl", records))
    assert result["blank_records"] == 6
    assert list_sentences(Corpus(tmp_path / "out")) == ["ka lo.", "mi ren."]


@pytest.mark.parametrize(("name", "indent"), [("a.json", None), ("a.json", 2), ("part-0", 2)])
def test_reader_with_json_array_yields_document_per_record(name, indent, write_file):
    array = json.dumps([{"text": text} for text in DOCUMENTS], indent=indent)
    assert read_texts(write_file(name, array)) == DOCUMENTS


def test_prepare_with_unused_fields_reports_them_once(run_prepare, tmp_path, capsys):
    records = [{"text": "Ka.", "Title": "Lo", "id": 1, "year": 2}, {"text": "Mi.", "answer": "Tu"}]
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", records) for name in "ab"]
    assert run_prepare(paths, keep="year")["unused_fields"] == ["answer", "id"]
    assert capsys.readouterr().err.count("Unused field(s): answer, id;") == 1


@pytest.mark.parametrize("field", ["text", "sentences", "paragraphs"])
def test_prepare_with_list_field_ends_sentence_at_each_item(field, run_prepare, tmp_path):
    record = {"author": "Tu", field: ["ka lo", "mi ren. Sa vo."]}
    run_prepare(write_jsonl(tmp_path / "a.jsonl", [record]))
    assert list_sentences(Corpus(tmp_path / "out")) == ["ka lo", "mi ren.", "sa vo."]


@pytest.mark.parametrize(
    "words", [["Rye", "is", "a", "grass", "."], ["哈尔滨", "是", "省会", "。"]]
)
def test_reader_with_list_of_words_raises(words, tmp_path):
    with pytest.raises(DataError, match=r"list of words.*--text_field"):
        read_texts(write_jsonl(tmp_path / "a.jsonl", [{"text": words}]))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("แมวกินปลา", ["แ", "ม", "ว", "กิ", "น", "ป", "ล", "า"]),
        ("ກິນປາ", ["ກິ", "ນ", "ປ", "າ"]),
        ("ទឹកដោះ", ["ទឹ", "ក", "ដោះ"]),
        ("ကားနီ", ["ကား", "နီ"]),
        ("ねこがパン", list("ねこがパン")),
        ("кошка", ["кошка"]),
    ],
)
def test_tokenize_with_unsegmented_script_keeps_marks_in_their_word(text, words):
    tokenizer = fit_tokenizer([text], "char", None, lowercase=False)
    starts = np.flatnonzero(tokenize_documents([Document(text)], tokenizer).flags & WORD_START)
    assert ["".join(word) for word in np.split(np.array(list(text)), starts[1:])] == words


@pytest.mark.parametrize("text", ["Cafe\u0301 \u1100\u1161 ab" * 9, "か\u3099哈e\u0301" * 20])
def test_normalize_text_in_slices_matches_nfc(text, monkeypatch):
    monkeypatch.setattr(document_module, "SLICE_CHARACTERS", 4)
    assert normalize_text(text) == unicodedata.normalize("NFC", text)


def test_split_text_over_slice_size_splits_between_words(monkeypatch):
    monkeypatch.setattr(document_module, "SLICE_CHARACTERS", 8)
    assert list(split_text("one three five seven nine")) == ["one three", " five seven", " nine"]


@pytest.mark.parametrize("template", ["{}\n", '{{"text": "{}"}}\n'])
def test_reader_with_long_line_has_bounded_peak_memory(template, write_file):
    path = write_file("a", template.format("Ka lo mi. " * 400_000))
    tracemalloc.start()
    try:
        character_count = sum(map(len, create_reader(path).iterate_texts()))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert character_count == 3_999_999
    assert peak_bytes < 4.5 * path.stat().st_size
