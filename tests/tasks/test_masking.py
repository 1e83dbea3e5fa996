"""Masking for the LM loss, and the second views for the contrastive loss."""

from types import SimpleNamespace

import numpy as np
import pytest

from ernie_mt.batching.collator import collate_batch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks import Example, load_task_group
from ernie_mt.tasks.masking import mask_tokens
from ernie_mt.tokenization.boundaries import WORD_START

FIRST_ORDINARY_ID = 5
PAIR = Example([(40, 60), (0, 10)])
# The first two have the same text.
CONTRASTIVE_EXAMPLES = [Example([(start, start + 60)]) for start in [0, *range(0, 3600, 60)]]


def build_feeds(corpus, examples, seed=0, **entry):
    group = load_task_group([{"task_name": "mlm"} | entry])
    feed_schema = FeedSchema(group, [None], corpus.tokenizer.vocab_size, 64, 8192, 0.3)
    rng = np.random.default_rng(seed)
    return collate_batch(examples, group.tasks[0], 0, Documents(corpus), feed_schema, rng).feeds


@pytest.fixture(scope="module", params=["tokens", "whole_words"])
def masking(request, corpus):
    """The input and output of `mask_tokens` at rate 0.15. Every ninth token is special."""
    rng = np.random.default_rng(0)
    ids = np.tile(corpus.tokens.astype(np.int64), 4)
    ids[::9] = rng.integers(0, FIRST_ORDINARY_ID, len(ids[::9]))
    starts_unit = np.tile(corpus.flags & WORD_START > 0, 4) | (request.param == "tokens")
    output_ids, positions = mask_tokens(ids, starts_unit.cumsum(), 0.15, corpus.tokenizer, rng)
    return SimpleNamespace(ids=ids, output_ids=output_ids, positions=positions)


def test_mask_tokens_count_matches_mask_rate(masking):
    assert len(masking.positions) == round(0.15 * (masking.ids >= FIRST_ORDINARY_ID).sum())


def test_mask_tokens_special_tokens_are_not_selected(masking):
    assert (masking.ids[masking.positions] >= FIRST_ORDINARY_ID).all()


def test_mask_tokens_unselected_tokens_are_unchanged(masking):
    assert np.delete(masking.output_ids == masking.ids, masking.positions).all()


def test_mask_tokens_actions_have_80_10_10_split(masking, corpus):
    is_mask = masking.output_ids[masking.positions] == corpus.tokenizer.mask_id
    is_unchanged = (masking.output_ids == masking.ids)[masking.positions]
    assert (is_mask.mean(), is_unchanged.mean()) == pytest.approx((0.8, 0.1), abs=0.01)


def test_mask_tokens_random_replacements_are_ordinary_tokens(masking, corpus):
    selected = masking.output_ids[masking.positions]
    assert (selected[selected != corpus.tokenizer.mask_id] >= FIRST_ORDINARY_ID).all()


@pytest.mark.parametrize(("whole_word_prob", "expected_counts"), [(1, {0, 3}), (0, {0, 1, 2, 3})])
def test_whole_word_prob_on_chinese_word_selects_mask_unit(
    whole_word_prob, expected_counts, build_corpus, tmp_path
):
    text = "哈尔滨是黑龙江的省会"
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", *text]))
    corpus = build_corpus([text], tokenizer=tmp_path / "vocab.txt")
    feeds = build_feeds(corpus, [Example([(0, 10)])] * 500, whole_word_prob=whole_word_prob)
    is_masked = np.isin(np.arange(500 * 12), feeds["mask_pos"]).reshape(500, 12)
    assert set(is_masked[:, 1:4].sum(axis=1)) == expected_counts


@pytest.mark.parametrize(("max_mask_rate", "expected_count"), [(0.1, 6), (0.5, 18)])
def test_max_mask_rate_only_lowers_mask_rate(max_mask_rate, expected_count, corpus):
    feeds = build_feeds(corpus, [Example([(0, 60)])], max_mask_rate=max_mask_rate)
    assert len(feeds["mask_pos"]) == expected_count


def test_collate_batch_with_other_seed_masks_other_positions(corpus):
    first, second = (build_feeds(corpus, [PAIR], seed) for seed in (0, 1))
    assert first["mask_pos"].tolist() != second["mask_pos"].tolist()


def test_collate_batch_mask_labels_restore_original_ids(corpus):
    cls_id, sep_id = corpus.tokenizer.cls_id, corpus.tokenizer.sep_id
    feeds = build_feeds(corpus, [PAIR])
    feeds["src_ids"][feeds["mask_pos"]] = feeds["mask_label"]
    expected = [cls_id, *corpus.tokens[40:60], sep_id, *corpus.tokens[:10], sep_id]
    assert feeds["src_ids"].tolist() == expected


def test_collate_batch_pair_gets_segment_ids_0_and_1(corpus):
    assert build_feeds(corpus, [PAIR])["sent_ids"].tolist() == [0] * 22 + [1] * 11


@pytest.fixture(scope="module")
def contrastive_feeds(corpus):
    return build_feeds(corpus, CONTRASTIVE_EXAMPLES, contrastive=True)


@pytest.fixture(scope="module")
def second_views(contrastive_feeds, corpus):
    """Each example's second view, and its original ids without [CLS] and [SEP]."""
    views = np.split(contrastive_feeds["src_ids"], contrastive_feeds["cls_pos"][1:])
    originals = [corpus.tokens[slice(*example.segments[0])] for example in CONTRASTIVE_EXAMPLES]
    return list(zip(views[len(originals) :], originals, strict=True))


def test_second_view_is_unmasked_small_edit(second_views, corpus):
    tokenizer = corpus.tokenizer
    for view, original_ids in second_views:
        assert view[[0, -1]].tolist() == [tokenizer.cls_id, tokenizer.sep_id]
        assert tokenizer.mask_id not in view
        assert np.isin(view[1:-1], original_ids).mean() > 0.7


def test_second_views_include_every_augmentation(second_views):
    def classify_view(view, original_ids):
        if len(view) < len(original_ids) + 2:
            return "deleted"
        return "unchanged" if np.array_equal(view[1:-1], original_ids) else "replaced"

    assert {classify_view(*pair) for pair in second_views} == {"unchanged", "deleted", "replaced"}


def test_contrastive_positive_is_second_view_of_same_example(contrastive_feeds):
    assert np.flatnonzero(contrastive_feeds["loss_mask"][0]).tolist() == [61]


def test_contrastive_candidates_exclude_self_and_duplicate_text(contrastive_feeds):
    assert np.flatnonzero(contrastive_feeds["batch_mask"][0] == 0).tolist() == [0, 1, 62]
