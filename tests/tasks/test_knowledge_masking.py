"""Which words and spans are masked as a unit."""

import re
import unicodedata

import numpy as np
import pytest
from helpers import build_batches, write_vocab

import ernie_mt
from ernie_mt.corpus.builder import encoding
from ernie_mt.tasks import load_task_group
from ernie_mt.tokenization.boundaries import CONTINUES_SPAN, WORD_START


@pytest.fixture
def find_mask_units(build_corpus, tmp_path):
    """Split a record's text wherever only one of two adjacent tokens was ever masked."""

    def find_units(record, lexicon=None, entry=None):
        text = unicodedata.normalize("NFC", record["text"]).lower()
        pieces = re.findall(r"[a-zé]+|\S", text)
        vocab = write_vocab(tmp_path / "vocab.txt", [piece.replace("é", "e") for piece in pieces])
        if lexicon:
            (tmp_path / "lexicon.txt").write_text(lexicon)
        corpus = build_corpus(
            [record], tokenizer=vocab, lexicon=lexicon and tmp_path / "lexicon.txt"
        )
        entry = entry or {"task_name": "knowledge_masking"}
        [batch] = build_batches([entry], corpus, mask_rate=0.3)
        assert batch.masked == round(0.3 * len(pieces) * len(batch.examples))
        is_masked = np.isin(np.arange(batch.tokens), batch.feeds["mask_pos"])
        is_masked = is_masked.reshape(-1, len(pieces) + 2)  # [examples, tokens]
        assert is_masked[:, 1:-1].any(axis=0).all()

        starts_unit = (is_masked[:, 1:-1] != is_masked[:, :-2]).any(axis=0)
        units = []
        for piece, is_start in zip(pieces, starts_unit, strict=True):
            if is_start:
                units.append("")
            units[-1] += piece + " " if piece[0].isascii() else piece
        return [unit.strip() for unit in units]

    return find_units


def test_knowledge_masking_chinese_text_masks_whole_words_and_names(find_mask_units):
    units = find_mask_units({"text": "哈尔滨是黑龙江的省会，乔治·华盛顿没来过"})
    assert units[:7] == ["哈尔滨", "是", "黑龙江", "的", "省会", "，", "乔治·华盛顿"]


@pytest.mark.parametrize(
    "spec", [spec for spec in load_task_group("ernie2") if spec.prob and spec.lm_weight]
)
def test_ernie2_task_with_lm_loss_masks_whole_names(spec, find_mask_units):
    entry = spec.model_dump(include={"whole_word_prob", "whole_span_prob"})
    entry["task_name"] = spec.task_name if spec.num_labels is None else "mlm"
    units = find_mask_units({"text": "哈尔滨是黑龙江的省会, says the New York Times"}, entry=entry)
    assert {"哈尔滨", "黑龙江", "new york times"} <= set(units)


def test_knowledge_masking_without_lexicon_masks_capitalised_phrases(find_mask_units):
    text = "In France, the Bank of England met Jean-Paul Sartre. Ann left"
    units = find_mask_units({"text": text})
    assert [unit for unit in units if " " in unit] == ["bank of england", "jean - paul sartre"]


def test_knowledge_masking_with_lexicon_masks_only_whole_word_matches(find_mask_units):
    text = "Ann Lee read the new  york\ntimes, not renew york times, in 黑龙江的省会"
    units = find_mask_units({"text": text}, "\ufeffNew York Times\t12\r\n\r\n江的省\r\n")
    assert [unit for unit in units if len(unit) > 5] == ["new york times", "黑龙江的省会"]


@pytest.mark.parametrize("format_span", [list, lambda span: {"start": span[0], "end": span[1]}])
def test_record_spans_after_text_normalization_stay_aligned(format_span, find_mask_units):
    text = "  Ann Lee\r\nsaw cafe\u0301 after cafe\u0301 on the left bank today"
    phrases = "left bank", "saw cafe\u0301"
    spans = [format_span(re.search(phrase, text).span()) for phrase in phrases]
    units = find_mask_units({"text": text, "spans": spans})
    assert [unit for unit in units if " " in unit] == ["saw café", "left bank"]


def test_mlm_by_default_ignores_spans(find_mask_units):
    assert len(find_mask_units({"text": "the New York Times"}, entry={"task_name": "mlm"})) == 4


@pytest.mark.parametrize("kind", ["sentencepiece", "wordpiece", "char"])
def test_record_spans_in_document_encoded_in_parts_stay_aligned(
    kind, build_corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoding, "PART_CHARACTERS", 100)
    text = "She read the new york times today. " * 20
    (tmp_path / "a.txt").write_text(text)
    ernie_mt.train_tokenizer(tmp_path / "a.txt", tmp_path / "tokenizer", kind=kind)
    spans = [match.span() for match in re.finditer("new york times", text)]
    corpus = build_corpus([{"text": text, "spans": spans}], tokenizer=tmp_path / "tokenizer")
    unit_starts = np.flatnonzero(corpus.flags & (WORD_START | CONTINUES_SPAN) == WORD_START)
    units = [
        corpus.tokenizer.backend.decode(ids.tolist()).strip()
        for ids in np.split(corpus.tokens, unit_starts[1:])
    ]
    assert units == ["she", "read", "the", "new york times", "today", "."] * 20
